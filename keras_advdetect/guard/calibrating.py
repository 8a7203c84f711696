"""Sets a guard's threshold from clean images."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from keras_advdetect import calibration
from keras_advdetect.data import ImageSet
from keras_advdetect.guard.card import Card
from keras_advdetect.loading import memorization, read
from keras_advdetect.progress import Verbose, progress


class Calibration:
    """The methods of `GuardedModel` that read clean images and set the threshold."""

    card: Card
    classifier: Any
    inspect: Callable[..., dict[str, np.ndarray]]
    set_threshold: Callable[[float], None]

    def read(self, ds: Any, limit: int, seed: int = 0, *, needed: int = 1, verbose: Verbose = False) -> ImageSet:
        """Up to `limit` images of `ds`, read as they were in fitting, less any that the detectors learned from."""
        card = self.card
        clean = read(
            self.classifier,
            ds,
            limit + len(card.fitted_on),
            seed,
            needed=needed,
            split="test",
            spec=card.pixels,
            class_names=card.class_names,
            verbose=verbose,
        ).without(card.fitted_on)
        if not len(clean):
            raise ValueError("The guard was fitted on every one of these images. Give it images that it has not seen.")
        return clean[:limit]

    def calibrate(self, ds: Any, fpr: float = 0.01, *, verbose: Verbose = "auto") -> Self:
        """Move the threshold so that at most `fpr` of clean images like those of `ds` are flagged."""
        needed = calibration.images_needed(fpr)
        clean = self.read(ds, max(20_000, 20 * needed), needed=needed, verbose=verbose)
        return self.calibrate_by(lambda scores: calibration.threshold(scores, fpr), clean, fpr, verbose)

    def calibrate_by(
        self, rule: Callable[[np.ndarray], float], clean: ImageSet, fpr: float | None, verbose: Verbose = False
    ) -> Self:
        """Set the threshold to what `rule` makes of the clean scores."""
        rng = np.random.default_rng(0)
        with progress("Calibrating", len(clean), verbose) as advance:
            found = self.inspect(clean.images, advance)
        scores = [found["detector_scores"]]
        if memorised := fpr is not None and memorization.memorised(self.classifier, clean, found["logits"]):
            with progress("Calibrating on warped copies", len(clean), verbose) as advance:
                parts = [
                    self.inspect(memorization.warped(part, rng))["detector_scores"] for part in clean.parts(advance)
                ]
            scores.append(np.concatenate(parts))
        threshold = max(rule(each.sum(1)) for each in scores)
        if not np.isfinite(threshold):
            raise ValueError("The guard's scores on these images are not finite, so no threshold can be set.")
        # The last bits of a score differ between batches and exports. Keep the image at the threshold below it.
        self.set_threshold(threshold + 1e-5 * abs(threshold))
        self.card = dataclasses.replace(self.card, fpr=fpr, calibration_images=len(clean), memorised=memorised)
        return self
