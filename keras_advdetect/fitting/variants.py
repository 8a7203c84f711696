"""Attacks that exist only to show the detectors more of the ways in which a perturbation can look."""

import dataclasses

import tensorflow as tf

from keras_advdetect.attacks import AveragedPGD, DeepFool, LowFrequencyPGD, LuminancePGD, norms
from keras_advdetect.attacks.additive import AdditiveAttack
from keras_advdetect.attacks.loop import State, per_image
from keras_advdetect.attacks.parametric import Shape, coarse
from keras_advdetect.backend.types import Tensor


@dataclasses.dataclass(frozen=True)
class MidtoneDeepFool(DeepFool):
    """Leaves black and white pixels nearly alone, as do attacks that work through `tanh`."""

    def ease(self, images: Tensor) -> Tensor:
        return 4 * images * (1 - images) + 0.03


@dataclasses.dataclass(frozen=True)
class NoisyAveragedPGD(AveragedPGD):
    """Starts from uniform noise and keeps much of it, as do attacks that take many small steps with no momentum."""

    def start(self, state: State, seed: Tensor) -> State:
        return {
            **super().start(state, seed),
            "images": norms.random_start(state["origin"], state["epsilon"], self.norm, seed),
        }


@dataclasses.dataclass(frozen=True)
class TexturePGD(LuminancePGD):
    """Changes brightness where the image has edges and texture, which hide it. `epsilon` is the mean limit."""

    def render(self, parameters: Tensor, state: State) -> Tensor:
        origin = state["origin"]
        detail = tf.sqrt(_box_blur((origin - _box_blur(origin, 3)) ** 2, 2))
        return origin + per_image(state["epsilon"]) * parameters * detail / _mean(detail + 1e-4)

    def saved(self, images: Tensor, state: State) -> Tensor:
        return super(AdditiveAttack, self).saved(images, state)  # rounding must not cut it back to `epsilon`


@dataclasses.dataclass(frozen=True)
class SmoothLuminancePGD(LowFrequencyPGD):
    """A smooth change of brightness alone."""

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return coarse(image_shape, self.scale, channels=1)


@dataclasses.dataclass(frozen=True)
class BandPassPGD(LowFrequencyPGD):
    """Leaves out the coarsest and the finest frequencies."""

    def render(self, parameters: Tensor, state: State) -> Tensor:
        change = super().render(parameters, state) - state["origin"]
        return state["origin"] + change - _box_blur(change, 3)


def _box_blur(images: Tensor, size: int) -> Tensor:
    return tf.nn.avg_pool2d(images, size, 1, "SAME")


def _mean(images: Tensor) -> Tensor:
    return tf.reduce_mean(images, (1, 2, 3), keepdims=True)
