"""The images that the parts of a guard learn from."""

import dataclasses
from typing import Any

import numpy as np

from keras_advdetect.classifier import Classifier
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.progress import Verbose


@dataclasses.dataclass
class TrainingSet:
    """The images to learn from. Each row is one of the `originals` plus a change, which may be none.

    The originals come first, then the ordinary changes, then the attacks.

    Attributes:
        originals: Clean images in [0, 1].
        labels: Their classes.
        sources: Each row's original.
        attacked: Whether each row's change is an attack, rather than none or an ordinary one.
        fooled: Whether it is an attack that worked. Known by the time of `Detector.fit`.
        budget: An L∞ budget at which the classifier is all but always fooled.
        shared: Parts that several detectors use, so that each is fitted once.
    """

    classifier: Classifier
    spec: InputSpec
    originals: np.ndarray
    labels: np.ndarray
    sources: np.ndarray
    changes: np.ndarray
    attacked: np.ndarray
    fooled: np.ndarray
    budget: float
    rng: np.random.Generator
    verbose: Verbose = False
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def images(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.clip(self.originals[self.sources[rows]] + self.changes[rows], 0, 1)
