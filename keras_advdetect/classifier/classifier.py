"""The immutable snapshot of a user's model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_advdetect.backend.batching import batched
from keras_advdetect.backend.cache import cached
from keras_advdetect.classifier.snapshot import Snapshot, take_snapshot
from keras_advdetect.data.input_spec import Bounds, InputSpec, as_bounds, guess_bounds


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Classifier:
    """A flat, float32 copy of a Keras image classifier. Training the model later does not touch it.

    Args:
        model: Any Keras model that maps a batch of images to class scores, a guard, or another `Classifier`.
        bounds: The pixel range `(low, high)`, as numbers or one for each channel. By default the images tell.
        taps: Names of the layers whose outputs detectors watch. By default, the ends of the last four stages.
    """

    snapshot: Snapshot

    def __init__(self, model: Any, *, bounds: Any = None, taps: Sequence[str] | None = None) -> None:
        snapshot = getattr(model, "snapshot", model)  # a guard and a `Classifier` hold one already
        if not isinstance(snapshot, Snapshot):
            snapshot, _ = take_snapshot(model)
        if taps is not None:
            snapshot = snapshot.with_taps(taps)
        if bounds is not None:
            snapshot = dataclasses.replace(snapshot, bounds=as_bounds(bounds))
        object.__setattr__(self, "snapshot", snapshot)

    def with_bounds(self, bounds: Any) -> "Classifier":
        """The same classifier with its pixel range settled, so that it does not depend on the batch at hand."""
        return Classifier(self, bounds=bounds)

    @property
    def network(self) -> keras.Model:
        return self.snapshot.network

    @property
    def decoder(self) -> keras.Model | None:
        return self.snapshot.decoder

    @property
    def dtype(self) -> str:
        return self.snapshot.dtype

    @property
    def bounds(self) -> Bounds | None:
        return self.snapshot.bounds

    @property
    def num_classes(self) -> int:
        return self.network.output["logits"].shape[1]

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        return self.network.input.shape[1:]

    def predict(self, images: np.ndarray) -> np.ndarray:
        """The logits of any number of images."""
        images, network = self.conform(images), self.network
        shape = images.shape[1:]
        return cached(network, shape, lambda: batched(network.input, network.output["logits"], shape))(images)

    def conform(self, images: Any) -> np.ndarray:
        """`images` as float32 of the model's shape. Grey images may come with or without a channel axis."""
        images = np.asarray(images)
        expected, found = (*self.input_shape, 1)[:3], (*images.shape[1:], 1)[:3]
        if images.ndim not in (3, 4) or any(want not in (None, got) for want, got in zip(expected, found, strict=True)):
            raise ValueError(
                f"The model takes images of shape {self.input_shape}. Received: a batch of shape {images.shape}"
            )
        return images.astype(np.float32, copy=False).reshape(len(images), *found[: len(self.input_shape)])

    def spec_of(self, images: np.ndarray) -> InputSpec:
        """The input spec that these images imply. They must be finite, and within the bounds if there are any."""
        spec = InputSpec(images.shape[1:], self.dtype, self.bounds or guess_bounds(images))
        spec.check(images)
        return spec
