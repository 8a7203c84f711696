"""The figures by which a detector is judged."""

import math
from typing import NamedTuple

import numpy as np

Z_SQUARED = 1.959964**2  # for a two-sided 95% interval


def wilson(share: float, total: float) -> tuple[float, float]:
    """Wilson's 95% interval for a share of `total` trials. Unlike the normal one, it is right at 0% and 100%."""
    if not total:
        return 0.0, 1.0
    spread = math.sqrt(Z_SQUARED * (total * share * (1 - share) + Z_SQUARED / 4))
    low, high = ((total * share + Z_SQUARED / 2 + sign * spread) / (total + Z_SQUARED) for sign in (-1, 1))
    return max(min(low, share), 0.0), min(max(high, share), 1.0)


def trials_needed(share: float, limit: float) -> int | None:
    """The fewest trials at which `share` has its whole interval below `limit`, or None if no number will do."""
    return max(math.ceil(Z_SQUARED * limit * (1 - limit) / (limit - share) ** 2), 1) if share < limit else None


def effective_trials(shares: np.ndarray, trials: int) -> float:
    """How many independent trials the mean of per-image `shares` is worth, where `trials` went into those shares.

    Attacks on one image succeed or fail together, so it lies between the number of images and that of trials.
    """
    if not (count := len(shares)):
        return 0
    # One more image with a share of zero stands for rare bad images that a small sample has missed.
    variance = np.var(np.append(shares, 0), ddof=1) / count
    return float(np.clip(np.mean(shares) * (1 - np.mean(shares)) / (variance + 1e-12), count, trials))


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
        return wilson(self.value, self.total)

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


def logit_margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each label's logit is above the highest other one. It is negative where the classifier is wrong."""
    own = np.arange(logits.shape[1]) == labels[:, None]
    return logits[own] - np.where(own, -np.inf, logits).max(1)
