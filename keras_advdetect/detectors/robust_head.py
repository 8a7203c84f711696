"""Asymmetric adversarial training, after GAT (Yin, Kolouri and Rohde, 2020)."""

import dataclasses
import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_advdetect import changes
from keras_advdetect.detectors.base import Detector, Score, Training
from keras_advdetect.detectors.learning import Dice, Tensor, initializer, minimize

BATCH_SIZE = 64
MAX_SIDE = 32  # larger images are averaged down, which no attack within the budget can get around
WARPS = 12  # copies of each image, since this kind of training needs far more images than users bring


@dataclasses.dataclass(frozen=True)
class RobustHead(Detector):
    """A small network that says how much an image looks like the class it was given, and is hard to sway.

    For each class it learns to accept that class's clean images, and to refuse every other image even after an attack
    on itself. Its training never runs the classifier.

    Attributes:
        epsilon: The L∞ budget to withstand. By default, one at which the classifier is all but always fooled.
        epochs: Passes over the clean images.
    """

    epsilon: float | None = None
    epochs: float = 300

    name = "robust_head"
    needs_attacks = False
    stands_alone = True

    def fit(self, training: Training, features: np.ndarray) -> Score:
        shrink = layers.AveragePooling2D(math.ceil(max(training.pixels.shape[:2]) / MAX_SIDE), padding="same")
        originals, classes = np.asarray(shrink(training.originals)), training.classifier.num_classes
        changed = [changes.everyday(changes.warped(originals, training.rng), training.rng) for _ in range(WARPS // 4)]
        warps = [changes.warped(originals, training.rng) for _ in range(WARPS)]
        network = _network(originals.shape[1:], classes, training.rng)
        self._train(network, np.concatenate([originals, originals, *changed, *warps]), training)
        return lambda seen: -ops.sum(network(shrink(seen.images)) * ops.one_hot(seen.classes, classes), 1)

    def _train(self, network: keras.Model, pool: np.ndarray, training: Training) -> None:
        images, labels, classes = tf.constant(pool), tf.constant(training.labels), network.output_shape[1]
        steps = max(math.ceil(self.epochs * len(labels) / BATCH_SIZE), 20)
        epsilon = 1.1 * (training.budget if self.epsilon is None else self.epsilon)

        def loss(dice: Dice) -> Tensor:
            rows = dice.below(len(pool), [BATCH_SIZE])
            clean, own = tf.gather(images, rows), tf.one_hot(tf.gather(labels, rows % len(labels)), classes)
            # The budget grows at first: a network that starts at the full one learns to refuse everything.
            radius = epsilon * tf.minimum(tf.cast(dice.step, tf.float32) / (0.1 * steps), 1)
            low, high = tf.maximum(clean - radius, 0), tf.minimum(clean + radius, 1)
            plain = network(clean)
            # Aim mostly at the classes that come closest to accepting the image.
            luck = -tf.math.log(-tf.math.log(dice.uniform(own.shape, 1e-6, 1 - 1e-6)))
            target = tf.one_hot(tf.argmax(plain / 3 + luck - 1e9 * own, 1), classes)
            attacked = tf.clip_by_value(clean + radius * dice.uniform(clean.shape, -1, 1), low, high)
            for length in (1.0, 0.6, 0.4, 0.3):
                (gradient,) = tf.gradients(network(attacked) * target, attacked)
                attacked = tf.stop_gradient(tf.clip_by_value(attacked + length * radius * tf.sign(gradient), low, high))
            accept, refuse = own * tf.nn.softplus(-plain), (1 - own) * tf.nn.softplus(network(attacked))
            return tf.reduce_sum(accept + refuse) / BATCH_SIZE

        minimize(
            loss,
            network.trainable_weights,
            steps,
            training.rng,
            rate=3e-3,
            weight_decay=0.05,
            label="Hardening",
            verbose=training.verbose,
        )


def _network(shape: tuple[int, ...], classes: int, rng: np.random.Generator) -> keras.Model:
    images = keras.Input(shape)
    x = layers.Rescaling(4, -2)(images)
    for filters in (32, 64):
        x = layers.Conv2D(filters, 4, 2, "same", activation="relu", kernel_initializer=initializer(rng))(x)
    x = layers.Dense(256, "relu", kernel_initializer=initializer(rng))(layers.Flatten()(x))
    return keras.Model(images, layers.Dense(classes, kernel_initializer=initializer(rng, 0.1))(x))
