"""A detector that trains against attacks on itself, after GAT (Yin, Kolouri and Rohde, 2020).

GAT has one detector for each class, which learns to refuse attacked images of the others. With a few thousand images
and short attacks, letting the classes compete in one softmax lets fewer attacks through.
"""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_advdetect.backend.part import Part
from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.optimization import StatelessRandom, initializer, minimize
from keras_advdetect.data import corruptions
from keras_advdetect.detectors.base import Detector, Score, TrainingSet

BATCH_SIZE = 64
MAX_SIDE = 32  # larger images are averaged down, which no attack within the budget can get around
MAX_STEPS = 10_000
WARPS = 12  # copies of each image, since this kind of training needs far more images than users bring


@dataclasses.dataclass(frozen=True)
class RobustHead(Detector):
    """A small network that says how much an image looks like the class it was given, and is hard to sway.

    It need not name an attacked image's class, only doubt the wrong one. Its training never runs the classifier.

    That works on simple images such as digits. Where it does not, fitting gives it no weight. It follows GAT (Yin,
    Kolouri and Rohde, 2020).

    Args:
        epsilon: The L∞ budget to withstand, as a fraction of the pixel range. By default `guard.card.budget`.
        epochs: Passes over the clean images.

    Example:
        >>> guard = kad.fit_detectors(model, ds, detectors=[SecondView(), RobustHead(epsilon=0.2)])
    """

    epsilon: float | None = None
    epochs: float = 200

    name = "robust_head"
    needs_attacks = False
    stands_alone = True

    def fit(self, training: TrainingSet, features: np.ndarray) -> Score:
        shrink = layers.AveragePooling2D(math.ceil(max(training.spec.shape[:2]) / MAX_SIDE), padding="same")
        originals, classes = np.asarray(shrink(training.originals)), training.classifier.num_classes
        changed = [
            corruptions.random_corruptions(corruptions.warped(originals, training.rng), training.rng)
            for _ in range(WARPS // 4)
        ]
        warps = [corruptions.warped(originals, training.rng) for _ in range(WARPS)]
        epsilon = self.epsilon or training.budget
        network = _network(originals.shape[1:], classes, min(epsilon, 0.3), training.rng)
        self._train(network, np.concatenate([originals, originals, *changed, *warps]), 1.1 * epsilon, training)
        return lambda seen: OddsAgainst()(network(shrink(seen.images)), seen.classes)

    def _train(self, network: keras.Model, pool: np.ndarray, epsilon: float, training: TrainingSet) -> None:
        images, labels, classes = tf.constant(pool), tf.constant(training.labels), network.output_shape[1]
        steps = int(np.clip(self.epochs * len(labels) / BATCH_SIZE, 20, MAX_STEPS))

        def loss(random: StatelessRandom) -> Tensor:
            rows = random.below(len(pool), [BATCH_SIZE])
            clean, own = tf.gather(images, rows), tf.one_hot(tf.gather(labels, rows % len(labels)), classes)

            def error(batch: Tensor) -> Tensor:
                return tf.nn.softmax_cross_entropy_with_logits(own, network(batch))

            # The budget grows at first: a network that starts at the full one learns nothing.
            radius = epsilon * tf.minimum(tf.cast(random.step, tf.float32) / (0.1 * steps), 1)
            low, high = tf.maximum(clean - radius, 0), tf.minimum(clean + radius, 1)
            # Few start far out, or it would learn to spot the start's noise, which an attacker can leave out.
            attacked = clean + radius * random.uniform(clean.shape, -1, 1) * random.uniform((BATCH_SIZE, 1, 1, 1)) ** 3
            attacked = tf.clip_by_value(attacked, low, high)
            for length in (0.6, 0.5, 0.3, 0.2):
                (gradient,) = tf.gradients(error(attacked), attacked)
                attacked = tf.stop_gradient(tf.clip_by_value(attacked + length * radius * tf.sign(gradient), low, high))
            return tf.reduce_mean(error(attacked) + 0.3 * error(clean))

        minimize(
            loss,
            network.trainable_weights,
            steps,
            training.rng,
            learning_rate=3e-3,
            weight_decay=0.05,
            label="Hardening",
            verbose=training.verbose,
        )


def _network(shape: tuple[int, ...], classes: int, epsilon: float, rng: np.random.Generator) -> keras.Model:
    images = keras.Input(shape)
    x = SoftClip(epsilon)(images)
    for filters in (32, 64):
        x = layers.Conv2D(filters, 4, 2, "same", activation="relu", kernel_initializer=initializer(rng))(x)
    x = layers.Dense(256, "relu", kernel_initializer=initializer(rng))(layers.Flatten()(x))
    return Part(images, layers.Dense(classes, kernel_initializer=initializer(rng, 0.1))(x))


@keras.saving.register_keras_serializable("keras_advdetect")
class SoftClip(keras.Layer):
    """Flattens values within `epsilon` of black and white, so that no change within the budget moves them.

    A faint slope is left there, which keeps a gradient.
    """

    def __init__(self, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def call(self, images: Tensor) -> Tensor:
        sharpness = 8 / self.epsilon
        above_black, above_white = (
            ops.softplus(sharpness * (images - edge)) for edge in (self.epsilon, 1 - self.epsilon)
        )
        return (above_black - above_white) * (3 / sharpness) - 0.5

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": self.epsilon}


@keras.saving.register_keras_serializable("keras_advdetect")
class OddsAgainst(keras.Layer):
    """The log-odds that the logits give against each image's class."""

    def call(self, logits: Tensor, classes: Tensor) -> Tensor:
        given = ops.one_hot(classes, logits.shape[1])
        return ops.logsumexp(logits - 1e4 * given, 1) - ops.sum(logits * given, 1)
