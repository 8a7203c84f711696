"""Score fusion: combines the detectors' scores so that none of them can vouch for an image."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_advdetect.backend.types import Tensor

TAIL = 0.1  # the share of harmless images from which each detector's tail is estimated
RATES = (0.03, 0.02, 0.01, 0.005)  # the false-alarm rates at which detection is compared
STANDALONE_RATES = (0.02, 0.005, 0.001)  # the false alarms that a standalone detector may get, beside the others' 1%


class Member(NamedTuple):
    """How a detector takes part: its weight, and whether it raises the flag without help from the others."""

    weight: float = 1.0
    stands_alone: bool = False


@keras.saving.register_keras_serializable("keras_advdetect")
class ScoreFusion(keras.Layer):
    """Fisher's method with weights: the sum of -log p, where p is the share of harmless images that reach a score.

    The weights are fixed, since fitting them on a few hundred held-out images made guards worse and less alike.
    No term is negative, so fooling one detector cannot hide what another sees. A detector that stands alone is not
    added, but takes over where it is higher. In a sum, it would have to reach the others' part of the threshold too.
    """

    def build(self, input_shape: tuple[int, int]) -> None:
        self.start, self.scale, self.weight, self.alone = (
            self.add_weight(input_shape[1:], "zeros", trainable=False, name=name)
            for name in ("start", "scale", "weight", "alone")
        )

    def call(self, scores: Tensor) -> Tensor:
        """Each detector's part of the total, from `(N, detectors)` scores."""
        parts = self.weight * ops.softplus((scores - self.start) / self.scale)
        together = ops.sum(parts * (1 - self.alone), 1, keepdims=True)
        return ops.where(self.alone > 0, ops.softplus(parts - together), parts)

    def fit(self, harmless: np.ndarray, attacked: np.ndarray, members: Sequence[Member]) -> None:
        """Learn from the `(N, detectors)` scores of images that no detector was fitted on."""
        # Each tail is taken to be exponential, which gives a p beyond the highest harmless score too.
        start = np.quantile(harmless, 1 - TAIL, 0)
        scale = np.maximum(np.maximum(harmless - start, 0).mean(0) / TAIL, 1e-3 * harmless.std(0) + 1e-6)
        harmless, attacked = (np.logaddexp(0, (scores - start) / scale) for scores in (harmless, attacked))
        weight, alone = np.array([each.weight for each in members]), np.array([each.stands_alone for each in members])
        if len(attacked) and not alone.all():
            sums = harmless[:, ~alone] @ weight[~alone], attacked[:, ~alone] @ weight[~alone]
            for index in np.flatnonzero(alone):
                weight[index] = _standalone_weight(harmless[:, index], attacked[:, index], *sums)
        self.build(harmless.shape)
        self.set_weights([start, scale, weight, alone])


def _detected(harmless: np.ndarray, attacked: np.ndarray) -> float:
    """The share of attacks detected at false-alarm rates around 1%, smoothed so that no single image decides."""
    thresholds = np.quantile(harmless, 1 - np.array(RATES))
    return float(np.mean(0.5 + 0.5 * np.tanh(4 * (attacked[:, None] / thresholds - 1))))


def _standalone_weight(
    harmless: np.ndarray, attacked: np.ndarray, harmless_sum: np.ndarray, attacked_sum: np.ndarray
) -> float:
    """The largest weight that costs no detection. One that would only use up the false alarms gets none."""
    without = _detected(harmless_sum, attacked_sum)
    for rate in STANDALONE_RATES:
        weight = np.quantile(harmless_sum, 0.99) / np.log(TAIL / rate + 1)
        totals = np.maximum(harmless_sum, weight * harmless), np.maximum(attacked_sum, weight * attacked)
        if _detected(*totals) >= without - 0.005 and _detected(harmless, attacked) > 0.5:
            return float(weight)
    return 0.0
