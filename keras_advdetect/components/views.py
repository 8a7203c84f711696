"""Views: changed copies of an image, which the classifier sees in the same batch as the image itself.

A clean image gets much the same answer in every view. An attack was tuned to the exact pixels, so it loses its hold.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.crops import rms
from keras_advdetect.components.denoiser import BROAD, FINE, Denoiser
from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.metrics import logit_margins

Estimates = Mapping[Denoiser, dict[str, KerasTensor]]  # the outputs of each denoiser
Transform = Callable[[KerasTensor, Estimates], KerasTensor]

PIXELS_PER_SHIFT = 32  # the largest shift is the image's side divided by this, and at least one pixel
MIN_MIRRORED_MARGIN = 0.8  # a mirror is used if it keeps this share of the true class's margin under a plain shift


@dataclasses.dataclass(frozen=True)
class View(abc.ABC):
    """A changed copy of each image. Detectors that name equal views share one pass of the classifier.

    Attributes:
        name: Of the part in the guard.
        denoisers: Those whose estimates the view needs.
    """

    name: ClassVar[str]
    denoisers: ClassVar[tuple[Denoiser, ...]] = ()

    @abc.abstractmethod
    def fit(self, training: TrainingSet) -> Transform:
        """Return the function from symbolic images in [0, 1], and the denoisers' outputs, to the changed images."""


@dataclasses.dataclass(frozen=True)
class Geometric(View):
    """The image mirrored and shifted, by an amount that is drawn for each guard.

    This view does not depend on what the perturbation looks like. Where a mirror changes the class, as it does for
    digits, the image is only shifted.
    """

    name = "geometric_view"

    def fit(self, training: TrainingSet) -> Transform:
        up, right = _random_shift(training)  # the denoised view moves down, so the two always differ
        plain, mirrored = Shift(-up, right), Shift(-up, right, mirror=True)
        keeps_class = _true_margin(training, mirrored) >= MIN_MIRRORED_MARGIN * _true_margin(training, plain)
        move = mirrored if keeps_class else plain
        return lambda images, _: move(images)


@dataclasses.dataclass(frozen=True)
class Denoised(View):
    """The image with the estimated perturbation reversed, and then shifted.

    For a clean or noisy image, that is a step in no particular direction. For an attacked one it is a step back, so the
    winning class falls, even if the attack was built to survive shifts and mirrors.

    Attributes:
        broad_step: How far past the broad denoiser's estimate to go, in root mean square, as a share of the budget.
        fine_step: How far past half of the fine denoiser's estimate to go, in the same unit.
    """

    broad_step: float = 0.19
    fine_step: float = 0.22

    name = "denoised_view"
    denoisers = (BROAD, FINE)

    def fit(self, training: TrainingSet) -> Transform:
        broad = Reverse(gain=1, step=self.broad_step * training.budget)
        fine = Reverse(gain=0.5, step=self.fine_step * training.budget)
        shift = Shift(*_random_shift(training))

        def transform(images: KerasTensor, estimates: Estimates) -> KerasTensor:
            images = fine(broad(images, estimates[BROAD]["estimate"]), estimates[FINE]["estimate"])
            return shift(layers.ReLU(max_value=1)(images))

        return transform


def _random_shift(training: TrainingSet) -> tuple[int, int]:
    """Odd shifts, since a network's strides make it all but blind to even ones."""
    vertical, horizontal = (
        int(training.rng.choice(range(1, max(side // PIXELS_PER_SHIFT, 1) + 1, 2))) for side in training.spec.shape[:2]
    )
    return vertical, horizontal * int(training.rng.choice([-1, 1]))


def _true_margin(training: TrainingSet, move: "Shift") -> float:
    """The true class's mean logit margin on some originals, once they are moved."""
    count = max(chunk_size(training.spec.shape), 32)
    logits = training.classifier.predict(training.spec.from_unit(move(training.originals[:count]).numpy()))
    return float(np.mean(logit_margins(logits, training.labels[:count])))


@keras.saving.register_keras_serializable("keras_advdetect")
class Shift(keras.Layer):
    """Mirrors images if asked, and then moves them down and right by whole pixels, so that they stay as sharp."""

    def __init__(self, down: int, right: int, mirror: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.down, self.right, self.mirror = down, right, mirror

    def call(self, images: Tensor) -> Tensor:
        _, height, width, _ = images.shape
        down, right = int(np.clip(self.down, -height, height)), int(np.clip(self.right, -width, width))
        images = tf.reverse(images, [2]) if self.mirror else images
        images = tf.pad(
            images, [(0, 0), (max(down, 0), max(-down, 0)), (max(right, 0), max(-right, 0)), (0, 0)], "SYMMETRIC"
        )
        return tf.slice(images, (0, max(-down, 0), max(-right, 0), 0), (-1, height, width, -1))

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "down": self.down, "right": self.right, "mirror": self.mirror}


@keras.saving.register_keras_serializable("keras_advdetect")
class Reverse(keras.Layer):
    """Subtracts `gain` times an estimated perturbation, and goes on in that direction by `step` in root mean square."""

    def __init__(self, gain: float, step: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gain, self.step = gain, step

    def call(self, images: Tensor, estimate: Tensor) -> Tensor:
        return images - estimate * (self.gain + self.step / rms(estimate))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "gain": self.gain, "step": self.step}
