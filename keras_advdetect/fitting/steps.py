"""The three steps of fitting, in a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect.attacks import Attack
from keras_advdetect.backend.cache import clear_cache
from keras_advdetect.classifier import Classifier
from keras_advdetect.detectors import Detector
from keras_advdetect.fitting.assembly import Detectors, choose, fit_guard
from keras_advdetect.fitting.examples import generate_examples
from keras_advdetect.fitting.split import split
from keras_advdetect.guard import GuardedModel
from keras_advdetect.progress import Verbose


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
    clear_cache(classifier.network)  # the compiled attacks hold several copies of the weights
    guard = fit_guard(classifier, examples, detectors=chosen, seed=seeds[2], verbose=verbose)
    if fpr is None:
        return guard.calibrate_by(chosen[0].own_threshold, held_out, None, verbose)
    return guard.calibrate(held_out, fpr, verbose=verbose)
