"""Attacks on the guard itself. They succeed when the classifier is fooled and the flag stays down."""

import abc
import dataclasses
import math

import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, Attack, gradient_of
from keras_advdetect.attacks.budgeted import SAFETY, BudgetedAttack
from keras_advdetect.attacks.loop import State, iterate, per_image, select
from keras_advdetect.attacks.square import Square
from keras_advdetect.attacks.victim import Target, Victim
from keras_advdetect.backend.types import Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnGuard(Attack):
    """An attack that needs a guard as its model."""

    def check(self, target: Target) -> None:
        super().check(target)
        if target.guard is None:
            raise ValueError(f"{type(self).__name__} attacks a guard. Received: a classifier with no detectors")


@dataclasses.dataclass(frozen=True)
class GuardPGD(OnGuard, BudgetedAttack):
    """Adam steps that shrink. They leave less of a mark than signs do, since a pixel with no say hardly moves.

    An image stops once it has succeeded. Otherwise the result is the fooling image with the lowest score.

    Attributes:
        confidence: The lead in logits that the attack works to keep, since detectors watch for narrow wins.
        slack: How far below the threshold a score must be, for a result that should pass another guard too.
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
            mean = 0.8 * state["mean"] + 0.2 * direction
            power = 0.98 * state["power"] + 0.02 * direction**2
            count = tf.cast(index + 1, tf.float32)
            length = state["epsilon"] * (0.01 + 0.2 * (1 - tf.cast(index / self.steps, tf.float32)) ** 2)
            if self.norm == math.inf:
                pace = tf.math.divide_no_nan(mean / (1 - 0.8**count), tf.sqrt(power / (1 - 0.98**count)))
                moved = images + per_image(length * tf.minimum(count / 3, 2)) * pace
            else:
                moved = norms.clip(norms.ascend(images, mean, length * (1.5 if self.norm == 2 else 4), self.norm))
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
    """Climbs the margin, up to `confidence`, less `weight` times the score (Carlini and Wagner, 2017)."""

    weight: Amount = 1.0

    def direction(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor, Tensor]:
        def gain(images: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            margin, score = self.margin_and_score(victim, images, state)
            return -tf.nn.softplus(state["confidence"] - margin) - state["weight"] * score, (margin, score)

        gradient, _, (margin, score) = gradient_of(gain, images)
        return gradient, margin, score


@dataclasses.dataclass(frozen=True)
class SelectivePGD(GuardPGD):
    """Works on the class until it is wrong, and on the score while it stays so (Bryniarski et al., 2021)."""

    def direction(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor, Tensor]:
        def gain(images: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            margin, score = self.margin_and_score(victim, images, state)
            return tf.where(margin < state["confidence"], margin, -score), (margin, score)

        gradient, _, (margin, score) = gradient_of(gain, images)
        return gradient, margin, score


@dataclasses.dataclass(frozen=True)
class OrthogonalPGD(GuardPGD):
    """As `SelectivePGD`, without the part of each step that would undo the other aim (Bryniarski et al., 2021)."""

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
    """`Square` from the clean image, on the margin less what the attacker can see of the guard.

    Attributes:
        flag_weight: The price of a raised flag.
        error_weight: The price of `reconstruction_error`, for each hundredth of its value on the clean image.
        score_weight: The price of a score above zero, which a service shows only with `details`.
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
        price = state["flag_weight"] * tf.cast(score > 0, tf.float32) + state["score_weight"] * tf.nn.relu(score)
        price += state["error_weight"] * 100 * error / state["error"]
        return margin - price, (margin > SAFETY) & (score < -SAFETY)
