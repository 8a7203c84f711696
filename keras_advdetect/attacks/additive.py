"""PGD whose perturbation is kept to a subspace, so that it does not look like colour noise."""

import dataclasses
import math

import numpy as np

from keras_advdetect.attacks.base import Amount
from keras_advdetect.attacks.budgeted import BudgetedAttack
from keras_advdetect.attacks.loop import State, per_image
from keras_advdetect.attacks.parametric import ParametricAttack, Shape, coarse, enlarged
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.corruptions import jpeg_round_trip


@dataclasses.dataclass(frozen=True)
class AdditiveAttack(ParametricAttack, BudgetedAttack):
    """Adds `epsilon` times the parameters, which are spread over the pixels and channels if there are fewer."""

    NORMS = (math.inf,)

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return image_shape

    def render(self, parameters: Tensor, state: State) -> Tensor:
        return state["origin"] + per_image(state["epsilon"]) * enlarged(parameters, state)

    def saved(self, images: Tensor, state: State) -> Tensor:
        return self.submitted(images, state)


@dataclasses.dataclass(frozen=True)
class LuminancePGD(AdditiveAttack):
    """Changes red, green and blue by the same amount at each pixel, so that it adds no colour noise.

    Call it as `attack(model, images, labels)`. It returns images of the same shape, type and range.

    Args:
        epsilon: The largest change to a pixel, as a fraction of the pixel range.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of `epsilon`, and stops at a logit margin of 3.

    Example:
        attacked = LuminancePGD(8 / 255)(model, images, labels)
    """

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return coarse(image_shape, 1, channels=1)


@dataclasses.dataclass(frozen=True)
class LowFrequencyPGD(AdditiveAttack):
    """Adds a smooth perturbation, which survives blur and resizing (Guo, Frank and Weinberger, 2019).

    Call it as `attack(model, images, labels)`. It returns images of the same shape, type and range.

    Args:
        epsilon: The largest change to a pixel, as a fraction of the pixel range.
        scale: The perturbation is made at the image's resolution divided by this.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of `epsilon`, and stops at a logit margin of 3.

    Example:
        attacked = LowFrequencyPGD(12 / 255, scale=4)(model, images, labels)
    """

    scale: float = 4

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return coarse(image_shape, self.scale, image_shape[2])


@dataclasses.dataclass(frozen=True)
class JpegPGD(AdditiveAttack):
    """PGD through a real JPEG codec, so that it still works once saved (Athalye, Carlini and Wagner, 2018).

    Call it as `attack(model, images, labels)`. It returns the decoded JPEG files, in the shape, type and range of
    `images`. The codec's own error comes on top of `epsilon`.

    Args:
        epsilon: The largest change to a pixel before compression, as a fraction of the pixel range.
        quality: The JPEG quality, from 1 to 100: one number, or one for each image.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of `epsilon`, and stops at a logit margin of 3.

    Raises:
        ValueError: If the images have neither one channel nor three.

    Example:
        attacked = JpegPGD(8 / 255, quality=75)(model, images, labels)
    """

    quality: Amount = 75

    AMOUNTS = (*AdditiveAttack.AMOUNTS, "quality")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= np.min(self.quality) <= np.max(self.quality) <= 100:
            raise ValueError(f"`quality` must be from 1 to 100. Received: quality={self.quality}")

    def saved(self, images: Tensor, state: State) -> Tensor:
        return jpeg_round_trip(images, state["quality"])
