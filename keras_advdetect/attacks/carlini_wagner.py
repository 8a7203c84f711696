"""The L2 attack of Carlini and Wagner (2017)."""

import dataclasses
import math

import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, Attack, gradient_of
from keras_advdetect.attacks.budgeted import SAFETY
from keras_advdetect.attacks.loop import State, iterate, per_image
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.input_spec import to_8_bits

PATIENCE = 8  # steps in which the perturbation shrinks by less than `MIN_GAIN`, after which an image is finished
MIN_GAIN = 0.01
# The share of the perturbation that a step takes back. It is small after a failure, so that successes keep coming.
SHRINK_AFTER_SUCCESS, SHRINK_AFTER_FAILURE = 0.25, 0.03
OVERSHOOT = 0.02  # after a failure, aim past the boundary by this share of the perturbation, as DeepFool does


@dataclasses.dataclass(frozen=True)
class CarliniWagner(Attack):
    """The Carlini-Wagner attack: the smallest perturbation in L2 that fools the model by a given margin.

    It minimises `|perturbation|² + c * max(confidence - margin, 0)` within the pixel range. The paper finds `c` by a
    binary search over whole runs. Here each step solves for the `c` that lands on the linearised boundary, so one short
    run is enough. It has no budget. It returns the smallest perturbation that succeeded, or else the last one.

    Args:
        confidence: The logit margin to reach, which the paper calls κ.
        steps: The most gradient steps. An image stops sooner once its perturbation has stopped shrinking.

    Example:
        attacked = kad.attacks.CarliniWagner(confidence=5)(model, images, labels)

    Reference:
        Carlini and Wagner, 2017. Towards Evaluating the Robustness of Neural Networks.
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
            idle = tf.where((fools & (distance < (1 - MIN_GAIN) * state["distance"])) | ~found, 0, state["idle"] + 1)
            better = fools & (distance < state["distance"])

            # Shrink the perturbation, then step along the gradient to where the linearised model is just fooled.
            remaining = 1 - tf.cast(index / self.steps, tf.float32)
            shrink = tf.where(fools, SHRINK_AFTER_SUCCESS, tf.where(found, SHRINK_AFTER_FAILURE, 0.0)) * remaining**2
            change = images - origin
            shrunk = images - per_image(shrink) * change
            gradient = norms.free(gradient, images)
            beyond = 2 * SAFETY + tf.where(fools, 0.0, OVERSHOOT) * tf.abs(norms.dot(gradient, change))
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
