"""Usage: python grpc_request.py HOST:PORT PICTURE...

Asks a served guard about picture files, with the stock stubs alone.
"""

import sys
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

address, *files = sys.argv[1:]
request = predict_pb2.PredictRequest(model_spec={"name": "guard", "signature_name": "pictures"})
request.inputs["pictures"].CopyFrom(tf.make_tensor_proto([Path(file).read_bytes() for file in files]))
with grpc.insecure_channel(address) as channel:
    response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=30)
for name, tensor in sorted(response.outputs.items()):
    print(name, tf.make_ndarray(tensor).tolist())
