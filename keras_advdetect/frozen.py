"""Runs a Keras graph for inference as fast as TensorFlow can, forwards and backwards.

Weights become constants, which lets the CPU kernels keep them in their own layout. Padding and batch
norms fold into the convolution beside them, which saves a trip through memory in each direction.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect import graph

Tensor = Any
Padding = tuple[tuple[int, int], tuple[int, int]]

# A graph must fit one protobuf of 2 GB, and a gradient holds each kernel a second time.
MAX_CONSTANT_BYTES = 800 << 20


def freeze(inputs: Any, outputs: Any, gradients: bool = True) -> Callable[[Any], Any]:
    """A function from `inputs` to `outputs`, to be called inside `tf.function`. It reads the weights when traced.

    Without `gradients` it has no backward kernels of its own, which an export would store.
    """
    if not fits(inputs, outputs):
        return live(inputs, outputs)
    step = functools.partial(_step, gradients)
    return lambda values: keras.tree.map_structure(_compute, graph.replay(inputs, outputs, values, step))


def live(inputs: Any, outputs: Any) -> Callable[[Any], Any]:
    """As `freeze`, but it reads the weights on every call."""
    return lambda values: graph.replay(inputs, outputs, values, lambda operation, *args, **kw: operation(*args, **kw))


def fits(inputs: Any, outputs: Any) -> bool:
    """Whether the weights are few enough to become constants."""
    steps = graph.nodes(keras.tree.flatten(inputs), keras.tree.flatten(outputs))
    weights = {id(weight): weight for node in steps for weight in getattr(node.operation, "weights", ())}
    return sum(4 * math.prod(weight.shape) for weight in weights.values()) <= MAX_CONSTANT_BYTES


@dataclasses.dataclass
class _Pending:
    """Padding and a convolution that are not computed yet, because the next layer may fold into them."""

    source: Tensor
    padding: Padding
    kernel: np.ndarray | None = None
    bias: Any = 0.0
    stride: int = 1
    gradients: bool = True
    result: Tensor = None


def _step(gradients: bool, operation: Any, *args: Any, **kwargs: Any) -> Any:
    kind, x = type(operation), (*args, None)[0]
    if ends := graph.ends(operation):
        return graph.replay(*ends, x, functools.partial(_step, gradients))
    if getattr(operation, "data_format", None) == "channels_last":
        if kind is keras.layers.ZeroPadding2D:
            return _Pending(_compute(x), operation.padding)
        if kind is keras.layers.Conv2D and (pending := _convolution(operation, x)):
            pending.gradients = gradients
            linear = operation.activation is keras.activations.linear
            return pending if linear else operation.activation(_compute(pending))
        if kind is keras.layers.Conv2D and operation.groups > 1:
            return _grouped(operation, _compute(x))
    norm = kind is keras.layers.BatchNormalization and operation.axis in (-1, 3)
    if norm and isinstance(x, _Pending) and x.kernel is not None:
        return _fold(operation, x)
    args, kwargs = keras.tree.map_structure(_compute, (args, kwargs))
    constants = [(weight, tf.constant(_value(weight))) for weight in getattr(operation, "variables", ())]
    with keras.StatelessScope(constants):
        return operation(*args, **kwargs)


def _convolution(layer: keras.layers.Conv2D, x: Any) -> _Pending | None:
    stride = layer.strides[0]
    padded = isinstance(x, _Pending) and x.kernel is None and layer.padding == "valid"
    source = x.source if padded else _compute(x)
    if layer.groups > 1 or layer.strides[1] != stride or max(layer.dilation_rate) > 1 or None in source.shape[1:]:
        return None
    padding = x.padding if padded else ((0, 0), (0, 0))
    if layer.padding == "same":
        rows, columns = (
            max((-(-side // stride) - 1) * stride + size - side, 0)
            for side, size in zip(source.shape[1:3], layer.kernel_size, strict=True)
        )
        padding = (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)
    return _Pending(source, padding, _value(layer.kernel), _value(layer.bias) if layer.use_bias else 0.0, stride)


def _grouped(layer: keras.layers.Conv2D, x: Tensor) -> Tensor:
    """A grouped convolution without XLA, which Keras uses for it and TF Serving lacks."""
    kernel, options = _value(layer.kernel), ((1, *layer.strides, 1), layer.padding.upper())
    if kernel.shape[2] == 1:
        kernel = kernel.reshape(*kernel.shape[:2], layer.groups, -1)
        x = tf.nn.depthwise_conv2d(x, kernel, *options, dilations=layer.dilation_rate)
    else:
        pairs = zip(tf.split(x, layer.groups, 3), np.split(kernel, layer.groups, 3), strict=True)
        x = tf.concat([tf.nn.conv2d(*pair, *options, dilations=layer.dilation_rate) for pair in pairs], 3)
    return layer.activation(x + _value(layer.bias) if layer.use_bias else x)


def _fold(norm: keras.layers.BatchNormalization, x: _Pending) -> _Pending:
    scale = (_value(norm.gamma) if norm.scale else 1) / np.sqrt(_value(norm.moving_variance) + norm.epsilon)
    bias = (x.bias - _value(norm.moving_mean)) * scale + (_value(norm.beta) if norm.center else 0)
    return dataclasses.replace(x, kernel=x.kernel * scale, bias=bias, result=None)


def _value(weight: Any) -> np.ndarray:
    """A raw read, since a plain one ties the variable to the graph being traced, and an export would store it too."""
    with tf.init_scope():
        variable = getattr(weight.value, "values", [weight.value])[0]  # any replica's
        return np.asarray(tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype))


def _compute(x: Any) -> Any:
    if not isinstance(x, _Pending):
        return x
    if x.result is None and x.kernel is None:
        x.result = tf.pad(x.source, [(0, 0), *x.padding, (0, 0)])
    elif x.result is None:
        x.result = _convolve(x)
    return x.result


def _convolve(pending: _Pending) -> Tensor:
    kernel, stride, padding = pending.kernel, pending.stride, pending.padding
    assert kernel is not None
    bias = np.broadcast_to(np.float32(pending.bias), kernel.shape[3])

    # TensorFlow's backward kernel lays its weights out anew on each call, and is slow on few channels.
    backward = _backward_as_forward if stride == 1 or kernel.shape[2] <= 4 else _backward_strided

    def convolve(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        result = tf.nn.bias_add(_conv2d(x, kernel, stride, padding), bias)
        return result, lambda gradient: backward(gradient, kernel, stride, padding, x.shape)

    return tf.custom_gradient(convolve)(pending.source) if pending.gradients else convolve(pending.source)[0]


def _conv2d(x: Tensor, kernel: np.ndarray, stride: int, padding: Any) -> Tensor:
    return tf.nn.conv2d(x, kernel, stride, [(0, 0), *padding, (0, 0)])


def _backward_strided(
    gradient: Tensor, kernel: np.ndarray, stride: int, padding: Padding, shape: tf.TensorShape
) -> Tensor:
    """A convolution's input gradient. The fast kernel takes no explicit padding, so that is cut off afterwards."""
    (top, bottom), (left, right) = padding
    _, height, width, channels = shape
    padded = (tf.shape(gradient)[0], top + height + bottom, left + width + right, channels)
    return tf.nn.conv2d_transpose(gradient, kernel, padded, stride, "VALID")[:, top : top + height, left : left + width]


