"""Small networks that turn features into a score."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.optimization import StatelessRandom, initializer, logistic_loss, minimize
from keras_advdetect.components.training_set import TrainingSet

Head = Callable[[KerasTensor], KerasTensor]

CLEAN_WEIGHT = 4.0  # a false alarm costs more than a miss, since the flag works at the far end of the clean scores
WIDE = 100  # with more features than this, a head needs dropout, or it learns the images by heart
FEATURE_NOISE = 0.05  # in standard deviations, which keeps a head smooth where examples are few


def standardizer(features: np.ndarray) -> layers.Layer:
    """A layer that centres and scales the last axis. A feature that never varies stays small on new images too."""
    flat = features.reshape(-1, features.shape[-1])
    variance = flat.var(0, dtype=np.float32)
    layer = layers.BatchNormalization(center=False, scale=False, epsilon=1e-12, trainable=False)
    layer.build((None, *features.shape[1:]))
    layer.set_weights([flat.mean(0, dtype=np.float32), variance + 0.01 * np.median(variance) + 1e-8])
    return layer


def binary_head(training: TrainingSet, features: np.ndarray) -> Head:
    """Fit one hidden layer to tell the attacks that worked from the harmless rows, by `(rows, F)` features."""
    used, wide = _rows(training), features.shape[1] > WIDE
    scale, hidden, last = _layers(features[used], 64, training.rng)
    table, truth = scale(features[used]), tf.constant(training.fooled[used])
    weights = tf.where(truth, 1.0, CLEAN_WEIGHT)

    def loss(random: StatelessRandom) -> Tensor:
        rows = random.below(len(table), [128])
        batch = tf.gather(table, rows)
        if wide:
            batch *= tf.cast(random.uniform(batch.shape) > 0.3, tf.float32) / 0.7
        return tf.reduce_mean(tf.gather(weights, rows) * logistic_loss(last(hidden(batch)), tf.gather(truth, rows)))

    steps = max(200, len(table) // (8 if wide else 4))
    minimize(loss, [*hidden.weights, *last.weights], steps, training.rng, 2e-3 if wide else 1e-2, weight_decay=0.1)
    return lambda values: last(hidden(scale(values)))


def candidate_head(training: TrainingSet, features: np.ndarray, candidates: np.ndarray) -> Head:
    """Fit one hidden layer that gives the log-odds that an image was attacked and had each of K candidate classes.

    Every candidate is judged by the same weights, from its own row of the `(rows, K, F)` features. So the head learns
    from all classes at once, and needs no more images for a thousand classes than for ten.
    """
    used = _rows(training)
    scale, hidden, last = _layers(features[used], 48, training.rng)
    true = candidates == training.labels[training.sources, None]
    true |= ~true.any(1, keepdims=True)  # where the true class is no candidate, any of them will do
    # The last column stands for "not attacked".
    allowed = tf.constant(np.c_[true & training.fooled[:, None], ~training.fooled][used])
    weights = tf.constant(np.where(training.attacked | training.corrupted, 1, CLEAN_WEIGHT)[used], tf.float32)
    table = scale(features[used])

    def loss(random: StatelessRandom) -> Tensor:
        rows = random.below(len(table), [192])
        batch = tf.gather(table, rows)
        odds = tf.pad(last(hidden(batch + FEATURE_NOISE * random.normal(batch.shape)))[..., 0], [(0, 0), (0, 1)])
        right = tf.reduce_logsumexp(tf.where(tf.gather(allowed, rows), odds, -1e4), 1)
        return tf.reduce_mean(tf.gather(weights, rows) * (tf.reduce_logsumexp(odds, 1) - right))

    steps = int(np.clip(len(table) // 6, 400, 2500))
    minimize(loss, [*hidden.weights, *last.weights], steps, training.rng, 1e-2, weight_decay=0.1)
    return lambda values: last(hidden(scale(values)))


def _rows(training: TrainingSet) -> np.ndarray:
    """An attack that failed is neither harmless nor something to catch, so it is left out."""
    return training.fooled | ~training.attacked


def _layers(features: np.ndarray, width: int, rng: np.random.Generator) -> tuple[layers.Layer, ...]:
    hidden = layers.Dense(width, "silu", kernel_initializer=initializer(rng, 1.0))
    last = layers.Dense(1, kernel_initializer=initializer(rng, 0.1))
    last(hidden(features[:1]))
    return standardizer(features), hidden, last
