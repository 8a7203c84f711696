"""The client against a stand-in for TF Serving, for what the embedded server never does."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from keras_advdetect.data import pictures
from keras_advdetect.serving import Client
from tests.picture_files import PNG
from tests.test_decoding import spec_of


class StandIn(prediction_service_pb2_grpc.PredictionServiceServicer):
    """Passes every row, and keeps the last rows that it got. Without a `spec`, it is an export of release 0.2.0."""

    spec, version, overloads, received = spec_of(), 1, 0, None

    def GetModelMetadata(self, request, context):
        images = {"dtype": "DT_FLOAT", "tensor_shape": tf.TensorShape((None, *spec_of().shape)).as_proto()}
        offered = {"serving_default": {"inputs": {"images": images}}, "input_spec" if self.spec else "pictures": {}}
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec={"version": {"value": self.version}})
        response.metadata["signature_def"].Pack(get_model_metadata_pb2.SignatureDefMap(signature_def=offered))
        return response

    def Predict(self, request, context):
        if self.overloads:
            self.overloads -= 1
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Server Threadpool Exhausted")
        if request.model_spec.signature_name == "input_spec":
            outputs = {"input_spec": [json.dumps(dataclasses.asdict(self.spec))]}
        else:
            (self.received,) = map(tf.make_ndarray, request.inputs.values())
            outputs = {"is_adversarial": np.zeros(len(self.received), bool)}
        outputs = {name: tf.make_tensor_proto(values) for name, values in outputs.items()}
        return predict_pb2.PredictResponse(model_spec={"version": {"value": self.version}}, outputs=outputs)


@pytest.fixture
def served():
    service, server = StandIn(), grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with Client(address) as client:
        yield service, client
    server.stop(0)


def test_an_overloaded_server_is_asked_again(served):
    service, client = served
    service.overloads = 1
    assert client.predict(PNG)["is_adversarial"].tolist() == [False] and not service.overloads


def test_a_new_version_gets_files_in_its_own_way(served):
    service, client = served
    client.predict(PNG)
    service.spec, service.version = spec_of(bounds=(-1, 1), resize="pad"), 2
    client.predict(PNG)
    assert np.array_equal(service.received[0], pictures.model_input(PNG, service.spec))


def test_an_old_export_gets_resized_pictures(served):
    service, client = served
    service.spec = None
    assert client.predict([b"text", PNG])["is_adversarial"].tolist() == [True, False]
    assert np.array_equal(pictures.decode(service.received[0]), pictures.model_input(PNG, spec_of()).round())
