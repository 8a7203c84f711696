"""Combines the detectors' scores so that none can vouch for an image."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_advdetect.backend.types import Tensor

TAIL = 0.1  # the share of clean images from which each detector's tail is estimated


@keras.saving.register_keras_serializable("keras_advdetect")
class Evidence(keras.Layer):
    """A weighted sum of surprises: for each score, about `-log` of the share of clean images that reach it.

    A surprise is never negative, so fooling one detector leaves what the others see. A detector that stands alone is
    not added, but takes over where it is higher: in a sum, the others' share of the threshold would be its handicap.
    """

    def build(self, input_shape: tuple[int, int]) -> None:
        self.start, self.scale, self.weight, self.alone = (
            self.add_weight(input_shape[1:], "zeros", trainable=False, name=name)
            for name in ("start", "scale", "weight", "alone")
        )

    def call(self, scores: Tensor) -> Tensor:
        """Each detector's part of the total."""
        parts = self.weight * ops.softplus((scores - self.start) / self.scale)
        together = ops.sum(parts * (1 - self.alone), 1, keepdims=True)
        return ops.where(self.alone > 0, ops.softplus(parts - together), parts)

    def fit(self, clean: np.ndarray, attacked: np.ndarray, detectors: Sequence[Any]) -> None:
        """Learn from `(N, detectors)` scores of images that no detector was fitted on."""
        start = np.quantile(clean, 1 - TAIL, 0)
        scale = np.maximum(np.maximum(clean - start, 0).mean(0) / TAIL, 1e-3 * clean.std(0) + 1e-6)
        clean, attacked = (np.logaddexp(0, (scores - start) / scale) for scores in (clean, attacked))
        alone, weight = np.array([detector.stands_alone for detector in detectors]), np.ones(len(detectors))
        if len(attacked) and not alone.all():
            least = [detector.least_weight for detector in detectors if not detector.stands_alone]
            weight[~alone] = _best_weights(clean[:, ~alone], attacked[:, ~alone], least)
            together = np.quantile(clean[:, ~alone] @ weight[~alone], 0.99)
            weight[alone] = together / np.quantile(clean[:, alone], 0.98, 0)  # it gets most of the false alarms
        self.build(clean.shape)
        self.set_weights([start, scale, weight, alone])


def _best_weights(clean: np.ndarray, attacked: np.ndarray, least: Sequence[float]) -> np.ndarray:
    """Coordinate search for the weights that catch most at false-alarm rates around 1%."""

    def caught(weights: np.ndarray) -> float:
        thresholds = np.quantile(clean @ weights, [0.97, 0.98, 0.99, 0.995])
        return float(np.mean(np.tanh(4 * ((attacked @ weights)[:, None] / thresholds - 1))))

    weights = np.ones(clean.shape[1])
    for index in list(range(len(weights))) * 3:
        # Never zero: the attacks to come are not these, and a detector may be the only one to see them.
        choices = [value for value in (0.1, 0.2, 0.35, 0.5, 0.7, 1.0) if value >= least[index]] or [least[index]]
        trials = [np.where(np.arange(len(weights)) == index, value, weights) for value in choices]
        weights = max(trials, key=caught)
    return weights
