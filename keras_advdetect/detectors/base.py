"""What a detector is: a way to turn what the guard sees into a score. Thresholds are not its business."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from keras import KerasTensor

from keras_advdetect.components import optimization
from keras_advdetect.components.training_set import TrainingSet


class ViewActivations(NamedTuple):
    """What the classifier made of the second view, and the `(N, F)` notes that came with that view."""

    logits: KerasTensor
    taps: list[KerasTensor]
    notes: KerasTensor


@dataclasses.dataclass(frozen=True)
class Activations:
    """What the guard knows of a batch, as symbolic tensors to use with Keras layers and `keras.ops`.

    Attributes:
        images: `(N, H, W, C)` in [0, 1], whatever the classifier takes.
        classes: The classifier's answers.
        distance: Each image's L2 distance to its reconstruction.
        second: The second view, if a detector asked for one.
    """

    images: KerasTensor
    logits: KerasTensor
    taps: list[KerasTensor]
    classes: KerasTensor
    distance: KerasTensor
    second: ViewActivations | None = None


Score = Callable[[Activations], KerasTensor]
View = Callable[[KerasTensor], tuple[KerasTensor, KerasTensor]]  # from images to other images, and notes on them


class Detector:
    """Override `features` to have a small network learn from them, or `fit` to do anything else."""

    name: ClassVar[str] = ""
    needs_attacks: ClassVar[bool] = True
    # The least share that it keeps of the flag, for a detector whose worth the training attacks do not show.
    least_weight: ClassVar[float] = 0.0
    # Whether it must raise the flag with no help, because it is meant for an attacker who silences all the others.
    stands_alone: ClassVar[bool] = False

    def view(self, training: TrainingSet) -> View | None:
        """A changed copy of the images for the classifier to see too. One detector of a guard may ask for it."""
        return None

    def features(self, seen: Activations) -> KerasTensor | None:
        """`(N, F)` values with no weights to learn. All detectors' features come from one pass over the rows."""
        return None

    def fit(self, training: TrainingSet, features: np.ndarray) -> Score:
        """Return the function that gives `(N,)` differentiable scores, higher for more suspicious images."""
        used = training.fooled | ~training.attacked
        head = optimization.small_network(features[used], training.fooled[used], training.rng)
        return lambda seen: head(self.features(seen))

    def own_threshold(self, clean_scores: np.ndarray) -> float:
        """The threshold by the method's own rule, for `fpr=None`."""
        raise NotImplementedError
