"""Attacks that edit a picture as a photo editor could, and add no noise."""

import dataclasses

import tensorflow as tf

from keras_advdetect.attacks.base import Amount
from keras_advdetect.attacks.loop import State, per_image
from keras_advdetect.attacks.parametric import ParametricAttack, Shape, coarse, enlarged
from keras_advdetect.backend.types import Tensor

CURVE_SEGMENTS = 24


@dataclasses.dataclass(frozen=True)
class Warp(ParametricAttack):
    """Moves each part of the image a little, along a smooth flow field (Xiao et al., 2018).

    Call it as `attack(model, images, labels)`. It returns images of the same shape, type and range.

    Args:
        distance: The furthest that anything moves along each axis, in pixels.
        scale: The flow field has one point for every so many pixels.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of `distance`, and stops at a logit margin of 3.

    Example:
        attacked = Warp(distance=0.5)(model, images, labels)
    """

    distance: Amount = 0.5
    scale: float = 2

    AMOUNTS = (*ParametricAttack.AMOUNTS, "distance")

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return coarse(image_shape, self.scale, channels=2)

    def render(self, parameters: Tensor, state: State) -> Tensor:
        _, height, width, channels = state["origin"].shape
        grid = tf.cast(tf.stack(tf.meshgrid(range(height), range(width), indexing="ij"), 2), tf.float32)
        places = grid + per_image(state["distance"]) * enlarged(parameters, state)
        flat = tf.reshape(state["origin"], (-1, height * width, channels))
        corner, images = tf.floor(places), 0.0
        for offset in ((0, 0), (0, 1), (1, 0), (1, 1)):
            row, column = tf.unstack(tf.cast(corner, tf.int32) + offset, axis=3)
            index = tf.clip_by_value(row, 0, height - 1) * width + tf.clip_by_value(column, 0, width - 1)
            weights = tf.where(tf.equal(offset, 1), places - corner, 1 - places + corner)
            images += weights[..., :1] * weights[..., 1:] * tf.gather(flat, index, batch_dims=1)
        return images


@dataclasses.dataclass(frozen=True)
class Recolor(ParametricAttack):
    """Bends each channel's tone curve, in the same way all over the image (Laidlaw and Feizi, 2019).

    Call it as `attack(model, images, labels)`. It returns images of the same shape, type and range.

    Args:
        strength: The largest change to a value, as a fraction of the pixel range.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of `strength`, and stops at a logit margin of 3.

    Example:
        attacked = Recolor(strength=0.06)(model, images, labels)
    """

    strength: Amount = 0.06

    AMOUNTS = (*ParametricAttack.AMOUNTS, "strength")

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return 1, image_shape[2], CURVE_SEGMENTS + 1

    def render(self, parameters: Tensor, state: State) -> Tensor:
        images, channels = state["origin"], state["origin"].shape[3]
        points = tf.reshape(parameters, (-1, channels * (CURVE_SEGMENTS + 1)))
        segment = tf.minimum(tf.floor(images * CURVE_SEGMENTS), CURVE_SEGMENTS - 1)
        index = tf.cast(segment, tf.int32) + tf.range(channels) * (CURVE_SEGMENTS + 1)
        below, above = (tf.gather(points, index + end, batch_dims=1) for end in (0, 1))
        return images + per_image(state["strength"]) * (below + (images * CURVE_SEGMENTS - segment) * (above - below))


@dataclasses.dataclass(frozen=True)
class Shading(ParametricAttack):
    """Multiplies the image by a smooth pattern of light and shade, as uneven lighting would.

    Call it as `attack(model, images, labels)`. It returns images of the same shape, type and range.

    Args:
        strength: The most by which a pixel gets brighter or darker, as a share of its own value.
        scale: The pattern has one point for every so many pixels.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of `strength`, and stops at a logit margin of 3.

    Example:
        attacked = Shading(strength=0.2)(model, images, labels)
    """

    strength: Amount = 0.2
    scale: float = 3

    AMOUNTS = (*ParametricAttack.AMOUNTS, "strength")

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return coarse(image_shape, self.scale, channels=1)

    def render(self, parameters: Tensor, state: State) -> Tensor:
        return state["origin"] * (1 + per_image(state["strength"]) * enlarged(parameters, state))


@dataclasses.dataclass(frozen=True)
class Reflection(ParametricAttack):
    """Blends each part of the image a little with the image turned upside down, as a reflection in glass would.

    Call it as `attack(model, images, labels)`. It returns images of the same shape, type and range.

    Args:
        strength: The largest share of the reflection. A negative share moves a pixel away from it.
        scale: The share is chosen at one point for every so many pixels.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of `strength`, and stops at a logit margin of 3.

    Example:
        attacked = Reflection(strength=0.25)(model, images, labels)
    """

    strength: Amount = 0.25
    scale: float = 2

    AMOUNTS = (*ParametricAttack.AMOUNTS, "strength")

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return coarse(image_shape, self.scale, channels=1)

    def render(self, parameters: Tensor, state: State) -> Tensor:
        origin = state["origin"]
        return origin + per_image(state["strength"]) * enlarged(parameters, state) * (tf.reverse(origin, [1]) - origin)
