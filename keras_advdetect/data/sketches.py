"""Short summaries of images, by which a service recognizes an image that it has been sent before."""

import math
from typing import NamedTuple

import numpy as np

from keras_advdetect.backend.batching import in_chunks
from keras_advdetect.data.input_spec import InputSpec

# These four were chosen on CIFAR-10 and MNIST, so that a perturbed image stays as near to its original as possible,
# compared with the nearest image of another class.
BRIGHTNESS_FREQUENCIES = 9.5  # the highest DCT frequency that is kept, in half waves across the image
COLOUR_FREQUENCIES = 2.9
WHITENING = 0.5  # each coefficient is scaled by its frequency to this power, or the lowest few would decide alone
MIN_CONTRAST = 10 / 255  # below this, contrast is no longer scaled up, since that would only magnify noise

CHECKSUMS = 32  # enough to estimate a distance between two images to within about 13%


class Sketches(NamedTuple):
    """The sketches of N images.

    Attributes:
        outlines: `(N, 2, D)` unit vectors of the coarse structure of each image, and of its mirror image. They
            hardly change with noise, brightness or contrast.
        checksums: `(N, CHECKSUMS)` random sums of all pixels. The distance between two estimates the root mean
            square difference of the images, as a share of the pixel range.
    """

    outlines: np.ndarray
    checksums: np.ndarray


class Sketcher:
    """Turns images into `Sketches`. Only sketches made with the same secret `key` can be compared."""

    def __init__(self, spec: InputSpec, key: str) -> None:
        height, width, channels = spec.unit_shape
        count, planes = math.ceil(BRIGHTNESS_FREQUENCIES), min(channels, 3)
        self._spec = spec
        self._rows, self._columns, self._planes = _dct(height, count), _dct(width, count), _dct(channels, planes)

        _, horizontal, plane = indices = np.indices((count, count, planes))
        frequency = np.hypot(*indices[:2])
        self._kept = (frequency > 0) & (frequency < np.where(plane == 0, BRIGHTNESS_FREQUENCIES, COLOUR_FREQUENCIES))
        weights = frequency[self._kept] ** WHITENING
        # Mirroring an image negates its odd horizontal frequencies.
        self._weights = np.stack([weights, weights * (-1) ** horizontal[self._kept]]).astype(np.float32)
        self.size = len(weights) + 1

        # RandomState, since NumPy promises that its numbers never change, and replicas must agree on them.
        random = np.random.RandomState(np.frombuffer(bytes.fromhex(key), "<u4"))
        rotation, triangle = np.linalg.qr(random.standard_normal((self.size, self.size)))
        self._rotation = (rotation * np.sign(np.diag(triangle))).astype(np.float32)
        values = height * width * channels
        self._signs = (random.choice([-1, 1], values) / math.sqrt(values)).astype(np.float32)

    def __call__(self, images: np.ndarray) -> Sketches:
        """The sketches of a batch of images, given as the classifier takes them."""
        return Sketches(*map(np.concatenate, zip(*map(self._sketch, in_chunks(images)), strict=True)))

    def _sketch(self, images: np.ndarray) -> Sketches:
        # One wild pixel must not carry an image away from its neighbours. `fmax` also replaces NaN.
        unit = np.fmin(np.fmax(self._spec.to_unit(images), 0), 1, dtype=np.float32)
        count, height, width, channels = unit.shape
        by_row = (self._rows @ unit.reshape(count, height, width * channels)).reshape(-1, width, channels)
        coefficients = (self._columns @ by_row @ self._planes.T).reshape(count, *self._kept.shape)
        weighted = coefficients[:, None, self._kept] * self._weights
        outlines = np.concatenate([weighted, np.full((count, 2, 1), MIN_CONTRAST, np.float32)], 2)
        outlines /= np.linalg.norm(outlines, axis=2, keepdims=True)

        signed = unit.reshape(count, len(self._signs)) * self._signs
        starts = np.linspace(0, len(self._signs), CHECKSUMS, endpoint=False, dtype=int)
        return Sketches(outlines @ self._rotation, np.add.reduceat(signed, starts, axis=1))


def _dct(length: int, count: int) -> np.ndarray:
    """The first `count` rows of the DCT matrix, scaled so that the first row takes the mean."""
    waves = np.cos(np.pi * np.arange(count)[:, None] * (np.arange(length) + 0.5) / length)
    waves[1:] *= math.sqrt(2)
    return (waves / length).astype(np.float32)
