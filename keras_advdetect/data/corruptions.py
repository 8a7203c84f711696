"""Corruptions: the ordinary changes that pictures go through, which a guard should not take for attacks.

Each maps images in [0, 1], a random generator and a strength to images. The report uses a strength of 1.
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.input_spec import to_8_bits

Corruption = Callable[[np.ndarray, np.random.Generator, float], np.ndarray]


def noise(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Gaussian noise with a deviation of 4/255."""
    return images + rng.standard_normal(images.shape, np.float32) * (4 * strength / 255)


def strong_noise(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Gaussian noise with a deviation of 8/255."""
    return noise(images, rng, 2 * strength)


def grain(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Noise with a deviation of 4/255, the same in each channel."""
    return images + noise(np.zeros_like(images[..., :1]), rng, strength)


def jpeg(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """JPEG at quality 75."""
    if images.shape[3] not in (1, 3):
        return images
    return jpeg_round_trip(tf.constant(images), tf.fill([len(images)], float(100 - 25 * strength))).numpy()


def strong_jpeg(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """JPEG at quality 40."""
    return jpeg(images, rng, 2.4 * strength)


def blur(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """A 3x3 Gaussian blur with a deviation of 0.6 pixels."""
    side = np.exp(-0.5 / (0.6 * strength + 1e-3) ** 2)
    for axis in (1, 2):
        rows = np.arange(images.shape[axis])
        neighbours = images.take(rows - 1, axis, mode="clip") + images.take(rows + 1, axis, mode="clip")
        images = (images + np.float32(side) * neighbours) / np.float32(1 + 2 * side)
    return images


def sharpen(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """An unsharp mask that doubles the finest detail."""
    return images + np.float32(strength) * (images - blur(images, rng, 1.5))


def brightness(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Brighter or darker by a tenth of the range."""
    return images + 0.1 * strength * _signs(images, rng)


def contrast(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """A fifth more or less contrast."""
    mean = images.mean((1, 2, 3), keepdims=True)
    return mean + (images - mean) * (1 + 0.2 * strength * _signs(images, rng))


def darkness(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Underexposure to 40% of the brightness."""
    return images * np.float32(0.4**strength)


def gamma(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """A gamma of 1.4, or its inverse."""
    return images.clip(0) ** (1.4 ** (strength * _signs(images, rng)))


def posterize(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """32 levels for each channel."""
    steps = max(round(31 / strength), 1)
    return np.round(images * steps) / steps


def shift(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """A shift of one or two pixels, with the edge repeated."""
    _, height, width, _ = images.shape
    moves = rng.integers(1, 3, (len(images), 2)) * rng.choice([-1, 1], (len(images), 2))
    rows = np.clip(np.arange(height) + moves[:, :1], 0, height - 1)
    columns = np.clip(np.arange(width) + moves[:, 1:], 0, width - 1)
    return images[np.arange(len(images))[:, None, None], rows[:, :, None], columns[:, None, :]]


def aliasing(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """What a resize without antialiasing does: each pixel is a sharper sample, from a little off its centre."""
    sharp = sharpen(images, rng, strength * rng.uniform(0.3, 1.2))
    for axis in (1, 2):
        rows = np.arange(images.shape[axis])
        offsets = ((rows * rng.uniform(0.1, 0.9) + rng.random()) % 1 - 0.5) * strength * rng.uniform(0, 0.7)
        offsets = np.expand_dims(np.float32(offsets), (1, 2) if axis == 1 else 1)
        sharp = (
            sharp + offsets * (sharp.take(rows + 1, axis, mode="clip") - sharp.take(rows - 1, axis, mode="clip")) / 2
        )
    # Fine texture folds down into noise, most of all where the picture is busy.
    detail = np.sqrt(blur(np.mean((images - blur(images, rng)) ** 2, 3, keepdims=True), rng, 2))
    return sharp + detail * rng.standard_normal(detail.shape, np.float32) * np.float32(strength * rng.uniform(0, 1.2))


def screenshot(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Shown larger inside a thin white frame, captured, and scaled back."""
    _, height, width, _ = images.shape
    shown = tf.image.resize(images, (round(1.37 * height), round(1.37 * width)), "bicubic").numpy()
    frame = [(max(round(0.02 * strength * side), 1),) * 2 for side in shown.shape[1:3]]
    captured = np.pad(to_8_bits(shown.clip(0, 1)), [(0, 0), *frame, (0, 0)], constant_values=1)
    return tf.image.resize(captured, (height, width), antialias=True).numpy()


def sticker(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """A harmless square over 2% of the image: one colour, or a small copy of another picture."""
    count, height, width, channels = images.shape
    side = int(np.clip(round((0.02 * strength * height * width) ** 0.5), 1, min(height, width)))
    stuck, small = images.copy(), tf.image.resize(images[rng.permutation(count)], (side, side)).numpy()
    for image, picture in zip(stuck, small, strict=True):
        top, left = rng.integers([height - side + 1, width - side + 1])
        image[top : top + side, left : left + side] = picture if rng.random() < 0.5 else rng.random(channels)
    return stuck


def warped(images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """Each image rotated, scaled and moved a little: the same object, as a classifier has not yet seen it."""
    count, height, width, _ = images.shape
    angle, zoom = strength * rng.uniform(-0.2, 0.2, count), np.exp(strength * rng.uniform(-0.1, 0.1, count))
    cos, sin, x, y = zoom * np.cos(angle), zoom * np.sin(angle), (width - 1) / 2, (height - 1) / 2
    right, down = rng.uniform(-0.04, 0.04, (2, count)) * [[width], [height]]
    transforms = [cos, -sin, x - cos * x + sin * y + right, sin, cos, y - sin * x - cos * y + down, 0 * cos, 0 * cos]
    return np.asarray(
        keras.ops.image.affine_transform(images, np.array(transforms, np.float32).T, "bilinear", "nearest")
    )


CORRUPTIONS: dict[str, Corruption] = {
    corruption.__name__: corruption
    for corruption in (
        *(noise, jpeg, blur, brightness, contrast, shift),
        *(strong_noise, strong_jpeg, sharpen, posterize, darkness, sticker, gamma, screenshot),
    )
}
HELD_OUT = ("gamma", "screenshot")  # fitting never uses these, so they show how a guard meets new changes

# Fitting draws from these evenly. Noise looks most like an attack, so it is listed most often.
_IN_FITTING = (
    *(corruption for name, corruption in CORRUPTIONS.items() if name not in HELD_OUT),
    *(noise, strong_noise, grain, jpeg, aliasing, aliasing, warped, warped),
)
_STRENGTHS_IN_FITTING = (0.3, 1.35)


def apply(corruption: Corruption, images: np.ndarray, rng: np.random.Generator, strength: float = 1) -> np.ndarray:
    """The corrupted images, back in range."""
    return np.clip(corruption(images, rng, strength), 0, 1).astype(np.float32)


def random_corruptions(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each image under one corruption of a random strength. Some are then saved as JPEG, and most rounded to 8 bits."""
    corrupted = np.empty_like(images)
    groups = np.array_split(rng.permutation(len(images)), 8 * len(_IN_FITTING))
    for index, rows in enumerate(filter(len, groups)):
        result = apply(_IN_FITTING[index % len(_IN_FITTING)], images[rows], rng, rng.uniform(*_STRENGTHS_IN_FITTING))
        if rng.random() < 0.15:
            result = jpeg(result, rng, rng.uniform(0.2, 1.2))
        corrupted[rows] = to_8_bits(result) if rng.random() < 0.75 else result
    return corrupted


def jpeg_round_trip(images: Tensor, qualities: Tensor) -> Tensor:
    """Images in [0, 1] after each is saved as a JPEG file of its own quality, and read again."""
    if images.shape[3] not in (1, 3):
        raise ValueError(f"A JPEG file has one channel or three. Received: images with {images.shape[3]}")
    pictures = tf.saturate_cast(tf.round(255 * images), tf.uint8), tf.cast(tf.round(qualities), tf.int32)
    decoded = tf.map_fn(
        lambda pair: tf.image.adjust_jpeg_quality(*pair, dct_method="INTEGER_ACCURATE"),
        pictures,
        fn_output_signature=tf.uint8,
    )
    return tf.ensure_shape(tf.cast(decoded, tf.float32) / 255, images.shape)


def _signs(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(np.array([-1, 1], np.float32), (len(images), 1, 1, 1))
