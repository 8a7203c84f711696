"""Measures a guard on clean, changed and attacked images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect.attacks import Attack
from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.data import ImageSet, corruptions
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.evaluation import checks, threats
from keras_advdetect.evaluation.report import Report
from keras_advdetect.evaluation.trials import Runner, budget_of
from keras_advdetect.guard import GuardedModel
from keras_advdetect.metrics import Rate
from keras_advdetect.progress import Verbose, progress

MAX_CLEAN = 50_000


def evaluate(
    guard: GuardedModel,
    ds: Any,
    *,
    attacks: Sequence[Attack] | None = None,
    adaptive: bool = True,
    max_images: int = 200,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> Report:
    """Report what `guard` stops and what it does not.

    Args:
        ds: Clean labelled images that neither fitting nor calibration has seen.
        attacks: Replaces the standard attacks on the classifier. The attacks on the guard take their budgets.
        adaptive: Whether to run the attackers who can query the guard, or have its gradients.
        max_images: How many images are attacked. The clean figures use all of `ds`.
        seed: Repeats the result.
        verbose: Whether to show progress.
    """
    if not isinstance(guard, GuardedModel):
        raise TypeError(f"Expected a guard from `fit_detectors`. Received: {type(guard).__name__}")
    attacks = [attacks] if isinstance(attacks, Attack) else attacks
    if max_images < 1 or not all(isinstance(attack, Attack) for attack in attacks or ()):
        raise ValueError(f"Expected `max_images` above zero, and a list of attacks. Received: {max_images}, {attacks}")
    rng = np.random.default_rng(seed)
    clean = guard.read(ds, MAX_CLEAN, int(rng.integers(2**30)), verbose=verbose)
    with progress("Clean images", len(clean), verbose) as advance:
        outputs = guard.inspect(clean.images, advance)
    ordinary = _ordinary_changes(guard, clean[: max(2 * chunk_size(clean.spec.shape), 100)], rng, verbose)
    right = np.flatnonzero(outputs["class_id"] == clean.labels)
    if not len(right):
        raise ValueError("The classifier has none of these images right, so there is nothing to attack.")
    rows = right[:max_images]
    runner = Runner(guard, clean[rows], outputs["logits"][rows], rng, verbose)

    threats.knowing_the_classifier(runner, threats.standard_suite(runner) if attacks is None else attacks)
    found, notes = checks.larger_budgets_do_no_worse(runner), []
    budgets = sorted(set(filter(None, map(budget_of, attacks or ())))) or threats.default_budgets(guard)
    if adaptive:
        notes = threats.querying_the_service(runner, budgets[-1], clean[rows[-1] + 1 :])
        threats.with_the_gradients(runner, budgets, clean[right[np.argsort(outputs["score"][right])[:500]]])
        found += checks.on_the_guard(runner, budgets[-1])
    return Report(runner, clean, outputs, ordinary, budgets if adaptive else [], found, notes)


def _ordinary_changes(
    guard: GuardedModel, clean: ImageSet, rng: np.random.Generator, verbose: Verbose
) -> dict[str, Rate]:
    unit, rates = clean.spec.to_unit(clean.images), {}
    with progress("Ordinary changes", len(corruptions.CORRUPTIONS) * len(clean), verbose) as advance:
        for name, change in corruptions.CORRUPTIONS.items():
            images = clean.spec.from_unit(to_8_bits(corruptions.apply(change, unit, rng)))
            rates[name] = Rate.of(guard.inspect(images, advance)["is_adversarial"])
    return rates
