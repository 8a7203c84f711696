"""The training loop that every learned part of a guard shares."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend.optimizers import Adam, Muon
from keras_advdetect.backend.types import Tensor
from keras_advdetect.progress import Verbose, progress

MAX_GRADIENT_NORM = 5.0
STEPS_PER_CALL = 20  # run on the device between two updates of the progress bar


class StatelessRandom:
    """Random tensors for one training step. They follow from the seed alone, whatever else the process has drawn."""

    def __init__(self, seed: Tensor, step: Tensor) -> None:
        self.step, self._seed, self._draws = step, tf.stack([seed, step]), 0

    def _next(self) -> Tensor:
        self._draws += 1
        return self._seed + [0, self._draws << 20]

    def uniform(self, shape: Any, low: float = 0.0, high: float = 1.0) -> Tensor:
        return tf.random.stateless_uniform(shape, self._next(), low, high)

    def normal(self, shape: Any) -> Tensor:
        return tf.random.stateless_normal(shape, self._next())

    def below(self, limit: Any, shape: Any = ()) -> Tensor:
        return tf.random.stateless_uniform(shape, self._next(), 0, limit, tf.int32)

    def chance(self, probability: float, count: int) -> Tensor:
        """A coin toss for each of `count` images."""
        return self.uniform([count]) < probability


def minimize(
    loss: Callable[[StatelessRandom], Tensor],
    weights: Sequence[keras.Variable],
    steps: int,
    rng: np.random.Generator,
    learning_rate: float,
    *,
    method: type[Adam | Muon] = Adam,
    weight_decay: float = 0.0,
    label: str = "",
    verbose: Verbose = False,
) -> None:
    """Lower `loss`, which draws its own batch on the device, on a cosine schedule.

    Under a `tf.distribute` strategy, each replica draws a batch of its own.
    """
    strategy, seed = tf.distribute.get_strategy(), int(rng.integers(2**30))
    optimizer, warmup = method(weights, weight_decay), max(1, steps // 20)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(1, steps - warmup), warmup_target=learning_rate, warmup_steps=warmup
    )

    def replica_step(index: Tensor) -> None:
        replica = tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            random = StatelessRandom(seed + tf.cast(replica.replica_id_in_sync_group, tf.int32), index)
            value = loss(random)
        gradients = tape.gradient(value, optimizer.variables, unconnected_gradients="zero")
        gradients = replica.all_reduce("MEAN", list(map(tf.convert_to_tensor, gradients)))
        optimizer.apply(tf.clip_by_global_norm(gradients, MAX_GRADIENT_NORM)[0], index, schedule(index))

    def step(index: Tensor) -> tuple[Tensor]:
        strategy.run(replica_step, (index,))
        return (index + 1,)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)] * 2, autograph=False)
    def run(start: Tensor, stop: Tensor) -> None:
        tf.while_loop(lambda index: index < stop, step, (start,), parallel_iterations=1)

    with progress(label, steps, verbose) as advance:
        for start in range(0, steps, STEPS_PER_CALL):
            run(start, stop := min(start + STEPS_PER_CALL, steps))
            advance(stop - start)


def initializer(rng: np.random.Generator, scale: float = 2.0) -> keras.Initializer:
    """He's initializer with a seed of its own, so that fitting neither needs nor disturbs the global one."""
    return keras.initializers.VarianceScaling(scale, seed=int(rng.integers(2**30)))


def logistic_loss(scores: Tensor, attacked: Tensor) -> Tensor:
    return tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(attacked, tf.float32), tf.reshape(scores, [-1]))
