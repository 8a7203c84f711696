"""Random crops to train a denoiser on. A perturbation may be added to any image, so a few thousand go a long way."""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.optimization import StatelessRandom
from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.components.whitening import GREY_LEVEL
from keras_advdetect.data.input_spec import to_8_bits

MAX_CROPS = 8  # from each image
MAX_VALUES = 25_000_000  # in each table of crops
GRID = 4  # crops start on multiples of this, which keeps the pattern that a classifier's strides leave in its gradient
OWN_IMAGE = 0.4  # the share of perturbations that stay on the image they were made for
NOISY = 0.15  # the share of attacked crops that get noise too
MAX_NOISE = 10 * GREY_LEVEL


class Attacked(NamedTuple):
    """Attacked crops, and what was added to make them."""

    images: Tensor
    perturbations: Tensor


@dataclasses.dataclass(frozen=True)
class Crops:
    """Tables of crops: of the originals, their corrupted copies, attacks, and the images under those attacks."""

    clean: Tensor
    corrupted: Tensor
    perturbations: Tensor
    hosts: Tensor

    @classmethod
    def of(cls, training: TrainingSet, side: int) -> "Crops":
        rows = np.arange(len(training.sources))
        hosts, perturbations = _cut(training, rows[training.attacked], side)
        size = np.sqrt(np.mean(perturbations**2, (1, 2, 3)))
        visible = size >= min(GREY_LEVEL / 2, np.median(size))  # fainter ones would teach a network to guess
        clean, _ = _cut(training, rows[: len(training.originals)], side)
        corrupted = np.add(*_cut(training, rows[training.corrupted], side))
        return cls(clean, corrupted, perturbations[visible], hosts[visible])

    def with_attacks(self, rows: np.ndarray) -> "Crops":
        return dataclasses.replace(self, perturbations=self.perturbations[rows], hosts=self.hosts[rows])

    def on_device(self) -> "Crops":
        return Crops(*map(tf.constant, vars(self).values()))

    def draw_attacked(self, count: int, random: StatelessRandom) -> Attacked:
        rows = random.below(len(self.perturbations), [count])
        own, perturbations = random.chance(OWN_IMAGE, count), tf.gather(self.perturbations, rows)
        hosts = _retouched(select(own, tf.gather(self.hosts, rows), self._draw(count, 0.2, random)), random)
        perturbations = select(own, perturbations, _remixed(perturbations, random))
        hosts, perturbations = (
            select(mirrored, tf.reverse(values, [2]), values)
            for mirrored in [random.chance(0.5, count)]
            for values in (hosts, perturbations)
        )
        # Some get noise too, or a network would learn that noise vouches for an image.
        noisy = round(NOISY * count)
        strength = tf.minimum(rms(perturbations[:noisy]), MAX_NOISE) * random.uniform((noisy, 1, 1, 1))
        noise = tf.pad(strength * random.normal((noisy, *hosts.shape[1:])), [(0, count - noisy), *[(0, 0)] * 3])
        images = _saved(hosts + perturbations + noise, random)
        return Attacked(images, images - hosts)

    def draw_harmless(self, count: int, random: StatelessRandom) -> Tensor:
        """Clean and corrupted crops. The corruptions that look most like an attack are drawn afresh at each step."""
        images, each = _retouched(self._draw(count, 0.3, random), random), (count, 1, 1, 1)
        noise = select(random.chance(0.6, count), random.normal(images.shape), random.uniform(images.shape, -1.7, 1.7))
        levels = tf.round(random.uniform(each, 20, 70))
        detail = images - tf.nn.avg_pool2d(images, 3, 1, "SAME")
        choice = random.uniform([count])
        for share, corrupted in (
            (0.6, images + noise * MAX_NOISE * random.uniform(each) ** 1.5),
            (0.35, images + detail * random.uniform(each, 0.3, 2)),
            (0.2, tf.round(tf.clip_by_value(images, 0, 1) * levels) / levels),
        ):
            images = select(choice < share, corrupted, images)
        return _saved(images, random)

    def _draw(self, count: int, corrupted_share: float, random: StatelessRandom) -> Tensor:
        clean, corrupted = (
            tf.gather(table, random.below(len(table), [count])) for table in (self.clean, self.corrupted)
        )
        return select(random.chance(corrupted_share, count), corrupted, clean)


def rms(images: Tensor) -> Tensor:
    """Each image's root mean square, in a shape that broadcasts over the images."""
    return tf.sqrt(tf.reduce_mean(images * images, (1, 2, 3), keepdims=True) + 1e-12)


def _cut(training: TrainingSet, rows: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Random crops of these rows' originals, and the same crops of their perturbations."""
    height, width, channels = training.spec.unit_shape
    size = min(side, height), min(side, width)
    room = MAX_VALUES // (len(rows) * size[0] * size[1] * channels)
    rows = np.repeat(rows, max(min(height * width // side**2, MAX_CROPS, room), 1))
    places = [(height - size[0]) // GRID + 1, (width - size[1]) // GRID + 1]
    tops, lefts = GRID * training.rng.integers(places, size=(len(rows), 2)).T
    originals, perturbations = (
        np.lib.stride_tricks.sliding_window_view(images, (*size, channels), (1, 2, 3))[chosen, tops, lefts, 0]
        for images, chosen in ((training.originals, training.sources[rows]), (training.perturbations, rows))
    )
    return originals, perturbations.astype(np.float32)


def _retouched(images: Tensor, random: StatelessRandom) -> Tensor:
    """Some images get another brightness and contrast, and some half a grey level, which rounds to faint noise."""
    count = images.shape[0]
    gain, middle = random.uniform((count, 1, 1, 1), 0.75, 1.3), random.uniform((count, 1, 1, 1), 0.35, 0.65)
    toned = to_8_bits(tf.clip_by_value((images - 0.5) * gain + middle, 0, 1))
    images = select(random.chance(0.3, count), toned, images)
    return select(random.chance(0.3, count), images + GREY_LEVEL / 2, images)


def _remixed(perturbations: Tensor, random: StatelessRandom) -> Tensor:
    """Rescaled perturbations, some blended with another, as a long attack averages its steps."""
    count, others = perturbations.shape[0], tf.reverse(perturbations, [0])
    blend = 0.7 * (perturbations + others * rms(perturbations) / rms(others))
    scale = tf.exp(random.uniform((count, 1, 1, 1), -0.3, 0.3))
    return scale * select(random.chance(0.3, count), blend, perturbations)


def _saved(images: Tensor, random: StatelessRandom) -> Tensor:
    """Attackers send pictures and floats, so most images are rounded to 8 bits and some are not."""
    images = tf.clip_by_value(images, 0, 1)
    return select(random.chance(0.7, images.shape[0]), to_8_bits(images), images)
