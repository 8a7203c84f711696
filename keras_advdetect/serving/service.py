"""What a server does with a request, whichever protocol brought it."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, model_pb2

from keras_advdetect.backend.batching import batch_size
from keras_advdetect.data import InputSpec, pictures, records
from keras_advdetect.files import PathLike
from keras_advdetect.serving.admission import Queue
from keras_advdetect.serving.backends import Backend
from keras_advdetect.serving.causes import Cause
from keras_advdetect.serving.client import Outputs
from keras_advdetect.serving.drift import Drift
from keras_advdetect.serving.errors import Code, ServingError
from keras_advdetect.serving.exports import Export
from keras_advdetect.serving.history import History
from keras_advdetect.serving.monitoring import Metrics
from keras_advdetect.serving.signatures import with_refused_rows

MAX_REQUEST_ROWS = 1 << 16
DECODING_SECONDS = 0.25  # after this long on one request's files, a worker gives the next request a turn
DECODERS = {"pictures": pictures.model_input, "examples": records.model_input}

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class Version(NamedTuple):
    """One version of the model. `signatures` maps each name to its `SignatureDef` message."""

    name: str
    number: int
    signatures: Any
    spec: InputSpec
    drift: Drift | None

    def model_spec(self, signature: str) -> Any:
        return model_pb2.ModelSpec(name=self.name, version={"value": self.number}, signature_name=signature)


class Call(NamedTuple):
    """A signature of a version, and the one input that it takes."""

    version: Version
    signature: str
    key: str
    dtype: tf.DType
    shape: tf.TensorShape

    @classmethod
    def of(cls, version: Version, signature: str) -> "Call":
        if signature not in version.signatures or len(version.signatures[signature].inputs) != 1:
            message = f"No signature {signature!r}. There are: {sorted(version.signatures)}"
            raise ServingError(Code.FAILED_PRECONDITION, message)
        ((key, info),) = version.signatures[signature].inputs.items()
        return cls(version, signature, key, tf.as_dtype(info.dtype), tf.TensorShape(info.tensor_shape))

    def check_keys(self, keys: Sequence[str]) -> None:
        if list(keys) != [self.key]:
            raise ServingError(Code.INVALID_ARGUMENT, f"Expected the one input {self.key!r}. Received: {list(keys)}")

    def check_shape(self, shape: Sequence[int]) -> None:
        if min(shape, default=0) < 0 or not self.shape.is_compatible_with(shape):
            message = f"Expected {self.key} of shape {self.shape}. Received: shape {tuple(shape)}"
            raise ServingError(Code.INVALID_ARGUMENT, message)
        if shape[0] > MAX_REQUEST_ROWS:
            raise ServingError(
                Code.INVALID_ARGUMENT, f"Send up to {MAX_REQUEST_ROWS:,} rows at once. Received: {shape[0]:,}"
            )


class Service:
    """Decodes a request's rows, has the backend judge them, applies the history, and keeps the metrics.

    It works through a request a batch at a time. So a large request takes turns with the others, and the work stops
    when its task is cancelled because the caller has gone.
    """

    def __init__(
        self,
        backend: Backend,
        name: str,
        model_dir: PathLike | None,
        history: History | None,
        queue: Queue,
        workers: Executor,
    ) -> None:
        self.queue, self.metrics = queue, Metrics(queue, history)
        self._backend, self._name = backend, name
        self._model_dir, self._history, self._workers = model_dir, history, workers
        self._versions: dict[int, Version] = {}
        self._problems: dict[str, str | None] = {}

    async def work(self, function: Callable[..., Result], *args: Any) -> Result:
        """Run `function` on a worker, so that the event loop stays free to answer health checks."""
        return await asyncio.wrap_future(self._workers.submit(function, *args))

    async def metadata(self, model: Any) -> Any:
        return await self._backend.metadata(self._ours(model))

    async def status(self, model: Any) -> Any:
        return await self._backend.status(self._ours(model))

    async def find(self, model: Any) -> Call:
        """The version and the signature that a `ModelSpec` message asks for."""
        return Call.of(await self._version(model), model.signature_name or "serving_default")

    async def predict(self, call: Call, rows: np.ndarray) -> Outputs:
        size = int(min(batch_size(call.version.spec.shape), self._backend.max_rows))
        parts: list[Outputs] = []
        done = 0
        while done < len(rows) or not parts:
            batch = rows[done : done + size]
            if call.signature in DECODERS:
                parts.append(await self._judge_files(call, batch))
            elif call.key == "images":
                parts.append(await self._judge(call.version, batch))
            else:
                parts.append(await self._backend.predict(call.version.model_spec(call.signature), call.key, batch))
            done += len(next(iter(parts[-1].values())))
        names = call.version.signatures[call.signature].outputs
        return {name: np.concatenate([part[name] for part in parts]) for name in sorted(names)}

    async def is_healthy(self) -> bool:
        """Whether the model and the history can both answer. A change is logged."""

        async def check_model() -> None:
            self.metrics.drift = (await self._version(model_pb2.ModelSpec(name=self._name))).drift

        checks = {"model": check_model()}
        if self._history is not None:
            checks["history"] = asyncio.to_thread(self._history.refresh)
        for part, error in zip(checks, await asyncio.gather(*checks.values(), return_exceptions=True), strict=True):
            problem = None if error is None else str(error)
            if (problem is None) != (self._problems.get(part) is None):
                logger.warning("The %s %s", part, f"cannot answer. {problem}" if problem else "answers again.")
            self._problems[part] = problem
            self.metrics.up.labels(part).set(problem is None)
        return all(problem is None for problem in self._problems.values())

    def _ours(self, model: Any) -> Any:
        """An upstream may have other models, which must not be reachable through this server."""
        if not model.name:
            raise ServingError(Code.INVALID_ARGUMENT, "The request names no model.")
        if model.name != self._name:
            raise ServingError(Code.NOT_FOUND, f"This server has the model {self._name!r} alone.")
        return model

    async def _version(self, model: Any) -> Version:
        metadata = await self.metadata(model)
        number = metadata.model_spec.version.value
        if number not in self._versions:
            self._versions.setdefault(number, await self._describe(number, metadata))
        version = self._versions[number]
        if self._history is not None and self._history.spec != version.spec:
            message = f"Version {number} takes other images than the history holds. Restart the server on its export."
            raise ServingError(Code.FAILED_PRECONDITION, message)
        return version

    async def _describe(self, number: int, metadata: Any) -> Version:
        described = get_model_metadata_pb2.SignatureDefMap()
        metadata.metadata["signature_def"].Unpack(described)
        signatures, card = described.signature_def, None
        with contextlib.suppress(FileNotFoundError):  # an upstream may be ahead of the folder
            card = Export.find(self._model_dir, number).card if self._model_dir else None
        if "input_spec" in signatures:
            model = model_pb2.ModelSpec(name=self._name, version={"value": number}, signature_name="input_spec")
            answer = await self._backend.predict(model, "rows", np.array([b""], object))
            spec = InputSpec(**json.loads(answer["input_spec"][0]))
        elif card:
            spec = card.pixels
        else:
            message = f"Version {number} does not say which images it takes. Give the server that version's export."
            raise ServingError(Code.FAILED_PRECONDITION, message)
        drift = await self.work(Drift, card, set(signatures[_fullest(signatures)].outputs)) if card else None
        return Version(self._name, number, signatures, spec, drift)

    async def _judge(self, version: Version, images: np.ndarray) -> Outputs:
        call = Call.of(version, _fullest(version.signatures))
        images = images.astype(call.dtype.as_numpy_dtype, copy=False)
        # An empty request must not reach an upstream's batching, but its answer still needs the outputs' types.
        sent = images if len(images) else np.zeros((1, *images.shape[1:]), images.dtype)
        outputs = await self._backend.predict(version.model_spec(call.signature), call.key, sent)
        outputs = {name: values[: len(images)] for name, values in outputs.items()}
        if version.drift:
            version.drift.observe(outputs)
        causes = np.where(outputs["is_adversarial"], Cause.DETECTOR, Cause.NONE)
        if self._history is not None:
            try:
                causes = await self.work(self._history.causes, images, outputs["class_id"], outputs["is_adversarial"])
            except ConnectionError as error:
                raise ServingError(Code.UNAVAILABLE, "The history's store is unavailable.") from error
        self.metrics.count(causes)
        return {**outputs, "is_adversarial": causes != Cause.NONE}

    async def _judge_files(self, call: Call, files: np.ndarray) -> Outputs:
        """The outputs for as many of `files` as can be decoded in one turn."""
        images, causes = await self.work(_decode, DECODERS[call.signature], files, call.version.spec)
        outputs = await self._judge(call.version, images)
        self.metrics.count(causes[causes != Cause.NONE])
        names = call.version.signatures[call.signature].outputs
        return with_refused_rows({name: outputs[name] for name in names}, causes == Cause.NONE)


def _fullest(signatures: Any) -> str:
    """The signature that judges images. `details` costs no more, and lets the drift alarm watch the score."""
    return "details" if "details" in signatures else "serving_default"


def _decode(
    decoder: Callable[[bytes, InputSpec], np.ndarray], files: np.ndarray, spec: InputSpec
) -> tuple[np.ndarray, np.ndarray]:
    """The images that could be decoded, and a cause for each file that was tried."""
    images, causes, end = [], [], time.monotonic() + DECODING_SECONDS
    for file in files:
        try:
            images.append(decoder(file, spec))
            causes.append(Cause.NONE)
        except ValueError as error:
            causes.append(Cause.SCALING if isinstance(error, pictures.ScalingAttack) else Cause.UNREADABLE)
        if time.monotonic() > end:
            break
    return np.array(images, np.float32).reshape(-1, *spec.shape), np.array(causes, int)
