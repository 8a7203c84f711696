"""Feature matching (Sabour et al., 2016; Tramèr et al., 2020)."""

import dataclasses
from typing import Any

import tensorflow as tf

from keras_advdetect.attacks.gradient import MIM
from keras_advdetect.attacks.loop import State
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.types import Tensor


@dataclasses.dataclass(frozen=True)
class FeatureMatching(MIM):
    """Gives each image the features of a clean image of another class, so that a detector of features sees nothing odd.

    It takes momentum steps that bring the last tap and the logits close to those of the guide.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        steps: The number of gradient steps.
        step_size: A step's length, in the unit of `epsilon`. By default the steps add up to 2.5 budgets, or 10 in L1.
        guides: For each image, the clean image to imitate, as the model takes it.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        early_stop: Whether to stop each image as soon as it fools the model.
        confidence: The logit margin that `early_stop` waits for.
        decay: The share of the momentum that is kept from one step to the next.

    Example:
        attacked = kad.attacks.FeatureMatching(8 / 255, guides=images_of_other_classes)(model, images, labels)

    Reference:
        Sabour et al., 2016. Adversarial Manipulation of Deep Representations.
        Tramèr et al., 2020. On Adaptive Attacks to Adversarial Example Defenses.
    """

    steps: int = 40
    _: dataclasses.KW_ONLY
    guides: Any = dataclasses.field(repr=False, compare=False)
    decay: float = 0.7

    IMAGES = ("guides",)

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        wanted = {f"wanted_{index}": each for index, each in enumerate(victim.features(state["guides"])[-2:])}
        return super().perturb(victim, {**state, **wanted}, seed)

    def objective(self, victim: Victim, images: Tensor, state: State, seed: Tensor) -> tuple[Tensor, Tensor]:
        features, gain = victim.features(images)[-2:], 0.0
        for index, found in enumerate(features):
            wanted, axes = state[f"wanted_{index}"], tuple(range(1, found.shape.rank))
            gain -= tf.reduce_sum((found - wanted) ** 2, axes) / (tf.reduce_sum(wanted**2, axes) + 1e-12)
        return gain, self.margin(features[-1], state["labels"])
