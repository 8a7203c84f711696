"""Attacks that search over a few parameters of an edit, instead of over every pixel."""

import abc
import dataclasses

import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount, Attack, gradient_of
from keras_advdetect.attacks.budgeted import SAFETY
from keras_advdetect.attacks.loop import State, iterate, per_image
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.input_spec import to_8_bits

Shape = tuple[int, int, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParametricAttack(Attack):
    """Signed gradient steps on parameters in [-1, 1], from which a subclass renders the attacked image.

    Attributes:
        steps: The most gradient steps for each image.
        step_size: How far a step moves each parameter, as a share of its limit.
        early_stop: Whether to stop each image as soon as it fools the model. A careful attacker does, since a smaller
            edit is harder to detect.
        confidence: The logit margin that `early_stop` waits for.
    """

    steps: int = 30
    step_size: Amount = 0.125
    early_stop: bool = True
    confidence: Amount = 3.0

    @abc.abstractmethod
    def parameter_shape(self, image_shape: Shape) -> Shape:
        """The shape of the parameters for one image."""

    @abc.abstractmethod
    def render(self, parameters: Tensor, state: State) -> Tensor:
        """The edited copies of `state["origin"]`. Parameters of zero leave them as they are."""

    def saved(self, images: Tensor, state: State) -> Tensor:
        """The images as the model will get them. The gradient passes straight through this step."""
        return to_8_bits(images) if self.quantize else images

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        def step(state: State, index: Tensor) -> State:
            def margin_at(parameters: Tensor) -> tuple[Tensor, None]:
                images = norms.clip(self.render(parameters, state))
                images += tf.stop_gradient(self.saved(images, state) - images)
                return self.margin(victim.logits(images), state["labels"]), None

            parameters = state["parameters"]
            gradient, margin, _ = gradient_of(margin_at, parameters)
            moved = tf.clip_by_value(parameters + per_image(state["step_size"]) * tf.sign(gradient), -1.0, 1.0)
            done = (margin > state["confidence"] + SAFETY) & self.early_stop
            return {"parameters": select(done, parameters, moved), "done": done}

        count, shape = tf.shape(state["labels"])[0], self.parameter_shape(tuple(state["origin"].shape[1:]))
        start = {"parameters": tf.zeros((count, *shape)), "done": tf.zeros([count], tf.bool)}
        parameters = iterate(step, {**state, **start}, self.steps)["parameters"]
        return self.saved(norms.clip(self.render(parameters, state)), state)


def coarse(image_shape: Shape, scale: float, channels: int) -> Shape:
    """A grid with one point for every `scale` pixels."""
    if not scale >= 1:
        raise ValueError(f"`scale` is a number of pixels, and at least 1. Received: scale={scale}")
    return max(round(image_shape[0] / scale), 1), max(round(image_shape[1] / scale), 1), channels


def enlarged(parameters: Tensor, state: State) -> Tensor:
    """Parameters on a coarse grid, interpolated to one for each pixel."""
    return tf.image.resize(parameters, state["origin"].shape[1:3])
