"""Sets a guard's threshold from clean images."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_advdetect import calibration
from keras_advdetect.data import ImageSet
from keras_advdetect.data.duplicates import perceptual_hashes
from keras_advdetect.data.traffic import CleanTraffic
from keras_advdetect.guard.decision import CERTAIN
from keras_advdetect.loading import memorization, read
from keras_advdetect.progress import Verbose, progress

if TYPE_CHECKING:
    from keras_advdetect.guard.model import GuardedModel

Rule = Callable[[np.ndarray], float]  # from the clean images' scores to a threshold

MAX_IMAGES = 20_000  # at fpr=0.01, the rate then scatters by 7% of itself
MIN_ALARMS = 20  # a lower rate reads more images, so that this many lie above the threshold
MAX_OUTLIERS = 0.2  # a larger share is more likely another kind of picture than a few attacks, so it is refused
MIN_DETECTION_KEPT = 0.25  # of what a calibrated guard detects. Images that would leave less are refused
KEEP_ADVICE = "If they are clean, calibrate with `keep_outliers=True` (`--keep-outliers`)."
LIKE_ATTACKS = 0.25  # an outlier scores above this share of the attacks that were held out in fitting
ROUNDING = 1e-5  # the last bits of a score differ between batches and exports


def read_unseen(
    guard: GuardedModel,
    ds: Any,
    limit: int,
    seed: int = 0,
    *,
    needed: int = 1,
    calibrating: bool = False,
    verbose: Verbose = False,
) -> ImageSet:
    """Up to `limit` distinct images of `ds`, read as in fitting, without near copies of those the guard has used.

    The calibration images count as used, unless the guard is `calibrating` anew.
    """
    card = guard.card
    calibrated_on = () if calibrating else card.calibrated_on
    clean = read(
        guard.classifier,
        ds,
        limit + len(card.fitted_on) + len(calibrated_on),
        seed,
        needed=needed,
        split="test",
        spec=card.pixels,
        class_names=card.class_names,
        verbose=verbose,
    ).distinct(card.fitted_on, calibrated_on)
    if not len(clean):
        raise ValueError(
            f"The guard has already seen every one of these images, or near copies of them ({clean.left_out}). "
            "Give it new images."
        )
    return clean[:limit]


def calibrate(guard: GuardedModel, ds: Any, fpr: float | None, keep_outliers: bool, verbose: Verbose) -> None:
    """Set the threshold on the images of `ds` that the detectors did not learn from."""
    if fpr is None:
        fpr = guard.card.fpr or calibration.DEFAULT_FPR
    needed = calibration.images_needed(fpr)
    limit = max(MAX_IMAGES, MIN_ALARMS * needed)
    clean = read_unseen(guard, ds, limit, needed=needed, calibrating=True, verbose=verbose)
    if len(clean) < needed:
        raise ValueError(
            f"Too few images: fpr={fpr} needs at least {needed} distinct clean images to calibrate on. "
            f"Received: {len(clean)} (left out as copies or near copies: {clean.left_out})"
        )
    calibrate_on(guard, clean, fpr, keep_outliers=keep_outliers, verbose=verbose)


def calibrate_on(
    guard: GuardedModel,
    clean: ImageSet,
    fpr: float | None,
    rule: Rule | None = None,
    *,
    keep_outliers: bool = False,
    verbose: Verbose = False,
) -> np.ndarray:
    """Set the threshold on images that are known to be distinct and unseen: for `fpr`, or else by a paper's `rule`.

    Returns:
        The classifier's answer for each image.
    """
    found = _inspect(guard, clean, verbose)
    # An image that the guard cannot judge is flagged at any threshold.
    scores, fence = np.where(found["score"] < CERTAIN, found["detector_scores"].sum(1), np.inf), math.inf
    if fpr is not None and len(guard.card.detectors) > 1 and not keep_outliers:  # a lone score has no known tail
        fence = calibration.outlier_fence(scores, fpr)
        # A clean tail can be heavier than the fit expects, so an outlier must also score as high as real attacks do.
        if len(attacks := _attack_scores(guard)):
            fence = max(fence, float(np.quantile(attacks, LIKE_ATTACKS)))
    kept = _without_outliers(scores, fence, fpr)
    usable, scores = (clean, scores) if kept.all() else (clean[kept], scores[kept])
    if not keep_outliers:
        _check_detection_survives(guard, scores)
    memorised = fpr is not None and memorization.memorised(guard.classifier, usable, found["logits"][kept])
    samples = [scores, _warped_scores(guard, usable, verbose)] if memorised else [scores]
    if fpr is None:
        assert rule is not None
        threshold = rule(scores)
    elif len(scores) >= calibration.images_needed(fpr):
        threshold = max(calibration.threshold(sample, fpr) for sample in samples)
    else:  # too few are left for the conformal rank, and the fence lies above all of them
        threshold = fence
    if not math.isfinite(threshold):
        raise ValueError(f"Too few images: the guard can judge only {len(scores)} of these, which sets no threshold.")
    answers = {name: values[kept] for name, values in found.items()}
    answers |= {"score": np.minimum(scores - threshold, CERTAIN), "is_adversarial": scores > threshold}
    guard.set_threshold(threshold + ROUNDING * abs(threshold))
    guard.card = dataclasses.replace(
        guard.card,
        fpr=fpr,
        calibration_images=len(usable),
        outliers=len(clean) - len(usable),
        memorised=memorised,
        traffic=CleanTraffic.measure(guard.card.pixels, usable.images, answers),
        calibrated_on=tuple(perceptual_hashes(clean.images).tolist()),
    )
    return found["class_id"]


def _inspect(guard: GuardedModel, clean: ImageSet, verbose: Verbose) -> dict[str, np.ndarray]:
    uncalibrated = not guard.card.calibration_images
    if uncalibrated:  # such a guard scores every image as one that it cannot judge
        guard.set_threshold(0.0)
    try:
        with progress("Calibrating", len(clean), verbose) as advance:
            return guard.inspect(clean.images, advance)
    finally:
        if uncalibrated:
            guard.set_threshold(-CERTAIN)


def _warped_scores(guard: GuardedModel, clean: ImageSet, verbose: Verbose) -> np.ndarray:
    rng = np.random.default_rng(0)
    with progress("Calibrating on warped copies", len(clean), verbose) as advance:
        parts = [guard.inspect(memorization.warped(part, rng))["detector_scores"] for part in clean.parts(advance)]
    return np.concatenate(parts).sum(1)


def _without_outliers(scores: np.ndarray, fence: float, fpr: float | None) -> np.ndarray:
    """Which images to calibrate on. A few outliers stay in, so that on clean data the conformal rank is exact."""
    kept = np.isfinite(scores) & (scores <= fence)
    count = int(np.sum(~kept))
    if not count or (fpr is not None and calibration.can_absorb(scores[~kept], len(scores), fence, fpr)):
        return np.ones_like(kept)
    found, advice = f"{count} of the {len(scores)} calibration images score far above the rest", KEEP_ADVICE
    if unjudged := int(np.sum(np.isinf(scores))):
        found += f", and the guard cannot judge {unjudged} of those"
        advice = f"Check that they are in the guard's pixel range. {advice if unjudged < count else ''}".strip()
    else:
        found += ", as attacked images do"
    if count > MAX_OUTLIERS * len(scores):
        raise ValueError(f"{found}. That is too many to leave out, so the threshold was not moved. {advice}")
    warnings.warn(f"{found}. They were left out, and such images will be flagged. {advice}", stacklevel=5)
    return kept


def _attack_scores(guard: GuardedModel) -> np.ndarray:
    return np.array([score for _, each in guard.card.attack_scores for score in each])


def _check_detection_survives(guard: GuardedModel, scores: np.ndarray) -> None:
    """Where attacks are too many to stand out from the rest, the attacks held out in fitting still show the harm."""
    card, attacks = guard.card, _attack_scores(guard)
    if not card.fpr or not len(attacks) or not len(scores):
        return
    moved = np.quantile(np.minimum(scores, CERTAIN), 1 - card.fpr)  # at the old rate, so that only the images differ
    before, after = np.mean(attacks > guard.threshold), np.mean(attacks > moved)
    if after < MIN_DETECTION_KEPT * before:
        raise ValueError(
            f"Too many of these images score like attacks: the guard's detection would fall from {before:.0%} to "
            f"{after:.0%}, so the threshold was not moved. {KEEP_ADVICE}"
        )
