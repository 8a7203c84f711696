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
    """`BIM` that also draws the image towards its reconstruction from the wrong class.

    It needs a guard, or a model with `reconstruct`. Untargeted, it aims at each image's runner-up class.

    Attributes:
        weight: How much the squared reconstruction distance counts beside the classification loss.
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
