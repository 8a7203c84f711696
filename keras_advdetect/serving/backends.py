"""What computes a server's answers: an export in this process, or a TF Serving upstream."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Executor
from typing import Any, Protocol

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
)

from keras_advdetect.serving.client import Outputs
from keras_advdetect.serving.errors import Code, ServingError
from keras_advdetect.serving.exporting import WARMUP
from keras_advdetect.serving.exports import Export
from keras_advdetect.serving.signatures import MAX_ROWS

UPSTREAM_SECONDS = 30


class Backend(Protocol):
    """`model` is a `ModelSpec` message. Each method raises `ServingError` with TF Serving's code."""

    max_rows: float

    async def metadata(self, model: Any) -> Any: ...

    async def status(self, model: Any) -> Any: ...

    async def predict(self, model: Any, key: str, rows: np.ndarray) -> Outputs: ...


class Embedded:
    """Runs one version of an export on `workers`."""

    max_rows = float("inf")

    def __init__(self, export: Export, name: str, workers: Executor) -> None:
        self._version, self._workers = export.version, workers
        try:
            self._model = tf.saved_model.load(str(export.path))
        except tf.errors.OpError as error:
            raise OSError(f"{export.path} is not a whole export: {error.message}") from None
        for record in tf.data.TFRecordDataset(str(export.path / WARMUP)).as_numpy_iterator():
            request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
            if "images" in request.inputs:  # the server decodes picture files itself
                self._run(request.model_spec.signature_name, tf.make_ndarray(request.inputs["images"]))

        described = get_model_metadata_pb2.SignatureDefMap()
        for signature, function in self._model.signatures.items():
            entry, inputs = described.signature_def[signature], function.structured_input_signature[1]
            for infos, specs in ((entry.inputs, inputs), (entry.outputs, function.structured_outputs)):
                for key, spec in specs.items():
                    infos[key].dtype = spec.dtype.as_datatype_enum
                    infos[key].tensor_shape.CopyFrom(spec.shape.as_proto())
        model = {"name": name, "version": {"value": export.version}}
        self._metadata = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=model)
        self._metadata.metadata["signature_def"].Pack(described)

    async def metadata(self, model: Any) -> Any:
        self._check(model)
        return self._metadata

    async def status(self, model: Any) -> Any:
        self._check(model)
        status = {"version": self._version, "state": "AVAILABLE", "status": {}}
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=[status])

    async def predict(self, model: Any, key: str, rows: np.ndarray) -> Outputs:
        return await asyncio.wrap_future(self._workers.submit(self._run, model.signature_name, rows))

    def _check(self, model: Any) -> None:
        if model.version_label or (model.HasField("version") and model.version.value != self._version):
            raise ServingError(Code.NOT_FOUND, f"This server has the model in version {self._version} alone.")

    def _run(self, signature: str, rows: np.ndarray) -> Outputs:
        tensor = tf.constant(rows, tf.string if rows.dtype == object else None)
        return {name: values.numpy() for name, values in self._model.signatures[signature](tensor).items()}


class Upstream:
    """Passes calls on to a TF Serving, or to another of our servers."""

    max_rows: float = MAX_ROWS  # TF Serving refuses a request larger than its batches

    def __init__(self, address: str) -> None:
        # By default, gRPC waits up to two minutes before it tries a restarted server again.
        options = [("grpc.max_reconnect_backoff_ms", 1000), ("grpc.max_receive_message_length", -1)]
        self._channel = grpc.aio.insecure_channel(address, options)
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(self._channel)
        self._models = model_service_pb2_grpc.ModelServiceStub(self._channel)

    async def metadata(self, model: Any) -> Any:
        request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec=model, metadata_field=["signature_def"])
        return await _answer(self._predictions.GetModelMetadata(request, timeout=UPSTREAM_SECONDS))

    async def status(self, model: Any) -> Any:
        request = get_model_status_pb2.GetModelStatusRequest(model_spec=model)
        return await _answer(self._models.GetModelStatus(request, timeout=UPSTREAM_SECONDS))

    async def predict(self, model: Any, key: str, rows: np.ndarray) -> Outputs:
        request = predict_pb2.PredictRequest(model_spec=model, inputs={key: tf.make_tensor_proto(rows)})
        # The version was there a moment ago. If it has just been swapped, a retry finds the new one.
        response = await _answer(self._predictions.Predict(request, timeout=UPSTREAM_SECONDS), Code.NOT_FOUND)
        return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}

    async def close(self) -> None:
        await self._channel.close()


async def _answer(call: Awaitable[Any], *temporary: grpc.StatusCode) -> Any:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        # TF Serving says RESOURCE_EXHAUSTED when it has no thread left. Clients and proxies retry UNAVAILABLE.
        retry = error.code() in (Code.RESOURCE_EXHAUSTED, Code.CANCELLED, *temporary)
        raise ServingError(Code.UNAVAILABLE if retry else error.code(), f"Upstream: {error.details()}") from None
