"""Measures a guard on clean, corrupted and attacked images."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect.attacks import Attack, RayS
from keras_advdetect.attacks.adaptive import OnGuard
from keras_advdetect.data import ImageSet, corruptions
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.evaluation import checks, figures, oblivious, page, querying, transfer, white_box
from keras_advdetect.evaluation.effort import effort_for
from keras_advdetect.evaluation.figures import Figures
from keras_advdetect.evaluation.gates import Limits
from keras_advdetect.evaluation.provenance import provenance
from keras_advdetect.evaluation.report import Report
from keras_advdetect.evaluation.trials import AttackFunction, Budget, Runner, Threat, Trial, budget_of
from keras_advdetect.guard import GuardedModel
from keras_advdetect.loading import read
from keras_advdetect.metrics import Rate
from keras_advdetect.progress import Verbose, progress

MAX_CLEAN = 50_000
MAX_GUIDES = 500  # clean images with the lowest scores, for feature matching to imitate
BUDGET_SHARES = (0.25, 0.5, 1)  # of the guard's own budget


def evaluate(
    guard: GuardedModel,
    ds: Any,
    *,
    attacks: Sequence[Attack | AttackFunction] | None = None,
    epsilon: float | Sequence[float] | None = None,
    attacked: Any = None,
    adaptive: bool = True,
    max_images: int | None = None,
    max_false_alarms: float | None = None,
    max_undetected: float | None = None,
    min_detection: float | None = None,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> Report:
    """Attack a guard as four kinds of attacker would, and report what gets through.

    The attackers have only queries; the classifier's weights; those and a guard of their own; and the guard's
    gradients. The protocol follows Carlini et al., 2019, "On Evaluating Adversarial Robustness".

    Args:
        guard: A calibrated guard.
        ds: Clean labelled images, in any form that `fit_detectors` takes. Those that the guard was fitted or
            calibrated on are left out, with their near copies, and the report says how many.
        attacks: Replaces the standard attacks on the classifier. Each is one of `kad.attacks`, or a function
            `(images, labels) -> images` on NumPy arrays in the model's own range. If a function attacks the guard
            itself, set its attribute `threat_model` to `"guard"`.
        epsilon: One or more L∞ budgets, as fractions of the pixel range. By default those of `attacks`, or else a
            quarter, a half and all of `guard.card.budget`.
        attacked: Images that were attacked elsewhere, labelled with their true classes, in the same forms as `ds`.
        adaptive: Whether to run the attackers who know that the guard is there: all but the second.
        max_images: How many images are attacked. By default 200, or 32 if they are over about 90 pixels a side.
        max_false_alarms: A limit on the share of clean images that are flagged, from 0 to 1.
        max_undetected: A limit on the share of images that some attack gets past the guard.
        min_detection: A lower limit on the share of successful attacks on the classifier that are flagged.
        seed: Repeats the result. Without one, a seed is drawn and recorded in the report.
        verbose: Whether to show progress.

    Returns:
        A `Report`. Its `passed` is true only if the sample shows that every limit holds.

    Raises:
        TypeError: If `guard` is not a guard.
        ValueError: If an argument is invalid, or no new image is left that the classifier has right.

    Example:
        >>> report = kad.evaluate(guard, "test_pictures/", max_false_alarms=0.02)
        >>> report.save("report.html")
    """
    limits = Limits(max_false_alarms, max_undetected, min_detection)
    attacks = [attacks] if callable(attacks) else None if attacks is None else list(attacks)
    _check_arguments(guard, attacks, max_images, limits)
    budgets, effort = _budgets(guard, attacks, epsilon), effort_for(guard.card.pixels.shape)
    seed = int(np.random.default_rng().integers(2**30) if seed is None else seed)
    rng, card = np.random.default_rng(seed), guard.card

    external = [] if attacked is None else [_external_trial(guard, attacked, verbose)]
    clean = guard.read(ds, MAX_CLEAN, int(rng.integers(2**30)), verbose=verbose)
    with progress("Clean images", len(clean), verbose) as advance:
        outputs = guard.inspect(clean.images, advance)
    right = np.flatnonzero(outputs["class_id"] == clean.labels)
    if not len(right):
        raise ValueError("The classifier has none of these images right, so there is nothing to attack.")
    corrupted = _false_alarms_under_corruptions(guard, clean[: effort.corrupted_images], rng, verbose)
    rows = right[: max_images or effort.images]
    runner = Runner(guard, clean[rows], outputs["logits"][rows], rng, verbose, effort, notes=_notes(guard, clean))

    if attacks is None:
        oblivious.run_suite(runner, [radius for _, radius in budgets])
    for attack in attacks or ():
        _run_given(runner, attack)
    found = checks.larger_budgets_do_no_worse(runner)
    if adaptive:
        guides = clean[right[np.argsort(outputs["score"][right])[:MAX_GUIDES]]]
        found += _run_adaptive(runner, budgets, clean[rows[-1] + 1 :], guides)

    trials = [*runner.trials, *external]
    results = {
        "provenance": provenance(guard, ds, clean, len(rows), seed),
        "guard": {"detectors": list(card.detectors), "fitted_on": list(card.attacks), "fpr": card.fpr},
        "clean": figures.clean_figures(card, clean.labels, outputs),
        "ordinary_changes": corrupted,
        "attacks": {trial.name: figures.attack_figures(card, trial, outputs) for trial in trials},
        "worst_case": figures.worst_cases(runner, budgets if adaptive else []),
        "detection": figures.at_threshold(runner, 0.0),
        "tradeoff": figures.tradeoff(runner, outputs["score"]),
        "checks": [check._asdict() for check in found],
        "notes": runner.notes,
    }
    return Report(results, limits, page.Evidence.of(runner, clean, outputs))


def _check_arguments(guard: Any, attacks: Sequence[Any] | None, max_images: int | None, limits: Limits) -> None:
    if not isinstance(guard, GuardedModel):
        raise TypeError(f"Expected a guard from `fit_detectors`. Received: {type(guard).__name__}")
    if not all(callable(attack) and not isinstance(attack, type) for attack in attacks or ()):
        raise ValueError(f"Expected a list of attacks, such as `kad.attacks.PGD()`, or functions. Received: {attacks}")
    if max_images is not None and max_images < 1:
        raise ValueError(f"Expected `max_images` above zero. Received: {max_images}")
    for name in ("max_false_alarms", "max_undetected"):
        if (limit := getattr(limits, name)) is not None and not 0 <= limit <= 1:
            raise ValueError(f"`{name}` must be a share from 0 to 1, such as 0.01. Received: {limit}")


def _budgets(guard: GuardedModel, attacks: Sequence[Any] | None, epsilon: Any) -> list[Budget]:
    """The budgets of the standard and the adaptive attacks, in rising order."""
    if epsilon is None:
        given = sorted(set(filter(None, map(budget_of, attacks or ()))))
        return given or [(math.inf, share * guard.card.budget) for share in BUDGET_SHARES]
    radii = np.ravel(epsilon).tolist()
    if not radii or not all(isinstance(radius, numbers.Real) and 0 < float(radius) <= 1 for radius in radii):
        raise ValueError(f"`epsilon` is a fraction of the pixel range, such as 8 / 255. Received: {epsilon}")
    return [(math.inf, radius) for radius in sorted(set(radii))]


def _notes(guard: GuardedModel, clean: ImageSet) -> list[str]:
    notes = []
    if left_out := sum(clean.left_out):
        notes.append(f"Left out {left_out:,} images, as copies or near copies: {clean.left_out}.")
    if guard.card.calibration_images and not guard.card.calibrated_on:
        notes.append(
            "This guard does not record its calibration images. If they are among these, its false alarms say little."
        )
    if not clean.labelled:
        notes.append("The images have no labels, so the classifier's own answers count as right.")
    return notes


def _run_given(runner: Runner, attack: Attack | AttackFunction) -> None:
    if not isinstance(attack, Attack):
        runner.run_function(attack)
        return
    threat: Threat = "guard" if isinstance(attack, OnGuard) else "queries" if isinstance(attack, RayS) else "classifier"
    runner.run(threat, attack, runner.all_rows, "targeted" if attack.targeted else "")


def _run_adaptive(runner: Runner, budgets: list[Budget], spare: ImageSet, guides: ImageSet) -> list[checks.Check]:
    norm, radius = largest = budgets[-1]
    if norm == math.inf:
        querying.run_queries(runner, radius)
    else:
        runner.notes.append("The attacker with only queries was not tried, because RayS needs an L∞ budget.")
    transfer.run_transfer_and_retries(runner, largest, spare)
    white_box.run_white_box(runner, budgets, guides)
    return checks.on_the_guard(runner, largest)


def _external_trial(guard: GuardedModel, attacked: Any, verbose: Verbose) -> Trial:
    known: dict[str, Any] = {"spec": guard.card.pixels, "class_names": guard.card.class_names}
    given = read(guard.classifier, attacked, MAX_CLEAN, split="test", check_labels=False, verbose=verbose, **known)
    if not given.labelled:
        raise ValueError("Pictures attacked elsewhere need their true classes, such as one sub-folder for each.")
    with progress("Pictures attacked elsewhere", len(given), verbose) as advance:
        outputs = guard.inspect(given.images, advance)
    return Trial("Attacked elsewhere", None, "external", None, np.arange(len(given)), given.labels, outputs, outputs)


def _false_alarms_under_corruptions(
    guard: GuardedModel, clean: ImageSet, rng: np.random.Generator, verbose: Verbose
) -> Figures:
    unit, found = clean.spec.to_unit(clean.images), {}
    with progress("Ordinary changes", len(corruptions.CORRUPTIONS) * len(clean), verbose) as advance:
        for name, corruption in corruptions.CORRUPTIONS.items():
            images = clean.spec.from_unit(to_8_bits(corruptions.apply(corruption, unit, rng)))
            flagged = Rate.of(guard.inspect(images, advance)["is_adversarial"])
            found[name] = {
                **figures.rate("false_alarm_rate", flagged),
                "seen_in_fitting": name not in corruptions.HELD_OUT,
            }
    return found
