"""The guard's last layer: from the detectors' scores to the flag."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.input_spec import InputSpec

CERTAIN = 1e6  # the score of an image that cannot be judged
# An image whose values all lie within this share of the range from zero is on a smaller scale than the guard's. For a
# guard of [0, 255] that is ±3, which takes in [0, 1], [-1, 1] and standardised images.
WRONG_SCALE = 3 / 255


@keras.saving.register_keras_serializable("keras_advdetect")
class Decision(keras.Layer):
    """Applies the threshold. Until it is calibrated it flags everything, as it does any image that it cannot judge.

    Args:
        bounds: The classifier's pixel range, as lows and highs.
        activation: What turns the logits into the classifier's own probabilities.
    """

    def __init__(self, bounds: Any, activation: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bounds, self.activation = [list(side) for side in bounds], activation
        self.threshold = self.add_weight((), keras.initializers.Constant(-CERTAIN), trainable=False, name="threshold")

    def call(self, images: Tensor, logits: Tensor, distance: Tensor, detector_scores: Tensor) -> dict[str, Tensor]:
        score = ops.sum(detector_scores, 1) - self.threshold
        usable = self._in_range(images) & ops.isfinite(score) & ops.all(ops.isfinite(logits), 1)
        score = ops.where(usable, score, CERTAIN)
        return {
            "class_id": ops.cast(ops.argmax(ops.where(ops.isnan(logits), 0.0, logits), 1), "int64"),
            "is_adversarial": score > 0,
            # A number that JSON can carry, since TF Serving's REST answers are JSON.
            "reconstruction_error": ops.where(ops.isfinite(distance), distance, CERTAIN),
            "score": score,
            "probabilities": keras.activations.get(self.activation)(logits),
        }

    def _in_range(self, images: Tensor) -> Tensor:
        low, high = np.array(self.bounds, np.float32)
        axes, span = tuple(range(1, len(images.shape))), high - low
        # Written so that NaN, which fails every comparison, fails this one.
        within = ops.all(ops.abs(images - (low + high) / 2) <= span * np.float32(0.5 + InputSpec.SLACK), axes)
        reach = ops.max(ops.abs(images), axes)
        return within & ((reach == 0) | (reach > WRONG_SCALE * span.max()))  # zero is the same on every scale

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "bounds": self.bounds, "activation": self.activation}


def runner_up(logits: Tensor) -> Tensor:
    """The class with the second highest logit."""
    return ops.take(ops.top_k(logits, 2)[1], 1, axis=1)


def likely_class(class_id: Tensor, candidate: Tensor, flagged: Tensor) -> Tensor:
    """The class that an image most likely had before an attack. One that is not flagged is taken at its word."""
    return ops.where(flagged, ops.cast(candidate, "int64"), class_id)
