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

from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.optimization import StatelessRandom, initializer, logistic_loss, minimize
from keras_advdetect.components.training_set import TrainingSet

CROP = 32
PAIRS = 16
FLOOR = 1 / 255
OWN = 0.5  # the share of changes that stay on their own image
MAX_STEPS = 2800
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
class Energy(keras.Layer):
    """The logarithm of each component's energy, so that edges do not drown faint changes."""

    def call(self, components: Tensor) -> Tensor:
        return ops.log1p(4 * components * components) - 1


class Denoiser:
    """Call it on unit images of any size, for the estimated change and a score."""

    def __init__(self, images: np.ndarray, rng: np.random.Generator, large: bool) -> None:
        channels, width = images.shape[3], 24 if large else 48
        basis, deviations, mean = _patch_components(images[: max(32, 2**20 // images[0].size)], rng)
        count = len(deviations)

        def convolution(filters: int, size: int, activation: Any = "relu", scale: float = 2.0) -> layers.Conv2D:
            start = initializer(rng, scale)
            return layers.Conv2D(filters, size, padding="same", activation=activation, kernel_initializer=start)

        self._last: tuple[Any, Any] = None, None
        self.border, self.unblock = Border(), Unblock()
        self.whiten = layers.Conv2D(count, 4, 2, trainable=False)
        self.whiten.build((None, None, None, channels))
        self.whiten.set_weights([(basis / deviations).reshape(4, 4, channels, count), -mean @ basis / deviations])
        self.turn = convolution(count, 1, None, 1e-3)  # a learned correction to the components
        self.entry = convolution(width, 1)
        self.context = convolution(width, 1 if large else 3, scale=1.0)
        self.gate = convolution(count, 1, "sigmoid", 0.1)
        self.gate.build((None, None, None, width))
        self.gate.bias.assign(np.clip(2 * np.log(2 * FLOOR / deviations), -4, 2))  # Wiener's filter, to start with
        self.unwhiten = layers.Conv2D(4 * channels, 3, padding="same", use_bias=False, trainable=False)
        self.unwhiten.build((None, None, None, count))
        self.unwhiten.set_weights([_overlap_add((basis * deviations).reshape(4, 4, channels, count))])
        self.overview = layers.Dense(96, "silu", kernel_initializer=initializer(rng, 1.0))
        self.advice = layers.Dense(width, kernel_initializer=initializer(rng, 0.1))
        self.verdict = [
            layers.Dense(48, "silu", kernel_initializer=initializer(rng)),
            layers.Dense(1, kernel_initializer=initializer(rng, 1.0)),
        ]

    @classmethod
    def of(cls, training: TrainingSet) -> "Denoiser":
        """The one denoiser of a guard, fitted on first use."""
        if cls not in training.shared:
            large = math.prod(training.spec.shape[:2]) > LARGE
            training.shared[cls] = cls(training.originals, training.rng, large)
            training.shared[cls].fit(training)
        return training.shared[cls]

    def __call__(self, images: KerasTensor) -> tuple[KerasTensor, KerasTensor]:
        if self._last[0] is images:  # two detectors read one run of it
            return self._last[1]
        components = self.whiten(self.border(images))
        energy = Energy()(components + self.turn(0.3 * components))
        x = self.entry(energy)
        x = x + self.context(x)
        # How strong a change is shows in the image as a whole, and decides how much to take out at each place.
        score = self.overview(
            ops.concatenate([ops.mean(energy, (1, 2)), ops.mean(x, (1, 2)), 0.2 * ops.max(x, (1, 2))], 1)
        )
        x = ops.relu(x + ops.expand_dims(ops.expand_dims(self.advice(score), 1), 1))
        for layer in self.verdict:
            score = layer(score)
        self._last = images, (self.unblock(self.unwhiten(self.gate(x) * components), images), ops.squeeze(score, 1))
        return self._last[1]

    def fit(self, training: TrainingSet) -> None:
        """Learn from pairs: an image, and the same image plus a change that may be borrowed from any other."""
        clean, own, bank = map(tf.constant, _crops(training))
        crops = keras.Input(clean.shape[1:])
        model, each = keras.Model(crops, self(crops)), (PAIRS, 1, 1, 1)

        def loss(random: StatelessRandom) -> Tensor:
            rows = random.below(bank.shape[0], [PAIRS])
            hosts = tf.gather(own, tf.where(random.uniform([PAIRS]) < OWN, rows, random.below(own.shape[0], [PAIRS])))
            base, change = _varied(hosts, random), _blended(tf.gather(bank, rows), tf.gather(bank, rows[::-1]), random)
            base, change = tf.unstack(
                tf.where(random.uniform(each) < 0.5, [base, change], tf.reverse([base, change], [3]))
            )
            # Some hide in the mid-tones, where a clean image varies most.
            hidden = change * (4 * base * (1 - base) + 0.02)
            change = tf.where(random.uniform(each) < 0.2, hidden * tf.sqrt(_rms(change) / _rms(hidden)), change)
            noise = tf.where(
                random.uniform(each) < 0.6, random.normal(base.shape), random.uniform(base.shape, -1.7, 1.7)
            )
            plain = base + noise * tf.where(random.uniform(each) < 0.5, random.uniform(each, 0, 4.6 / 255), 0.0)
            # Attacks get noise too, or it would learn that noise vouches for an image.
            attacked = (
                base + change + noise * tf.minimum(_rms(change), 8 / 255) * tf.nn.relu(random.uniform(each, -1.5, 1))
            )
            pairs = tf.clip_by_value(tf.stack([plain, attacked]), 0.0, 1.0)
            pairs = tf.where(random.uniform(each) < 0.7, tf.round(pairs * 255) / 255, pairs)
            batch, added = (tf.reshape(values, (-1, *base.shape[1:])) for values in (pairs, pairs - base))
            ordinary = tf.gather(clean, random.below(clean.shape[0], [PAIRS // 4]))
            estimate, score = model(tf.concat([batch, ordinary], 0))
            error = _rms(estimate[: 2 * PAIRS] - added) ** 2 / (_rms(added) ** 2 + (1.5 * FLOOR) ** 2)
            attacks = tf.range(score.shape[0]) // PAIRS == 1
            # The faintest attacks look like rounding. Insisting on them would flag pictures that were only edited.
            plain_to_see = tf.minimum(_rms(change)[:, 0, 0, 0] / (1.5 * FLOOR), 1) ** 2
            weights = tf.concat([tf.fill([PAIRS], 1.5), plain_to_see, tf.fill([PAIRS // 4], 1.5)], 0)
            return tf.reduce_mean(weights * logistic_loss(score, attacks)) + tf.reduce_mean(tf.math.log1p(error))

        steps = int(np.clip(len(bank) // 2, 100, MAX_STEPS))
        options = {"label": "Fitting the denoiser", "verbose": training.verbose}
        minimize(loss, model.trainable_weights, steps, training.rng, rate=6e-3, **options)  # type: ignore[arg-type]


def _rms(values: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_mean(values * values, (1, 2, 3), keepdims=True) + 1e-12)


def _varied(images: Tensor, random: StatelessRandom) -> Tensor:
    """Some images get another brightness and contrast, and some half a grey level, which rounds to faint noise."""
    each = (images.shape[0], 1, 1, 1)
    toned = tf.clip_by_value((images - 0.5) * random.uniform(each, 0.75, 1.3) + random.uniform(each, 0.35, 0.65), 0, 1)
    images = tf.where(random.uniform(each) < 0.3, tf.round(255 * toned) / 255, images)
    return images + tf.where(random.uniform(each) < 0.3, 0.5 / 255, 0.0)


def _blended(changes: Tensor, others: Tensor, random: StatelessRandom) -> Tensor:
    """Rescaled changes, some blended with another: a long attack averages its steps, and a short one cannot."""
    each = (changes.shape[0], 1, 1, 1)
    blend = 0.7 * (changes + others * _rms(changes) / _rms(others))
    return tf.where(random.uniform(each) < 0.3, blend, changes) * tf.exp(random.uniform(each, -0.3, 0.3))


def _crops(training: TrainingSet) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Crops of the rows under ordinary changes, and of the attacked rows' originals and changes."""
    height, width, _ = training.spec.unit_shape
    size, repeats = (min(CROP, height), min(CROP, width)), min(height * width // CROP**2, 6) or 1

    def cut(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.repeat(rows, repeats)
        tops, lefts = training.rng.integers([height - size[0] + 1, width - size[1] + 1], size=(len(rows), 2)).T
        window = (tops[:, None] + np.arange(size[0]))[:, :, None], (lefts[:, None] + np.arange(size[1]))[:, None]
        own = training.originals[training.sources[rows][:, None, None], *window]
        return own, training.changes[rows[:, None, None], *window].astype(np.float32)

    own, bank = cut(np.flatnonzero(training.attacked))
    strength = np.sqrt(np.mean(bank**2, (1, 2, 3)))
    visible = strength >= min(0.5 * FLOOR, np.median(strength))  # fainter ones would teach it to guess
    return np.add(*cut(np.flatnonzero(~training.attacked)[len(training.originals) :])), own[visible], bank[visible]


def _patch_components(images: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The principal directions of 4x4 patches as columns, their deviations, and the mean patch."""
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(Border()(images)), (4, 4), (1, 2))
    patches = (
        windows[tuple(rng.integers(windows.shape[:3], size=(50_000, 3)).T)].transpose(0, 2, 3, 1).reshape(50_000, -1)
    )
    variances, basis = np.linalg.eigh(np.cov(patches.T))
    return basis, np.sqrt(variances.clip(0) + FLOOR**2 / 4), patches.mean(0)


def _overlap_add(patterns: np.ndarray) -> np.ndarray:
    """A 3x3 kernel that averages, for each 2x2 block of pixels, the four patches that cover each pixel."""
    padded = np.pad(patterns, [(1, 1), (1, 1), (0, 0), (0, 0)]) / 4
    blocks = padded.reshape(3, 2, 3, 2, *patterns.shape[2:])[::-1, :, ::-1]
    return blocks.transpose(0, 2, 5, 1, 3, 4).reshape(3, 3, patterns.shape[3], -1)
