"""The reconstructive attack of Frosst, Sabour and Hinton (2018)."""

import dataclasses

import tensorflow as tf

from keras_advdetect.attacks.base import Amount
from keras_advdetect.attacks.gradient import BIM
from keras_advdetect.attacks.loop import State
from keras_advdetect.attacks.victim import Target, Victim
from keras_advdetect.backend.types import Tensor


@dataclasses.dataclass(frozen=True)
class RBIM(BIM):
    """Reconstructive BIM: fools the classifier while it keeps the reconstruction error low.

    It draws each image towards its reconstruction from the wrong class. If it is not targeted, it aims at each image's
    second likeliest class.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The number of gradient steps.
        step_size: A step's length, in the unit of `epsilon`. By default the steps add up to 2.5 budgets, or 10 in L1.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        loss: What the steps raise: cross-entropy (`"ce"`), the logit `"margin"`, or the scale-free `"dlr"`.
        early_stop: Whether to stop each image as soon as it fools the model.
        confidence: The logit margin that `early_stop` waits for.
        weight: The weight of the squared reconstruction distance, beside the classification loss.

    Raises:
        ValueError: When it is called on anything but a guard, or a model that has `reconstruct(images, classes)`.

    Example:
        attacked = kad.attacks.RBIM(0.3, steps=100)(guard, images, labels)

    Reference:
        Frosst, Sabour and Hinton, 2018. DARCCC: Detecting Adversaries by Reconstruction from Class Conditional
            Capsules.
    """

    steps: int = 100
    _: dataclasses.KW_ONLY
    weight: Amount = 1.0

    def check(self, target: Target) -> None:
        super().check(target)
        if target.classifier.decoder is None:
            raise ValueError("RBIM needs a decoder: pass a guard, or a model with `reconstruct(images, classes)`.")

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        if self.targeted:
            return super().perturb(victim, state, seed)
        logits = victim.logits(state["origin"])
        rivals = tf.argmax(logits + tf.one_hot(state["labels"], logits.shape[1], -float("inf"), 0.0), 1, tf.int32)
        return self.traced(targeted=True).perturb(victim, {**state, "labels": rivals}, seed)

    def objective(self, victim: Victim, images: Tensor, state: State, seed: Tensor) -> tuple[Tensor, Tensor]:
        logits, distance = victim.logits_and_distance(images, state["labels"])
        return self.gain(logits, state["labels"]) - state["weight"] * distance, self.margin(logits, state["labels"])
