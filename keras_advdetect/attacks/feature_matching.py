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
    """Makes an image's last tap and logits those of a clean image of another class, so that they look normal.

    Attributes:
        guides: For each image, the clean image to imitate.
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
