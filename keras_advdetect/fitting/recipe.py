"""The attacks that a guard is fitted on by default. Their budgets follow from how easily the model is fooled."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_advdetect.attacks import (
    BIM,
    PGD,
    Attack,
    AveragedPGD,
    DeepFool,
    JpegPGD,
    LowFrequencyPGD,
    LuminancePGD,
    Patch,
    Recolor,
    Shading,
    Warp,
)
from keras_advdetect.attacks.victim import Target
from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.classifier import Classifier
from keras_advdetect.components.denoiser import LARGE
from keras_advdetect.data import ImageSet
from keras_advdetect.fitting.variants import (
    BandPassPGD,
    MidtoneDeepFool,
    NoisyAveragedPGD,
    SmoothLuminancePGD,
    TexturePGD,
)
from keras_advdetect.loading import memorization

Job = tuple[str, Attack, np.ndarray]  # a name, an attack, and the rows of the images to run it on

MAX_BUDGET = 0.5
# Beyond so many images, or 160 photos, the attacks grow with the root of their number. More gave no more detection,
# since the denoisers add each perturbation to other images too.
ENOUGH_IMAGES = 1_500
ENOUGH_VALUES = 24_000_000


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a few images tell about a classifier.

    Attributes:
        scale: About the L∞ budget that fools it on half of the images.
        margin: Its median logit margin.
        values: The number of values in an image.
        mirror: Whether it mostly gives a mirrored image the same class.
        memorised: Whether it seems to have been trained on these images.
    """

    scale: float
    margin: float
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
            margin=float(np.median(np.diff(np.sort(logits, 1)[:, -2:]))),
            values=images[0].size,
            mirror=bool(np.mean(mirrored.argmax(1) == logits.argmax(1)) > 0.7),
            memorised=memorization.memorised(classifier, clean),
        )

    @property
    def budget(self) -> float:
        """An L∞ budget at which the classifier is almost always fooled: the one to measure a guard at."""
        return min(max(2.5 * self.scale, 8 / 255), 0.2)

    def budgets(self, count: int, rng: np.random.Generator, least: float | None = None) -> np.ndarray:
        """L∞ budgets, evenly spread on a logarithmic scale."""
        most = min(max(5 * self.scale, 16 / 255), MAX_BUDGET)
        return _log_uniform(least or self.scale / 2, most, count, rng)

    def jobs(self, images: int, channels: int, rng: np.random.Generator) -> Iterator[Job]:
        """The mix: about three attacks and eighteen gradients for each image, at many budgets and confidences."""
        yield from self._noise_like(images, channels, rng)
        yield from self._constrained(images, channels, rng)

    def _noise_like(self, images: int, channels: int, rng: np.random.Generator) -> Iterator[Job]:
        """The textbook attacks, in three norms."""

        def draw(share: float, least: float | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            rows = self._rows(share, images, rng)
            margins = self.margin * np.maximum(rng.uniform(-0.7, 1.3, len(rows)), 0) ** 2
            return rows, self.budgets(len(rows), rng, least), margins

        rows, budgets, _ = draw(0.3)
        yield "FGSM", BIM(budgets, steps=1), rows  # in a form that compiles once with the next job
        rows, budgets, _ = draw(0.1)
        yield "BIM", BIM(budgets, steps=6), rows
        rows, budgets, margins = draw(0.15, self.scale)
        yield "PGD", PGD(budgets, steps=6, loss="margin", early_stop=True, confidence=2 * margins), rows
        rows, budgets, _ = draw(0.12)
        yield "BIM", BIM(0.6 * math.sqrt(self.values) * budgets, steps=6, norm=2), rows
        rows, budgets, margins = draw(0.08, self.scale)
        yield "BIM", BIM(0.08 * self.values * budgets, steps=6, norm=1, early_stop=True, confidence=margins), rows
        rows, _, margins = draw(0.35)
        yield "DeepFool", DeepFool(steps=8, candidates=1, confidence=margins / 2), rows
        rows, _, margins = draw(0.15)
        yield "MidtoneDeepFool", MidtoneDeepFool(steps=10, candidates=1, confidence=margins / 2), rows
        # In a small colour image, little tells the noisy kind from harmless noise, and learning it takes more examples.
        noisy = 0.44 if channels > 1 and self.values <= channels * LARGE else 0.22
        for kind, share, step, decay in ((AveragedPGD, 0.22, 0.3, 1.0), (NoisyAveragedPGD, noisy, 0.25, 0.0)):
            rows = self._rows(share, images, rng)
            budgets = _log_uniform(self.scale, self.budget * 1.25, len(rows), rng)
            yield "AveragedPGD", kind(budgets, 8, step * budgets, decay=decay, mirror=self.mirror), rows

    def _constrained(self, images: int, channels: int, rng: np.random.Generator) -> Iterator[Job]:
        """Attacks that do not look like noise. Each needs a larger budget, the more it is constrained."""

        def job(kind: Any, share: float, **options: Any) -> Job:
            """A pair among the options is a range, which is drawn from for each image."""
            rows = self._rows(share, images, rng)
            drawn = {
                name: _log_uniform(value[0], value[1], len(rows), rng) if isinstance(value, tuple) else value
                for name, value in options.items()
            }
            confidence = self.margin * rng.random(len(rows)) ** 1.5
            return kind.__name__, kind(**drawn, steps=8, step_size=0.25, confidence=confidence, quantize=True), rows

        def scales(low: float, high: float) -> tuple[float, float]:
            """Budgets in units of `scale`. The floor makes a step large enough to survive rounding to 8 bits."""
            unit = max(self.scale, 1.2 / 255)
            return min(low * unit, MAX_BUDGET / 2), min(high * unit, MAX_BUDGET)

        yield job(LuminancePGD, 0.15, epsilon=scales(2, 8))
        yield job(LowFrequencyPGD, 0.15, epsilon=scales(3, 10), scale=2)
        yield job(LowFrequencyPGD, 0.2, epsilon=scales(5, 14), scale=4)
        yield job(SmoothLuminancePGD, 0.12, epsilon=scales(5, 14), scale=2.5)
        yield job(Shading, 0.14, strength=(0.12, 0.4), scale=3.5)
        yield job(Recolor, 0.14, strength=(0.04, 0.15))
        yield job(Warp, 0.18, distance=(0.4, 1.0))
        yield job(BandPassPGD, 0.1, epsilon=scales(10, 30), scale=2)
        yield job(TexturePGD, 0.25, epsilon=scales(2, 7))
        yield job(Patch, 0.12, area=(0.015, 0.08))
        if channels in (1, 3):
            yield job(JpegPGD, 0.3, epsilon=scales(3, 10), quality=(60, 95))

    def _rows(self, share: float, images: int, rng: np.random.Generator) -> np.ndarray:
        enough = min(ENOUGH_IMAGES, ENOUGH_VALUES / self.values)
        return rng.permutation(images)[: math.ceil(share * min(images, math.sqrt(enough * images)))]


def _log_uniform(low: float, high: float, count: int, rng: np.random.Generator) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), count))
