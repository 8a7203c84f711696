"""The L2 attack of Carlini and Wagner (2017)."""

import dataclasses
import math

import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, Attack, gradient_of
from keras_advdetect.attacks.budgeted import SAFETY
from keras_advdetect.attacks.loop import State, iterate, per_image, select
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.input_spec import to_8_bits

PATIENCE = 8  # steps without a gain of 1%, after which an image is finished


@dataclasses.dataclass(frozen=True)
class CarliniWagner(Attack):
    """Minimises `|change|² + c * max(confidence - margin, 0)` within the pixel range.

    The paper finds `c` by a binary search over whole runs. Here each step solves for the `c` that lands on the
    linearised boundary, so one short run is enough. It returns the smallest change that succeeded.

    Attributes:
        confidence: The lead in logits to reach, κ in the paper.
    """

    confidence: Amount = 0.0
    steps: int = 50

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        def step(state: State, index: Tensor) -> State:
            def margin_of(images: Tensor) -> tuple[Tensor, None]:
                return self.margin(victim.logits(images), state["labels"]), None

            images, origin = state["images"], state["origin"]
            shown = to_8_bits(images) if self.quantize else images
            gradient, margin, _ = gradient_of(margin_of, shown)
            fools, distance = margin > state["confidence"] + SAFETY, norms.size(shown - origin, 2)
            found = tf.math.is_finite(state["distance"]) | fools
            idle = tf.where((fools & (distance < 0.99 * state["distance"])) | ~found, 0, state["idle"] + 1)
            better = fools & (distance < state["distance"])

            # Descend on the distance only after a success, and gently after a failure, so that both alternate.
            remaining = 1 - tf.cast(index / self.steps, tf.float32)
            shrink = tf.where(fools, 0.25, tf.where(found, 0.03, 0.0)) * remaining**2
            change = images - origin
            shrunk = images - per_image(shrink) * change
            gradient = norms.free(gradient, images)
            beyond = 2 * SAFETY + tf.where(fools, 0.0, 0.02) * tf.abs(norms.dot(gradient, change))
            gap = state["confidence"] + beyond - margin - norms.dot(gradient, shrunk - images)
            constant = tf.math.divide_no_nan(tf.nn.relu(gap), norms.dot(gradient, gradient))
            return {
                "images": norms.clip(shrunk + per_image(constant) * gradient),
                "result": select(better | ~found, shown, state["result"]),
                "distance": tf.where(better, distance, state["distance"]),
                "idle": idle,
                "done": (idle >= PATIENCE) | (fools & (distance == 0)),
            }

        idle = tf.zeros_like(state["labels"])
        start = {"images": state["origin"], "result": state["origin"], "idle": idle, "done": idle > 0}
        return iterate(step, {**state, **start, "distance": tf.fill(tf.shape(idle), math.inf)}, self.steps)["result"]
