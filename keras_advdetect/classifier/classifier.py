"""The immutable snapshot of a user's model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_advdetect.backend import graph
from keras_advdetect.backend.batching import batched
from keras_advdetect.backend.cache import cached
from keras_advdetect.classifier import gradients, probing
from keras_advdetect.classifier.snapshot import Snapshot, take_snapshot
from keras_advdetect.data.input_spec import Bounds, InputSpec, as_bounds, guess_bounds


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Classifier:
    """An immutable snapshot of a Keras image classifier: a flat float32 copy, in inference mode, that gives logits.

    Attacks and `fit_detectors` take a bare model too. Make a `Classifier` to state the pixel range or the layers to
    watch, or to keep the weights as they are now. The model is never changed, and training it later does not change
    the snapshot.

    Args:
        model: A built Keras 3 model that maps a batch of images to class scores, a guard, or another `Classifier`.
        bounds: The pixel range `(low, high)` that the model takes, as two numbers or with one for each channel. By
            default it is inferred from the model and the images.
        taps: Names of the layers whose outputs detectors watch. By default, the ends of the last four stages.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If it is not an image classifier with one input and one output, if a copy of it gives other
            scores, or if `bounds` or `taps` are not valid.

    Example:
        classifier = kad.Classifier(model, bounds=(-1, 1))
        attacked = kad.attacks.PGD(8 / 255)(classifier, images, labels)
        classes = classifier.predict(attacked).argmax(1)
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
        """The same classifier with the pixel range `(low, high)`. The two share their weights and compiled attacks."""
        return Classifier(self, bounds=bounds)

    @property
    def network(self) -> keras.Model:
        """The copy, from float32 images to `{"logits": ..., "taps": [...]}`, and `"code"` if there is a decoder."""
        return self.snapshot.network

    @property
    def decoder(self) -> keras.Model | None:
        """Maps `[code, classes]` to reconstructed images. It is None unless the model is a guard or has its own."""
        return self.snapshot.decoder

    @property
    def dtype(self) -> str:
        """The type of the original model's input."""
        return self.snapshot.dtype

    @property
    def bounds(self) -> Bounds | None:
        """The lowest and highest pixel values, each a tuple with one value or one for each channel, if known."""
        return self.snapshot.bounds

    @property
    def num_classes(self) -> int:
        """The number of classes. A model with a single sigmoid unit has two."""
        return self.network.output["logits"].shape[1]

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        """The shape of one image, with None for a side that may have any size."""
        return self.network.input.shape[1:]

    @property
    def native_size(self) -> tuple[int, int] | None:
        """The height and width that the model takes or resizes its input to, or None if it works at any size."""
        height, width = self.input_shape[:2]
        return (height, width) if height and width else probing.resized_to(self.network)

    @property
    def has_gradient(self) -> bool:
        """Whether gradient attacks can work. It is false if some step blocks the gradient and could not be bridged."""
        return not any(isinstance(layer, gradients.NoGradient) for layer in graph.sublayers(self.network))

    def predict(self, images: np.ndarray) -> np.ndarray:
        """The `(N, num_classes)` logits of any number of images, which are given as the model takes them."""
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
