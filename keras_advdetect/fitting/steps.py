"""The three steps of fitting, in a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect import calibration, data
from keras_advdetect.attacks import Attack
from keras_advdetect.classifier import Classifier, Labelled, read
from keras_advdetect.classifier.reading import room
from keras_advdetect.detectors import Detector
from keras_advdetect.fitting.assembly import Detectors, choose, fit_guard
from keras_advdetect.fitting.examples import MAX_IMAGES, fitting_limit, generate_examples
from keras_advdetect.guard import GuardedModel
from keras_advdetect.progress import Verbose

MIN_IMAGES = 50  # to fit on
CALIBRATION_SHARE = 0.35
PLENTY = 40  # times the fewest calibration images: the rate then holds to about a sixth of itself


def fit_detectors(
    model: Any,
    ds: Any,
    *,
    validation_data: Any = None,
    fpr: float | None = 0.01,
    detectors: Detectors = None,
    attacks: Sequence[Attack] | None = None,
    taps: Sequence[str] | None = None,
    bounds: Any = None,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> GuardedModel:
    """Guard a Keras image classifier. `model` is not changed.

    Args:
        model: A trained classifier, or a `Classifier`.
        ds: Clean images as the model takes them, with labels if there are any.
        validation_data: Clean images to set the threshold on. By default, a part of `ds` is kept for that.
        fpr: The share of clean images that may be flagged. None keeps a paper's own rule.
        detectors: None for the default guard, `"fast"`, `"hardened"`, or a list of detectors.
        attacks: The attacks to fit on. By default a mix, with budgets that suit the model.
        taps: Names of the layers to watch. By default, the ends of the last four stages.
        bounds: The pixel range `(low, high)`. By default the images tell.
        seed: Repeats the result.
        verbose: Whether to show progress.
    """
    chosen = choose(detectors)
    if fpr is None and (len(chosen) > 1 or type(chosen[0]).own_threshold is Detector.own_threshold):
        raise ValueError("fpr=None needs a method with a rule of its own: [Observers()] or [Reconstruction()] alone.")
    attacks = [attacks] if isinstance(attacks, Attack) else attacks
    if not all(isinstance(attack, Attack) for attack in attacks or ()):
        raise TypeError(f"`attacks` must hold attacks, such as `kad.attacks.PGD()`. Received: {attacks!r}")
    if not any(detector.needs_attacks for detector in chosen):
        attacks = attacks or []
    seeds = np.random.default_rng(seed).integers(2**30, size=3).tolist()
    classifier = Classifier(model, bounds=bounds, taps=taps)
    fitting, held_out = split(classifier, ds, validation_data, fpr, seeds[0], verbose)

    examples = generate_examples(classifier, fitting, attacks=attacks, seed=seeds[1], verbose=verbose)
    classifier.forget()
    guard = fit_guard(classifier, examples, detectors=chosen, seed=seeds[2], verbose=verbose)
    if fpr is None:
        return guard.calibrate_by(chosen[0].own_threshold, held_out, None, verbose)
    return guard.calibrate(held_out, fpr, verbose=verbose)


def split(
    classifier: Classifier, ds: Any, validation_data: Any, fpr: float | None, seed: int, verbose: Verbose
) -> tuple[Labelled, Labelled]:
    """The images to fit on and those to calibrate on. None is in both."""
    rate = 0.05 if fpr is None else fpr
    needed = calibration.images_needed(rate)
    wanted = max(PLENTY * needed, 4_000)

    def first(clean: Labelled, count: int) -> Labelled:
        return clean[np.arange(min(count, len(clean)))]  # a copy, which frees the rest

    def most_held_out(like: Labelled) -> int:
        return max(room(like.pixels.shape) // 2, needed)  # they wait in memory while the detectors learn

    if validation_data is None:
        clean = read(classifier, ds, MAX_IMAGES + wanted, seed, needed=needed + MIN_IMAGES, verbose=verbose)
        check_count(len(clean), rate)
        count = max(round(CALIBRATION_SHARE * len(clean)), needed, len(clean) - fitting_limit(clean.images[0].size))
        return first(clean[count:], len(clean)), first(clean, min(count, most_held_out(clean)))
    fitting = read(classifier, ds, MAX_IMAGES, seed, verbose=verbose)
    fitting = first(fitting, fitting_limit(fitting.images[0].size))
    alike: dict[str, Any] = {"pixels": fitting.pixels, "class_names": fitting.class_names}
    held_out = read(classifier, validation_data, wanted, seed, needed=needed, split="test", verbose=verbose, **alike)
    held_out = first(held_out.without(data.fingerprints(fitting.images)), most_held_out(fitting))
    if len(held_out) < needed or len(fitting) < MIN_IMAGES:
        raise ValueError(
            f"Too few images: fpr={fpr} needs {MIN_IMAGES} distinct images in `ds`, and {needed} others in "
            f"`validation_data`. Received: {len(fitting)} and {len(held_out)}"
        )
    return fitting, held_out


def check_count(count: int, fpr: float) -> int:
    """Refuse too few images to fit and calibrate on, and return how many calibration needs."""
    needed = calibration.images_needed(fpr)
    if count < needed + MIN_IMAGES:
        raise ValueError(
            f"Too few images: fpr={fpr} needs at least {needed + MIN_IMAGES} distinct ones, {needed} to calibrate on "
            f"and {MIN_IMAGES} to fit on. Received: {count}"
        )
    return needed
