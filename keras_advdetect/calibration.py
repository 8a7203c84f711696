"""Thresholds that hold their false-alarm rate on new images."""

import math
from fractions import Fraction

import numpy as np


def images_needed(fpr: float) -> int:
    """The fewest clean images that can vouch for a false-alarm rate."""
    if not 0 < fpr < 1:
        raise ValueError(f"`fpr` must be a rate between 0 and 1, such as 0.01. Received: fpr={fpr}")
    return math.ceil(1 / _exact(fpr)) - 1


def threshold(clean_scores: np.ndarray, fpr: float) -> float:
    """The score that a new clean image exceeds with probability at most `fpr`: the conformal rank."""
    count, needed = len(clean_scores), images_needed(fpr)
    if count < needed:
        raise ValueError(
            f"Too few images: fpr={fpr} needs at least {needed} clean images to calibrate on. Received: {count}"
        )
    return float(np.sort(clean_scores)[math.ceil((count + 1) * (1 - _exact(fpr))) - 1])


def _exact(rate: float) -> Fraction:
    return Fraction(float(rate)).limit_denominator(10**9)  # in floats, a whole rank can round up to the next
