"""Divides the clean images into those to fit on and those to calibrate on."""

from typing import Any

import numpy as np

from keras_advdetect import calibration, data
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import ImageSet
from keras_advdetect.fitting.examples import MAX_IMAGES, fitting_limit
from keras_advdetect.loading import read
from keras_advdetect.loading.reading import max_images_in_memory
from keras_advdetect.progress import Verbose

MIN_IMAGES = 50  # to fit on
CALIBRATION_SHARE = 0.35
PLENTY = 40  # times the fewest calibration images: the rate then holds to about a sixth of itself


def split(
    classifier: Classifier, ds: Any, validation_data: Any, fpr: float | None, seed: int, verbose: Verbose
) -> tuple[ImageSet, ImageSet]:
    """The images to fit on and those to calibrate on. None is in both."""
    rate = 0.05 if fpr is None else fpr
    needed = calibration.images_needed(rate)
    wanted = max(PLENTY * needed, 4_000)

    def first(clean: ImageSet, count: int) -> ImageSet:
        return clean[np.arange(min(count, len(clean)))]  # a copy, which frees the rest

    def most_held_out(like: ImageSet) -> int:
        return max(max_images_in_memory(like.spec.shape) // 2, needed)  # they wait in memory while the detectors learn

    if validation_data is None:
        clean = read(classifier, ds, MAX_IMAGES + wanted, seed, needed=needed + MIN_IMAGES, verbose=verbose)
        check_count(len(clean), rate)
        count = max(round(CALIBRATION_SHARE * len(clean)), needed, len(clean) - fitting_limit(clean.images[0].size))
        return first(clean[count:], len(clean)), first(clean, min(count, most_held_out(clean)))
    fitting = read(classifier, ds, MAX_IMAGES, seed, verbose=verbose)
    fitting = first(fitting, fitting_limit(fitting.images[0].size))
    alike: dict[str, Any] = {"spec": fitting.spec, "class_names": fitting.class_names}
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
