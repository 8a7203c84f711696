"""TF Serving's gRPC API."""

import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2

from keras_advdetect.serving.admission import MAX_REQUEST_BYTES, Uploads
from keras_advdetect.serving.errors import Code, ServingError
from keras_advdetect.serving.service import Call, Service

OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES + 4096),
    ("grpc.so_reuseport", 0),  # or a second server would share a port in silence
    # With these two, gRPC buffers this much of a message that waits for its turn, and not all of it.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
]

logger = logging.getLogger(__name__)


class GrpcApi:
    """Answers `Predict`, `GetModelMetadata` and `GetModelStatus`."""

    def __init__(self, service: Service) -> None:
        self._service, self._uploads = service, Uploads()

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        predictions = {"Predict": _handler(self._predict), "GetModelMetadata": _handler(self._metadata)}
        models = {"GetModelStatus": _handler(self._status)}
        return [
            grpc.method_handlers_generic_handler("tensorflow.serving.PredictionService", predictions),
            grpc.method_handlers_generic_handler("tensorflow.serving.ModelService", models),
        ]

    async def _predict(self, context: grpc.aio.ServicerContext) -> Any:
        service = self._service
        with service.metrics.request(), service.queue.memory() as hold, contextlib.ExitStack() as stack:
            request = await self._read(context, predict_pb2.PredictRequest, hold)
            stack.enter_context(service.queue.place())
            call, wanted = await service.find(request.model_spec), list(request.output_filter)
            if unknown := set(wanted) - set(call.version.signatures[call.signature].outputs):
                raise ServingError(Code.INVALID_ARGUMENT, f"There is no output {sorted(unknown)}.")
            hold(_checked_size(call, request))
            rows = await service.work(_rows, request.inputs[call.key])
            del request  # which would double the memory that the rows take
            outputs = await service.predict(call, rows)
            tensors = {name: tf.make_tensor_proto(outputs[name]) for name in wanted or outputs}
            return predict_pb2.PredictResponse(model_spec=call.version.model_spec(call.signature), outputs=tensors)

    async def _metadata(self, context: grpc.aio.ServicerContext) -> Any:
        request = await self._read(context, get_model_metadata_pb2.GetModelMetadataRequest)
        if list(request.metadata_field) != ["signature_def"]:
            raise ServingError(Code.INVALID_ARGUMENT, 'The one metadata field is "signature_def".')
        return await self._service.metadata(request.model_spec)

    async def _status(self, context: grpc.aio.ServicerContext) -> Any:
        request = await self._read(context, get_model_status_pb2.GetModelStatusRequest)
        return await self._service.status(request.model_spec)

    async def _read(self, context: Any, kind: Any, hold: Callable[[int], None] | None = None) -> Any:
        message = await self._uploads.read(context.read)
        if not isinstance(message, bytes):
            raise ServingError(Code.INVALID_ARGUMENT, "The call holds no request.")
        if hold:
            hold(len(message))
        try:
            return kind.FromString(message)
        except DecodeError:
            raise ServingError(Code.INVALID_ARGUMENT, f"The request is not a {kind.__name__}.") from None


def _handler(method: Callable[[Any], Awaitable[Any]]) -> grpc.RpcMethodHandler:
    """A unary call is a stream of one message. Taking it as a stream lets `method` choose when to read it."""

    async def handle(_: Any, context: grpc.aio.ServicerContext) -> bytes:
        try:
            return (await method(context)).SerializeToString()
        except ServingError as error:
            code, message = error.code, str(error)
        except Exception:
            logger.exception("A request failed.")
            code, message = Code.INTERNAL, "The server failed. Its log has the cause."
        # Outside the handlers above, so that no traceback keeps the request in memory.
        return await context.abort(code, message)

    return grpc.stream_unary_rpc_method_handler(handle)


def _checked_size(call: Call, request: Any) -> int:
    """The bytes that the request's tensor takes once unpacked, where one value may stand for any number of them."""
    call.check_keys(list(request.inputs))
    tensor = request.inputs[call.key]
    if tensor.dtype != call.dtype.as_datatype_enum:
        raise ServingError(Code.INVALID_ARGUMENT, f"Expected {call.key} of type {call.dtype.name}.")
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if call.dtype != tf.string and math.prod(shape) * call.dtype.size > MAX_REQUEST_BYTES:
        raise ServingError(Code.INVALID_ARGUMENT, f"The tensor has more than {MAX_REQUEST_BYTES:,} bytes.")
    call.check_shape(shape)
    if call.dtype != tf.string:
        return math.prod(shape) * call.dtype.size
    if len(tensor.string_val) != shape[0]:
        raise ServingError(Code.INVALID_ARGUMENT, f"Expected {shape[0]} strings. Received: {len(tensor.string_val)}")
    return sum(map(len, tensor.string_val))


def _rows(tensor: Any) -> np.ndarray:
    if tensor.dtype == tf.string.as_datatype_enum:
        return np.array(list(tensor.string_val), object)
    try:
        return tf.make_ndarray(tensor)
    except (ValueError, OverflowError):
        raise ServingError(Code.INVALID_ARGUMENT, "The tensor's values do not fit its shape and type.") from None
