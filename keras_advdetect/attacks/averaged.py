"""Expectation over transformation (Athalye et al., 2018)."""

import dataclasses

import tensorflow as tf

from keras_advdetect.attacks.gradient import MIM
from keras_advdetect.attacks.loop import State
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.types import Tensor


@dataclasses.dataclass(frozen=True)
class AveragedPGD(MIM):
    """PGD with expectation over transformation (EOT), whose results survive small shifts and mirroring.

    Each step sees the images under one random shift and mirror, and momentum averages the steps. It cannot stop early,
    since no step sees the image as it is.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The number of gradient steps.
        step_size: A step's length, in the unit of `epsilon`. By default the steps add up to 2.5 budgets, or 10 in L1.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        loss: What the steps raise: cross-entropy (`"ce"`), the logit `"margin"`, or the scale-free `"dlr"`.
        decay: The share of the momentum that is kept from one step to the next.
        shift: The largest shift, in pixels.
        mirror: Whether half of the steps see a mirrored image. Turn it off where that changes the class, as with
            digits.

    Example:
        attacked = kad.attacks.AveragedPGD(8 / 255, shift=2)(model, images, labels)

    Reference:
        Athalye et al., 2018. Synthesizing Robust Adversarial Examples.
    """

    steps: int = 20
    _: dataclasses.KW_ONLY
    shift: int = 2
    mirror: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.early_stop:
            raise ValueError("AveragedPGD cannot stop early: its steps see moved images alone.")

    def objective(self, victim: Victim, images: Tensor, state: State, seed: Tensor) -> tuple[Tensor, Tensor]:
        _, height, width, _ = images.shape
        top, left = tf.unstack(tf.random.stateless_uniform([2], [seed[0], 0], 0, 2 * self.shift + 1, tf.int32))
        border = [(0, 0), (self.shift, self.shift), (self.shift, self.shift), (0, 0)]
        moved = tf.slice(tf.pad(images, border, "SYMMETRIC"), (0, top, left, 0), (-1, height, width, -1))
        if self.mirror:
            moved = tf.where(seed[0] % 2 == 0, moved, tf.reverse(moved, [2]))
        return super().objective(victim, tf.ensure_shape(moved, images.shape), state, seed)
