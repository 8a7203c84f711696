"""Stand-ins for new images, where a user has only those that the classifier was trained on.

A classifier is surer of its training images than of new ones, so a threshold set on them would flag new ones too
often. It is no surer of a warped training image, which can therefore take a new one's place.
"""

import numpy as np

from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.data import corruptions
from keras_advdetect.data.image_set import ImageSet

RATIO = 3.5  # warping makes doubtful images two or three times as common among new ones, and more among learned ones


def warped(clean: ImageSet, rng: np.random.Generator) -> np.ndarray:
    parts = (corruptions.warped(clean.spec.to_unit(part.images), rng) for part in clean.parts())
    return np.concatenate([clean.spec.from_unit(part) for part in parts])


def memorised(classifier: Classifier, clean: ImageSet, logits: np.ndarray | None = None) -> bool:
    """Whether the classifier is wrong or in doubt far more often on the images warped. Known `logits` spare a pass."""
    clean = clean[: 8 * chunk_size(clean.spec.shape)]
    logits = classifier.predict(clean.images) if logits is None else logits[: len(clean)]
    plain = _leads(logits, clean.labels)
    doubt, rng = 0.1 * np.median(plain), np.random.default_rng(0)
    wanted, left = RATIO * (np.sum(plain < doubt) + 1) - 1, len(clean)
    for part in clean.parts():
        if not 0 <= wanted < left:  # the rest cannot change the answer
            break
        wanted -= np.sum(_leads(classifier.predict(warped(part, rng)), part.labels) < doubt)
        left -= len(part)
    return bool(wanted < 0)


def _leads(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    own = np.arange(logits.shape[1]) == labels[:, None]
    return logits[own] - np.where(own, -np.inf, logits).max(1)
