"""FGSM and its iterated forms, on CleverHans's step and projection."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, gradient_of
from keras_advdetect.attacks.budgeted import SAFETY, LossAttack
from keras_advdetect.attacks.loop import State, iterate, per_image
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor


@dataclasses.dataclass(frozen=True)
class FGSM(LossAttack):
    """The fast gradient sign method: one gradient step that spends the whole budget.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        loss: What the steps raise: cross-entropy (`"ce"`), the logit `"margin"`, or the scale-free `"dlr"`.

    Example:
        attacked = kad.attacks.FGSM(8 / 255)(model, images, labels)

    Reference:
        Goodfellow, Shlens and Szegedy, 2015. Explaining and Harnessing Adversarial Examples.
    """

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        gradient, _, _ = gradient_of(lambda x: self.objective(victim, x, state, seed), state["origin"])
        return self.submitted(
            norms.clip(state["origin"] + norms.steepest(gradient, state["epsilon"], self.norm)), state
        )


@dataclasses.dataclass(frozen=True)
class BIM(LossAttack):
    """The basic iterative method: small gradient steps from the image, each projected back into the budget.

    It returns the last iterate. In L1, a step moves the 2% of the pixels with the largest gradient.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The number of gradient steps.
        step_size: A step's length, in the unit of `epsilon`. By default the steps add up to 2.5 budgets, or 10 in L1.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        loss: What the steps raise: cross-entropy (`"ce"`), the logit `"margin"`, or the scale-free `"dlr"`.
        early_stop: Whether to stop each image as soon as it fools the model.
        confidence: The logit margin that `early_stop` waits for.

    Example:
        attacked = kad.attacks.BIM(8 / 255, steps=10)(model, images, labels)

    Reference:
        Kurakin, Goodfellow and Bengio, 2017. Adversarial Examples in the Physical World.
    """

    steps: int = 10
    step_size: Amount | None = None
    _: dataclasses.KW_ONLY
    early_stop: bool = False
    confidence: Amount = 0.0

    def amounts(self) -> dict[str, Amount]:
        default = np.multiply(self.epsilon, min((10 if self.norm == 1 else 2.5) / self.steps, 1))
        return {**super().amounts(), "step_size": default if self.step_size is None else self.step_size}

    def start(self, state: State, seed: Tensor) -> State:
        return {"images": state["origin"]}

    def direction(self, victim: Victim, images: Tensor, state: State, seed: Tensor) -> tuple[Tensor, Tensor, State]:
        """Which way to step, the margin at `images`, and what to remember."""
        gradient, _, margin = gradient_of(lambda x: self.objective(victim, x, state, seed), images)
        return gradient, margin, {}

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        def step(state: State, index: Tensor) -> State:
            images = state["images"]
            direction, margin, memory = self.direction(
                victim, self.submitted(images, state), state, seed + [index + 2, 0]
            )
            moved = norms.ascend(images, direction, state["step_size"], self.norm)
            moved = self.project(self.before_projection(moved), state)
            if not self.early_stop:
                return {"images": moved, **memory}
            done = margin > state["confidence"] + SAFETY
            return {"images": select(done, images, moved), "done": done, **memory}

        state = {**state, **self.start(state, seed)}
        if self.early_stop:
            state["done"] = tf.zeros_like(state["labels"], tf.bool)
        return self.submitted(iterate(step, state, self.steps)["images"], state)

    def before_projection(self, images: Tensor) -> Tensor:
        return norms.clip(images) if self.norm == 2 else images  # the other projections clip to the same effect


@dataclasses.dataclass(frozen=True)
class PGD(BIM):
    """Projected gradient descent: small gradient steps from a random point within the budget.

    It is the usual first choice. It returns the last iterate.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The number of gradient steps.
        step_size: A step's length, in the unit of `epsilon`. By default the steps add up to 2.5 budgets, or 10 in L1.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        loss: What the steps raise: cross-entropy (`"ce"`), the logit `"margin"`, or the scale-free `"dlr"`.
        early_stop: Whether to stop each image as soon as it fools the model.
        confidence: The logit margin that `early_stop` waits for.
        random_start: Whether to start from a random point. Without that, it is `BIM`.

    Example:
        attacked = kad.attacks.PGD(8 / 255, steps=20)(model, images, labels)

    Reference:
        Madry et al., 2018. Towards Deep Learning Models Resistant to Adversarial Attacks.
    """

    steps: int = 20
    _: dataclasses.KW_ONLY
    random_start: bool = True

    def start(self, state: State, seed: Tensor) -> State:
        if not self.random_start:
            return super().start(state, seed)
        return {"images": norms.random_start(state["origin"], state["epsilon"], self.norm, seed)}


@dataclasses.dataclass(frozen=True)
class MIM(BIM):
    """The momentum iterative method: `BIM` with momentum, whose results transfer better to other models.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The number of gradient steps.
        step_size: A step's length, in the unit of `epsilon`. By default the steps add up to 2.5 budgets, or 10 in L1.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        loss: What the steps raise: cross-entropy (`"ce"`), the logit `"margin"`, or the scale-free `"dlr"`.
        early_stop: Whether to stop each image as soon as it fools the model.
        confidence: The logit margin that `early_stop` waits for.
        decay: The share of the momentum that is kept from one step to the next.

    Example:
        attacked = kad.attacks.MIM(8 / 255, steps=10)(model, images, labels)

    Reference:
        Dong et al., 2018. Boosting Adversarial Attacks with Momentum.
    """

    _: dataclasses.KW_ONLY
    decay: float = 1.0

    def start(self, state: State, seed: Tensor) -> State:
        return {**super().start(state, seed), "momentum": tf.zeros_like(state["origin"])}

    def direction(self, victim: Victim, images: Tensor, state: State, seed: Tensor) -> tuple[Tensor, Tensor, State]:
        gradient, margin, _ = super().direction(victim, images, state, seed)
        mean = norms.size(gradient, 1) / math.prod(images.shape[1:])
        momentum = self.decay * state["momentum"] + tf.math.divide_no_nan(gradient, per_image(mean))
        return momentum, margin, {"momentum": momentum}

    def before_projection(self, images: Tensor) -> Tensor:
        return images  # as in CleverHans, which clips first in its PGD alone
