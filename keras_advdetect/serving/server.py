"""A small server that speaks TF Serving's gRPC API. Batching, version swaps and scaling are left to the real one."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from grpc_health.v1 import health, health_pb2_grpc
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
)

from keras_advdetect.backend.batching import batch_size
from keras_advdetect.files import PathLike
from keras_advdetect.serving.exporting import CARD, WARMUP, versions

MAX_REQUEST_BYTES = 64 << 20
RUNNING = 2  # requests computed at once: one can be unpacked while the other holds the cores
Code = grpc.StatusCode


class Server:
    """Serves the newest version under `model_dir` until `stop`, or the end of a `with` block.

    Attributes:
        address: `host:port`. Ask for port 0 to get a free one.
    """

    def __init__(
        self,
        model_dir: PathLike,
        *,
        port: int = 8500,
        model_name: str = "guard",
        host: str = "127.0.0.1",
        queue: int = 64,
    ) -> None:
        service = _Service(Path(model_dir), model_name, queue)
        options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES + 4096), ("grpc.so_reuseport", 0)]
        # Spare threads answer probes, and turn requests away, while the queue is full.
        self._server = grpc.server(ThreadPoolExecutor(queue + 8), options=options)
        self._health, self.version = health.HealthServicer(), service.version
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, self._server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        host = f"[{host}]" if ":" in host else host
        try:
            self.address = f"{host}:{self._server.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError:
            raise OSError(f"Cannot listen on {host}:{port}. Is the port in use?") from None
        self._server.start()

    def stop(self, grace: float = 25) -> None:
        """Take no more requests, and give those under way `grace` seconds."""
        self._health.enter_graceful_shutdown()
        self._server.stop(grace).wait()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Service(prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer):
    def __init__(self, base: Path, name: str, queue: int) -> None:
        if (base / CARD).is_file():  # the path that `export` returned
            path, self.version = base, int(base.name) if base.name.isdecimal() else 1
        else:
            self.version = max(versions(base), default=0) if base.is_dir() else 0
            path = base / str(self.version)
        if not (path / CARD).is_file():
            raise FileNotFoundError(f"{base} holds no exported guard. Write one there with `export`.")
        self.name, self.rows = name, batch_size(json.loads((path / CARD).read_text())["pixels"]["shape"])
        self.model = tf.saved_model.load(str(path))
        self.admitted, self.running = threading.Semaphore(queue), threading.Semaphore(RUNNING)
        for record in tf.data.TFRecordDataset(str(path / WARMUP)).as_numpy_iterator():
            request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
            function = self.model.signatures[request.model_spec.signature_name]
            function(*map(tf.constant, map(tf.make_ndarray, request.inputs.values())))

    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        self._find(request.model_spec, context)
        name = request.model_spec.signature_name or "serving_default"
        if name not in self.model.signatures:
            context.abort(Code.FAILED_PRECONDITION, f"No signature {name!r}. There are: {list(self.model.signatures)}")
        if not self.admitted.acquire(blocking=False):
            context.abort(Code.UNAVAILABLE, "The queue is full.")
        try:
            with self.running:
                outputs = self._run(self.model.signatures[name], request) if context.is_active() else {}
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            context.abort(Code.INVALID_ARGUMENT, _reason(error))
        except TypeError:  # TensorFlow quotes a bad example in its error, and then cannot decode that as text
            context.abort(Code.INVALID_ARGUMENT, "Could not parse the input.")
        finally:
            self.admitted.release()
        spec = {"name": self.name, "version": {"value": self.version}, "signature_name": name}
        return predict_pb2.PredictResponse(model_spec=spec, outputs=outputs)

    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:
        self._find(request.model_spec, context)
        if list(request.metadata_field) != ["signature_def"]:
            context.abort(Code.INVALID_ARGUMENT, 'The one metadata field is "signature_def".')
        described = get_model_metadata_pb2.SignatureDefMap()
        for name, function in self.model.signatures.items():
            entry = described.signature_def[name]
            for infos, specs in ((entry.inputs, _inputs(function)), (entry.outputs, function.structured_outputs)):
                for key, spec in specs.items():
                    infos[key].dtype = spec.dtype.as_datatype_enum
                    infos[key].tensor_shape.CopyFrom(spec.shape.as_proto())
        spec = {"name": self.name, "version": {"value": self.version}}
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=spec)
        response.metadata["signature_def"].Pack(described)
        return response

    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:
        self._find(request.model_spec, context)
        status = {"version": self.version, "state": "AVAILABLE", "status": {}}
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=[status])

    def _find(self, spec: Any, context: grpc.ServicerContext) -> None:
        if not spec.name:
            context.abort(Code.INVALID_ARGUMENT, "The request names no model.")
        if (
            spec.name != self.name
            or spec.version_label
            or (spec.HasField("version") and spec.version.value != self.version)
        ):
            context.abort(Code.NOT_FOUND, f"This server has the model {self.name!r}, in version {self.version} alone.")

    def _run(self, function: Any, request: Any) -> dict[str, Any]:
        ((key, spec),) = _inputs(function).items()
        if list(request.inputs) != [key]:
            raise ValueError(f"Expected the one input {key!r}. Received: {list(request.inputs)}")
        if unknown := set(request.output_filter) - set(function.structured_outputs):
            raise ValueError(f"There is no output {sorted(unknown)}.")
        tensor = request.inputs[key]
        shape = [dimension.size for dimension in tensor.tensor_shape.dim]
        if (
            tensor.dtype != spec.dtype.as_datatype_enum
            or min(shape, default=0) < 0
            or not spec.shape.is_compatible_with(shape)
        ):
            raise ValueError(
                f"Expected {key} of type {spec.dtype.name} and shape {spec.shape}. Received: shape {shape}"
            )
        if math.prod(shape) > MAX_REQUEST_BYTES // (
            spec.dtype.size or 64
        ):  # one value may stand for any number of them
            raise ValueError(f"The tensor has more than {MAX_REQUEST_BYTES:,} bytes.")
        rows = tf.make_ndarray(tensor)
        parts = [
            function(tf.constant(rows[start : start + self.rows], spec.dtype))
            for start in range(0, max(len(rows), 1), self.rows)
        ]
        names = request.output_filter or parts[0]
        return {name: tf.make_tensor_proto(np.concatenate([part[name] for part in parts])) for name in names}


def _inputs(function: Any) -> dict[str, tf.TensorSpec]:
    return function.structured_input_signature[1]


def _reason(error: Exception) -> str:
    """The cause, without the stack trace that TensorFlow puts before it and the node names after it."""
    lines = [line for line in getattr(error, "message", str(error)).splitlines() if line.strip() and "[[" not in line]
    return lines[-1][:500]
