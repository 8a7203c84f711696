"""Thresholds that hold their false-alarm rate on new images."""

import math
from fractions import Fraction

import numpy as np

DEFAULT_FPR = 0.01
# These were chosen on the scores of guards for digits and CIFAR-10, with 99 to 1,000 images. They leave the
# false-alarm rate on clean images as it is, and keep the detection of PGD with up to a tenth of the images attacked.
TAIL = 0.3  # the share of the scores to which an exponential tail is fitted
OUTLIER_FACTOR = 3.0  # how many times further out than that tail's own threshold an outlier lies
STANDARD_ERRORS = 5  # added to the tail's scale, since a few scores tell little about it
CAPPED = 0.25  # the top share of the tail whose scores are capped in the fit, so that weak attacks cannot stretch it
MIN_FENCE = 1.0  # in nats. Below it the fused score is squashed towards zero, and has no exponential tail.


def images_needed(fpr: float) -> int:
    """The fewest clean images from which a threshold for this false-alarm rate can be set."""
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


def outlier_fence(scores: np.ndarray, fpr: float) -> float:
    """The fused score beyond which an image is no clean one, judging by the others.

    The score is a sum of -log p values, so its clean tail is close to exponential. The search fits that tail to the
    lower half, takes in every score within the fence that follows, and fits again until no more come in. So the
    outliers never take part in the fit, and a tail that is merely heavy is taken in step by step.
    """
    ordered = np.sort(scores)
    fence, count = max(float(ordered[(len(ordered) - 1) // 2]), MIN_FENCE), 0
    while math.isfinite(fence) and (within := int(np.searchsorted(ordered, fence, "right"))) > count:
        count, size = within, math.ceil(TAIL * within)
        start = ordered[max(count - size - 1, 0)]
        excess = ordered[count - size : count] - start
        scale = np.mean(np.minimum(excess, np.quantile(excess, 1 - CAPPED))) / (1 - CAPPED)
        scale *= 1 + STANDARD_ERRORS / math.sqrt(size)
        fence = max(fence, float(start + OUTLIER_FACTOR * scale * math.log(TAIL / min(fpr, DEFAULT_FPR))))
    return fence


def can_absorb(outliers: np.ndarray, count: int, fence: float, fpr: float) -> bool:
    """Whether the scores beyond the fence, out of `count`, may stay in as those of clean images.

    They may if they take at most half of the false alarms allowed, and so hardly move the threshold. One or two that
    are rare and within twice the fence may too, since any large set of clean images has a few odd ones.
    """
    odd_ones = len(outliers) <= min(2, count // 200) and bool(np.all(outliers < 2 * fence))
    return odd_ones or len(outliers) <= math.floor((count + 1) * _exact(fpr)) // 2


def _exact(rate: float) -> Fraction:
    return Fraction(float(rate)).limit_denominator(10**9)  # in floats, a whole rank can round up to the next
