"""A guard as a plain classifier with one more class, which is the form that attack libraries take."""

from typing import Any

import keras
from keras import ops

from keras_advdetect.backend.types import Tensor

MAX_LOGIT = 1e30
MIN_WIN = 1e-6  # of the top logit's size: a smaller lead would be lost in float32, and a tie goes to the other class


def as_classifier(guard: Any) -> keras.Model:
    """A model of the guard's own layers that gives the classifier's logits, and a last one for "flagged"."""
    outputs = guard.all_outputs
    logits = RejectLogit(name="reject_logit", dtype="float32")(outputs["logits"], outputs["score"])
    return keras.Model(guard.input, logits, name="guard_as_classifier")


@keras.saving.register_keras_serializable("keras_advdetect")
class RejectLogit(keras.Layer):
    """Appends a logit that leads the others by the guard's score (after Carlini and Wagner, 2017)."""

    def call(self, logits: Tensor, score: Tensor) -> Tensor:
        logits = ops.clip(ops.where(ops.isnan(logits), 0.0, logits), -MAX_LOGIT, MAX_LOGIT)
        top = ops.max(logits, 1)
        lead = ops.where(score > 0, ops.maximum(score, MIN_WIN * (1 + ops.abs(top))), score)
        return ops.concatenate([logits, (top + lead)[:, None]], 1)
