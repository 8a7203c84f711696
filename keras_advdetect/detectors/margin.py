"""The classifier's own doubt."""

import keras
import numpy as np
from keras import ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.detectors.base import Detector, Score, TrainingSet


class Margin(Detector):
    """Attacks that seek the smallest change stop just past the boundary, where few clean images lie."""

    name = "margin"
    needs_attacks = False

    def fit(self, training: TrainingSet, features: np.ndarray) -> Score:
        return lambda seen: -ops.take(Leads()(seen.logits), 0, axis=1)


@keras.saving.register_keras_serializable("keras_advdetect")
class Leads(keras.Layer):
    """The logarithm of the winner's lead, then its logit, and its lead over each of the next few."""

    def call(self, logits: Tensor) -> Tensor:
        top, _ = ops.top_k(logits, min(logits.shape[1], 6))
        leads = top[:, :1] - top[:, 1:]
        return ops.concatenate([ops.log(leads[:, :1] + 1e-3), top[:, :1], leads], 1)
