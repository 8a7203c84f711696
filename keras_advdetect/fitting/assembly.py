"""Step two of fitting: the parts of a guard learn from the examples, and become one graph with the classifier."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_advdetect.backend.batching import batched
from keras_advdetect.backend.devices import without_tf32
from keras_advdetect.backend.part import Part
from keras_advdetect.backend.threads import side_by_side
from keras_advdetect.classifier import Classifier
from keras_advdetect.components.decoder import with_decoder
from keras_advdetect.components.fusion import Member, ScoreFusion
from keras_advdetect.data import corruptions
from keras_advdetect.detectors import (
    Detector,
    GeometricView,
    LightObservers,
    Margin,
    PixelHead,
    Reconstruction,
    RobustHead,
    SecondView,
    TrainingSet,
)
from keras_advdetect.fitting.examples import Examples
from keras_advdetect.fitting.warm_start import denoisers_of, learned_from
from keras_advdetect.guard import Card, GuardedModel
from keras_advdetect.guard.decision import Decision
from keras_advdetect.guard.wiring import SharedParts, detect
from keras_advdetect.progress import Verbose, progress

Detectors = str | Detector | Sequence[Detector] | None

FAST = (LightObservers(), PixelHead(), Margin(), Reconstruction())
DEFAULT = (SecondView(), GeometricView(), *FAST)
PRESETS = {"fast": FAST, "default": DEFAULT, "hardened": (*DEFAULT, RobustHead())}
HELD_OUT = 0.15  # the share of the images that is kept from the detectors, to learn how their scores are spread
MAX_KEPT_SCORES = 200  # of each attack's held-out examples, in the card
PART_NAMES = (
    "images",
    "classifier",
    "decoder",
    "reconstruction_error",
    "fusion",
    "decision",
)  # no detector may have these


def choose(detectors: Detectors) -> list[Detector]:
    """The detectors that a preset's name, or a list, stands for."""
    if detectors is None or isinstance(detectors, str):
        if (detectors or "default") not in PRESETS:
            raise ValueError(f"`detectors` must be one of {list(PRESETS)}, or a list. Received: {detectors!r}")
        return list(PRESETS[detectors or "default"])
    chosen: list[Any] = list(detectors) if isinstance(detectors, Sequence) else [detectors]
    if not chosen or not all(isinstance(detector, Detector) for detector in chosen):
        raise ValueError(f"`detectors` must hold one or more instances of `Detector`. Received: {detectors!r}")
    return chosen


