"""Divides the clean images into those to fit on and those to calibrate on, for the library and the pipeline alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect import calibration
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import ImageSet, Source
from keras_advdetect.data.duplicates import first_copies_in, new_rows, perceptual_hashes
from keras_advdetect.fitting.examples import MAX_IMAGES, fitting_limit
from keras_advdetect.loading import read
from keras_advdetect.loading.reading import max_images_in_memory
from keras_advdetect.progress import Verbose

MIN_IMAGES = 50  # to fit on
CALIBRATION_SHARE = 0.35
CALIBRATION_FACTOR = 40  # times the fewest calibration images: the rate then scatters by about a sixth of itself
CALIBRATION_IMAGES = 4_000  # are read even where the rate would do with fewer
# A threshold at the second highest score is set by two odd images. So once fitting has nearly enough, further images go
# to calibration, until the threshold is at this rank from the top.
STEADY_RANK = 4
ENOUGH_TO_FIT, ENOUGH_PHOTOS = 0.6, 300  # as a share of the most that fitting takes, and at the least
PAPER_FPR = 0.05  # sizes the split where a paper's own rule sets the threshold


def fitting_count(distinct: int, copies: int, fpr: float, limit: int) -> int:
    """How many of the `distinct` images to fit on, at most `limit`. The rest are for calibration.

    Raises:
        ValueError: If there are too few for both. The message counts the near `copies` that were left out.
    """
    needed = calibration.images_needed(fpr)
    if distinct < needed + MIN_IMAGES:
        reason = f". Another {copies} are near copies of those, such as video frames or augmented copies"
        raise ValueError(
            f"Too few images: fpr={fpr} needs at least {needed + MIN_IMAGES} distinct ones, {needed} to calibrate on "
            f"and {MIN_IMAGES} to fit on. Received: {distinct}{reason if copies else ''}"
        )
    enough = max(round(ENOUGH_TO_FIT * limit), ENOUGH_PHOTOS)
    leaving_steady = distinct - calibration.images_needed(fpr / STEADY_RANK)
    return min(distinct - max(round(CALIBRATION_SHARE * distinct), needed), max(leaving_steady, enough), limit)


def split(
    classifier: Classifier,
    ds: Any,
    validation_data: Any,
    fpr: float | None,
    seed: int,
    verbose: Verbose,
    seen: Sequence[int | str] = (),
) -> tuple[ImageSet, ImageSet]:
    """The images to fit on and those to calibrate on. Each group of near copies gives one image to one of them.

    No image is calibrated on if its hash is among those `seen`.
    """
    rate = PAPER_FPR if fpr is None else fpr
    needed = calibration.images_needed(rate)
    wanted = max(CALIBRATION_FACTOR * needed, CALIBRATION_IMAGES)
    if validation_data is None:
        clean = read(classifier, ds, MAX_IMAGES + wanted, seed, needed=needed + MIN_IMAGES, verbose=verbose).distinct()
        count = fitting_count(len(clean), clean.left_out.duplicates, rate, fitting_limit(clean.images[0].size))
        new = new_rows(clean.images, seen)[0] if seen else np.arange(len(clean))
        order = np.concatenate([new, np.setdiff1d(np.arange(len(clean)), new)])
        if len(new) < needed:
            raise ValueError(
                f"Too few images: fpr={fpr} needs {needed} that `start_from` was not fitted on. Received: {len(new)}"
            )
        fitting, held_out = clean[order[-count:]], clean[order[: min(len(clean) - count, len(new))]]
    else:
        fitting = read(classifier, ds, MAX_IMAGES, seed, verbose=verbose).distinct()
        fitting = _copy_first(fitting, fitting_limit(fitting.images[0].size))
        alike: dict[str, Any] = {"spec": fitting.spec, "class_names": fitting.class_names, "verbose": verbose}
        held_out = read(classifier, validation_data, wanted, seed, needed=needed, split="test", **alike)
        held_out = held_out.distinct([*perceptual_hashes(fitting.images).tolist(), *seen])
        if len(held_out) < needed or len(fitting) < MIN_IMAGES:
            raise ValueError(
                f"Too few images: fpr={fpr} needs {MIN_IMAGES} distinct images in `ds`, and {needed} others in "
                f"`validation_data`. Received: {len(fitting)} and {len(held_out)}, counting near copies once"
            )
    # The calibration images wait in memory while the detectors learn, so they get half of it.
    return fitting, _copy_first(held_out, max(max_images_in_memory(fitting.spec.shape) // 2, needed))


def rows_to_fit(source: Source, fpr: float, limit: int, seed: int) -> np.ndarray:
    """The same split for a data set too large to hold: the positions in `source` of the images to fit on."""
    first = first_copies_in(source)
    distinct = np.random.default_rng(seed).permutation(np.unique(first))
    return distinct[: fitting_count(len(distinct), len(first) - len(distinct), fpr, limit)]


def _copy_first(clean: ImageSet, count: int) -> ImageSet:
    """The first images as a copy, since a view would keep all of them in memory."""
    return clean[np.arange(min(count, len(clean)))]
