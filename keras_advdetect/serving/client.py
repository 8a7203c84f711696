"""A client for TF Serving and for the embedded server alike."""

import dataclasses
import json
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from keras_advdetect.backend.threads import prefetched
from keras_advdetect.data import pictures
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.preprocessing import Preprocessing
from keras_advdetect.serving.signatures import MAX_ROWS, with_refused_rows

Outputs = dict[str, np.ndarray]

MAX_BYTES = (4 << 20) - (64 << 10)  # gRPC's default limit, which proxies keep even where servers raise it
# TF Serving answers with the first when its queue is full, and with the second when its threads have run out.
RETRIED = ["UNAVAILABLE", "RESOURCE_EXHAUSTED"]


@dataclasses.dataclass(frozen=True)
class _Served:
    """What one version of a served guard takes. An export of release 0.2.0 does not tell its `spec`."""

    version: int
    images: tf.TensorSpec
    spec: InputSpec | None


@dataclasses.dataclass(frozen=True)
class _Decoded:
    """Files, and the rows that one version takes for those of them that are `usable`."""

    files: Sequence[pictures.File]
    served: _Served
    rows: np.ndarray
    usable: list[bool]


class Client:
    """Asks a served guard about images, over gRPC. It works with TF Serving and with `keras-advdetect serve`.

    Args:
        address: The server's `host:port`.
        model_name: The name under which the guard is served.
        version: The version to ask. By default, the newest that the server has.
        timeout: Seconds for each request, with its retries.
        retries: How often to try again, up to 4, when the server is overloaded or out of reach.
        credentials: For TLS, such as `grpc.ssl_channel_credentials()`.

    Example:
        >>> with kad.serving.Client("127.0.0.1:8500") as client:
        ...     flags = client.predict(["cat.jpg", upload.read()])["is_adversarial"]
    """

    def __init__(
        self,
        address: str = "127.0.0.1:8500",
        model_name: str = "guard",
        *,
        version: int | None = None,
        timeout: float = 30,
        retries: int = 4,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        policy = {"maxAttempts": retries + 1, "initialBackoff": "0.25s", "maxBackoff": "4s", "backoffMultiplier": 2}
        config = {"methodConfig": [{"name": [{}], "retryPolicy": {**policy, "retryableStatusCodes": RETRIED}}]}
        options = [
            ("grpc.service_config", json.dumps(config if retries else {})),
            ("grpc.per_rpc_retry_buffer_size", 64 << 20),
        ]
        if credentials is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            self._channel = grpc.secure_channel(address, credentials, options)
        self._stub, self._timeout = prediction_service_pb2_grpc.PredictionServiceStub(self._channel), timeout
        self._model = {"name": model_name, "version": None if version is None else {"value": version}}
        self._known: _Served | None = None

    def predict(self, images: Any, *, details: bool = False) -> Outputs:
        """Judge images or picture files. Large batches are split into several requests.

        Files are decoded and resized here, with the guard's own preprocessing, exactly as `scan` does it. One that is
        damaged, too large or an image-scaling attack is not sent. Its row is flagged and has the `class_id` -1, and
        the reason is logged as a warning.

        Args:
            images: A batch as the classifier takes it, or one picture file, or a list of them. A file is a path, its
                bytes, a file that is open for binary reading, or a Pillow image.
            details: Whether to add `score`, `probabilities`, `detector_scores` and `likely_class`. The guard must
                have been exported with `details=True`.

        Returns:
            `class_id`, `is_adversarial` and `reconstruction_error`, with one row for each image.

        Raises:
            ValueError: If an array does not have the guard's shape.
            OSError: If a path cannot be opened.
            grpc.RpcError: If the server refuses the request, or does not answer in time.
        """
        images = [images] if _is_file(images) else images
        if np.iterable(images) and not isinstance(images, Sequence) and not tf.is_tensor(images):
            images = images if getattr(images, "ndim", 1) > 1 else list(images)  # such as `Path.glob`, or a column
        if isinstance(images, Sequence) and (not images or _is_file(images[0])):
            parts = list(self._judge_files(images, details))
        else:
            images, wanted = np.asarray(images), self._served.images
            if not wanted.shape.is_compatible_with(images.shape):
                raise ValueError(f"The guard takes a batch of shape {wanted.shape}. Received: {images.shape}")
            if wanted.dtype.is_integer and not np.array_equal(images, images.astype(wanted.dtype.name)):
                raise ValueError(f"The guard takes {wanted.dtype.name} images. These would change in that type.")
            parts = [self._judge(rows, details)[0] for rows in self._split(images)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @property
    def input_spec(self) -> InputSpec | None:
        """The images that the served guard takes, with its preprocessing. None for an export of release 0.2.0."""
        return self._served.spec

    def close(self) -> None:
        """Close the connection. The end of a `with` block does so too."""
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _served(self) -> _Served:
        if (known := self._known) is None:
            request = get_model_metadata_pb2.GetModelMetadataRequest(
                model_spec=self._model, metadata_field=["signature_def"]
            )
            response = self._stub.GetModelMetadata(request, self._timeout)
            described = get_model_metadata_pb2.SignatureDefMap()
            response.metadata["signature_def"].Unpack(described)
            info, spec = described.signature_def["serving_default"].inputs["images"], None
            if "input_spec" in described.signature_def:
                outputs, _ = self._ask("input_spec", "rows", np.array([b""], object))
                spec = InputSpec(**json.loads(outputs["input_spec"][0]))
            images = tf.TensorSpec(tf.TensorShape(info.tensor_shape), tf.as_dtype(info.dtype))
            self._known = known = _Served(response.model_spec.version.value, images, spec)
        return known

    def _judge(self, images: np.ndarray, details: bool) -> tuple[Outputs, int]:
        rows = images.astype(self._served.images.dtype.name)
        return self._ask("details" if details else "serving_default", "images", rows)

    def _judge_files(self, files: Sequence[pictures.File], details: bool) -> Iterator[Outputs]:
        """The next files are decoded while the server works on these. Requests stay in order, for its history."""
        for batch in prefetched(self._decode, (list(map(_contents, part)) for part in self._split(files))):
            outputs, version = self._send(batch, details)
            if version != batch.served.version:  # a new version has taken over, and may preprocess files in another way
                self._known = None
                outputs, _ = self._send(self._decode(batch.files), details)
            yield outputs

    def _decode(self, files: Sequence[pictures.File]) -> _Decoded:
        served, usable = self._served, []
        shape, rows = tuple(served.images.shape[1:]), list[Any]()
        for file in files:
            try:
                rows.append(pictures.model_input(file, served.spec) if served.spec else _as_png(file, shape))
                usable.append(True)
            except ValueError as error:
                name = f"The file {file}" if isinstance(file, str | os.PathLike) else "A file"
                logging.getLogger(__name__).warning("%s is flagged, since %s.", name, error)
                usable.append(False)
        return _Decoded(
            files, served, np.reshape(rows, (-1, *shape)) if served.spec else np.array(rows, object), usable
        )

    def _send(self, batch: _Decoded, details: bool) -> tuple[Outputs, int]:
        if batch.served.spec:
            outputs, version = self._judge(batch.rows, details)
        elif details:
            raise ValueError("This export gives `details` only for arrays. Export the guard again.")
        else:
            outputs, version = self._ask("pictures", "pictures", batch.rows)
        return with_refused_rows(outputs, np.array(batch.usable)), version

    def _split(self, rows: Any) -> Iterator[Any]:
        size = int(np.clip(MAX_BYTES // (4 * self._served.images.shape[1:].num_elements()), 1, MAX_ROWS))
        return (rows[start : start + size] for start in range(0, max(len(rows), 1), size))

    def _ask(self, signature: str, key: str, rows: np.ndarray) -> tuple[Outputs, int]:
        """The outputs of one request, and the version that gave them."""
        model = {**self._model, "signature_name": signature}
        request = predict_pb2.PredictRequest(model_spec=model, inputs={key: tf.make_tensor_proto(rows)})
        response = self._stub.Predict(request, self._timeout)
        outputs = {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}
        return outputs, response.model_spec.version.value


def _is_file(value: Any) -> bool:
    return isinstance(value, str | bytes | bytearray | memoryview | os.PathLike | Image.Image) or hasattr(value, "read")


def _contents(file: Any) -> pictures.File:
    """A file in a form that can be read twice. A wrong path or mode is the caller's mistake, and is raised."""
    if isinstance(file, str | os.PathLike):
        open(file, "rb").close()
    return pictures.contents(file) if hasattr(file, "read") else file


def _as_png(file: pictures.File, shape: tuple[int, ...]) -> bytes:
    """For an export that does not tell its pixel range. Compressing the file would take longer than it saves."""
    picture = pictures.load(file, shape, Preprocessing())
    return tf.io.encode_png(picture, 0).numpy()
