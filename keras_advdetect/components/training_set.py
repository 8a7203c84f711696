"""The images that the parts of a guard learn from."""

import dataclasses

import numpy as np

from keras_advdetect.classifier import Classifier
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.progress import Verbose


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """The images that a detector learns from. Each row is one of the `originals` plus a perturbation, or zero.

    The originals come first, then their corrupted copies, and then their attacked copies.

    Attributes:
        classifier: The classifier to guard.
        spec: The images that it takes.
        originals: Clean images, `(N, H, W, C)` in [0, 1].
        labels: The class of each original.
        sources: For each row, the index of its original.
        perturbations: For each row, what was added to its original.
        attacked: For each row, whether its perturbation is an attack.
        fooled: For each row, whether it is an attack that changed a right answer into a wrong one.
        budget: An L∞ budget, as a fraction of the pixel range, at which the classifier is almost always fooled.
        rng: The source of every random choice, so that a seed repeats the guard.
        verbose: Whether to show progress.

    Example:
        >>> successful_attacks = training.images(np.flatnonzero(training.fooled))
    """

    classifier: Classifier
    spec: InputSpec
    originals: np.ndarray
    labels: np.ndarray
    sources: np.ndarray
    perturbations: np.ndarray
    attacked: np.ndarray
    fooled: np.ndarray
    budget: float
    rng: np.random.Generator
    verbose: Verbose = False

    @property
    def corrupted(self) -> np.ndarray:
        """For each row, whether it is a clean image under a corruption."""
        return ~self.attacked & (np.arange(len(self.sources)) >= len(self.originals))

    def images(self, rows: np.ndarray | slice) -> np.ndarray:
        """The images of these rows, in [0, 1]."""
        return np.clip(self.originals[self.sources[rows]] + self.perturbations[rows], 0, 1)

    def with_answers(self, classes: np.ndarray) -> "TrainingSet":
        """The same rows, with `fooled` set from the classifier's answer for each."""
        right = classes == self.labels[self.sources]
        return dataclasses.replace(self, fooled=self.attacked & ~right & right[self.sources])
