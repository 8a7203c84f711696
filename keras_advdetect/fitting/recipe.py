"""The attacks that a guard is fitted on by default. Their budgets follow from how easily the model is fooled."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_advdetect.attacks import BIM, PGD, Attack, AveragedPGD, DeepFool
from keras_advdetect.attacks.victim import Target
from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import ImageSet
from keras_advdetect.loading import memorization

Job = tuple[Attack, np.ndarray]  # an attack, and the rows of the images to run it on


@dataclasses.dataclass(frozen=True)
class MidtoneDeepFool(DeepFool):
    """Leaves black and white pixels nearly alone, as do attacks that work through `tanh`. It hides in outlines."""

    def ease(self, images: Any) -> Any:
        return 4 * images * (1 - images) + 0.03


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a few images tell about a classifier.

    Attributes:
        scale: About the L∞ budget that fools it on half of the images.
        lead: The median lead of its top logit.
        values: The number of values in an image.
        mirror: Whether it mostly gives a mirrored image the same class.
        memorised: Whether it seems to have been trained on these images.
    """

    scale: float
    lead: float
    values: int
    mirror: bool
    memorised: bool

    @classmethod
    def measure(cls, classifier: Classifier, clean: ImageSet) -> "Recipe":
        spec, images = clean.spec, clean.images[: max(chunk_size(clean.spec.shape) // 4, 16)]
        logits, mirrored = classifier.predict(images), classifier.predict(images[:, :, ::-1])
        fooling = DeepFool(candidates=1)(Target(classifier.with_bounds(spec.bounds)).with_shared_weights(), images)
        change = spec.to_unit(fooling) - spec.to_unit(images)
        return cls(
            scale=float(np.clip(1.5 * np.median(np.sqrt(np.mean(change**2, (1, 2, 3)))), 0.5 / 255, 0.15)),
            lead=float(np.median(np.diff(np.sort(logits, 1)[:, -2:]))),
            values=images[0].size,
            mirror=bool(np.mean(mirrored.argmax(1) == logits.argmax(1)) > 0.7),
            memorised=memorization.memorised(classifier, clean),
        )

    @property
    def budget(self) -> float:
        """An L∞ budget at which the classifier is all but always fooled: the one to measure a guard at."""
        return min(max(2.5 * self.scale, 8 / 255), 0.2)

    def budgets(self, count: int, rng: np.random.Generator, least: float | None = None) -> np.ndarray:
        """L∞ budgets, evenly spread on a logarithmic scale."""
        most = min(max(5 * self.scale, 16 / 255), 0.5)
        return np.exp(rng.uniform(math.log(least or self.scale / 2), math.log(most), count))

    def jobs(self, images: int, rng: np.random.Generator) -> Iterator[Job]:
        """About nine gradients for each image, over three norms and a wide range of budgets and confidences."""

        def draw(share: float, least: float | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            rows = rng.permutation(images)[: math.ceil(share * images)]
            leads = self.lead * np.maximum(rng.uniform(-0.5, 1.5, len(rows)), 0) ** 2
            return rows, self.budgets(len(rows), rng, least), leads

        rows, budgets, _ = draw(0.4)
        yield BIM(budgets, steps=1), rows  # FGSM, in a form that compiles once with the next job
        rows, budgets, _ = draw(0.18)
        yield BIM(budgets, steps=6), rows
        rows, budgets, leads = draw(0.25, self.scale)
        yield PGD(budgets, steps=6, loss="margin", early_stop=True, confidence=2 * leads), rows
        rows, budgets, _ = draw(0.18)
        yield BIM(0.6 * math.sqrt(self.values) * budgets, steps=6, norm=2), rows
        rows, budgets, leads = draw(0.12, self.scale)
        yield BIM(0.08 * self.values * budgets, steps=6, norm=1, early_stop=True, confidence=leads), rows
        rows, _, leads = draw(0.2)
        yield DeepFool(steps=8, candidates=1, confidence=leads / 2), rows
        rows, _, leads = draw(0.2)
        yield MidtoneDeepFool(steps=10, candidates=1, confidence=leads / 2), rows
        rows, budgets, _ = draw(0.3, self.scale)
        yield AveragedPGD(budgets, steps=8, mirror=self.mirror), rows
