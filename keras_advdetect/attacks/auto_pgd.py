"""PGD that sets its own step size (Croce and Hein, 2020)."""

import dataclasses
import math

import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, gradient_of
from keras_advdetect.attacks.budgeted import SAFETY, LossAttack
from keras_advdetect.attacks.loop import State, iterate
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor

# The paper's settings. At each of these shares of the run, the step is halved if the loss has stopped rising.
CHECKPOINTS = (0.22, 0.41, 0.57, 0.70, 0.80, 0.87, 0.93, 0.99)
MIN_RISES = 0.75  # the share of the steps since the last checkpoint that must have raised the loss
INERTIA = 0.25


@dataclasses.dataclass(frozen=True)
class AutoPGD(LossAttack):
    """PGD that sets its own step size: when progress stalls, it halves the step and returns to the best point.

    It returns the point of highest loss, and prefers one that fools the model to any that does not.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The number of gradient steps.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        loss: What the steps raise: cross-entropy (`"ce"`), the logit `"margin"`, or the scale-free `"dlr"`.
        early_stop: Whether to stop each image as soon as it fools the model.
        confidence: The logit margin that counts as fooling the model.

    Example:
        attacked = kad.attacks.AutoPGD(8 / 255, loss="dlr")(model, images, labels)

    Reference:
        Croce and Hein, 2020. Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse Parameter-free
            Attacks.
    """

    steps: int = 100
    _: dataclasses.KW_ONLY
    early_stop: bool = False
    confidence: Amount = 0.0

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        checkpoints = tf.cast(tf.math.ceil(tf.cast(self.steps, tf.float32) * CHECKPOINTS), tf.int32)

        def step(state: State, index: Tensor) -> State:
            images, shown = state["images"], self.submitted(state["images"], state)
            gradient, gain, margin = gradient_of(
                lambda x: self.objective(victim, x, state, seed + [index + 2, 0]), shown
            )
            fools, better = margin > state["confidence"] + SAFETY, gain > state["best_gain"]
            keep = (fools & ~state["fooled"]) | (better & (fools | ~state["fooled"]))
            best, best_gradient = (
                select(better, images, state["best"]),
                select(better, gradient, state["best_gradient"]),
            )
            best_gain, rises = (
                tf.maximum(gain, state["best_gain"]),
                state["rises"] + tf.cast(gain > state["gain"], tf.float32),
            )

            due = tf.reduce_any(checkpoints == index)
            span = tf.cast(index - tf.reduce_max(tf.where(checkpoints < index, checkpoints, 0)), tf.float32)
            halve = due & ((rises < MIN_RISES * span) | (~state["halved"] & (best_gain <= state["checked_gain"])))
            length = tf.where(halve, state["length"] / 2, state["length"])
            images, gradient = select(halve, best, images), select(halve, best_gradient, gradient)

            moved = self.project(norms.ascend(images, gradient, length, self.norm), state)
            inertia = tf.where(index > 0, 0.0 if self.norm == 1 else INERTIA, 0.0)  # it would undo L1's sparsity
            moved = images + (1 - inertia) * (moved - images) + inertia * (images - state["previous"])
            return {
                "images": self.project(moved, state),
                "previous": images,
                "result": select(keep, shown, state["result"]),
                "fooled": fools | state["fooled"],
                "best": best,
                "best_gradient": best_gradient,
                "best_gain": best_gain,
                "gain": gain,
                "length": length,
                "rises": tf.where(due, 0.0, rises),
                "halved": tf.where(due, halve, state["halved"]),
                "checked_gain": tf.where(due, best_gain, state["checked_gain"]),
                **({"done": fools} if self.early_stop else {}),
            }

        start, zeros = (
            norms.random_start(state["origin"], state["epsilon"], self.norm, seed),
            tf.zeros_like(state["epsilon"]),
        )
        state = {
            **state,
            **dict.fromkeys(("images", "previous", "best"), start),
            **dict.fromkeys(("gain", "best_gain", "checked_gain"), zeros - math.inf),
            **dict.fromkeys(("fooled", "halved"), zeros > 0),
            "result": state["origin"],
            "best_gradient": tf.zeros_like(start),
            "length": state["epsilon"] * (1 if self.norm == 1 else 2),
            "rises": zeros,
        }
        if self.early_stop:
            state["done"] = zeros > 0
        return iterate(step, state, self.steps + 1)["result"]  # one more pass evaluates the last step
