"""Attacks that repaint a small part of the image freely."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from keras_advdetect.attacks.base import Amount
from keras_advdetect.attacks.loop import State, per_image
from keras_advdetect.attacks.parametric import ParametricAttack, Shape
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.types import Tensor


@dataclasses.dataclass(frozen=True)
class Patch(ParametricAttack):
    """Repaints one square of each image, at a random place, with no limit on its colours (Brown et al., 2017).

    Call it as `attack(model, images, labels)`. It returns images of the same shape, type and range.

    Args:
        area: The square's share of the image: one number, or one for each image.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of the pixel range, and stops at a logit margin of 3.
        seed: Repeats the places.

    Example:
        attacked = Patch(area=0.02, seed=0)(model, images, labels)
    """

    area: Amount = 0.02

    AMOUNTS = (*ParametricAttack.AMOUNTS, "area")

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return image_shape

    def render(self, parameters: Tensor, state: State) -> Tensor:
        return state["origin"] + state["mask"] * parameters

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        sizes = state["origin"].shape[1:3]
        side = per_image(tf.round(tf.sqrt(state["area"] * math.prod(sizes))))

        def covered(axis: int) -> Tensor:
            """Whether each row or column crosses the square, which keeps off the edges, where it would do little."""
            place = tf.random.stateless_uniform(tf.shape(side), seed + [axis + 1, 0], 0.2, 0.8)
            positions = tf.reshape(tf.range(sizes[axis], dtype=tf.float32), (-1, 1) if axis else (-1, 1, 1))
            offsets = positions - tf.round(place * (sizes[axis] - side))
            return (offsets >= 0) & (offsets < side)

        return super().perturb(victim, {**state, "mask": tf.cast(covered(0) & covered(1), tf.float32)}, seed)


@dataclasses.dataclass(frozen=True)
class Frame(ParametricAttack):
    """Repaints a thin border, and leaves the rest of each image as it is (Zajac et al., 2019).

    Call it as `attack(model, images, labels)`. It returns images of the same shape, type and range.

    Args:
        width: The border's width, as a share of the image's shorter side. It is at least one pixel.
        steps, step_size, early_stop, confidence: As for every `ParametricAttack`. By default it takes up to 30 steps
            of an eighth of the pixel range, and stops at a logit margin of 3.

    Example:
        attacked = Frame(width=0.02)(model, images, labels)
    """

    width: Amount = 0.02

    AMOUNTS = (*ParametricAttack.AMOUNTS, "width")

    def parameter_shape(self, image_shape: Shape) -> Shape:
        return image_shape

    def render(self, parameters: Tensor, state: State) -> Tensor:
        sizes = state["origin"].shape[1:3]
        rows, columns = (np.minimum(np.arange(size), np.arange(size)[::-1]) for size in sizes)
        depth = np.minimum.outer(rows, columns)[..., None].astype(np.float32)  # each pixel's distance from the edge
        pixels = per_image(tf.maximum(tf.round(state["width"] * min(sizes)), 1))
        return state["origin"] + tf.cast(pixels > depth, tf.float32) * parameters
