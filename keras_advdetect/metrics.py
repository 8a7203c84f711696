"""The figures by which a detector is judged."""

import math
from typing import NamedTuple

import numpy as np


class Rate(NamedTuple):
    """A share of `total` trials."""

    hits: int
    total: int

    @classmethod
    def of(cls, outcomes: np.ndarray) -> "Rate":
        return cls(int(np.sum(outcomes)), len(outcomes))

    @property
    def value(self) -> float:
        return self.hits / self.total if self.total else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which stays honest at 0% and 100%."""
        if not self.total:
            return 0.0, 1.0
        z2 = 1.959964**2
        spread = math.sqrt(z2 * (self.hits * (1 - self.value) + z2 / 4))
        low, high = ((self.hits + z2 / 2 + sign * spread) / (self.total + z2) for sign in (-1, 1))
        return max(min(low, self.value), 0.0), min(max(high, self.value), 1.0)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.1%} ({100 * low:.1f}-{100 * high:.1f}, n={self.total})" if self.total else "n=0"


def auroc(clean: np.ndarray, attacked: np.ndarray) -> float:
    """The chance that an attacked image scores above a clean one. Ties count half."""
    if not len(clean) or not len(attacked):
        return math.nan
    clean = np.sort(clean)
    below = np.searchsorted(clean, attacked, "left") + np.searchsorted(clean, attacked, "right")
    return float(below.mean() / (2 * len(clean)))
