"""Expectation over transformation (Athalye et al., 2018)."""

import dataclasses

import tensorflow as tf

from keras_advdetect.attacks.gradient import MIM
from keras_advdetect.attacks.loop import State
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.types import Tensor


@dataclasses.dataclass(frozen=True)
class AveragedPGD(MIM):
    """PGD averaged over small shifts and mirrors, so that its results fool a second view of the image too.

    Each step sees every image under one random move, and momentum averages the steps.

    Attributes:
        shift: The largest shift, in pixels.
        mirror: Whether half of the moves are mirrored. Turn it off where a mirror changes the class.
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
            moved = tf.where(seed[0] % 2 == 0, moved, moved[:, :, ::-1])
        return super().objective(victim, tf.ensure_shape(moved, images.shape), state, seed)
