"""The RayS attack (Chen and Gu, 2020), which needs only the model's answers."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.budgeted import SAFETY, BudgetedAttack
from keras_advdetect.attacks.loop import State, iterate, per_image
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor

# The radius is found to within this share of itself. Each halving costs one more query for each better direction.
TOLERANCE = 0.005

# What an image's next query asks about the direction with one block flipped.
CHECK = 0  # does it fool the model at less than the best radius so far?
TRY_BUDGET = 1  # it does: does it succeed at `epsilon`?
BISECT = 2  # it does not: at which radius does it start to fool the model?


@dataclasses.dataclass(frozen=True)
class RayS(BudgetedAttack):
    """A hard-label black-box attack in L∞: it sees the predicted class, and no scores or gradients.

    It searches for the direction of plus and minus signs along which the decision boundary is nearest. It flips
    ever smaller blocks of signs, keeps a flip that brings the boundary closer, and finds the new distance by
    bisection. As in the paper, the queries on the way may exceed the budget. The result never does.

    Given a guard, a query counts only when its class is wrong and its flag is down. A guard may flag all of the
    first, coarse queries, so until one counts the search follows the class alone. An image stops at the first query
    that counts and is within the budget. Without one, the result is the best direction at the full budget.

    Args:
        epsilon: The largest change to a pixel, as a fraction of the pixel range.
        queries: The most queries for each image.
        resolution: The side of the grid of signs, as a fraction of the image's side. The paper uses 1. A coarser
            grid gives a smoother perturbation.

    Example:
        attacked = kad.attacks.RayS(8 / 255, queries=600)(guard, images, labels)

    Reference:
        Chen and Gu, 2020. RayS: A Ray Searching Method for Hard-label Adversarial Attack.
    """

    queries: int = 1000
    _: dataclasses.KW_ONLY
    resolution: float = 0.5

    NORMS = (math.inf,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.resolution <= 1:
            raise ValueError(f"`resolution` must be above 0 and at most 1. Received: resolution={self.resolution}")

    def query(self, victim: Victim, images: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """For each unit image, whether its class is the one that the attack wants, and whether its flag is down."""
        if victim.target.guard is None:
            fools = self.margin(victim.logits(images), state["labels"]) > SAFETY
            return fools, tf.ones_like(fools)
        logits, score, _ = victim.guard_outputs(images)
        return self.margin(logits, state["labels"]) > SAFETY, score < -SAFETY

    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        cells = self._cells(state["origin"].shape[1:])
        count = int(cells.max()) + 1
        # Rounding each cell at its own offset lets an 8-bit query show a gain of less than one level.
        dither = tf.gather(tf.random.stateless_uniform([count], [seed[0], 0]), cells)

        def along(signs: Tensor, radius: Tensor, state: State) -> Tensor:
            length = tf.floor(per_image(radius) * 255 + dither) / 255 if self.quantize else per_image(radius)
            images = norms.clip(state["origin"] + length * tf.gather(signs, cells, axis=1))
            return select(radius <= state["epsilon"], self.submitted(images, state), images)

        def step(state: State, index: Tensor) -> State:
            phase, low, radius, epsilon = (state[name] for name in ("phase", "low", "radius", "epsilon"))
            offset = tf.range(count) - state["start"][:, None]
            flip = (offset >= 0) & (offset < state["size"][:, None]) & (phase == CHECK)[:, None]
            signs = tf.where(flip, -state["signs"], state["signs"])
            probe = tf.where(phase == TRY_BUDGET, epsilon, (low + radius) / 2)
            probe = tf.where(phase == CHECK, radius * (1 - TOLERANCE), probe)
            images = along(signs, probe, state)
            fools, passes = self.query(victim, images, state)

            hit = fools & (passes | state["class_alone"])
            radius = tf.where(hit, tf.minimum(probe, radius), radius)
            low = tf.where(phase == CHECK, 0.0, tf.where(~hit & (probe < radius), probe, low))
            finished = tf.where(phase == CHECK, ~hit, radius - low <= TOLERANCE * radius)
            done = fools & passes & (probe <= epsilon)
            return {
                "signs": select(hit, signs, state["signs"]),
                "radius": radius,
                "low": low,
                "phase": tf.where(finished, CHECK, tf.minimum(phase + 1, BISECT)),
                "result": select(done, images, state["result"]),
                "done": done,
                "class_alone": state["class_alone"] & ~(fools & passes),
                **_next_block(state, finished, count),
            }

        zeros, origin = tf.zeros_like(state["labels"]), state["origin"]
        start = {
            "signs": tf.ones((tf.shape(origin)[0], count)),
            "radius": tf.ones_like(state["epsilon"]),
            "low": tf.zeros_like(state["epsilon"]),
            "phase": zeros + CHECK,
            "start": zeros,
            "size": zeros + count,
            "result": origin,
            "done": zeros > 0,
            "class_alone": zeros == 0,
        }
        end = iterate(step, {**state, **start}, self.queries)
        return select(end["done"], end["result"], along(end["signs"], state["epsilon"], state))

    def _cells(self, shape: tuple[int, int, int]) -> np.ndarray:
        """For each pixel and channel, the index of its sign. Signs run by channel, then row, as in the paper's code."""
        height, width, channels = shape
        rows, columns = (math.ceil(side * self.resolution) for side in (height, width))
        row, column, channel = np.ogrid[:height, :width, :channels]
        return ((channel * rows + row * rows // height) * columns + column * columns // width).astype(np.int32)


def _next_block(state: State, finished: Tensor, count: int) -> State:
    """Move on to the next block of signs. After the last one blocks are halved, and after single signs they restart."""
    start, size = tf.where(finished, state["start"] + state["size"], state["start"]), state["size"]
    halved = tf.where(size > 1, (size + 1) // 2, count)
    return {"start": tf.where(start < count, start, 0), "size": tf.where(start < count, size, halved)}
