"""Brings a data set to a classifier: its size, its pixel scale, and a check that the two belong together."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_advdetect import data
from keras_advdetect.classifier.batches import handful
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.pixels import Pixels, own_bounds, usual_scalings
from keras_advdetect.progress import Advance, Verbose, progress

MAX_BYTES = 1 << 30  # of images held at once
DEFAULT_SIDE = 224  # for picture files, where the model takes any size


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Distinct clean images in random order, as the classifier takes them.

    Attributes:
        labels: The data's own, or the classifier's answers where it has none.
    """

    images: np.ndarray
    labels: np.ndarray
    pixels: Pixels
    class_names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray) -> "Labelled":
        return dataclasses.replace(self, images=self.images[rows], labels=self.labels[rows])

    def without(self, fingerprints: Any) -> "Labelled":
        """These images, less those that have one of the hashes."""
        known = np.isin(data.fingerprints(self.images), np.asarray(fingerprints, np.uint64))
        return self[~known] if known.any() else self

    def parts(self, on_batch: Advance = int) -> Iterator["Labelled"]:
        """A handful at a time, for work that makes copies. `on_batch` is told the size of each that is finished."""
        size = handful(self.pixels.shape)
        for start in range(0, len(self), size):
            yield (part := self[start : start + size])
            on_batch(len(part))


def read(
    classifier: Classifier,
    ds: Any,
    limit: int,
    seed: int = 0,
    *,
    needed: int = 1,
    split: str = "train",
    pixels: Pixels | None = None,
    class_names: Sequence[str] | None = None,
    verbose: Verbose = False,
) -> Labelled:
    """Up to `limit` images of `ds`, and at most `MAX_BYTES`. Without `pixels`, the images tell what they are.

    It is an error if the `needed` number of images would not fit.
    """
    if isinstance(ds, Labelled):
        return ds[:limit]
    shape = pixels.shape if pixels else tuple(side or DEFAULT_SIDE for side in classifier.input_shape)
    sizer = pixels or Pixels(shape, classifier.dtype, ((0,), (1,)))
    stored = min(limit, _room(shape))
    source = data.open_source(ds, shape, sizer.resize, split=split, limit=stored, class_names=class_names)
    with progress("Reading", source.count, verbose) as advance:
        images, labels = data.sample(source, limit, seed, MAX_BYTES // 4, advance)
    if len(images) == _room(images.shape[1:]) < needed:
        raise ValueError(
            f"This needs {needed} images, and only {len(images)} of shape {images.shape[1:]} fit within the limit of "
            f"{MAX_BYTES >> 20} MiB. Ask for a higher `fpr`."
        )
    images = classifier.conform(images)
    if pixels and images.shape[1:] != pixels.shape:
        raise ValueError(f"The guard takes images of shape {pixels.shape}. Received: images of {images.shape[1:]}")
    if labels is not None and not 0 <= labels.min() <= labels.max() < classifier.num_classes:
        raise ValueError(
            f"The model has the classes 0 to {classifier.num_classes - 1}. "
            f"Received: labels from {labels.min()} to {labels.max()}"
        )
    if source.pictures:
        pixels = pixels or _best_scaling(classifier, images, labels, verbose)
        for part in np.array_split(images, -(-len(images) // handful(shape))):
            part[:] = pixels.from_pictures(part)  # in place, since the sample may be most of what memory holds
    elif pixels:
        pixels.check(images, pixels.SLACK)
    else:
        pixels = classifier.pixels(images)
    names = source.class_names if len(source.class_names or ()) == classifier.num_classes else None
    if labels is None:
        return Labelled(images, classifier.predict(images).argmax(1), pixels, names)
    labelled = Labelled(images, labels, pixels, names)
    _check_accuracy(classifier, labelled[: _probe_size(images)])
    return labelled


def _room(shape: Sequence[int]) -> int:
    return max(MAX_BYTES // max(4 * math.prod(shape), 1), 1)


def _probe_size(images: np.ndarray) -> int:
    return max(2 * handful(images.shape[1:]), 48)


def _accuracy(classifier: Classifier, images: Any, labels: np.ndarray) -> float:
    return float(np.mean(classifier.predict(np.asarray(images)).argmax(1) == labels))


def _best_scaling(classifier: Classifier, pictures: np.ndarray, labels: np.ndarray | None, verbose: Verbose) -> Pixels:
    shape, count = pictures.shape[1:], _probe_size(pictures)
    scalings = usual_scalings(shape, classifier.dtype)
    if classifier.bounds:
        orders = (False, True) if shape[2:] == (3,) else (False,)
        scalings = [Pixels(shape, classifier.dtype, classifier.bounds, bgr) for bgr in orders]
    if labels is None and not classifier.bounds:
        raise ValueError(
            "These pictures have no labels, so nothing shows which pixel range the model takes. "
            "Give `bounds`, such as (0, 1) or (0, 255), or put them in one sub-folder for each class."
        )
    if labels is None:
        return scalings[0]
    scores = []
    with progress("Finding the model's pixel range", len(scalings), verbose) as advance:
        for each in scalings:
            scores.append(_accuracy(classifier, each.from_pictures(pictures[:count]), labels[:count]))
            advance(1)
    # Many models do about as well on a wrong scale. A rarer scaling must win by more than luck.
    luck = math.sqrt(max(scores) * (1 - max(scores)) / len(labels[:count]))
    return next(each for each, score in zip(scalings, scores, strict=True) if score >= max(scores) - luck)


def _check_accuracy(classifier: Classifier, probe: Labelled) -> None:
    """Stop if the classifier is near chance, or far better on another scale, and name the likely cause."""
    answers, count = classifier.predict(probe.images).argmax(1), classifier.num_classes
    accuracy = float(np.mean(answers == probe.labels))
    # What the same answers would score if they had nothing to do with the images.
    chance = float(np.mean(np.bincount(answers, minlength=count)[probe.labels])) / len(probe)
    skill = (accuracy - chance) / max(1 - chance, 1e-6)
    if skill > 0.5 or accuracy > 0.9 or len(probe) < 20:
        return
    # Stretched over their own range, since images that were scaled twice fill little of their bounds.
    pictures = dataclasses.replace(probe.pixels, bounds=own_bounds(probe.images)).to_pictures(probe.images)
    scalings = usual_scalings(probe.pixels.shape, classifier.dtype)
    scores = [_accuracy(classifier, each.from_pictures(pictures), probe.labels) for each in scalings]
    best, groups = scalings[int(np.argmax(scores))], np.unique(probe.labels)
    relabelled = sum(np.bincount(answers[probe.labels == label]).max() for label in groups) / len(probe)
    if max(scores) > accuracy + 0.3 * (1 - chance):
        cause = "channel order" if best.bgr != probe.pixels.bgr else "pixel range"
        cause = f"The likely cause is the {cause}: it gets {max(scores):.0%} right with images in {best}."
    elif skill > 0.15:
        return  # a weak classifier, rather than a mistake
    elif relabelled - np.bincount(answers).max() / len(probe) > 0.3 and len(probe) > 3 * len(groups):
        cause = "The likely cause is the label order: its answers follow the labels, under other numbers."
    else:
        cause = "Check the pixel range, the channel order and the label order, and that the model is trained."
    raise ValueError(
        f"The classifier is near chance on this data, with {accuracy:.0%} right on values from "
        f"{probe.images.min():.3g} to {probe.images.max():.3g}. {cause}"
    )
