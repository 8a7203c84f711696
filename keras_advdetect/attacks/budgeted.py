"""Attacks that do the most harm within a budget."""

import dataclasses
import math
from typing import Literal

import numpy as np
import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, Attack
from keras_advdetect.attacks.loop import State
from keras_advdetect.attacks.victim import Target, Victim
from keras_advdetect.backend.types import Tensor

Loss = Literal["ce", "margin", "dlr"]

# A margin or a score must clear its mark by this much, since float32 results differ between batches and kernels.
SAFETY = 1e-3


@dataclasses.dataclass(frozen=True)
class BudgetedAttack(Attack):
    """An attack that stays within `epsilon` of each image, in the norm `norm`, on images scaled to [0, 1]."""

    epsilon: Amount = 8 / 255
    _: dataclasses.KW_ONLY
    norm: float = math.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epsilon", "step_size") if self.norm == math.inf else ():
            if (amount := np.max(getattr(self, name, None) or 0)) > 1:
                raise ValueError(
                    f"`{name}` is a fraction of the pixel range, so in L∞ it is at most 1, whatever the images' scale. "
                    f"For {amount:g} levels of 255, pass {amount:g} / 255. Received: {name}={amount:g}"
                )

    def check(self, target: Target) -> None:
        super().check(target)
        whole_image = math.prod(side or math.inf for side in target.classifier.input_shape) ** (1 / self.norm)
        if np.max(self.epsilon, initial=0) > whole_image:
            raise ValueError(
                f"`epsilon` is measured on images scaled to [0, 1], where black and white are {whole_image:.4g} apart "
                f"in L{self.norm}. Divide a budget in 8-bit levels by 255. Received: epsilon={np.max(self.epsilon):g}"
            )

    def project(self, images: Tensor, state: State) -> Tensor:
        return norms.project(images, state["origin"], state["epsilon"], self.norm)

    def submitted(self, images: Tensor, state: State) -> Tensor:
        """The images as the model will get them."""
        return norms.to_8_bits_within(images, state["origin"], state["epsilon"], self.norm) if self.quantize else images


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossAttack(BudgetedAttack):
    """A budgeted attack that raises a `loss`: cross-entropy, the logit margin, or Croce and Hein's scale-free DLR."""

    loss: Loss = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in ("ce", "margin", "dlr"):
            raise ValueError(f'`loss` must be "ce", "margin" or "dlr". Received: loss={self.loss!r}')

    def objective(self, victim: Victim, images: Tensor, state: State, seed: Tensor) -> tuple[Tensor, Tensor]:
        """What to raise, and the margin by which the attack has succeeded."""
        logits = victim.logits(images)
        return self.gain(logits, state["labels"]), self.margin(logits, state["labels"])

    def gain(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.loss == "ce":
            return (-1 if self.targeted else 1) * _cross_entropy(logits, labels)
        if self.loss == "margin" or logits.shape[1] < 3:  # with two classes, DLR has no scale to divide by
            return self.exact_margin(logits, labels)
        top = tf.math.top_k(logits, min(logits.shape[1], 4 if self.targeted else 3)).values
        return self.exact_margin(logits, labels) / (top[:, 0] - tf.reduce_mean(top[:, 2:], 1) + 1e-12)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, written on the log-odds against the label so that a confident model keeps its gradient.

    The stock form subtracts two numbers near 1, and so loses the label's own term beyond a margin of about 16.
    """
    own = tf.one_hot(labels, logits.shape[1], True, False)
    odds = tf.reduce_logsumexp(tf.where(own, -math.inf, logits), 1) - tf.reduce_sum(tf.where(own, logits, 0.0), 1)
    slope = tf.stop_gradient(tf.sigmoid(tf.maximum(odds, -30.0)))
    return tf.stop_gradient(tf.nn.softplus(odds)) + slope * (odds - tf.stop_gradient(odds))
