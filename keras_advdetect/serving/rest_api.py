"""TF Serving's REST API, and `/metrics`."""

import asyncio
import base64
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import tensorflow as tf
from aiohttp import web
from google.protobuf import json_format
from prometheus_client.exposition import choose_encoder
from tensorflow_serving.apis import model_pb2

from keras_advdetect.serving.admission import UPLOAD_SECONDS
from keras_advdetect.serving.client import Outputs
from keras_advdetect.serving.errors import Code, ServingError
from keras_advdetect.serving.service import Call, Service

# Parsed JSON takes up to ten times the memory of its text, and each list or object 60 bytes more.
MAX_BODY_BYTES = 32 << 20
MAX_CONTAINERS = 1 << 21
PARSED_SIZE = 6  # what the queue counts for a byte of numbers while they are Python objects
STALL_SECONDS = 10

MODEL = "/v1/models/{name:[^/:]+}"
PATHS = (MODEL, MODEL + "/versions/{version:[0-9]{1,18}}", MODEL + "/labels/{label:[^/:]+}")
HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 413,  # a full queue is UNAVAILABLE, so this can only be a request that is too large
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}

logger = logging.getLogger(__name__)


class RestApi:
    """Answers `:predict`, `/metadata`, the model's status and `/metrics`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors_as_json])
        application.router.add_get("/metrics", self._metrics)
        for path in PATHS:
            application.router.add_post(f"{path}:predict", self._predict)
            application.router.add_get(f"{path}/metadata", self._metadata)
            application.router.add_get(path, self._status)
        return application

    async def _predict(self, request: web.Request) -> web.Response:
        service = self._service
        with service.metrics.request(), service.queue.memory() as hold:
            body = await _receive(request, hold)
            with service.queue.place():
                hold(PARSED_SIZE * len(body))
                signature, by_row, values = await service.work(_parse, body)
                call = await service.find(_model(request, signature))
                rows = await service.work(_rows, call, values, by_row)
                hold(len(body) if rows.dtype == object else rows.nbytes)
                del body, values
                text = await service.work(_answer, await service.predict(call, rows), by_row)
                return web.json_response(text=text)

    async def _metadata(self, request: web.Request) -> web.Response:
        answer = _as_dict(await self._service.metadata(_model(request)))
        del answer["metadata"]["signature_def"]["@type"]  # as TF Serving does
        return web.json_response(answer)

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(_as_dict(await self._service.status(_model(request))))

    async def _metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._service.metrics.registry), headers={"Content-Type": content_type})


@web.middleware
async def _errors_as_json(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
    try:
        return await handler(request)
    except ServingError as error:
        status, message = HTTP_STATUS.get(error.code, 500), str(error)
    except web.HTTPException as error:
        status, message = error.status, f"{error.reason}. Predictions are at POST /v1/models/NAME:predict."
    except Exception:
        logger.exception("A request failed.")
        status, message = 500, "The server failed. Its log has the cause."
    return web.json_response({"error": message}, status=status)


def _model(request: web.Request, signature: str = "") -> Any:
    found = request.match_info
    version = {"value": int(found["version"])} if "version" in found else None
    return model_pb2.ModelSpec(
        name=found["name"], version=version, version_label=found.get("label"), signature_name=signature
    )


def _as_dict(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


async def _receive(request: web.Request, hold: Callable[[int], None]) -> bytearray:
    """The body, counted as it arrives, so that an upload holds only as much of the queue as it has sent."""
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            while max(len(body), request.content_length or 0) <= MAX_BODY_BYTES:
                if not (piece := await asyncio.wait_for(request.content.readany(), STALL_SECONDS)):
                    return body
                hold(len(body) + len(piece))
                body += piece
    except TimeoutError:
        raise ServingError(Code.UNAVAILABLE, "The request took too long to arrive.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise _invalid("The request's body is cut short, or wrongly encoded.") from None
    raise ServingError(Code.RESOURCE_EXHAUSTED, f"A request may have up to {MAX_BODY_BYTES:,} bytes.")


def _parse(body: bytearray) -> tuple[str, bool, Any]:
    """The signature's name, whether the request is in row format, and its values."""
    if body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        raise ServingError(Code.RESOURCE_EXHAUSTED, f"A request may have up to {MAX_CONTAINERS:,} lists and objects.")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise _invalid(f"The request is not JSON: {error}") from None
    if not isinstance(fields, dict) or ("instances" in fields) == ("inputs" in fields):
        raise _invalid('Expected a JSON object with either "instances" or "inputs".')
    signature = fields.get("signature_name", "")
    if not isinstance(signature, str) or not signature.isprintable():
        raise _invalid('"signature_name" must be a name.')
    return signature, "instances" in fields, fields.get("instances", fields.get("inputs"))


def _rows(call: Call, values: Any, by_row: bool) -> np.ndarray:
    def unnamed(value: Any) -> Any:
        if not isinstance(value, dict) or list(value) == ["b64"]:
            return value
        call.check_keys(list(value))
        return value[call.key]

    values = values if by_row else unnamed(values)
    if not isinstance(values, list):
        raise _invalid(f"Expected a list of {call.key}, with one item for each row.")
    values = [unnamed(value) for value in values] if by_row else values
    if call.dtype == tf.string:
        call.check_shape([len(values)])
        return np.array([_bytes(value) for value in values], object)
    if any(isinstance(value, dict) for value in values):
        raise _invalid(f'{call.signature} takes numbers. For picture files, add "signature_name": "pictures".')
    return _numbers(call, values)


def _numbers(call: Call, values: list[Any]) -> np.ndarray:
    try:
        # The type is given, because NumPy would otherwise make each cell as wide as the longest string in the request.
        numbers = np.array(values, np.float64) if values else np.zeros((0, *call.shape[1:]))
    except (TypeError, ValueError, OverflowError):
        raise _invalid(f"Expected {call.key} as nested lists of numbers, of shape {call.shape}.") from None
    call.check_shape(numbers.shape)
    with np.errstate(all="ignore"):  # the guard flags a float that overflows
        rows = numbers.astype(call.dtype.as_numpy_dtype)
    if call.dtype.is_integer and not np.array_equal(rows, numbers):
        raise _invalid(f"Expected {call.key} of type {call.dtype.name}. These numbers would change in that type.")
    return rows


def _bytes(value: Any) -> bytes:
    try:
        if isinstance(value, str):
            return value.encode()
        return base64.b64decode(value["b64"], altchars=b"-_")
    except (TypeError, ValueError, KeyError):
        raise _invalid('Expected each file as {"b64": "..."}, in Base64.') from None


def _answer(outputs: Outputs, by_row: bool) -> str:
    columns = {name: values.tolist() for name, values in outputs.items()}
    if len(columns) == 1:  # TF Serving then leaves the name out
        (result,) = columns.values()
    elif by_row:
        result = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    else:
        result = columns
    return json.dumps({"predictions" if by_row else "outputs": result}, default=bytes.decode)


def _invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARGUMENT, message)
