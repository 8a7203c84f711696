"""Step two of fitting: detectors learn from the examples, and become one graph with the classifier."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_advdetect.backend.batching import batched
from keras_advdetect.classifier import Classifier
from keras_advdetect.components.decoder import with_decoder
from keras_advdetect.components.fusion import Evidence
from keras_advdetect.data import corruptions
from keras_advdetect.detectors import (
    Detector,
    LightObservers,
    Margin,
    PixelHead,
    Reconstruction,
    RobustHead,
    SecondView,
    TrainingSet,
)
from keras_advdetect.detectors.base import View
from keras_advdetect.fitting.examples import Examples
from keras_advdetect.guard import Card, GuardedModel
from keras_advdetect.guard.wiring import Verdict, look
from keras_advdetect.progress import Verbose, progress

Detectors = str | Detector | Sequence[Detector] | None

FAST = (LightObservers(), PixelHead(), Margin(), Reconstruction())
PRESETS = {"fast": FAST, "default": (*FAST, SecondView()), "hardened": (*FAST, SecondView(), RobustHead())}
HELD_OUT = 0.15  # of the images, to weigh the detectors on


def choose(detectors: Detectors) -> list[Detector]:
    """The detectors that a preset's name, or a list, stands for."""
    if detectors is None or isinstance(detectors, str):
        if (detectors or "default") not in PRESETS:
            raise ValueError(f"`detectors` must be one of {list(PRESETS)}, or a list. Received: {detectors!r}")
        return list(PRESETS[detectors or "default"])
    chosen: list[Any] = list(detectors) if isinstance(detectors, Sequence) else [detectors]
    if not chosen or not all(isinstance(detector, Detector) for detector in chosen):
        raise ValueError(f"`detectors` must hold one or more instances of `Detector`. Received: {detectors!r}")
    if sum(type(detector).view is not Detector.view for detector in chosen) > 1:
        raise ValueError("Only one detector of a guard may ask for a second view.")
    return chosen


def fit_guard(
    model: Any, examples: Examples, *, detectors: Detectors = None, seed: int | None = None, verbose: Verbose = "auto"
) -> GuardedModel:
    """Fit detectors on `examples`. The guard flags every image until it is calibrated."""
    chosen, rng, clean = choose(detectors), np.random.default_rng(seed), examples.clean
    if not len(examples.sources) and any(detector.needs_attacks for detector in chosen):
        raise ValueError("These detectors learn from attacked images, and no attack was given.")
    # A guard owns its classifier: a bare model's cached snapshot would follow that model's training.
    classifier = Classifier(model)
    with _in_float32():
        held = int(HELD_OUT * len(clean)) if len(chosen) > 1 else 0
        training = _training(classifier, examples, held, len(clean), 1, rng, verbose)
        training.classifier = classifier = with_decoder(classifier, clean.spec, training.originals, rng, verbose)
        view = next(filter(None, (detector.view(training) for detector in chosen)), None)
        features = _features(chosen, training, view)

        images = keras.Input(clean.spec.shape, name="images")
        seen = look(classifier, clean.spec, images, view)
        scorers = [detector.fit(training, values) for detector, values in zip(chosen, features, strict=True)]
        scores = ops.stack([ops.reshape(scorer(seen), (-1,)) for scorer in scorers], 1)
        evidence = Evidence(name="evidence") if held else keras.layers.Identity(name="evidence")
        if held:
            rest = _training(classifier, examples, 0, held, 2, rng, verbose)
            values = _run(rest, images, seen.classes, scores, "Weighing the detectors")
            evidence.fit(values[~rest.attacked], values[rest.fooled], chosen)
        outputs = Verdict(name="verdict")(seen.images, seen.logits, seen.distance, evidence(scores))
        guard = GuardedModel(images, outputs, name="guard")
    guard.trainable = False
    guard.card = Card(
        pixels=clean.spec,
        detectors=tuple(map(_name, chosen)),
        attacks=examples.attacks,
        budget=examples.recipe.budget,
        class_names=clean.class_names,
        fitted_on=tuple(examples.fingerprints.tolist()),
    )
    return guard


def _training(
    classifier: Classifier,
    examples: Examples,
    start: int,
    stop: int,
    copies: int,
    rng: np.random.Generator,
    verbose: Verbose,
) -> TrainingSet:
    """Some of the clean images: as they are, in `copies` under ordinary changes, and attacked."""
    clean, rows = examples.clean[start:stop], np.flatnonzero((examples.sources >= start) & (examples.sources < stop))
    originals, plain = clean.spec.to_unit(clean.images), (1 + copies) * len(clean)
    sources = np.concatenate([np.arange(plain) % len(clean), examples.sources[rows] - start])
    added = np.zeros((len(sources), *originals.shape[1:]), np.float16)
    for copy in added[len(clean) : plain].reshape(copies, *originals.shape):
        np.subtract(corruptions.random_corruptions(originals, rng), originals, out=copy)
    np.take(examples.changes, rows, 0, added[plain:], "clip")
    attacked, budget = np.arange(len(sources)) >= plain, examples.recipe.budget
    return TrainingSet(
        classifier, clean.spec, originals, clean.labels, sources, added, attacked, attacked, budget, rng, verbose
    )


def _features(detectors: list[Detector], training: TrainingSet, view: View | None) -> list[Any]:
    images = keras.Input(training.spec.shape)
    seen = look(training.classifier, training.spec, images, view)
    wanted = {index: each for index, detector in enumerate(detectors) if (each := detector.features(seen)) is not None}
    if not wanted:
        return [None] * len(detectors)
    found = _run(training, images, seen.classes, wanted, "Watching the classifier")
    if not training.fooled.any() and any(detectors[index].needs_attacks for index in wanted):
        raise ValueError("No attack fooled the classifier, so there is nothing to learn from. Use larger budgets.")
    return [found.get(index) for index in range(len(detectors))]


def _run(training: TrainingSet, images: Any, classes: Any, outputs: Any, label: str) -> Any:
    """Compute `outputs` for every row, and note which attacks worked."""
    with progress(label, len(training.sources), training.verbose) as advance:
        answers, values = batched(images, [classes, outputs])(
            len(training.sources), lambda rows: training.spec.from_unit(training.images(rows)), advance
        )
    right = answers == training.labels[training.sources]
    training.fooled = training.attacked & ~right & right[training.sources]  # the first rows are the originals
    return values


def _name(detector: Detector) -> str:
    return detector.name or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(detector).__name__).lower()


@contextlib.contextmanager
def _in_float32() -> Iterator[None]:
    """New layers take the global policy, and half precision would drown changes of one grey level."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
