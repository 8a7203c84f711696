"""The training loop that every learned part of a guard shares."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend.types import Tensor
from keras_advdetect.progress import Verbose, progress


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
        """A coin toss for each of `count` images, in a shape that broadcasts over them."""
        return self.uniform((count, 1, 1, 1)) < probability


def minimize(
    loss: Callable[[StatelessRandom], Tensor],
    weights: Sequence[keras.Variable],
    steps: int,
    rng: np.random.Generator,
    learning_rate: float,
    *,
    weight_decay: float | None = None,
    label: str = "",
    verbose: Verbose = False,
) -> None:
    """Lower `loss`, which draws its own batch on the device, with Adam and a cosine schedule.

    Under a `tf.distribute` strategy, each replica draws a batch of its own.
    """
    strategy, warmup = tf.distribute.get_strategy(), max(1, steps // 20)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(1, steps - warmup), warmup_target=learning_rate, warmup_steps=warmup
    )
    optimizer = keras.optimizers.Adam(schedule, weight_decay=weight_decay, global_clipnorm=5.0)
    optimizer.build(weights)
    seed = int(rng.integers(2**30))

    def replica_step(index: Tensor) -> None:
        replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
        with tf.GradientTape() as tape:
            value = loss(StatelessRandom(seed + replica, index)) / strategy.num_replicas_in_sync
        gradients = tape.gradient(value, [weight.value for weight in weights], unconnected_gradients="zero")
        optimizer.apply(gradients, list(weights))

    step = tf.function(lambda index: strategy.run(replica_step, (index,)), autograph=False)
    step = step.get_concrete_function(tf.TensorSpec([], tf.int32))
    with progress(label, steps, verbose) as advance:
        for index in range(steps):
            step(tf.constant(index))
            advance(1)


def initializer(rng: np.random.Generator, scale: float = 2.0) -> keras.Initializer:
    """He's initializer with a seed of its own, so that fitting neither needs nor disturbs the global one."""
    return keras.initializers.VarianceScaling(scale, seed=int(rng.integers(2**30)))


def logistic_loss(scores: Tensor, attacked: Tensor) -> Tensor:
    return tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(attacked, tf.float32), tf.reshape(scores, [-1]))
