"""An attack on a picture at its own size, made through the resize that brings it to the model."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_advdetect.attacks.base import Attack
from keras_advdetect.attacks.gradient import PGD
from keras_advdetect.attacks.victim import Target
from keras_advdetect.backend.part import Part
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import InputSpec, Preprocessing, as_labels
from keras_advdetect.progress import Advance


@dataclasses.dataclass(frozen=True)
class ThroughResize:
    """Runs another attack on pictures at their own size, as someone who uploads a file would.

    The gradient goes back through the resize, so the perturbation survives it (Xiao et al., 2019).

    Args:
        attack: An attack on the classifier. Its budget applies to the full-size picture. With `JpegPGD`, the result
            also survives being saved as a JPEG file.
        preprocessing: The resize. By default the guard's own, or an antialiased stretch for a bare classifier.

    Example:
        >>> attacked = ThroughResize(JpegPGD(4 / 255, quality=85))(guard, pictures, labels)
    """

    attack: Attack = dataclasses.field(default_factory=lambda: PGD(4 / 255))
    preprocessing: Preprocessing | None = None

    def __call__(
        self,
        model: Any,
        pictures: Any,
        labels: Any = None,
        *,
        spec: InputSpec | None = None,
        on_batch: Advance | None = None,
    ) -> Any:
        """Attack `pictures`. The attack is compiled once for each size among them.

        Args:
            model: A guard, or a `Classifier` with `bounds`, since pictures do not show the model's pixel range.
            pictures: An array `(N, H, W, C)`, or a list of arrays `(H, W, C)` of any sizes. They hold `uint8` or floats
                in [0, 1], with the model's channels in its order.
            labels: The true classes, or the classes to reach if `attack` is targeted. By default the model's answers.
            spec: The model's input, where `model` does not tell it.
            on_batch: Is called with the number of pictures in each finished batch.

        Returns:
            The attacked pictures, in the same form.

        Raises:
            ValueError: If the model's pixel range or size is unknown, or the pictures do not suit it.
        """
        classifier = Target.of(model).classifier
        spec = spec or (model.card.pixels if hasattr(model, "card") else _spec_of(classifier))
        spec = dataclasses.replace(spec, preprocessing=self.preprocessing or spec.preprocessing)
        labels = None if labels is None else as_labels(labels, len(pictures))
        results, shapes = list(pictures), [np.shape(picture) for picture in pictures]
        for shape in dict.fromkeys(shapes):
            if len(shape) != 3 or shape[2] != spec.unit_shape[2]:
                raise ValueError(f"Expected pictures of shape (H, W, {spec.unit_shape[2]}). Received: one of {shape}")
            rows = [row for row, each in enumerate(shapes) if each == shape]
            batch = np.stack([results[row] for row in rows])
            target = _behind_resize(classifier, spec, shape, white=255 if batch.dtype == np.uint8 else 1)
            attacked = self.attack(target, batch, None if labels is None else labels[rows], on_batch=on_batch)
            for row, picture in zip(rows, attacked, strict=True):
                results[row] = picture
        return (
            np.array(results, pictures.dtype).reshape(pictures.shape) if isinstance(pictures, np.ndarray) else results
        )


def _spec_of(classifier: Classifier) -> InputSpec:
    shape: Any = classifier.input_shape
    if classifier.bounds is None or None in shape:
        raise ValueError(
            "ThroughResize needs the model's size and pixel range. Pass a guard, or "
            "`kad.Classifier(model, bounds=...)` of a model with a fixed input size."
        )
    return InputSpec(shape, classifier.dtype, classifier.bounds)


def _behind_resize(classifier: Classifier, spec: InputSpec, shape: tuple[int, ...], white: int) -> Target:
    """A classifier of pictures of this shape. It shares its weights with those for other shapes."""
    pictures = keras.Input(shape, dtype="float32")
    network = Part(pictures, classifier.network(_Resize(spec, white)(pictures)))
    snapshot = dataclasses.replace(classifier.snapshot, network=network, decoder=None, dtype="float32")
    return Target(Classifier(snapshot, bounds=(0, white)), weights="shared")


class _Resize(keras.Layer):
    def __init__(self, spec: InputSpec, white: int) -> None:
        super().__init__(dtype="float32")
        self.spec, self.white = spec, white

    def call(self, pictures: Tensor) -> Tensor:
        unit = self.spec.preprocessing.apply(pictures / self.white, self.spec.shape[:2])
        return self.spec.from_unit(keras.ops.clip(unit, 0, 1))

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape[0], *self.spec.shape
