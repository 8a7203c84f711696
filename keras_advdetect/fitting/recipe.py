"""The attacks that a guard is fitted on by default. Their budgets follow from how easily the model is fooled."""

import math
from collections.abc import Iterator

import numpy as np

from keras_advdetect.attacks import BIM, PGD, Attack, AveragedPGD, DeepFool
from keras_advdetect.classifier import Classifier
from keras_advdetect.pixels import Pixels

Job = tuple[Attack, np.ndarray]  # an attack, and the rows of the images to run it on


def default_attacks(
    classifier: Classifier, pixels: Pixels, images: np.ndarray, logits: np.ndarray, rng: np.random.Generator
) -> Iterator[Job]:
    """About twelve gradients for each image, over three norms and a wide range of budgets and confidences."""
    scale = typical_budget(classifier, pixels, images)
    low, high = scale / 2, min(max(5 * scale, 16 / 255), 0.5)
    top = np.sort(logits, 1)
    lead = float(np.median(top[:, -1] - top[:, -2]))
    size = math.prod(pixels.shape)

    def rows(share: float) -> np.ndarray:
        return rng.permutation(len(images))[: math.ceil(share * len(images))]

    def budgets(chosen: np.ndarray, least: float = low, most: float = high) -> np.ndarray:
        return np.exp(rng.uniform(math.log(least), math.log(most), len(chosen)))

    def leads(chosen: np.ndarray) -> np.ndarray:
        return lead * np.maximum(rng.uniform(-0.5, 1.5, len(chosen)), 0) ** 2

    # One step of `BIM` is FGSM, and compiles once with the next job.
    chosen = rows(0.6)
    yield BIM(budgets(chosen), steps=1), chosen
    chosen = rows(0.4)
    yield BIM(budgets(chosen), steps=6), chosen
    chosen = rows(0.4)
    yield PGD(budgets(chosen, scale), steps=6, loss="margin", early_stop=True, confidence=2 * leads(chosen)), chosen
    chosen = rows(0.3)
    yield BIM(0.6 * math.sqrt(size) * budgets(chosen), steps=6, norm=2), chosen
    chosen = rows(0.2)
    yield (
        BIM(0.12 * size * budgets(chosen, scale, high / 2), steps=6, norm=1, early_stop=True, confidence=leads(chosen)),
        chosen,
    )
    chosen = rows(0.5)
    yield DeepFool(steps=8, candidates=1, confidence=leads(chosen) / 2), chosen
    chosen = rows(0.35)
    yield AveragedPGD(budgets(chosen, scale), steps=8, mirror=keeps_mirrors(classifier, images, logits)), chosen


def typical_budget(classifier: Classifier, pixels: Pixels, images: np.ndarray) -> float:
    """About the L∞ budget that fools the model on half of the images."""
    images = images[: 64 if math.prod(pixels.shape) < 30_000 else 16]
    change = pixels.to_unit(DeepFool(candidates=1)(classifier, images)) - pixels.to_unit(images)
    return float(np.clip(1.5 * np.median(np.sqrt(np.mean(change**2, (1, 2, 3)))), 0.5 / 255, 0.15))


def keeps_mirrors(classifier: Classifier, images: np.ndarray, logits: np.ndarray) -> bool:
    """Whether the model mostly gives a mirrored image the same class."""
    mirrored = classifier.predict(images[:128, :, ::-1])
    return bool(np.mean(mirrored.argmax(1) == logits[:128].argmax(1)) > 0.7)
