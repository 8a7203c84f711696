"""A client for TF Serving and for the embedded server alike."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from keras_advdetect.data import pictures
from keras_advdetect.files import PathLike

MAX_BYTES = (4 << 20) - (64 << 10)  # gRPC's default limit, which proxies keep even where servers raise it
MAX_ROWS = 64  # TF Serving refuses a request larger than its batches


class Client:
    """Asks a served guard about images.

    Args:
        timeout: Seconds for each request, with its retries.
        retries: How often to try again, up to 4, when the server is full or out of reach.
        credentials: For TLS, such as `grpc.ssl_channel_credentials()`.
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
        config = {"methodConfig": [{"name": [{}], "retryPolicy": {**policy, "retryableStatusCodes": ["UNAVAILABLE"]}}]}
        options = [
            ("grpc.service_config", json.dumps(config if retries else {})),
            ("grpc.per_rpc_retry_buffer_size", 64 << 20),
        ]
        if credentials is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            self._channel = grpc.secure_channel(address, credentials, options)
        self._stub, self._timeout = prediction_service_pb2_grpc.PredictionServiceStub(self._channel), timeout
        self._spec = {"name": model_name, "version": None if version is None else {"value": version}}

    def predict(self, images: Any, *, details: bool = False) -> dict[str, np.ndarray]:
        """The outputs for a batch of images as the classifier takes them, or for picture files."""
        images = [images] if isinstance(images, str | os.PathLike) else images
        if isinstance(images, Sequence) and images and isinstance(images[0], str | os.PathLike):
            if details:
                raise ValueError("`details` takes arrays, not files.")
            parts = [self._ask("pictures", "pictures", files) for files in self._split(images, self._read)]
        else:
            images, dtype = np.asarray(images), self._input.dtype.as_numpy_dtype
            if not self._input.shape.is_compatible_with(images.shape):
                raise ValueError(f"The guard takes a batch of shape {self._input.shape}. Received: {images.shape}")
            if self._input.dtype.is_integer and not np.array_equal(images, images.astype(dtype)):
                raise ValueError(f"The guard takes {self._input.dtype.name} images. These would change in that type.")
            signature = "details" if details else "serving_default"
            parts = [self._ask(signature, "images", rows) for rows in self._split(images, lambda x: x.astype(dtype))]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _input(self) -> tf.TensorSpec:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._spec, metadata_field=["signature_def"]
        )
        described = get_model_metadata_pb2.SignatureDefMap()
        self._stub.GetModelMetadata(request, self._timeout).metadata["signature_def"].Unpack(described)
        info = described.signature_def["serving_default"].inputs["images"]
        return tf.TensorSpec(tf.TensorShape(info.tensor_shape), tf.as_dtype(info.dtype))

    def _read(self, files: Sequence[PathLike]) -> np.ndarray:
        """The pictures at the guard's size, as PNG files. Compressing them would take longer than it saves."""
        shape = tuple(self._input.shape[1:])
        return np.array([tf.io.encode_png(pictures.load(file, shape), 0).numpy() for file in files], object)

    def _split(self, rows: Any, prepare: Any) -> Iterator[np.ndarray]:
        size = int(np.clip(MAX_BYTES // (4 * self._input.shape[1:].num_elements()), 1, MAX_ROWS))
        return (prepare(rows[start : start + size]) for start in range(0, max(len(rows), 1), size))

    def _ask(self, signature: str, key: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        spec = {**self._spec, "signature_name": signature}
        request = predict_pb2.PredictRequest(model_spec=spec, inputs={key: tf.make_tensor_proto(rows)})
        outputs = self._stub.Predict(request, self._timeout).outputs
        return {name: tf.make_ndarray(tensor) for name, tensor in outputs.items()}
