"""Runs a Keras graph for inference as fast as TensorFlow can, forwards and backwards.

Weights become constants, which lets the CPU kernels keep them in their own layout. Padding and batch
norms fold into the convolution beside them, which saves a trip through memory in each direction.
"""

import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend import convolution, graph, internals
from keras_advdetect.backend.convolution import Hold, Padding
from keras_advdetect.backend.devices import accelerated, bfloat16_pays, onednn_may_stall
from keras_advdetect.backend.types import Tensor

# A graph must fit one protobuf of 2 GB, and a gradient holds each kernel a second time.
MAX_CONSTANT_BYTES = 800 << 20

_shared: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


def freeze(
    inputs: Any, outputs: Any, gradients: bool = True, hold: Hold = tf.constant, rough: bool = False
) -> Callable[[Any], Any]:
    """A function from `inputs` to `outputs`, to be called inside `tf.function`. It reads the weights when traced.

    With `gradients`, convolutions on a CPU get the faster backward pass of `convolution`. An export would store its
    kernels, and on a GPU cuDNN's own is kept. `hold` makes the tensor that holds each weight.

    If it is `rough`, the large convolutions run in bfloat16 where that is faster. Logits are then off by about a
    hundredth of their size, which is good enough to learn from and not to measure with.
    """
    if not fits(inputs, outputs):
        return live(inputs, outputs)
    rough = rough and bfloat16_pays() and _suits_bfloat16(inputs, outputs)
    step = functools.partial(_step, _Options(gradients and not accelerated(), hold, rough))

    def run(values: Any) -> Any:
        return keras.tree.map_structure(_in_float32, _replay(inputs, outputs, values, step))

    return run if hold is tf.constant else never_alone(run)


def shared(weights: np.ndarray) -> Tensor:
    """A `hold` for many graphs of one network. They refer to one copy of the weights, and so compile quickly."""
    weights = np.asarray(weights, order="C")
    key = weights.shape, weights.dtype, hashlib.sha256(weights.tobytes()).digest()
    with tf.init_scope():
        known = _shared.get(key)
        return _shared.setdefault(key, tf.constant(weights)) if known is None else known


def constants_pay() -> bool:
    """Whether `tf.constant` is a faster `hold` than `shared`. Only oneDNN's kernels keep their own copy of weights."""
    return internals.uses_onednn()


def live(inputs: Any, outputs: Any) -> Callable[[Any], Any]:
    """As `freeze`, but it reads the weights on every call."""
    return lambda values: _replay(inputs, outputs, values, lambda operation, *args, **kw: operation(*args, **kw))


def fits(inputs: Any, outputs: Any) -> bool:
    """Whether the weights are few enough to become constants."""
    steps = graph.nodes(keras.tree.flatten(inputs), keras.tree.flatten(outputs))
    weights = {id(weight): weight for node in steps for weight in getattr(node.operation, "weights", ())}
    return sum(4 * math.prod(weight.shape) for weight in weights.values()) <= MAX_CONSTANT_BYTES


