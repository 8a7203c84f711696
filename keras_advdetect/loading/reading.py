"""Reads a sample of a data set for a classifier, at its size and in its pixel range."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advdetect import data
from keras_advdetect.backend.batching import in_chunks
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.data.image_set import ImageSet
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.preprocessing import MAX_LEVEL, Preprocessing
from keras_advdetect.data.sampling import images_within
from keras_advdetect.data.source import Batch, Described, Source
from keras_advdetect.loading import matching
from keras_advdetect.progress import Verbose, progress

MAX_BYTES = 1 << 30  # of images held at once
# Where a model takes any size, picture files get this side, or keep their own if they share one of up to the other.
DEFAULT_SIDE = 224
MAX_OWN_SIDE = 512
SIZE_PROBE = 64  # the images on which those two sizes are compared


def read(
    classifier: Classifier,
    ds: Any,
    limit: int,
    seed: int = 0,
    *,
    needed: int = 1,
    split: str = "train",
    spec: InputSpec | None = None,
    class_names: Sequence[str] | None = None,
    check_labels: bool = True,
    verbose: Verbose = False,
) -> ImageSet:
    """Up to `limit` images of `ds`, and at most `MAX_BYTES`. Without a `spec`, one is inferred from the images.

    `check_labels=False` is for images that are attacked already, on which the classifier is meant to be wrong.

    Raises:
        ValueError: If the `needed` number of images would not fit in memory, or the data does not suit the classifier.
    """
    declared = None
    if isinstance(ds, Described):
        ds, declared, class_names = ds.ds, ds.preprocessing, ds.class_names or class_names
    if isinstance(ds, ImageSet):
        return dataclasses.replace(ds[:limit], spec=_with(ds.spec, declared or ds.spec.preprocessing))
    preprocessing = spec.preprocessing if spec else declared or Preprocessing()
    reading = preprocessing.for_range(spec.bounds if spec else classifier.bounds)
    if spec:  # a guard's white level is settled, and is not found again from these files
        reading = dataclasses.replace(reading, white_level=reading.white_level or MAX_LEVEL)

    def opened(shape: Sequence[int], count: int = limit) -> Source:
        count = min(count, max_images_in_memory(shape))
        return data.open_source(ds, shape, split=split, limit=count, class_names=class_names, preprocessing=reading)

    source, files = _noting_files(opened(spec.shape if spec else picture_shape(classifier, opened)))
    with progress("Reading", source.count, verbose) as advance:
        images, labels = data.sample(source, limit, seed, MAX_BYTES // 4, advance)
    if len(images) == max_images_in_memory(images.shape[1:]) < needed:
        raise ValueError(
            f"This needs {needed} images, and only {len(images)} of shape {images.shape[1:]} fit within the limit of "
            f"{MAX_BYTES >> 20} MiB. Ask for a higher `fpr`."
        )
    origins = np.fromiter(map(files.get, data.fingerprints(images).tolist()), object) if files else None
    if source.preprocessing and not spec:
        preprocessing = source.preprocessing
        if declared and preprocessing != dataclasses.replace(declared, white_level=preprocessing.white_level):
            raise ValueError(f"The pictures were preprocessed already, and not as declared: {preprocessing}.")
    images, spec = _as_input(classifier, source, images, labels, spec, verbose)
    spec = _with(spec, preprocessing)
    names = source.class_names if len(source.class_names or ()) == classifier.num_classes else None
    if labels is None:
        return ImageSet(images, classifier.predict(images).argmax(1), spec, names, files=origins, labelled=False)
    clean = ImageSet(images, labels, spec, names, files=origins)
    if check_labels:
        matching.check(classifier, clean, source.class_names, verbose)
    return clean


def max_images_in_memory(shape: Sequence[int]) -> int:
    """How many images of this shape may be held at once."""
    return images_within(MAX_BYTES // 4, shape)


def usual_shape(classifier: Classifier) -> tuple[int, ...]:
    """The model's input shape. Where it takes any size, the one that it resizes to itself, or else `DEFAULT_SIDE`."""
    size = classifier.native_size or (DEFAULT_SIDE, DEFAULT_SIDE)
    shape: tuple[Any, ...] = classifier.input_shape
    return (shape[0] or size[0], shape[1] or size[1], *shape[2:])


def picture_shape(classifier: Classifier, opened: Callable[[Sequence[int], int], Source]) -> tuple[int, ...]:
    """The shape that picture files are brought to. `opened` gives so many of them at a shape.

    A model that takes any size gets the pictures' own, unless it is more accurate on them at `DEFAULT_SIDE`.
    """
    usual = usual_shape(classifier)
    if all(classifier.input_shape) or classifier.native_size:
        return usual
    source = opened(usual, SIZE_PROBE)
    own = source.own_size() if source.own_size else None
    if own is None or max(own) > MAX_OWN_SIDE or own == usual[:2]:
        return usual
    kept = (*(side or found for side, found in zip(classifier.input_shape, own, strict=False)), *usual[2:])

    def accuracy(shape: tuple[int, ...]) -> float:
        source = opened(shape, SIZE_PROBE)
        pictures, labels = data.sample(source, SIZE_PROBE, 0, MAX_BYTES // 4)
        try:
            images, _ = _as_input(classifier, source, pictures, labels, None, False)
            return float(np.mean(classifier.predict(images).argmax(1) == labels))
        except (ValueError, tf.errors.InvalidArgumentError):  # the pictures may be too small for its layers
            return -1

    return max((kept, usual), key=accuracy)


def _as_input(
    classifier: Classifier,
    source: Source,
    images: np.ndarray,
    labels: np.ndarray | None,
    spec: InputSpec | None,
    verbose: Verbose,
) -> tuple[np.ndarray, InputSpec]:
    """A source's images as the classifier takes them, and their spec."""
    deep = source.pictures and images.dtype == np.uint16
    images = classifier.conform(images)
    if spec and images.shape[1:] != spec.shape:
        raise ValueError(f"The guard takes images of shape {spec.shape}. Received: images of {images.shape[1:]}")
    if labels is not None and not 0 <= labels.min() <= labels.max() < classifier.num_classes:
        raise ValueError(
            f"The model has the classes 0 to {classifier.num_classes - 1}. "
            f"Received: labels from {labels.min()} to {labels.max()}"
        )
    if not source.pictures:
        if spec:
            spec.check(images, spec.SLACK)
        return images, spec or classifier.spec_of(images)
    # In place, since the sample may be most of what memory holds.
    if deep:
        images /= MAX_LEVEL // 255
    white_level = source.preprocessing.white_level if deep and source.preprocessing else None
    spec = spec or matching.best_scaling(classifier, images, labels, white_level, verbose)
    for part in in_chunks(images):
        part[:] = spec.from_pictures(part)
    return images, spec


def _noting_files(source: Source) -> tuple[Source, dict[int, Any]]:
    """The same source, and a dict that it fills as it is read: from an image's hash to its file."""
    files: dict[int, Any] = {}
    if (with_files := source.with_files) is None:
        return source, files

    def batches() -> Iterator[Batch]:
        for images, labels, origins in with_files():
            files.update(zip(data.fingerprints(images).tolist(), origins, strict=True))
            yield images, labels

    return dataclasses.replace(source, batches=batches), files


def _with(spec: InputSpec, preprocessing: Preprocessing) -> InputSpec:
    preprocessing.check_size(spec.shape[:2])
    return dataclasses.replace(spec, preprocessing=preprocessing)
