"""A small network that estimates what was added to an image, and how much that looks like an attack.

It works on the principal components of 4x4 patches. Natural images leave most of those nearly empty, so a change
of one grey level stands out there. The network decides, at each place, how much of each component to take out.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_advdetect import changes
from keras_advdetect.detectors.learning import Dice, Tensor, initializer, logistic_loss, minimize
from keras_advdetect.progress import Verbose

CROP = 32
PAIRS = 16
FLOOR = 1 / 255


@keras.saving.register_keras_serializable("keras_advdetect")
class Border(keras.Layer):
    """Repeats the edge, so that 4x4 patches at stride 2 cover the image."""

    def call(self, images: Tensor) -> Tensor:
        _, height, width, _ = images.shape
        images = ops.pad(images, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), "symmetric")
        return ops.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "symmetric")


@keras.saving.register_keras_serializable("keras_advdetect")
class Unblock(keras.Layer):
    """Spreads each position's channels over a 2x2 block of pixels."""

    def call(self, blocks: Tensor, like: Tensor) -> Tensor:
        return tf.nn.depth_to_space(blocks, 2)[:, : like.shape[1], : like.shape[2]]


class Denoiser:
    """Call it on unit images of any size, for the estimated change and a score."""

    def __init__(self, images: np.ndarray, rng: np.random.Generator, width: int = 48, depth: int = 2) -> None:
        channels = images.shape[3]
        basis, deviations, mean = _patch_components(images[:256], rng)
        count = len(deviations)

        def convolution(filters: int, size: int, activation: Any = "relu", scale: float = 2.0) -> layers.Conv2D:
            return layers.Conv2D(
                filters, size, padding="same", activation=activation, kernel_initializer=initializer(rng, scale)
            )

        self.border, self.unblock = Border(), Unblock()
        self.whiten = layers.Conv2D(count, 4, 2, trainable=False)
        self.whiten.build((None, None, None, channels))
        self.whiten.set_weights([(basis / deviations).reshape(4, 4, channels, count), -mean @ basis / deviations])
        self.entry = convolution(width, 1)
        self.body = [convolution(width, 3, scale=1.0) for _ in range(depth)]
        self.gate = convolution(count, 1, "sigmoid", 0.1)
        self.gate.build((None, None, None, width))
        self.gate.bias.assign(np.clip(2 * np.log(2 * FLOOR / deviations), -4, 2))  # Wiener's filter, to start with
        self.unwhiten = layers.Conv2D(4 * channels, 3, padding="same", use_bias=False, trainable=False)
        self.unwhiten.build((None, None, None, count))
        self.unwhiten.set_weights([_overlap_add((basis * deviations).reshape(4, 4, channels, count))])
        self.evidence = convolution(32, 1)
        self.verdict = [
            layers.Dense(32, "relu", kernel_initializer=initializer(rng)),
            layers.Dense(1, kernel_initializer=initializer(rng, 1.0)),
        ]

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        components = self.whiten(self.border(images))
        squashed = ops.softsign(components * 0.5) * 3
        x = self.entry(ops.concatenate([squashed, ops.abs(squashed) - 0.7], -1))
        for layer in self.body:
            x = x + layer(x)
        score = ops.mean(self.evidence(x), (1, 2))
        for layer in self.verdict:
            score = layer(score)
        return self.unblock(self.unwhiten(self.gate(x) * components), images), score[:, 0]

    def fit(self, images, sources, perturbations, rng, steps, verbose=False, mix=1.0, own=0.3):
        height, width = (min(CROP, side) for side in images.shape[1:3])
        model_input = keras.Input((height, width, images.shape[3]))
        model = keras.Model(model_input, self(model_input))
        clean, bank, owners = tf.constant(images), tf.constant(perturbations), tf.constant(sources, tf.int32)
        shape = (PAIRS, 1, 1, 1)

        def loss(dice: Dice) -> Tensor:
            rows = dice.below(len(perturbations), [PAIRS])
            hosts = tf.where(dice.uniform([PAIRS]) < own, tf.gather(owners, rows), dice.below(len(images), [PAIRS]))
            base, change = tf.gather(clean, hosts), tf.gather(bank, rows)
            base = tf.where(dice.uniform(shape) < 0.5, base, base[:, :, ::-1])
            change *= tf.exp(dice.uniform(shape, -0.3, 0.3))
            noise = tf.where(dice.uniform(shape) < 0.6, dice.normal(base.shape), dice.uniform(base.shape, -1.7, 1.7))
            noise *= dice.uniform(shape, 0, 5 / 255)
            plain = base + tf.where(dice.uniform(shape) < 0.4, noise, 0.0)
            attacked = base + change + tf.where(dice.uniform(shape) < 0.1, noise, 0.0)
            batch = tf.clip_by_value(tf.concat([plain, attacked], 0), 0.0, 1.0)
            batch = tf.where(tf.tile(dice.uniform(shape), (2, 1, 1, 1)) < 0.7, tf.round(batch * 255) / 255, batch)
            added = batch - tf.concat([base, base], 0)
            estimate, score = model(batch)
            power = tf.reduce_mean(tf.square(added), (1, 2, 3)) + (1.5 * FLOOR) ** 2
            error = tf.reduce_mean(tf.square(estimate - added), (1, 2, 3))
            return tf.reduce_mean(logistic_loss(score, tf.range(2 * PAIRS) >= PAIRS)) + mix * tf.reduce_mean(
                tf.math.log1p(error / power)
            )

        minimize(loss, model.trainable_weights, steps, rng, rate=4e-3, label="Fitting the denoiser", verbose=verbose)


def _patch_components(images: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The principal directions of 4x4 patches as columns, their deviations, and the mean patch."""
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(Border()(images)), (4, 4), (1, 2))
    patches = (
        windows[tuple(rng.integers(windows.shape[:3], size=(50_000, 3)).T)].transpose(0, 2, 3, 1).reshape(50_000, -1)
    )
    variances, basis = np.linalg.eigh(np.cov(patches.T))
    return basis, np.sqrt(variances.clip(0) + FLOOR**2), patches.mean(0)


def _overlap_add(patterns: np.ndarray) -> np.ndarray:
    """A 3x3 kernel that averages, for each 2x2 block of pixels, the four patches that cover each pixel."""
    padded = np.pad(patterns, [(1, 1), (1, 1), (0, 0), (0, 0)]) / 4
    blocks = padded.reshape(3, 2, 3, 2, *patterns.shape[2:])[::-1, :, ::-1]
    return blocks.transpose(0, 2, 5, 1, 3, 4).reshape(3, 3, patterns.shape[3], -1)
