"""Faster forms of the convolution, for the CPU. The main one makes its input gradient a forward convolution too.

TensorFlow's backward kernel lays its weights out anew on each call. Without oneDNN, as on most CPUs that lack AVX-512,
it does so for each image, and a ResNet's gradient costs fifteen forward passes instead of two.

Along one axis, output `o` reads input pixel `o * stride - padding + k` through entry `k` of the kernel. So a block of
neighbouring input pixels gets its gradient from a short window of outputs, through the same kernel entries for every
block. That is a convolution over the outputs, with one channel for each pixel and channel of the block.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend import internals
from keras_advdetect.backend.devices import accelerated, bfloat16_pays, onednn_may_stall
from keras_advdetect.backend.types import Tensor

Padding = tuple[tuple[int, int], tuple[int, int]]
Hold = Callable[[Any], Tensor]  # makes a tensor of a kernel

MAX_IMAGE_CHANNELS = 4


def padding_of(layer: keras.layers.Conv2D, shape: tf.TensorShape) -> Padding | None:
    """The zeros that `layer` puts around an input of this shape, or None if this module cannot compute the layer."""
    stride = layer.strides[0]
    plain = layer.groups == 1 and layer.strides[1] == stride and max(layer.dilation_rate) == 1
    if not plain or layer.data_format != "channels_last" or None in shape[1:]:
        return None
    if layer.padding != "same":
        return (0, 0), (0, 0)
    rows, columns = (
        max((_ceil_divide(side, stride) - 1) * stride + size - side, 0)
        for side, size in zip(shape[1:3], layer.kernel_size, strict=True)
    )
    return (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)


def forward(x: Tensor, kernel: Tensor, stride: int, padding: Any) -> Tensor:
    return tf.nn.conv2d(x, kernel, stride, [(0, 0), *padding, (0, 0)])


def backward(
    gradient: Tensor, kernel: Any, stride: int, padding: Padding, shape: tf.TensorShape, hold: Hold = tf.identity
) -> Tensor:
    """The gradient for an input of `shape`, from the `gradient` for the output."""
    height, width, channels, _ = kernel.shape
    block = _block_side(stride, channels)
    rows, columns = (
        _window(kernel.shape[axis], stride, padding[axis][0], block, shape[axis + 1], gradient.shape[axis + 1])
        for axis in (0, 1)
    )
    # A strided 1x1 kernel reaches only the first pixel of each block, so the others are filled in as zeros.
    reached = 1 if block == stride and height == width == 1 and not np.any(padding) else block
    block_kernel = _block_kernel(kernel, rows.entries[:, :reached], columns.entries[:, :reached])
    gradient, zeros = _crop(gradient, (rows.padding, columns.padding))
    blocks = forward(gradient, hold(block_kernel), block // stride, zeros)
    if reached < block:
        blocks = tf.pad(blocks, [(0, 0), (0, 0), (0, 0), (0, (block**2 - 1) * channels)])
    return blocks if block == 1 else tf.nn.depth_to_space(blocks, block)[:, : shape[1], : shape[2]]


def suits_bfloat16(kernel_shape: Sequence[int]) -> bool:
    """Whether a kernel does enough for each value to repay a cast. Pixels are never cast: they need all of 8 bits."""
    height, width, channels, filters = kernel_shape
    return channels > MAX_IMAGE_CHANNELS and height * width * channels * filters >= 32 * (channels + filters)


def is_mostly_padding(kernel_shape: Sequence[int], shape: tf.TensorShape) -> bool:
    """Whether the input has at most half the kernel's pixels, as in the last stage of a network for small images."""
    return 2 * shape[1] * shape[2] <= kernel_shape[0] * kernel_shape[1]


def as_product(x: Tensor, kernel: np.ndarray, bias: np.ndarray, stride: int, padding: Padding, hold: Hold) -> Tensor:
    """The convolution as one matrix from all input pixels to all outputs, which spends nothing on the padding."""
    entries = []
    for size, pixels, (before, after) in zip(kernel.shape[:2], x.shape[1:3], padding, strict=True):
        joining = np.arange(pixels) + before - np.arange(0, pixels + before + after - size + 1, stride)[:, None]
        entries.append(np.where((joining >= 0) & (joining < size), joining, size))
    matrix = _block_kernel(kernel, *entries)
    rows, columns, filters, values = matrix.shape
    product = tf.reshape(x, (-1, values)) @ hold(matrix.reshape(-1, values).T)
    return tf.reshape(tf.nn.bias_add(product, np.tile(bias, rows * columns)), (-1, rows, columns, filters))


