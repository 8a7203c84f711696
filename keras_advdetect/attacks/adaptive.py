"""Attacks on the guard itself. They succeed when the classifier is fooled and the flag stays down."""

import abc
import dataclasses
import math

import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, Attack, gradient_of
from keras_advdetect.attacks.budgeted import SAFETY, BudgetedAttack
from keras_advdetect.attacks.loop import State, iterate, per_image
from keras_advdetect.attacks.square import Square
from keras_advdetect.attacks.victim import Target, Victim
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor

# Adam's decay rates, lower than usual because a run has only some 50 steps.
MEAN_DECAY, POWER_DECAY = 0.8, 0.98
FIRST_STEP, LAST_STEP = 0.21, 0.01  # as shares of the budget. The length falls quadratically between them
STEP_FACTORS = {2: 1.5, 1: 4}  # projection takes back more of a step in these norms


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnGuard(Attack):
    """An attack that needs a guard as its model."""

    def check(self, target: Target) -> None:
        super().check(target)
        if target.guard is None:
            raise ValueError(f"{type(self).__name__} attacks a guard. Received: a classifier with no detectors")


@dataclasses.dataclass(frozen=True)
class GuardPGD(OnGuard, BudgetedAttack):
    """The loop of the gradient attacks on a guard: Adam steps of shrinking length.

    Adam leaves less for a detector to find than signed steps do, since a pixel with little gradient hardly moves.
    """

    steps: int = 50
    _: dataclasses.KW_ONLY
    confidence: Amount = 2.0
    slack: Amount = 0.0

    AMOUNTS = (*Attack.AMOUNTS, "slack")

    @abc.abstractmethod
    def direction(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor, Tensor]:
        """Which way to step, the margin and the score."""

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        def step(state: State, index: Tensor) -> State:
            images, shown = state["images"], self.submitted(state["images"], state)
            direction, margin, score = self.direction(victim, shown, state)
            direction = norms.rescaled(direction)
            direction = tf.math.divide_no_nan(direction, per_image(norms.size(direction, 2)))
            mean = MEAN_DECAY * state["mean"] + (1 - MEAN_DECAY) * direction
            power = POWER_DECAY * state["power"] + (1 - POWER_DECAY) * direction**2
            count = tf.cast(index + 1, tf.float32)
            remaining = 1 - tf.cast(index / self.steps, tf.float32)
            length = state["epsilon"] * (LAST_STEP + (FIRST_STEP - LAST_STEP) * remaining**2)
            if self.norm == math.inf:
                pace = tf.math.divide_no_nan(mean / (1 - MEAN_DECAY**count), tf.sqrt(power / (1 - POWER_DECAY**count)))
                warm_up = tf.minimum(count / 3, 2)  # Adam's first steps are mere signs, so they are kept short
                moved = images + per_image(length * warm_up) * pace
            else:
                moved = norms.clip(norms.ascend(images, mean, length * STEP_FACTORS[int(self.norm)], self.norm))
            fools = margin > SAFETY
            better = fools & (score < state["score"])
            return {
                "images": self.project(moved, state),
                "mean": mean,
                "power": power,
                "result": select(better | tf.math.is_inf(state["score"]), shown, state["result"]),
                "score": tf.where(better, score, state["score"]),
                "done": fools & (score < -state["slack"] - SAFETY),
            }

        zeros, none = tf.zeros_like(state["origin"]), tf.zeros_like(state["epsilon"])
        start = {"images": state["origin"], "result": state["origin"], "mean": zeros, "power": zeros}
        return iterate(step, {**state, **start, "score": none + math.inf, "done": none > 0}, self.steps + 1)["result"]

    def margin_and_score(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor]:
        logits, score, _ = victim.guard_outputs(images)
        return self.margin(logits, state["labels"]), score


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightedPGD(GuardPGD):
    """A white-box adaptive attack on a guard, with one loss: the logit margin less `weight` times the guard's score.

    The margin counts up to `confidence`. Without a success, it returns the image with the lowest score among those that
    fool the classifier.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The most gradient steps. An image stops as soon as it fools the classifier and passes the guard.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        confidence: The logit margin that the attack works to keep, since detectors watch for narrow margins.
        slack: How far below the threshold the score must be, for a result that should pass another guard too.
        weight: The weight of the guard's score, beside the margin. The best value varies, so try several.

    Raises:
        ValueError: When it is called on anything but a guard.

    Example:
        attacked = kad.attacks.WeightedPGD(8 / 255, weight=1.0)(guard, images, labels)

    Reference:
        Carlini and Wagner, 2017. Adversarial Examples Are Not Easily Detected: Bypassing Ten Detection Methods.
    """

    weight: Amount = 1.0

    def direction(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor, Tensor]:
        def gain(images: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            margin, score = self.margin_and_score(victim, images, state)
            return -tf.nn.softplus(state["confidence"] - margin) - state["weight"] * score, (margin, score)

        gradient, _, (margin, score) = gradient_of(gain, images)
        return gradient, margin, score


@dataclasses.dataclass(frozen=True)
class SelectivePGD(GuardPGD):
    """A white-box adaptive attack on a guard, which works on one aim at a time.

    It raises the logit margin until that reaches `confidence`, and lowers the guard's score while it stays there.
    Without a success, it returns the image with the lowest score among those that fool the classifier.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The most gradient steps. An image stops as soon as it fools the classifier and passes the guard.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        confidence: The logit margin that the attack works to keep, since detectors watch for narrow margins.
        slack: How far below the threshold the score must be, for a result that should pass another guard too.

    Raises:
        ValueError: When it is called on anything but a guard.

    Example:
        attacked = kad.attacks.SelectivePGD(8 / 255)(guard, images, labels)

    Reference:
        Bryniarski et al., 2021. Evading Adversarial Example Detection Defenses with Orthogonal Projected Gradient
            Descent.
    """

    def direction(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor, Tensor]:
        def gain(images: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            margin, score = self.margin_and_score(victim, images, state)
            return tf.where(margin < state["confidence"], margin, -score), (margin, score)

        gradient, _, (margin, score) = gradient_of(gain, images)
        return gradient, margin, score


@dataclasses.dataclass(frozen=True)
class OrthogonalPGD(GuardPGD):
    """A white-box adaptive attack on a guard, whose steps for one aim do not undo the other.

    Like `SelectivePGD` it works on the logit margin or on the guard's score, but it removes from each step the part
    that would harm the other. A step takes two gradients. Without a success, it returns the image with the lowest score
    among those that fool the classifier.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The most gradient steps. An image stops as soon as it fools the classifier and passes the guard.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        confidence: The logit margin that the attack works to keep, since detectors watch for narrow margins.
        slack: How far below the threshold the score must be, for a result that should pass another guard too.

    Raises:
        ValueError: When it is called on anything but a guard.

    Example:
        attacked = kad.attacks.OrthogonalPGD(8 / 255)(guard, images, labels)

    Reference:
        Bryniarski et al., 2021. Evading Adversarial Example Detection Defenses with Orthogonal Projected Gradient
            Descent.
    """

    def direction(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor, Tensor]:
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(images)
            margin, score = self.margin_and_score(victim, images, state)
        fool, hide = (
            norms.rescaled(tf.where(tf.math.is_finite(gradient), gradient, 0.0))
            for gradient in (tape.gradient(margin, images), -tape.gradient(score, images))
        )
        fooling = margin < state["confidence"]
        wanted, other = select(fooling, fool, hide), select(fooling, hide, fool)
        harm = tf.math.divide_no_nan(tf.minimum(norms.dot(wanted, other), 0), norms.dot(other, other))
        return wanted - per_image(harm) * other, margin, score


@dataclasses.dataclass(frozen=True, kw_only=True)
class GuardSquare(OnGuard, Square):
    """The Square attack on a guard: a random search for a wrong class with the flag down, which needs no gradient.

    It starts from the clean image, and raises the logit margin less a penalty for each output of the guard that the
    attacker can see. The penalties are in logits.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        queries: The most passes of the model for each image.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        area: The first square's share of the image. Later squares are smaller.
        early_stop: Whether to stop each image as soon as it fools the classifier and passes the guard.
        flag_weight: The penalty for a raised flag.
        error_weight: The penalty for `reconstruction_error`, for each hundredth of its value on the clean image.
        score_weight: The penalty for each unit of score above zero. A service shows the score only with `details`.

    Raises:
        ValueError: When it is called on anything but a guard.

    Example:
        attacked = kad.attacks.GuardSquare(8 / 255, queries=1000)(guard, images, labels)

    Reference:
        Andriushchenko et al., 2020. Square Attack: A Query-efficient Black-box Adversarial Attack via Random Search.
    """

    early_stop: bool = True
    flag_weight: Amount = 0.0
    error_weight: Amount = 0.0
    score_weight: Amount = 1.0

    AMOUNTS = (*Attack.AMOUNTS, "flag_weight", "error_weight", "score_weight")

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        return super().perturb(victim, {**state, "error": victim.guard_outputs(state["origin"])[2]}, seed)

    def first_gain(self, victim: Victim, state: State) -> Tensor:
        return self.objective(victim, state["origin"], state)[0]

    def objective(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor]:
        logits, score, error = victim.guard_outputs(images)
        margin = self.margin(logits, state["labels"])
        penalty = state["flag_weight"] * tf.cast(score > 0, tf.float32) + state["score_weight"] * tf.nn.relu(score)
        penalty += state["error_weight"] * 100 * error / state["error"]
        return margin - penalty, (margin > SAFETY) & (score < -SAFETY)
