"""Brings a data set to a classifier, at its size and in its pixel range."""

import math
from collections.abc import Sequence
from typing import Any

from keras_advdetect import data
from keras_advdetect.backend.batching import in_chunks
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.data.image_set import ImageSet
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.loading import matching
from keras_advdetect.progress import Verbose, progress

MAX_BYTES = 1 << 30  # of images held at once
DEFAULT_SIDE = 224  # for picture files, where the model takes any size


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
    verbose: Verbose = False,
) -> ImageSet:
    """Up to `limit` images of `ds`, and at most `MAX_BYTES`. Without `pixels`, the images tell what they are.

    It is an error if the `needed` number of images would not fit.
    """
    if isinstance(ds, ImageSet):
        return ds[:limit]
    shape = spec.shape if spec else tuple(side or DEFAULT_SIDE for side in classifier.input_shape)
    source = data.open_source(
        ds, shape, split=split, limit=min(limit, max_images_in_memory(shape)), class_names=class_names
    )
    with progress("Reading", source.count, verbose) as advance:
        images, labels = data.sample(source, limit, seed, MAX_BYTES // 4, advance)
    if len(images) == max_images_in_memory(images.shape[1:]) < needed:
        raise ValueError(
            f"This needs {needed} images, and only {len(images)} of shape {images.shape[1:]} fit within the limit of "
            f"{MAX_BYTES >> 20} MiB. Ask for a higher `fpr`."
        )
    images = classifier.conform(images)
    if spec and images.shape[1:] != spec.shape:
        raise ValueError(f"The guard takes images of shape {spec.shape}. Received: images of {images.shape[1:]}")
    if labels is not None and not 0 <= labels.min() <= labels.max() < classifier.num_classes:
        raise ValueError(
            f"The model has the classes 0 to {classifier.num_classes - 1}. "
            f"Received: labels from {labels.min()} to {labels.max()}"
        )
    if source.pictures:
        spec = spec or matching.best_scaling(classifier, images, labels, verbose)
        for part in in_chunks(images):
            part[:] = spec.from_pictures(part)  # in place, since the sample may be most of what memory holds
    elif spec:
        spec.check(images, spec.SLACK)
    else:
        spec = classifier.spec_of(images)
    names = source.class_names if len(source.class_names or ()) == classifier.num_classes else None
    if labels is None:
        return ImageSet(images, classifier.predict(images).argmax(1), spec, names)
    labelled = ImageSet(images, labels, spec, names)
    matching.check(classifier, labelled, source.class_names, verbose)
    return labelled


def max_images_in_memory(shape: Sequence[int]) -> int:
    """How many images of this shape may be held at once."""
    return max(MAX_BYTES // max(4 * math.prod(shape), 1), 1)
