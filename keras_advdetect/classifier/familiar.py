"""Stand-ins for new images, where a user has only those that the classifier was trained on.

A classifier is surer of its training images than of new ones, so a threshold set on them would flag new ones too
often. It is no surer of a warped training image, which can therefore take a new one's place.
"""

import numpy as np

from keras_advdetect import changes
from keras_advdetect.classifier.batches import handful
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.classifier.labelled import Labelled

RATIO = 3.5  # warping makes doubtful images two or three times as common among new ones, and more among learned ones


def warped(clean: Labelled, rng: np.random.Generator) -> np.ndarray:
    parts = (changes.warped(clean.pixels.to_unit(part.images), rng) for part in clean.parts())
    return np.concatenate([clean.pixels.from_unit(part) for part in parts])


def memorised(classifier: Classifier, clean: Labelled, logits: np.ndarray | None = None) -> bool:
    """Whether the classifier is wrong or in doubt far more often on the images warped. Known `logits` spare a pass."""
    clean = clean[: 8 * handful(clean.pixels.shape)]
    logits = classifier.predict(clean.images) if logits is None else logits[: len(clean)]
    own = np.eye(classifier.num_classes, dtype=bool)[clean.labels]
    plain, moved = (
        each[own] - np.where(own, -np.inf, each).max(1)
        for each in (logits, classifier.predict(warped(clean, np.random.default_rng(0))))
    )
    doubt = 0.1 * np.median(plain)
    return bool(np.sum(moved < doubt) + 1 > RATIO * (np.sum(plain < doubt) + 1))