def never_alone(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`run`, a function of batches, with a batch of one image doubled on the CPUs where that is faster."""

    def doubled(values: Any) -> Any:
        first = keras.tree.flatten(values)[0]
        if first.shape[0] not in (None, 1):
            return run(values)
        count = tf.shape(first)[0]
        results = run(keras.tree.map_structure(lambda x: tf.concat([x, x[: tf.maximum(2 - count, 0)]], 0), values))
        return keras.tree.map_structure(lambda x: x[:count], results)

    return doubled if onednn_may_stall() else run


def _replay(inputs: Any, outputs: Any, values: Any, step: graph.Call) -> Any:
    with tf.name_scope("model"):  # a layer's name may start with an underscore, and the outermost scope's may not
        return graph.replay(inputs, outputs, values, step)


def _suits_bfloat16(inputs: Any, outputs: Any) -> bool:
    inputs = keras.tree.flatten(inputs)
    # Pixels need more than bfloat16's eight bits. The convolution that reads them is known by its few input channels,
    # so an image with many channels would be rounded as if it were a feature map.
    if any(len(x.shape) == 4 and x.shape[3] > convolution.MAX_IMAGE_CHANNELS for x in inputs):
        return False
    operations = (node.operation for node in graph.nodes(inputs, keras.tree.flatten(outputs)))
    layers = (layer for each in operations if isinstance(each, keras.Layer) for layer in graph.sublayers(each))
    return not any(isinstance(layer, keras.layers.DepthwiseConv2D) for layer in layers)  # its gradient is slow in it


class _Options(NamedTuple):
    gradients: bool
    hold: Hold
    rough: bool


@dataclasses.dataclass
class _Pending:
    """Padding and a convolution that are not computed yet, because the next layer may fold into them."""

    source: Tensor
    padding: Padding
    options: _Options
    kernel: np.ndarray | None = None
    bias: Any = 0.0
    stride: int = 1
    depthwise: str = ""  # for a depthwise convolution, its padding by name
    result: Tensor = None


def _step(options: _Options, operation: Any, *args: Any, **kwargs: Any) -> Any:
    kind, x = type(operation), (*args, None)[0]
    if ends := graph.ends(operation):
        return graph.replay(*ends, x, functools.partial(_step, options))
    if getattr(operation, "data_format", None) == "channels_last" and not getattr(operation, "lora_enabled", False):
        if kind is keras.layers.ZeroPadding2D:
            return _Pending(_compute(x), operation.padding, options)
        if kind in _FOLDED and (pending := _FOLDED[kind](operation, x, options)):
            linear = operation.activation is keras.activations.linear
            return pending if linear else operation.activation(_compute(pending))
        if kind is keras.layers.Conv2D and operation.groups > 1:
            return _grouped(operation, _in_float32(x))
    norm = kind is keras.layers.BatchNormalization and operation.axis in (-1, 3)
    if norm and isinstance(x, _Pending) and x.kernel is not None:
        return _fold(operation, x)
    if options.rough and _is_light(operation):
        values = keras.tree.map_structure(_compute, x)
        if all(getattr(each, "dtype", None) == tf.bfloat16 for each in keras.tree.flatten(values)):
            return operation.call(values)  # the layer's `__call__` would cast to float32
    args, kwargs = keras.tree.map_structure(_in_float32 if options.rough else _compute, (args, kwargs))
    constants = [(weight, options.hold(_value(weight))) for weight in getattr(operation, "variables", ())]
    with keras.StatelessScope(constants):
        return operation(*args, **kwargs)


def _is_light(operation: Any) -> bool:
    """Whether a layer does so little that casting its input to float32 and back would cost more."""
    if type(operation) is keras.layers.Activation:
        return operation.activation is keras.activations.relu
    return type(operation) in (keras.layers.ReLU, keras.layers.Add, keras.layers.MaxPooling2D)


def _convolution(layer: keras.layers.Conv2D, x: Any, options: _Options) -> _Pending | None:
    padded = isinstance(x, _Pending) and x.kernel is None and layer.padding == "valid"
    source = x.source if padded else _compute(x)
    if (padding := convolution.padding_of(layer, source.shape)) is None:
        return None
    bias = _value(layer.bias) if layer.use_bias else 0.0
    return _Pending(source, x.padding if padded else padding, options, _value(layer.kernel), bias, layer.strides[0])


def _depthwise(layer: keras.layers.DepthwiseConv2D, x: Any, options: _Options) -> _Pending | None:
    if max(layer.dilation_rate) > 1 or layer.strides[0] != layer.strides[1]:
        return None
    kernel, bias = _value(layer.kernel), _value(layer.bias) if layer.use_bias else 0.0
    # With its filters along the last axis, a batch norm folds into it as into any other kernel.
    kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    return _Pending(_compute(x), ((0, 0), (0, 0)), options, kernel, bias, layer.strides[0], layer.padding.upper())


_FOLDED: dict[type, Any] = {keras.layers.Conv2D: _convolution, keras.layers.DepthwiseConv2D: _depthwise}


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


def _in_float32(x: Any) -> Any:
    x = _compute(x)
    return tf.cast(x, tf.float32) if tf.is_tensor(x) and x.dtype == tf.bfloat16 else x


def _convolve(pending: _Pending) -> Tensor:
    kernel, stride, padding, hold = pending.kernel, pending.stride, pending.padding, pending.options.hold
    assert kernel is not None
    source, bias = pending.source, np.broadcast_to(np.float32(pending.bias), kernel.shape[3])
    if pending.options.rough:
        dtype = tf.bfloat16 if convolution.suits_bfloat16(kernel.shape) else source.dtype
        source, kernel, bias = tf.cast(source, dtype), *(each.astype(dtype.as_numpy_dtype) for each in (kernel, bias))
    if pending.depthwise:
        kernel = hold(kernel.reshape(*kernel.shape[:2], source.shape[3], -1))
        return tf.nn.bias_add(tf.nn.depthwise_conv2d(source, kernel, (1, stride, stride, 1), pending.depthwise), bias)
    if convolution.is_mostly_padding(kernel.shape, source.shape):
        # An export often gets one image, and then its time goes on reading the weights.
        form = convolution.as_product if pending.options.gradients else convolution.by_patches
        return form(source, kernel, bias, stride, padding, hold)
    if not pending.options.gradients:
        return tf.nn.bias_add(convolution.forward(source, hold(kernel), stride, padding), bias)

    @internals.custom_gradient
    def convolve(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        result = tf.nn.bias_add(convolution.forward(x, hold(kernel), stride, padding), bias)
        return result, lambda gradient: convolution.backward(gradient, kernel, stride, padding, x.shape, hold)

    return convolve(source)
