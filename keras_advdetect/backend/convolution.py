"""A convolution whose input gradient is a forward convolution too.

TensorFlow's backward kernel lays its weights out anew on each call. Without oneDNN, as on most CPUs that lack AVX-512,
it does so for each image, and a ResNet's gradient costs fifteen forward passes instead of two.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend.types import Tensor

Padding = tuple[tuple[int, int], tuple[int, int]]
Hold = Callable[[Any], Tensor]  # makes a tensor of a kernel


def padding_of(layer: keras.layers.Conv2D, shape: tf.TensorShape) -> Padding | None:
    """The zeros that `layer` puts around an input of this shape, or None if this module cannot compute the layer."""
    stride = layer.strides[0]
    plain = layer.groups == 1 and layer.strides[1] == stride and max(layer.dilation_rate) == 1
    if not plain or layer.data_format != "channels_last" or None in shape[1:]:
        return None
    rows, columns = (
        max((-(-side // stride) - 1) * stride + size - side, 0) if layer.padding == "same" else 0
        for side, size in zip(shape[1:3], layer.kernel_size, strict=True)
    )
    return (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)


def forward(x: Tensor, kernel: Tensor, stride: int, padding: Any) -> Tensor:
    return tf.nn.conv2d(x, kernel, stride, [(0, 0), *padding, (0, 0)])


def backward(
    gradient: Tensor, kernel: Any, stride: int, padding: Padding, shape: tf.TensorShape, hold: Hold = tf.identity
) -> Tensor:
    """The gradient for an input of `shape`. Each position of the convolution writes a block of its pixels."""
    height, width, channels, filters = kernel.shape
    block = stride if channels > 4 else stride * max(1, (4 if channels == 1 else 2) // stride)
    taps, pads = [], []
    for size, (before, _), side, count in zip((height, width), padding, shape[1:3], gradient.shape[1:3], strict=True):
        first, last = -((size - 1 - before) // stride), (block - 1 + before) // stride
        tap = np.arange(block) + before - stride * np.arange(first, last + 1)[:, None]
        taps.append(np.where((tap >= 0) & (tap < size), tap, size))  # `size` is the row of zeros added below
        pads.append((-first, (-(-side // block) - 1) * block // stride + last + 1 - count))
    if min(min(pads[0]), min(pads[1])) < 0:
        gradient = gradient[:, max(-pads[0][0], 0) : gradient.shape[1] + min(pads[0][1], 0)]
        gradient = gradient[:, :, max(-pads[1][0], 0) : gradient.shape[2] + min(pads[1][1], 0)]
    # A strided 1x1 kernel reaches only the first pixel of each block.
    reach = 1 if block == stride and height == width == 1 and not np.any(padding) else block
    index = taps[0][:, None, :reach, None] * (width + 1) + taps[1][None, :, None, :reach]
    xp: Any = np if isinstance(kernel, np.ndarray) else keras.ops
    flat = xp.reshape(xp.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)]), (-1, channels, filters))
    spread = xp.swapaxes(xp.reshape(xp.take(flat, index, 0), (*index.shape[:2], -1, filters)), 2, 3)
    blocks = forward(gradient, hold(spread), block // stride, np.maximum(pads, 0).tolist())
    if reach < block:
        blocks = tf.pad(blocks, [(0, 0), (0, 0), (0, 0), (0, (block**2 - 1) * channels)])
    return blocks if block == 1 else tf.nn.depth_to_space(blocks, block)[:, : shape[1], : shape[2]]


def in_training(layer: keras.layers.Conv2D, x: Tensor) -> Tensor:
    """Call a layer whose weights need gradients too."""
    if (padding := padding_of(layer, x.shape)) is None:
        return layer(x)
    kernel = tf.convert_to_tensor(layer.kernel)

    @tf.custom_gradient
    def attach(result: Tensor, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
        return result, lambda gradient: (gradient, backward(gradient, kernel, layer.strides[0], padding, x.shape))

    result = attach(forward(tf.stop_gradient(x), kernel, layer.strides[0], padding), x)
    return layer.activation(result + layer.bias if layer.use_bias else result)