def _backward_as_forward(
    gradient: Tensor, kernel: np.ndarray, stride: int, padding: Padding, shape: tf.TensorShape
) -> Tensor:
    """A convolution's input gradient, as a forward convolution that writes a block of pixels at each position."""
    channels, filters = kernel.shape[2:]
    block = stride if channels > 4 else stride * max(1, (4 if channels == 1 else 2) // stride)
    taps, pads = [], []
    for size, (before, _), side, count in zip(kernel.shape, padding, shape[1:3], gradient.shape[1:3], strict=False):
        first, last = -((size - 1 - before) // stride), (block - 1 + before) // stride
        tap = np.arange(block) + before - stride * np.arange(first, last + 1)[:, None]
        taps.append(np.where((tap >= 0) & (tap < size), tap, size))  # `size` is the row of zeros added below
        pads.append((-first, (-(-side // block) - 1) * block // stride + last + 1 - count))
    if min(min(pads[0]), min(pads[1])) < 0:
        gradient = gradient[:, max(-pads[0][0], 0) : gradient.shape[1] + min(pads[0][1], 0)]
        gradient = gradient[:, :, max(-pads[1][0], 0) : gradient.shape[2] + min(pads[1][1], 0)]
    spread = np.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])[taps[0][:, None, :, None], taps[1][None, :, None, :]]
    spread = spread.transpose(0, 1, 5, 2, 3, 4).reshape(*spread.shape[:2], filters, -1)
    blocks = _conv2d(gradient, spread, block // stride, np.maximum(pads, 0).tolist())
    return blocks if block == 1 else tf.nn.depth_to_space(blocks, block)[:, : shape[1], : shape[2]]
