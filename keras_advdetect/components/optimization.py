"""The training loop that every learned part of a guard shares."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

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


def minimize(
    loss: Callable[[StatelessRandom], Tensor],
    weights: Sequence[keras.Variable],
    steps: int,
    rng: np.random.Generator,
    *,
    rate: float = 3e-3,
    weight_decay: float | None = None,
    label: str = "",
    verbose: Verbose = False,
) -> None:
    """Lower `loss`, which draws its own batch on the device, with Adam and a cosine schedule.

    Under a `tf.distribute` strategy, each replica draws a batch of its own.
    """
    strategy, warmup = tf.distribute.get_strategy(), max(1, steps // 20)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(1, steps - warmup), warmup_target=rate, warmup_steps=warmup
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


def standardizer(features: np.ndarray) -> keras.Layer:
    """A layer that centres and scales `features`. One that never varies stays small on new images too."""
    variance = features.var(0, dtype=np.float32)
    layer = layers.BatchNormalization(center=False, scale=False, epsilon=1e-12, trainable=False)
    layer.build(features.shape)
    layer.set_weights([features.mean(0, dtype=np.float32), variance + 0.01 * np.median(variance) + 1e-8])
    return layer


def small_network(features: np.ndarray, attacked: np.ndarray, rng: np.random.Generator) -> Callable[[Tensor], Tensor]:
    """Fit one hidden layer to tell attacked rows from the others."""
    wide = features.shape[1] > 100  # many features and few images: without dropout it would learn the images
    scale, hidden = standardizer(features), layers.Dense(64, "silu", kernel_initializer=initializer(rng, 1.0))
    last = layers.Dense(1, kernel_initializer=initializer(rng, 0.1))
    table, truth = scale(features), tf.constant(attacked)
    last(hidden(table[:1]))

    def loss(random: StatelessRandom) -> Tensor:
        rows = random.below(len(features), [128])
        batch = tf.gather(table, rows)
        if wide:
            batch *= tf.cast(random.uniform(batch.shape) > 0.3, tf.float32) / 0.7
        # A false alarm costs more than a miss, since the flag works at the far end of the clean scores.
        weights = tf.where(tf.gather(truth, rows), 1.0, 4.0)
        return tf.reduce_mean(weights * logistic_loss(last(hidden(batch)), tf.gather(truth, rows)))

    steps = max(200, len(features) // (8 if wide else 4))
    minimize(loss, [*hidden.weights, *last.weights], steps, rng, rate=2e-3 if wide else 1e-2, weight_decay=0.1)
    return lambda values: ops.squeeze(last(hidden(scale(values))), 1)
