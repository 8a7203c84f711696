"""Resamples a part of an image with the kernels of TensorFlow and of Pillow, differentiably.

A crop is never cut from a larger resized image. Only the pixels that are kept get computed, so memory does not depend
on the picture's aspect ratio.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_advdetect.backend.types import Tensor


class Grid(NamedTuple):
    """Where the output's pixels lie in the source. Each field is float64, with a value for y and one for x.

    Output pixel `i` starts at `origin + (skipped + i) * step`, and there are `size` of them.
    """

    origin: Tensor
    step: Tensor
    skipped: Tensor
    size: Tensor

    def centres(self, axis: int) -> Tensor:
        index = self.skipped[axis] + tf.range(self.size[axis], dtype=tf.float64)
        return self.origin[axis] + (index + 0.5) * self.step[axis]


def _area(index: Tensor, centre: Tensor, step: Tensor) -> Tensor:
    """How much of the source pixel `index` lies inside the output pixel at `centre`."""
    return tf.nn.relu(tf.minimum(index + 1, centre + step / 2) - tf.maximum(index, centre - step / 2))


def _box(index: Tensor, centre: Tensor, step: Tensor) -> Tensor:
    """Pillow tests a pixel twice, and rounding decides for one on the edge, so both tests are repeated here."""
    width = tf.maximum(step, 1)
    near = (index >= tf.floor(centre - width / 2 + 0.5)) & (index < tf.floor(centre + width / 2 + 0.5))
    x = (index - centre + 0.5) * (1 / width)
    return tf.cast(near & (x > -0.5) & (x <= 0.5), x.dtype)


def _hamming(index: Tensor, centre: Tensor, step: Tensor) -> Tensor:
    angle = math.pi * tf.clip_by_value(tf.abs(index + 0.5 - centre) / tf.maximum(step, 1), 1e-9, 1)
    return tf.sin(angle) / angle * (0.54 + 0.46 * tf.cos(angle))


# The kernels that TensorFlow has, by its own names for them.
NATIVE = {
    "bilinear": "triangle",
    "bicubic": "keyscubic",
    "lanczos": "lanczos3",
    "lanczos3": "lanczos3",
    "lanczos5": "lanczos5",
    "gaussian": "gaussian",
    "mitchellcubic": "mitchellcubic",
}
# These always cover every source pixel. TensorFlow lacks them, or their gradient.
AVERAGING: dict[str, Callable[..., Tensor]] = {"area": _area, "box": _box, "hamming": _hamming}
INTERPOLATIONS = ("nearest", *NATIVE, *AVERAGING)


def resample(images: Tensor, grid: Grid, interpolation: str, antialias: bool) -> Tensor:
    """The float32 values at `grid` of a batch `(N, H, W, C)` of any numeric type."""
    if interpolation == "nearest":
        for axis in (0, 1):
            index = _pillows_nearest(grid, axis) if antialias else _tensorflows_nearest(grid, axis)
            images = tf.gather(images, tf.minimum(index, tf.shape(images)[axis + 1] - 1), axis=axis + 1)
        return tf.cast(images, tf.float32)
    if interpolation in AVERAGING:
        rows, columns = (_weights(grid, axis, tf.shape(images)[axis + 1], interpolation) for axis in (0, 1))
        return tf.einsum("xw,nywc->nyxc", columns, tf.einsum("yh,nhwc->nywc", rows, tf.cast(images, tf.float32)))
    return tf.raw_ops.ScaleAndTranslate(
        images=images,
        size=tf.cast(grid.size, tf.int32),
        scale=tf.cast(1 / grid.step, tf.float32),
        translation=tf.cast(-grid.origin / grid.step - grid.skipped, tf.float32),
        kernel_type=NATIVE[interpolation],
        antialias=antialias,
    )


def _weights(grid: Grid, axis: int, length: Tensor, interpolation: str) -> Tensor:
    index = tf.cast(tf.range(length), tf.float64)
    weights = AVERAGING[interpolation](index, grid.centres(axis)[:, None], grid.step[axis])
    return tf.cast(weights / tf.reduce_sum(weights, 1, keepdims=True), tf.float32)


# Where a centre falls between two pixels, rounding decides. So each of these repeats its library's arithmetic.
def _pillows_nearest(grid: Grid, axis: int) -> Tensor:
    centres = grid.centres(axis)
    return tf.cast(tf.cumsum(tf.concat([centres[:1], tf.ones_like(centres[1:]) * grid.step[axis]], 0)), tf.int32)


def _tensorflows_nearest(grid: Grid, axis: int) -> Tensor:
    index = tf.cast(grid.skipped[axis] + tf.range(grid.size[axis], dtype=tf.float64), tf.float32)
    return tf.cast((index + 0.5) * tf.cast(grid.step[axis], tf.float32), tf.int32)
