"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard, 2016)."""

import dataclasses
import math

import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, Attack, rounding_error
from keras_advdetect.attacks.budgeted import SAFETY
from keras_advdetect.attacks.loop import State, iterate
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.input_spec import to_8_bits

MAX_DOUBLINGS = 8  # of the extra margin that a step aims for, which then is about half a logit


@dataclasses.dataclass(frozen=True)
class DeepFool(Attack):
    """DeepFool: steps to the nearest decision boundary of the linearised model, until the class changes.

    It has no budget, and finds a small perturbation in few steps.

    Args:
        steps: The most gradient steps.
        norm: The norm that is kept small: 2 or `math.inf`.
        candidates: How many of the likeliest other classes are compared, once, to choose the nearest. Each later step
            takes one gradient, so the cost does not grow with the number of classes.
        overshoot: How far past the boundary to go, as a share of the perturbation.
        confidence: The logit margin to reach.

    Example:
        attacked = kad.attacks.DeepFool()(model, images, labels)

    Reference:
        Moosavi-Dezfooli, Fawzi and Frossard, 2016. DeepFool: A Simple and Accurate Method to Fool Deep Neural Networks.
    """

    steps: int = 50
    _: dataclasses.KW_ONLY
    norm: float = 2
    candidates: int = 3
    overshoot: float = 0.02
    confidence: Amount = 0.0

    NORMS = (2, math.inf)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.candidates < 1 or self.overshoot < 0:
            raise ValueError(f"`candidates` must be at least 1, and `overshoot` at least 0. Received: {self}")

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        def step(state: State, index: Tensor) -> State:
            shown = to_8_bits(state["images"]) if self.quantize else state["images"]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(shown)
                logits = victim.logits(shown)
                margin = self.margin(logits, state["labels"])
                aimed = margin if self.targeted else _margin_of(logits, state["rival"], state["labels"])
            done = margin > state["confidence"] + SAFETY
            moved = self._cross(state, state["images"], tape.gradient(aimed, shown), aimed, index)[0]
            return {"images": select(done, state["images"], moved), "done": done}

        images = iterate(step, {**state, **self._first_step(victim, state)}, self.steps - 1)["images"]
        return to_8_bits(images) if self.quantize else images

    def ease(self, images: Tensor) -> Tensor:
        """A weight for each pixel's share of a step, for a subclass that wants to favour some pixels."""
        return 1.0

    def _first_step(self, victim: Victim, state: State) -> State:
        origin, labels = state["origin"], state["labels"]
        if self.targeted:
            return {"images": origin, "done": tf.zeros_like(labels, tf.bool)}
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(origin)
            logits = victim.logits(origin)
        others = logits + tf.one_hot(labels, logits.shape[1], -math.inf, 0.0)
        rivals = tf.math.top_k(others, min(self.candidates, logits.shape[1] - 1)).indices

        def compare(best: State, rank: Tensor) -> State:
            rival = rivals[:, rank]
            pull = tf.one_hot(rival, logits.shape[1]) - tf.one_hot(labels, logits.shape[1])
            gradient = tape.gradient(logits, origin, pull, unconnected_gradients="zero")
            images, distance = self._cross(state, origin, gradient, _margin_of(logits, rival, labels), 0)
            found = {"images": images, "rival": rival, "distance": distance}
            return {key: select(distance < best["distance"], found[key], best[key]) for key in best}

        start = {"images": origin, "rival": rivals[:, 0], "distance": tf.fill(tf.shape(labels), math.inf)}
        best = iterate(compare, start, rivals.shape[1])
        done = self.margin(logits, labels) > state["confidence"] + SAFETY
        return {"images": select(done, origin, best["images"]), "rival": best["rival"], "done": done}

    def _cross(
        self, state: State, images: Tensor, gradient: Tensor, margin: Tensor, index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The images just past the linearised boundary, and the distance to it."""
        ease, dual = self.ease(images), 2 if self.norm == 2 else 1
        whole = ease * tf.where(tf.math.is_finite(gradient), gradient, 0.0)
        gradient = norms.free(whole, images)
        slope = norms.size(gradient, dual)
        # The linearised step tends to fall short, so each one aims further past the boundary than the last.
        extra = 2 * SAFETY * 2 ** tf.minimum(tf.cast(index, tf.float32), MAX_DOUBLINGS)
        gap = (state["confidence"] - margin) * (1 + self.overshoot) + extra
        distance = tf.math.divide_no_nan(gap, slope)
        # With many pixels at their limit the boundary is far, and curves on the way, so the early steps are short.
        share = tf.math.divide_no_nan(slope, norms.size(whole, dual)) ** dual
        change = ease * norms.steepest(gradient, distance * tf.where(index < self.steps // 4, share, 1.0), self.norm)
        push = self.overshoot * (images - state["origin"])
        return norms.clip(images + change + push), tf.where(slope > 0, distance, math.inf)


def _margin_of(logits: Tensor, rival: Tensor, labels: Tensor) -> Tensor:
    """The margin of one class over the label, less rounding error."""
    pull = tf.one_hot(rival, logits.shape[1]) - tf.one_hot(labels, logits.shape[1])
    return tf.reduce_sum(logits * pull, 1) - rounding_error(logits)