def fit_guard(
    model: Any,
    examples: Examples,
    *,
    detectors: Detectors = None,
    start_from: GuardedModel | None = None,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> GuardedModel:
    """Fit detectors on examples, which is the second step of `fit_detectors`.

    Args:
        model: The trained Keras classifier, or `Classifier`, that the examples were made for.
        examples: Clean images and attacks on them, from `generate_examples`.
        detectors: None for the default guard, `"fast"`, `"hardened"`, or a list of `kad.detectors`.
        start_from: An earlier guard for such images, whose denoisers are tuned instead of trained anew.
        seed: Makes the result repeatable.
        verbose: Whether to show progress.

    Returns:
        A guard that flags every image until its `calibrate` has been called.

    Raises:
        ValueError: If the detectors learn from attacks, and no attack fooled the classifier.

    Example:
        >>> guard = kad.fit_guard(model, kad.generate_examples(model, ds)).calibrate(other_ds)
    """
    chosen, clean = choose(detectors), examples.clean
    if not len(examples.sources) and any(detector.needs_attacks for detector in chosen):
        raise ValueError("These detectors learn from attacked images, and no attack was given.")
    earlier = denoisers_of(start_from, clean.spec.shape)
    # Each part has a generator of its own, so that adding a detector leaves the others as they were.
    for_parts, for_fusion, *for_detectors = np.random.default_rng(seed).spawn(2 + len(chosen))
    held_out = int(HELD_OUT * len(clean)) if len(chosen) > 1 else 0
    with _in_float32(), without_tf32():
        # A guard owns its classifier: a bare model's cached snapshot would follow that model's training.
        training = _training_set(Classifier(model), examples, range(held_out, len(clean)), 1, for_parts, verbose)
        shared = _fit_shared_parts(chosen, training, earlier)
        training, features = _features(chosen, shared, dataclasses.replace(training, classifier=shared.classifier))
        scorers = {
            name: detector.fit(dataclasses.replace(training, rng=rng), values)
            for name, detector, rng, values in zip(_names(chosen), chosen, for_detectors, features, strict=True)
        }
        del training  # it may hold most of a gigabyte

        images = keras.Input(clean.spec.shape, name="images")
        seen = shared.activations(images)
        scores, attack_scores = detect(seen, scorers), ()
        if held_out:
            rest = _training_set(shared.classifier, examples, range(held_out), 2, for_fusion, verbose)
            rest, values = _run(rest, images, seen.classes, scores, "Weighing the detectors")
            fusion = ScoreFusion(name="fusion")
            fusion.fit(values[~rest.attacked], values[rest.fooled], [Member(d.weight, d.stands_alone) for d in chosen])
            totals = np.sum(fusion(values), 1)[rest.attacked]
            attack_scores = _by_attack(examples, examples.sources < held_out, totals, rest.fooled[rest.attacked])
            scores = fusion(scores)
        decision = Decision(clean.spec.bounds, shared.classifier.snapshot.activation, name="decision")
        guard = GuardedModel(images, decision(images, seen.logits, seen.distance, scores), name="guard")
    guard.trainable = False
    guard.card = Card(
        pixels=clean.spec,
        detectors=tuple(scorers),
        attacks=examples.attacks,
        budget=examples.recipe.budget,
        class_names=clean.class_names,
        attack_scores=attack_scores,
        fitted_on=tuple(dict.fromkeys([*examples.fingerprints.tolist(), *learned_from(start_from)])),
    )
    return guard


def _training_set(
    classifier: Classifier, examples: Examples, span: range, copies: int, rng: np.random.Generator, verbose: Verbose
) -> TrainingSet:
    """A span of the clean images: as they are, in so many corrupted `copies`, and attacked."""
    clean = examples.clean[span.start : span.stop]
    rows = np.flatnonzero((examples.sources >= span.start) & (examples.sources < span.stop))
    originals, harmless = clean.spec.to_unit(clean.images), (1 + copies) * len(clean)
    sources = np.concatenate([np.arange(harmless) % len(clean), examples.sources[rows] - span.start])
    added = np.zeros((len(sources), *originals.shape[1:]), np.float16)
    for copy in added[len(clean) : harmless].reshape(copies, *originals.shape):
        np.subtract(corruptions.random_corruptions(originals, rng), originals, out=copy)
    np.take(examples.perturbations, rows, 0, added[harmless:], "clip")
    attacked = np.arange(len(sources)) >= harmless
    return TrainingSet(
        classifier=classifier,
        spec=clean.spec,
        originals=originals,
        labels=clean.labels,
        sources=sources,
        perturbations=added,
        attacked=attacked,
        fooled=np.zeros_like(attacked),  # until the classifier has seen them
        budget=examples.recipe.budget,
        rng=rng,
        verbose=verbose,
    )


def _fit_shared_parts(detectors: list[Detector], training: TrainingSet, earlier: dict[str, Part]) -> SharedParts:
    """The decoder, and every view and denoiser that some detector names, each fitted once."""
    views = dict.fromkeys(view for detector in detectors for view in detector.views)
    users: list[Any] = [*views, *detectors]
    denoisers = dict.fromkeys(denoiser for user in users for denoiser in user.denoisers)
    if denoisers and not training.attacked.any():
        raise ValueError("A denoiser learns from attacked images, and no attack was given.")
    fits: list[Callable[[TrainingSet], Any]]
    fits = [*(functools.partial(each.fit, start=earlier.get(each.name)) for each in denoisers), with_decoder]
    *parts, classifier = side_by_side(
        functools.partial(fit, dataclasses.replace(training, rng=rng))
        for fit, rng in zip(fits, training.rng.spawn(len(fits)), strict=True)
    )
    fitted = dict(zip(denoisers, parts, strict=True))
    return SharedParts(classifier, training.spec, fitted, {view: view.fit(training) for view in views})


def _features(detectors: list[Detector], shared: SharedParts, training: TrainingSet) -> tuple[TrainingSet, list[Any]]:
    """Every detector's features for every row, from one pass, which also shows which attacks worked."""
    images = keras.Input(training.spec.shape)
    seen = shared.activations(images)
    wanted = {index: each for index, detector in enumerate(detectors) if (each := detector.features(seen)) is not None}
    found: dict[int, Any] = {}
    if wanted or training.attacked.any():
        training, found = _run(training, images, seen.classes, wanted, "Watching the classifier")
    if not training.fooled.any() and any(detectors[index].needs_attacks for index in wanted):
        raise ValueError("No attack fooled the classifier, so there is nothing to learn from. Use larger budgets.")
    return training, [found.get(index) for index in range(len(detectors))]


def _run(training: TrainingSet, images: Any, classes: Any, outputs: Any, label: str) -> tuple[TrainingSet, Any]:
    """The training set with the classifier's answers, and `outputs` for each of its rows."""
    with progress(label, len(training.sources), training.verbose) as advance:
        answers, values = batched(images, [classes, outputs], weights="rough")(
            len(training.sources), lambda rows: training.spec.from_unit(training.images(rows)), advance
        )
    return training.with_answers(answers), values


def _by_attack(examples: Examples, rows: np.ndarray, scores: np.ndarray, fooled: np.ndarray) -> Any:
    """The scores of these examples where they fooled the classifier, under the name of each attack."""
    names = examples.attack_names[rows]
    return tuple(
        (str(name), tuple(round(float(score), 3) for score in scores[fooled & (names == name)][:MAX_KEPT_SCORES]))
        for name in dict.fromkeys(names[fooled])
    )


def _names(detectors: list[Detector]) -> list[str]:
    """A name for each detector's part. Those after the first of a kind are numbered."""
    names = [each.name or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(each).__name__).lower() for each in detectors]
    names = [name.replace("/", "_") for name in names]  # Keras uses it to join paths
    taken = [*PART_NAMES, *(view.name for each in detectors for view in each.views)]
    for name in names:
        numbered = (name if count == 1 else f"{name}_{count}" for count in range(1, len(taken) + 2))
        taken.append(next(each for each in numbered if each not in taken))
    return taken[-len(names) :]


@contextlib.contextmanager
def _in_float32() -> Iterator[None]:
    """New layers take the global policy, and half precision would drown changes of one grey level."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
