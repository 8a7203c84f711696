"""Detects that a classifier was trained on the images given, and makes copies that it has not memorised.

A classifier is more confident on its training images than on new ones, so a threshold set on them would flag new
images too often. A slightly rotated and scaled training image gets about the confidence of a new one.
"""

import numpy as np

from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.data import corruptions
from keras_advdetect.data.image_set import ImageSet
from keras_advdetect.metrics import logit_margins

LOW_MARGIN = 0.1  # of the median logit margin: below it, the classifier is wrong or unsure
RATIO = 3.5  # warping makes low margins two or three times as common among new images, and more among training images
PROBE_CHUNKS = 8  # about 2,000 small images, or 128 photos


def warped(clean: ImageSet, rng: np.random.Generator) -> np.ndarray:
    """The images, each rotated, scaled and shifted a little."""
    parts = (corruptions.warped(clean.spec.to_unit(part.images), rng) for part in clean.parts())
    return np.concatenate([clean.spec.from_unit(part) for part in parts])


def memorised(classifier: Classifier, clean: ImageSet, logits: np.ndarray | None = None) -> bool:
    """Whether warping the images makes low margins far more common. Passing their `logits` saves a pass."""
    clean = clean[: PROBE_CHUNKS * chunk_size(clean.spec.shape)]
    logits = classifier.predict(clean.images) if logits is None else logits[: len(clean)]
    margins = logit_margins(logits, clean.labels)
    low, rng = LOW_MARGIN * np.median(margins), np.random.default_rng(0)
    allowed, left = RATIO * (np.sum(margins < low) + 1) - 1, len(clean)
    for part in clean.parts():
        if not 0 <= allowed < left:  # the rest cannot change the answer
            break
        allowed -= np.sum(logit_margins(classifier.predict(warped(part, rng)), part.labels) < low)
        left -= len(part)
    return bool(allowed < 0)
