"""The way from an image to what the detectors see, and from their scores to the flag."""

from typing import Any

import keras
from keras import KerasTensor, ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.detectors.base import Activations, View, ViewActivations

CERTAIN = 1e6  # the score of an image that cannot be judged


def look(classifier: Classifier, spec: InputSpec, images: KerasTensor, view: View | None) -> Activations:
    """Run the classifier, on both views in one batch if there are two, and its decoder."""
    assert classifier.decoder is not None
    unit, second = spec.to_unit_layers(images), None
    if view is None:
        first = classifier.network(images)
    else:
        viewed, notes = view(unit)
        both = classifier.network(ops.concatenate([images, spec.from_unit_layers(viewed)], 0))
        first, other = (keras.tree.map_structure(lambda x, part=part: Half(part)(x), both) for part in (0, 1))
        second = ViewActivations(other["logits"], other.get("taps", []), notes)
    logits = keras.layers.Identity(name="logits")(first["logits"])
    classes = ops.argmax(logits, 1)
    distance = Distance()(images, classifier.decoder([first["code"], classes]))
    return Activations(unit, logits, first.get("taps", []), classes, distance, second)


@keras.saving.register_keras_serializable("keras_advdetect")
class Half(keras.Layer):
    """The first or the second half of a batch."""

    def __init__(self, part: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.part = part

    def call(self, both: Tensor) -> Tensor:
        return ops.split(both, 2)[self.part]  # the gradient of a slice is several times slower

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "part": self.part}


@keras.saving.register_keras_serializable("keras_advdetect")
class Distance(keras.Layer):
    """The L2 distance between two batches of images, with a gradient at zero too."""

    def call(self, images: Tensor, redrawn: Tensor) -> Tensor:
        error = images - ops.reshape(redrawn, (-1, *images.shape[1:]))
        return ops.sqrt(ops.sum(error * error, tuple(range(1, len(images.shape)))) + 1e-12)


@keras.saving.register_keras_serializable("keras_advdetect")
class Verdict(keras.Layer):
    """Applies the threshold. Until it is calibrated it flags everything, as it does any image that it cannot judge."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = keras.initializers.Constant(-CERTAIN)
        self.threshold = self.add_weight((), start, trainable=False, name="threshold")

    def call(self, unit: Tensor, logits: Tensor, distance: Tensor, evidence: Tensor) -> dict[str, Tensor]:
        # Written so that NaN, which fails every comparison, fails this one.
        usable = ops.all(ops.abs(unit - 0.5) <= 0.5 + InputSpec.SLACK, (1, 2, 3))
        score = ops.sum(evidence, 1) - self.threshold
        usable &= ops.isfinite(score) & ops.all(ops.isfinite(logits), 1)
        score = ops.where(usable, score, CERTAIN)
        return {
            "class_id": ops.cast(ops.argmax(ops.where(ops.isnan(logits), 0.0, logits), 1), "int64"),
            "is_adversarial": score > 0,
            # A number that JSON can carry, since TF Serving's REST answers are JSON.
            "reconstruction_error": ops.where(ops.isfinite(distance), distance, CERTAIN),
            "score": score,
            "probabilities": ops.softmax(logits),
        }
