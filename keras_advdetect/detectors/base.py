"""What a detector is: a way to turn the guard's activations into a score. Thresholds are not its business."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from keras import KerasTensor

from keras_advdetect.components.denoiser import Denoiser
from keras_advdetect.components.heads import binary_head
from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.components.views import Estimates, View


@dataclasses.dataclass(frozen=True)
class ViewActivations:
    """What the classifier makes of one view.

    Attributes:
        logits: `(N, classes)`.
        taps: The outputs of the watched layers.
    """

    logits: KerasTensor
    taps: list[KerasTensor]


@dataclasses.dataclass(frozen=True)
class Activations:
    """What the guard knows of a batch, as symbolic tensors to use with Keras layers and `keras.ops`.

    Attributes:
        images: `(N, H, W, C)` in [0, 1], whatever range the classifier takes.
        logits: `(N, classes)`, from the classifier.
        taps: The outputs of the watched layers.
        classes: `(N,)`, the classifier's answers.
        distance: `(N,)`, each image's L2 distance to its reconstruction, in the classifier's own units.
        views: The activations under each view that a detector has named.
        denoised: The outputs of each denoiser that a detector or a view has named.

    Example:
        >>> change = seen.views[Geometric()].logits - seen.logits
    """

    images: KerasTensor
    logits: KerasTensor
    taps: list[KerasTensor]
    classes: KerasTensor
    distance: KerasTensor
    views: Mapping[View, ViewActivations]
    denoised: Estimates

    def map(self, function: Callable[[KerasTensor], KerasTensor]) -> "Activations":
        """The same structure, with `function` applied to every tensor."""

        def mapped(value: Any) -> Any:
            if isinstance(value, Activations | ViewActivations):
                return type(value)(**mapped(vars(value)))
            if isinstance(value, Mapping):
                return {key: mapped(each) for key, each in value.items()}
            return [mapped(each) for each in value] if isinstance(value, list) else function(value)

        return mapped(self)


# Gives one score for each image, or a dict with that under "score" and further outputs under their own names.
Score = Callable[[Activations], KerasTensor | dict[str, KerasTensor]]


class Detector:
    """The base class of detectors.

    Override `features` to have a small network learn from them, or `fit` to do anything else.

    Attributes:
        name: Of the detector in the guard's summary, card and report. By default the class's name, in snake case.
        needs_attacks: Whether it learns from attacked images.
        views: The changed copies of each image that it wants the classifier to see, such as `Geometric()`.
        denoisers: The denoisers whose outputs it reads.
        weight: Its weight in the guard's score, beside 1 for `SecondView` and at most 0.2 for the others in a preset.
        stands_alone: Whether it must raise the flag without help, against an attacker who silences all the others.

    Example:
        >>> class TopLogit(Detector):
        ...     def features(self, seen):
        ...         return keras.ops.max(seen.logits, 1, keepdims=True)
        >>> guard = kad.fit_detectors(model, ds, detectors=[TopLogit(), Margin()])
    """

    name: ClassVar[str] = ""
    needs_attacks: ClassVar[bool] = True
    views: ClassVar[tuple[View, ...]] = ()
    denoisers: ClassVar[tuple[Denoiser, ...]] = ()
    weight: ClassVar[float] = 0.5
    stands_alone: ClassVar[bool] = False

    def features(self, seen: Activations) -> Any:
        """Return `(N, F)` values that have no weights to learn, or None. One pass computes them for all detectors."""
        return None

    def fit(self, training: TrainingSet, features: Any) -> Score:
        """Learn from the training set, and from the values that `features` gave for each of its rows.

        Returns:
            A function from `Activations` to `(N,)` differentiable scores, which are higher for more suspicious images.
            It may return a dict instead, with those under `"score"`. `guard.inspect` then gives its other entries too.
        """
        head = binary_head(training, features)
        return lambda seen: head(self.features(seen))

    def own_threshold(self, clean_scores: np.ndarray) -> float:
        """Return the threshold by the rule of the method's own paper, for `fpr=None`."""
        raise NotImplementedError