def by_patches(x: Tensor, kernel: np.ndarray, bias: np.ndarray, stride: int, padding: Padding, hold: Hold) -> Tensor:
    """The convolution as a product of patches and the kernel. It gains half as much, and the weights do not grow."""
    _, height, width, channels = x.shape
    rows, columns = (
        np.arange(-before, pixels + after - size + 1, stride)[:, None] + np.arange(size)
        for size, pixels, (before, after) in zip(kernel.shape[:2], (height, width), padding, strict=True)
    )
    row, column = rows[:, None, :, None], columns[None, :, None, :]
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    pixels = tf.pad(tf.reshape(x, (-1, height * width, channels)), [(0, 0), (0, 1), (0, 0)])  # the last is the padding
    patches = tf.gather(pixels, np.where(inside, row * width + column, height * width).ravel(), axis=1)
    matrix = kernel.reshape(-1, kernel.shape[3])
    product = tf.nn.bias_add(tf.reshape(patches, (-1, len(matrix))) @ hold(matrix), bias)
    return tf.reshape(product, (-1, len(rows), len(columns), kernel.shape[3]))


def training_step(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """For `graph.replay`: call an operation in training mode, and a convolution in the way that learns fastest."""
    if type(operation) is keras.layers.Conv2D and operation.trainable and not accelerated():
        x = args[0]
        if (padding := padding_of(operation, x.shape)) is not None:
            result = _trainable(operation, x, padding)
            return operation.activation(tf.nn.bias_add(result, operation.bias) if operation.use_bias else result)
    return operation(*args, **kwargs | {"training": True} if isinstance(operation, keras.Layer) else kwargs)


def _trainable(layer: keras.layers.Conv2D, x: Tensor, padding: Padding) -> Tensor:
    """A convolution whose kernel needs a gradient too."""
    kernel, stride = tf.convert_to_tensor(layer.kernel), layer.strides[0]
    if kernel.shape[:2] == (1, 1) and stride == 1:
        return tf.reshape(tf.reshape(x, (-1, x.shape[3])) @ kernel[0, 0], (-1, *x.shape[1:3], kernel.shape[3]))
    stalls = onednn_may_stall() and np.less(x.shape[1:3], kernel.shape[:2]).any()
    if internals.uses_onednn() and not stalls:
        # On small maps, the kernel's gradient is no faster in bfloat16.
        rough = bfloat16_pays() and suits_bfloat16(kernel.shape) and x.shape[1] * x.shape[2] >= 64
        x, kernel = (tf.cast(each, tf.bfloat16 if rough else tf.float32) for each in (x, kernel))
        # oneDNN's gradients take padding only by its name.
        return tf.cast(tf.nn.conv2d(x, kernel, stride, layer.padding.upper()), tf.float32)

    @internals.custom_gradient
    def attach(result: Tensor, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
        return result, lambda gradient: (gradient, backward(gradient, kernel, stride, padding, x.shape))

    return attach(forward(tf.stop_gradient(x), kernel, stride, padding), x)


class _Window(NamedTuple):
    """Along one axis, the outputs that read one block of input pixels."""

    entries: np.ndarray  # [output, pixel]: the kernel entry that joins the two, or the kernel's size if none does
    padding: tuple[int, int]  # the outputs that the first and last blocks lack. Negative if there are some to spare


def _block_side(stride: int, channels: int) -> int:
    """A multiple of the stride. An image has too few channels to fill a CPU's vectors, so its blocks are larger."""
    if channels > MAX_IMAGE_CHANNELS:
        return stride
    wanted = 4 if channels == 1 else 2
    return stride * max(1, wanted // stride)


def _window(kernel_size: int, stride: int, zeros_before: int, block: int, pixels: int, outputs: int) -> _Window:
    # For the first block, of the pixels 0 to `block - 1`. Outputs below zero do not exist, and become padding.
    first_output = _ceil_divide(zeros_before - (kernel_size - 1), stride)
    last_output = (block - 1 + zeros_before) // stride
    entries = np.arange(block) + zeros_before - stride * np.arange(first_output, last_output + 1)[:, None]
    last_output_of_last_block = last_output + (_ceil_divide(pixels, block) - 1) * (block // stride)
    return _Window(
        entries=np.where((entries >= 0) & (entries < kernel_size), entries, kernel_size),
        padding=(-first_output, last_output_of_last_block + 1 - outputs),
    )


def _block_kernel(kernel: Any, row_entries: np.ndarray, column_entries: np.ndarray) -> Any:
    """The kernel `(window rows, window columns, filters, block rows * block columns * channels)` of the gradient."""
    _, width, channels, filters = kernel.shape
    xp: Any = np if isinstance(kernel, np.ndarray) else keras.ops
    with_zeros = xp.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])  # the entries that join nothing point here
    index = row_entries[:, None, :, None] * (width + 1) + column_entries[None, :, None, :]
    gathered = xp.take(xp.reshape(with_zeros, (-1, channels, filters)), index, 0)
    return xp.swapaxes(xp.reshape(gathered, (*index.shape[:2], -1, filters)), 2, 3)


def _crop(x: Tensor, padding: Padding) -> tuple[Tensor, Any]:
    """Apply the negative part of `padding`, and return the rest of it."""
    (top, bottom), (left, right) = np.maximum(np.negative(padding), 0)
    if top or bottom or left or right:
        x = x[:, top : x.shape[1] - bottom, left : x.shape[2] - right]
    return x, np.maximum(padding, 0).tolist()


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)
