"""The classifier's own doubt."""

from typing import Any

import keras
from keras import layers, ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.detectors.base import Detector, Score


class Margin(Detector):
    """Flags images whose two highest logits are almost equal. It takes no arguments, and learns nothing.

    Attacks that seek the smallest change, such as DeepFool, stop just past the decision boundary, where few clean
    images lie. An attacker who asks for more confidence avoids it.

    Example:
        >>> guard = kad.fit_detectors(model, ds, detectors=[Margin(), PixelHead()])
    """

    name = "margin"
    needs_attacks = False
    weight = 0.08

    def fit(self, training: TrainingSet, features: Any) -> Score:
        return lambda seen: layers.Rescaling(-1)(LogMargin()(seen.logits))


@keras.saving.register_keras_serializable("keras_advdetect")
class LogitMargins(keras.Layer):
    """The logarithm of the top logit's margin, then that logit, and its margin over each of the next five."""

    def call(self, logits: Tensor) -> Tensor:
        top, _ = ops.top_k(logits, min(logits.shape[1], 6))
        margins = top[:, :1] - top[:, 1:]
        return ops.concatenate([ops.log(margins[:, :1] + 1e-3), top[:, :1], margins], 1)


@keras.saving.register_keras_serializable("keras_advdetect")
class LogMargin(LogitMargins):
    """The logarithm of the top logit's margin alone."""

    def call(self, logits: Tensor) -> Tensor:
        return super().call(logits)[:, :1]
