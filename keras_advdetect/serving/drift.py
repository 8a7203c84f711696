"""Tells when the traffic no longer scores as the calibration images did."""

import math
from collections.abc import Mapping

import numpy as np
import scipy

from keras_advdetect.data.traffic import LEVELS
from keras_advdetect.guard import Card

WINDOW = 1000  # images
FALSE_ALARMS = 0.001  # the chance that a window of independent clean images raises any alarm
FLAGS = "is_adversarial"


class Drift:
    """Compares each window of the guard's outputs with those on its calibration images.

    Scores get a two-sample Kolmogorov-Smirnov test, and the share of flags a beta-binomial test. Both allow for the
    calibration images being a finite sample too.

    Attributes:
        limits: For each watched output, the largest statistic that raises no alarm.
        statistics: Those of the last full window. They are zero until there is one.
    """

    def __init__(self, card: Card, outputs: set[str]) -> None:
        # A classifier scores its own training images unlike any traffic, so those are no reference.
        quantiles = card.traffic.quantiles if card.traffic and not card.memorised else {}
        self._quantiles = {name: np.array(values) for name, values in quantiles.items() if name in outputs}
        chance, count = FALSE_ALARMS / (len(self._quantiles) + 1), card.calibration_images
        distance = math.sqrt(math.log(2 / chance) / 2 * (1 / count + 1 / WINDOW)) + 1 / count
        self.limits = dict.fromkeys(self._quantiles, distance)
        if card.fpr is not None:
            # The true rate of a threshold that `above` of `count` clean scores reach has a beta distribution.
            above = max(math.floor((count + 1) * card.fpr + 1e-9), 1)
            self.limits[FLAGS] = float(scipy.stats.betabinom.isf(chance, WINDOW, above, count + 1 - above)) / WINDOW
        self.statistics = dict.fromkeys(self.limits, 0.0)
        self._pending = {name: np.zeros(0) for name in self.limits}

    def observe(self, outputs: Mapping[str, np.ndarray]) -> None:
        for name, pending in self._pending.items():
            values = np.concatenate([pending, outputs[name]])
            while len(values) >= WINDOW:
                self.statistics[name], values = self._statistic(name, values[:WINDOW]), values[WINDOW:]
            self._pending[name] = values

    def _statistic(self, name: str, window: np.ndarray) -> float:
        if name == FLAGS:
            return float(window.mean())
        # Many images may share one score, give or take rounding. They may count on either side of a quantile.
        quantiles = self._quantiles[name]
        rounding = 1e-4 * (1 + np.abs(quantiles))
        below, up_to = np.searchsorted(np.sort(window), [quantiles - rounding, quantiles + rounding]) / WINDOW
        return float(max((below - LEVELS).max(), (LEVELS - up_to).max(), 0))
