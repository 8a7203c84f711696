"""Combines the detectors' scores so that none can vouch for an image."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any

TAIL = 0.1  # the share of clean images from which each detector's tail is estimated


@keras.saving.register_keras_serializable("keras_advdetect")
class Evidence(keras.Layer):
    """A weighted sum of surprises: for each score, about `-log` of the share of clean images that reach it.

    A surprise is never negative, so fooling one detector leaves what the others see.
    """

    def build(self, input_shape: tuple[int, int]) -> None:
        self.start, self.scale, self.weight = (
            self.add_weight(input_shape[1:], "ones", trainable=False, name=name)
            for name in ("start", "scale", "weight")
        )

    def call(self, scores: Tensor) -> Tensor:
        """Each detector's part of the sum."""
        return self.weight * ops.softplus((scores - self.start) / self.scale)

    def fit(self, clean: np.ndarray, attacked: np.ndarray, least: Sequence[float]) -> None:
        """Learn from `(N, detectors)` scores of images that no detector was fitted on."""
        self.build(clean.shape)
        start = np.quantile(clean, 1 - TAIL, 0)
        excess = np.maximum(clean - start, 0).mean(0) / TAIL
        self.set_weights([start, np.maximum(excess, 1e-3 * clean.std(0) + 1e-6), np.ones_like(start)])
        if len(attacked):
            self.weight.assign(_best_weights(np.asarray(self(clean)), np.asarray(self(attacked)), least))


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
