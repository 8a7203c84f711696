"""A stride-2 convolution in the Fourier domain, for the 9x9x256x256 kernel that DARCCC's models spend their time in."""

import functools

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend.types import Tensor

MIN_BATCH = 24  # below this, transforming the kernel costs more than it saves
MAX_SIDE = 24  # the transformed kernel grows with the image: 224 MB at this side


@keras.saving.register_keras_serializable("keras_advdetect")
class FourierConv2D(keras.layers.Conv2D):
    """A `Conv2D` of stride 2 with the same weights and results, and a third of the multiplications."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        direct = functools.partial(super().convolution_op, inputs, kernel)
        _, height, width, _ = inputs.shape
        if self.padding != "valid" or height % 2 or width % 2 or max(height, width) > MAX_SIDE:
            return direct()
        return tf.cond(
            tf.shape(inputs)[0] >= MIN_BATCH, lambda: _convolve(inputs, tf.convert_to_tensor(kernel)), direct
        )


def _convolve(images: Tensor, kernel: Tensor) -> Tensor:
    _, height, width, channels = images.shape
    size, _, _, filters = kernel.shape
    # With each 2x2 block of pixels moved into the channels, the stride is 1 and the kernel half as wide.
    half, depth = (size + 1) // 2, 4 * channels
    rows, columns = height // 2, width // 2
    kernel = tf.pad(kernel, [[0, size % 2], [0, size % 2], [0, 0], [0, 0]])
    kernel = tf.nn.space_to_depth(tf.reshape(kernel, (1, 2 * half, 2 * half, -1)), 2)
    blocks = tf.transpose(tf.nn.space_to_depth(images, 2), (1, 2, 0, 3))

    from_pixels, from_kernel, to_pixels = (tf.constant(m, images.dtype) for m in _transforms(rows, columns, half))
    terms = from_pixels.shape[0]
    spectrum = tf.reshape(from_pixels @ tf.reshape(blocks, (rows * columns, -1)), (terms, -1, depth))
    response = tf.reshape(from_kernel @ tf.reshape(kernel, (half * half, -1)), (terms, depth, filters))
    result = to_pixels @ tf.reshape(spectrum @ response, (terms, -1))
    return tf.transpose(tf.reshape(result, (rows - half + 1, columns - half + 1, -1, filters)), (2, 0, 1, 3))


@functools.cache
def _transforms(rows: int, columns: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Real matrices such that correlating `x` with `k` is `C @ ((A @ x) * (B @ k))`."""
    y, x = np.mgrid[:rows, :columns]
    terms = []
    for u, v in np.ndindex(rows, columns):
        mirror = (-u % rows, -v % columns)
        angle = 2 * np.pi * (u * y / rows + v * x / columns)
        cos, sin = np.cos(angle), np.sin(angle)
        if mirror == (u, v):
            terms.append((cos, cos, cos))
        elif mirror > (u, v):  # one frequency stands for its mirror too, in Gauss's three real products
            terms += [(cos - sin, cos, 2 * (cos - sin)), (cos, sin - cos, -2 * sin), (-sin, cos + sin, -2 * cos)]
    a, b, c = (np.stack(matrices) for matrices in zip(*terms, strict=True))
    b, c = b[:, :size, :size], c[:, : rows - size + 1, : columns - size + 1] / (rows * columns)
    return a.reshape(len(terms), -1), b.reshape(len(terms), -1), c.reshape(len(terms), -1).T
