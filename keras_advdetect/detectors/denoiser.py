"""A small network that estimates what was added to an image, and how much that looks like an attack.

It works on the principal components of 4x4 patches. Natural images leave most of those nearly empty, so a change
of one grey level stands out there. The network decides, at each place, how much of each component to take out.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers, ops

from keras_advdetect.detectors.base import Training
from keras_advdetect.detectors.learning import Dice, Tensor, initializer, logistic_loss, minimize

CROP = 32
PAIRS = 16
FLOOR = 1 / 255
OWN = 0.3  # the share of changes that stay on their own image
MAX_STEPS = 3000
LARGE = 64 * 64  # pixels. More of them give more evidence, and less time for each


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


@keras.saving.register_keras_serializable("keras_advdetect")
class Squash(keras.Layer):
    """Each component and its size, flattened beyond a few deviations so that edges do not drown faint changes."""

    def call(self, components: Tensor) -> Tensor:
        squashed = 3 * ops.softsign(0.5 * components)
        return ops.concatenate([squashed, ops.abs(squashed) - 0.7], -1)


class Denoiser:
    """Call it on unit images of any size, for the estimated change and a score."""

    def __init__(self, images: np.ndarray, rng: np.random.Generator, width: int = 48, depth: int = 2) -> None:
        channels = images.shape[3]
        basis, deviations, mean = _patch_components(images[: max(32, 2**18 // images[0].size)], rng)
        count = len(deviations)

        def convolution(filters: int, size: int, activation: Any = "relu", scale: float = 2.0) -> layers.Conv2D:
            return layers.Conv2D(
                filters, size, padding="same", activation=activation, kernel_initializer=initializer(rng, scale)
            )

        self._last: tuple[Any, Any] = None, None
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

    @classmethod
    def of(cls, training: Training) -> "Denoiser":
        """The one denoiser of a guard, fitted on first use."""
        if cls not in training.shared:
            large = math.prod(training.pixels.shape[:2]) > LARGE
            training.shared[cls] = cls(training.originals, training.rng, width=16 if large else 48)
            training.shared[cls].fit(training)
        return training.shared[cls]

    def __call__(self, images: KerasTensor) -> tuple[KerasTensor, KerasTensor]:
        if self._last[0] is images:  # two detectors read one run of it
            return self._last[1]
        components = self.whiten(self.border(images))
        x = self.entry(Squash()(components))
        for layer in self.body:
            x = x + layer(x)
        score = ops.mean(self.evidence(x), (1, 2))
        for layer in self.verdict:
            score = layer(score)
        self._last = images, (self.unblock(self.unwhiten(self.gate(x) * components), images), ops.squeeze(score, 1))
        return self._last[1]

    def fit(self, training: Training) -> None:
        """Learn from pairs: an image, and the same image plus a change that may be borrowed from any other."""
        clean, own, bank = map(tf.constant, _crops(training))
        crops = keras.Input(clean.shape[1:])
        model, each = keras.Model(crops, self(crops)), (PAIRS, 1, 1, 1)

        def loss(dice: Dice) -> Tensor:
            rows = dice.below(len(bank), [PAIRS])
            hosts = tf.gather(clean, dice.below(len(clean), [PAIRS]))
            base = tf.where(dice.uniform(each) < OWN, tf.gather(own, rows), hosts)
            change = tf.gather(bank, rows) * tf.exp(dice.uniform(each, -0.3, 0.3))
            base, change = tf.unstack(
                tf.where(dice.uniform(each) < 0.5, [base, change], tf.reverse([base, change], [3]))
            )
            noise = tf.where(dice.uniform(each) < 0.6, dice.normal(base.shape), dice.uniform(base.shape, -1.7, 1.7))
            noise *= dice.uniform(each, 0, 5 / 255)
            plain = base + tf.where(dice.uniform(each) < 0.4, noise, 0.0)
            attacked = base + change + tf.where(dice.uniform(each) < 0.1, noise, 0.0)
            pairs = tf.clip_by_value(tf.stack([plain, attacked]), 0.0, 1.0)
            pairs = tf.where(dice.uniform(each) < 0.7, tf.round(pairs * 255) / 255, pairs)
            batch, added = (tf.reshape(values, (-1, *base.shape[1:])) for values in (pairs, pairs - base))
            estimate, score = model(batch)
            power = tf.reduce_mean(tf.square(added), (1, 2, 3)) + (1.5 * FLOOR) ** 2
            error = tf.reduce_mean(tf.square(estimate - added), (1, 2, 3))
            return tf.reduce_mean(logistic_loss(score, tf.range(2 * PAIRS) >= PAIRS) + tf.math.log1p(error / power))

        steps = int(np.clip(len(bank) // 3, 100, MAX_STEPS))
        options = {"label": "Fitting the denoiser", "verbose": training.verbose}
        minimize(loss, model.trainable_weights, steps, training.rng, rate=4e-3, **options)  # type: ignore[arg-type]


def _crops(training: Training) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Crops of the clean rows, and of the attacked rows' originals and changes."""
    height, width, _ = training.pixels.unit_shape
    size, repeats = (min(CROP, height), min(CROP, width)), min(height * width // CROP**2, 6) or 1

    def cut(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.repeat(rows, repeats)
        tops, lefts = training.rng.integers([height - size[0] + 1, width - size[1] + 1], size=(len(rows), 2)).T
        window = (tops[:, None] + np.arange(size[0]))[:, :, None], (lefts[:, None] + np.arange(size[1]))[:, None]
        own = training.originals[training.sources[rows][:, None, None], *window]
        return own, training.changes[rows[:, None, None], *window].astype(np.float32)

    own, bank = cut(np.flatnonzero(training.attacked))
    strength = np.sqrt(np.mean(bank**2, (1, 2, 3)))
    visible = strength >= min(0.4 * FLOOR, np.median(strength))  # fainter ones would teach it to guess
    return np.add(*cut(np.flatnonzero(~training.attacked))), own[visible], bank[visible]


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
