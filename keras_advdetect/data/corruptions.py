"""Ordinary changes, which a guard should not take for attacks. Each maps unit images and a generator to images."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.data.input_spec import to_8_bits

Corruption = Callable[
    [np.ndarray, np.random.Generator, float], np.ndarray
]  # the last argument is a strength, 1 as a rule


def noise(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Gaussian noise with a deviation of 4/255."""
    return images + rng.standard_normal(images.shape, np.float32) * (4 * strength / 255)


def jpeg(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """JPEG at quality 75."""
    if images.shape[3] not in (1, 3):
        return images
    quality = int(100 - 25 * strength)
    return np.stack([tf.image.adjust_jpeg_quality(image, quality) for image in images])


def blur(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """A 3x3 Gaussian blur with a deviation of 0.6 pixels."""
    side = np.exp(-0.5 / (0.6 * strength + 1e-3) ** 2)
    for axis in (1, 2):
        rows = np.arange(images.shape[axis])
        neighbours = images.take(rows - 1, axis, mode="clip") + images.take(rows + 1, axis, mode="clip")
        images = (images + np.float32(side) * neighbours) / np.float32(1 + 2 * side)
    return images


def brightness(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Brighter or darker by a tenth of the range."""
    return images + 0.1 * strength * _signs(images, rng)


def contrast(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """A fifth more or less contrast."""
    mean = images.mean((1, 2, 3), keepdims=True)
    return mean + (images - mean) * (1 + 0.2 * strength * _signs(images, rng))


def shift(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """A shift of one or two pixels, with the edge repeated."""
    _, height, width, _ = images.shape
    moves = rng.integers(1, 3, (len(images), 2)) * rng.choice([-1, 1], (len(images), 2))
    rows = np.clip(np.arange(height) + moves[:, :1], 0, height - 1)
    columns = np.clip(np.arange(width) + moves[:, 1:], 0, width - 1)
    return images[np.arange(len(images))[:, None, None], rows[:, :, None], columns[:, None, :]]


CORRUPTIONS: dict[str, Corruption] = {
    change.__name__: change for change in (noise, jpeg, blur, brightness, contrast, shift)
}


def apply(change: Corruption, images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """The changed images, back in range."""
    return np.clip(change(images, rng, strength), 0, 1).astype(np.float32)


def random_corruptions(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each image under one ordinary change, at a strength up to a little past the usual one."""
    changed = np.empty_like(images)
    # Noise is the change most like an attack, so it gets the largest share.
    choices = [*CORRUPTIONS.values(), *[noise] * 4, *[uniform_noise] * 2, jpeg, brightness, brightness]
    groups = np.array_split(rng.permutation(len(images)), 6 * len(choices))
    for index, rows in enumerate(filter(len, groups)):
        result = apply(choices[index % len(choices)], images[rows], rng, rng.choice([1, rng.uniform(0.2, 1.3)]))
        changed[rows] = to_8_bits(result) if rng.random() < 0.75 else result
    return changed


def warped(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each image turned, scaled and moved a little: the same object, as a classifier has not yet seen it."""
    count, height, width, _ = images.shape
    angle, zoom = rng.uniform(-0.2, 0.2, count), np.exp(rng.uniform(-0.1, 0.1, count))
    cos, sin, x, y = zoom * np.cos(angle), zoom * np.sin(angle), (width - 1) / 2, (height - 1) / 2
    right, down = rng.uniform(-0.04, 0.04, (2, count)) * [[width], [height]]
    transforms = [cos, -sin, x - cos * x + sin * y + right, sin, cos, y - sin * x - cos * y + down, 0 * cos, 0 * cos]
    return np.asarray(
        keras.ops.image.affine_transform(images, np.array(transforms, np.float32).T, "bilinear", "nearest")
    )


def uniform_noise(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    return images + (2 * rng.random(images.shape, np.float32) - 1) * (4 * strength / 255)


def _signs(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(np.array([-1, 1], np.float32), (len(images), 1, 1, 1))
