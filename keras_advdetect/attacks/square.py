"""The Square attack (Andriushchenko, Croce, Flammarion and Hein, 2020), which needs no gradient."""

import dataclasses
import math

import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.base import Amount
from keras_advdetect.attacks.budgeted import SAFETY, BudgetedAttack
from keras_advdetect.attacks.loop import State, iterate, per_image
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor

# The shares of the run at which the square's area is halved.
HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


@dataclasses.dataclass(frozen=True)
class Square(BudgetedAttack):
    """The Square attack: a black-box random search that needs the model's scores, and no gradient.

    Each query repaints one square of the perturbation, which is kept if the logit margin grows. All images get the same
    random squares, so a result does not depend on its batch.

    Args:
        epsilon: The budget, measured on images scaled to [0, 1]. In L∞, 8 / 255 is eight levels of an 8-bit picture.
        queries: The most passes of the model for each image.
        norm: The norm of the budget: `math.inf`, 2 or 1.
        area: The first square's share of the image. Later squares are smaller.
        early_stop: Whether to stop each image as soon as it fools the model.
        confidence: The logit margin that `early_stop` waits for.

    Example:
        attacked = kad.attacks.Square(8 / 255, queries=1000)(model, images, labels)

    Reference:
        Andriushchenko et al., 2020. Square Attack: A Query-efficient Black-box Adversarial Attack via Random Search.
    """

    queries: int = 1000
    _: dataclasses.KW_ONLY
    area: float = 0.8
    early_stop: bool = False
    confidence: Amount = 0.0

    def objective(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """What to raise, and whether the attack has succeeded."""
        logits, labels = victim.logits(images), state["labels"]
        return self.exact_margin(logits, labels), self.margin(logits, labels) > state["confidence"] + SAFETY

    def first_gain(self, victim: Victim, state: State) -> Tensor:
        """What the first proposal has to beat."""
        return tf.fill(tf.shape(state["labels"]), -math.inf)

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        def step(state: State, index: Tensor) -> State:
            propose = self._repaint if self.norm == math.inf else self._move_mass
            change = propose(state, index, tf.stack([seed[0], index]))
            images = self.submitted(norms.clip(state["origin"] + change), state)
            gain, succeeded = self.objective(victim, images, state)
            return {
                "change": select((gain > state["gain"]) | (succeeded & self.early_stop), change, state["change"]),
                "gain": tf.maximum(gain, state["gain"]),
                **({"done": succeeded} if self.early_stop else {}),
            }

        state = {**state, "change": tf.zeros_like(state["origin"]), "gain": self.first_gain(victim, state)}
        if self.early_stop:
            state["done"] = tf.zeros_like(state["labels"], tf.bool)
        return self.submitted(norms.clip(state["origin"] + iterate(step, state, self.queries)["change"]), state)

    def _repaint(self, state: State, index: Tensor, seed: Tensor) -> Tensor:
        """The L∞ proposal: vertical stripes at first, then one square at plus or minus the budget in each channel."""
        _, _, width, channels = state["origin"].shape
        change, epsilon = state["change"], per_image(state["epsilon"])
        signs = _signs((width, channels), seed)
        inside = self._offsets(state, index, seed) < 1
        paint = signs[0] * epsilon
        same = tf.reduce_all(~inside | (change == paint), norms.AXES, keepdims=True)  # repeating it would waste a query
        return tf.where(index == 0, signs * epsilon, tf.where(inside, tf.where(same, -paint, paint), change))

    def _move_mass(self, state: State, index: Tensor, seed: Tensor) -> Tensor:
        """The L2 and L1 proposal: a grid of peaks at first, then one square's budget moved into a peak in another."""
        _, height, width, channels = state["origin"].shape
        change, epsilon = state["change"], state["epsilon"]
        source, target = (self._offsets(state, index, seed + [shift, 0]) for shift in (1, 2))
        rest = tf.where((source < 1) | (target < 1), 0.0, change)
        peak = self._unit(tf.where(target < 1, 1 / (0.2 + target) ** 2, 0.0)[None] * _signs((channels,), seed))
        peak = self._unit(peak + self._unit(tf.where(target < 1, change, 0.0)))
        spare = tf.nn.relu(epsilon**self.norm - norms.size(rest, self.norm) ** self.norm) ** (1 / self.norm)
        rows, columns = (tf.range(side, dtype=tf.float32) * 5 / side for side in (height, width))
        cells = tf.gather(
            tf.gather(_signs((5, 5, channels), seed), tf.cast(rows, tf.int32)), tf.cast(columns, tf.int32), axis=1
        )
        centre = tf.maximum(tf.abs(rows % 1 - 0.5)[:, None], tf.abs(columns % 1 - 0.5))[..., None]
        grid = self._unit((cells / (0.2 + 2 * centre) ** 2)[None])
        return tf.where(index == 0, grid * per_image(epsilon), rest + peak * per_image(spare))

    def _unit(self, change: Tensor) -> Tensor:
        return tf.math.divide_no_nan(change, per_image(norms.size(change, self.norm)))

    def _offsets(self, state: State, index: Tensor, seed: Tensor) -> Tensor:
        """`(H, W, 1)` distances from the centre of a random square, below 1 inside it."""
        _, height, width, _ = state["origin"].shape
        halvings = tf.reduce_sum(tf.cast(tf.cast(index / self.queries, tf.float32) > HALVINGS, tf.float32))
        side = tf.round(tf.sqrt(self.area * height * width / 2**halvings))
        side = tf.clip_by_value(side, 1, max(min(height, width) - 1, 1))
        corner = tf.floor(tf.random.stateless_uniform([2], seed) * ([height + 1, width + 1] - side))
        rows, columns = (tf.range(size, dtype=tf.float32) - corner[axis] for axis, size in enumerate((height, width)))
        return tf.maximum(tf.abs(2 * rows + 1 - side)[:, None], tf.abs(2 * columns + 1 - side))[..., None] / side


def _signs(shape: tuple[int, ...], seed: Tensor) -> Tensor:
    return tf.where(tf.random.stateless_uniform(shape, seed + [3, 0]) < 0.5, -1.0, 1.0)
