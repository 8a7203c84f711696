"""Gives a gradient to the steps of a model that have none, such as rounding, a cast to integers or JPEG.

Without one, a gradient attack returns its input and the model looks robust. The forward pass stays exact, and the
backward pass treats the step as the straight line that it follows: BPDA (Athalye, Carlini and Wagner, 2018).
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from keras_advdetect.backend import frozen, graph, internals
from keras_advdetect.backend.types import Tensor

# How well a step's output must correlate with its input. A step function reaches 0.87, and may be a mask that rightly
# has no gradient, as in `x * (x > 0)`. So it gets one only if the model has no other.
CLOSE_CORRELATION = 0.95
LOOSE_CORRELATION = 0.7
RANGES = ((0, 255), (0, 1), (-1, 1))  # a step's own range is unknown, so it is tried on each
DEFAULT_SIDE = 64  # of the test images, for a step that takes any size

_SUSPECT_LAYERS = (layers.Lambda, layers.TFSMLayer, layers.Resizing, layers.Discretization, layers.Equalization)


@keras.saving.register_keras_serializable("keras_advdetect")
class StraightThrough(keras.Layer):
    """Returns `result`, with the gradient of `slope * source`."""

    def __init__(self, slope: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.slope = slope

    def call(self, source: Tensor, result: Tensor) -> Tensor:
        line = self.slope * _resized(source, result)
        return tf.stop_gradient(tf.cast(result, line.dtype)) + (line - tf.stop_gradient(line))

    def compute_output_spec(self, source: KerasTensor, result: KerasTensor) -> KerasTensor:
        return KerasTensor(result.shape, "float32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "slope": self.slope}


@keras.saving.register_keras_serializable("keras_advdetect")
class ThroughRounding(keras.Layer):
    """Runs a layer that rounds among other things, and passes the gradient straight through each rounding."""

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = layer

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """The layer inside is built already."""

    def call(self, x: Tensor) -> Tensor:
        def run(x: Tensor) -> Tensor:
            rounding = dict.fromkeys(("Round", "Rint", "Floor", "Ceil"), "Identity")
            with tf.compat.v1.get_default_graph().gradient_override_map(rounding):
                return self.layer(x, training=False)

        return tf.function(run, autograph=False)(x)  # a tape ignores the override, but a function's gradient does not

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ThroughRounding":
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})


@keras.saving.register_keras_serializable("keras_advdetect")
class NoGradient(layers.Identity):
    """Marks the logits of a model that has no gradient, so that attacks on it, or on its guard, can say so."""


class GradientRepair:
    """Is shown each step of a graph as it is built, and gives a gradient to those that lack one."""

    def __init__(self, last_resort: bool = False) -> None:
        self.last_resort = last_resort  # whether the model is known to have no gradient otherwise
        # For each tensor of integers or booleans: itself, so that its id stays its own, and the floats it came from.
        self._sources: dict[int, tuple[KerasTensor, KerasTensor]] = {}
        self._cleared: list[graph.Node] = []  # the suspects that turned out to have a gradient

    def __call__(self, result: KerasTensor) -> KerasTensor:
        """`result`, or the same values with a gradient."""
        node = graph.producer(result)
        if len(node.input_tensors) != 1:
            return result
        (source,) = node.input_tensors
        if id(source) in self._sources:
            source = self._sources[id(source)][1]
        elif not _is_suspect(node.operation):
            return result
        run, name = frozen.live(source, result), f"{node.operation.name}_gradient"
        try:
            if not run(_samples(source, RANGES[0], 1)).dtype.is_floating:  # a Lambda's symbolic type may be wrong
                self._sources[id(result)] = result, source
                return result
            if _has_gradient(run, source):
                self._cleared.append(node)
                return result
            correlation, slope = max(_line_of(run, source, bounds, self.last_resort) for bounds in RANGES)
        except Exception:  # a step may refuse made-up inputs. If it does block the gradient, attacks will say so
            return result
        if correlation >= (LOOSE_CORRELATION if self.last_resort else CLOSE_CORRELATION):
            return StraightThrough(slope, name=name, dtype="float32")(source, result)
        if isinstance(node.operation, keras.Layer) and source is node.input_tensors[0] and _is_plain_call(node):
            wrapper = ThroughRounding(node.operation, name=name, dtype="float32")
            if _has_gradient(wrapper, source):
                return wrapper(source)
        return result

    def is_blocked(self, images: KerasTensor, output: KerasTensor) -> bool:
        """Whether `output` depends on `images`, and yet has no gradient for them."""
        if not any(map(self._may_block, graph.nodes([images], [output]))):
            return False  # which spares most models a backward pass
        run = frozen.live(images, output)
        if _has_gradient(run, images):
            return False
        with keras.StatelessScope():
            return any(np.ptp(run(_samples(images, bounds, 2)), axis=0).any() for bounds in RANGES)

    def _may_block(self, node: graph.Node) -> bool:
        arithmetic = type(node.operation).__name__ in ("Add", "Subtract", "Multiply", "Concatenate")
        return _is_suspect(node.operation) and not arithmetic and node not in self._cleared


def _is_suspect(operation: Any) -> bool:
    """Whether a step might block the gradient. Nearly all of Keras's own layers are known not to."""
    activation = getattr(operation, "activation", None)
    return (
        not internals.is_keras_layer(operation)
        or isinstance(operation, _SUSPECT_LAYERS)
        or (callable(activation) and not internals.is_keras(activation))
    )


def _has_gradient(run: Callable[[Tensor], Tensor], source: KerasTensor) -> bool:
    """Whether `run` has a gradient other than zero, on some input that is shaped like `source`."""
    for bounds in RANGES:
        x = _samples(source, bounds, 2)
        with keras.StatelessScope(), tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            y = run(x)
        # Unequal weights, since the sum of a softmax has no gradient.
        weights = tf.random.stateless_normal(tf.shape(y), (0, 0), dtype=y.dtype)
        try:
            gradient = tape.gradient(y, x, weights, unconnected_gradients="zero")
        except LookupError:  # TensorFlow defines no gradient for one of the operations
            return False
        if np.nan_to_num(tf.convert_to_tensor(gradient)).any():
            return True
    return False


def _line_of(
    run: Callable[[Tensor], Tensor], source: KerasTensor, bounds: tuple[int, int], last_resort: bool
) -> tuple[float, float]:
    """How well the output of `run` correlates with its input, and the slope of the one against the other."""
    x = _samples(source, bounds, 8)
    y = tf.cast(run(x), tf.float32)
    x = _resized(x, y)
    meant = not last_resort and np.array_equal(x, y)  # a `stop_gradient`, as in the model's own straight-through step
    if meant or x.shape != y.shape or not np.isfinite(y).all() or not np.ptp(y):
        return 0.0, 0.0
    (x_variance, covariance), (_, y_variance) = np.cov(np.ravel(x), np.ravel(y))
    return abs(covariance) / np.sqrt(x_variance * y_variance), float(covariance / x_variance)


def _samples(like: KerasTensor, bounds: tuple[int, int], count: int) -> Tensor:
    """Inputs from dark to bright. They have little noise, which a codec would remove."""
    shape = (count, *(side or DEFAULT_SIDE for side in like.shape[1:]))
    brightness = np.linspace(0, 0.8, count).reshape(-1, *[1] * (len(shape) - 1))
    unit = brightness + 0.2 * np.random.default_rng(0).random(shape, np.float32)
    return tf.constant(bounds[0] + (bounds[1] - bounds[0]) * unit, tf.float32)


def _resized(source: Tensor, result: Tensor) -> Tensor:
    """`source` at the size of `result`, if both are images."""
    if source.shape.rank == result.shape.rank == 4 and source.shape[1:3] != result.shape[1:3]:
        return tf.image.resize(source, tf.shape(result)[1:3])
    return source


def _is_plain_call(node: graph.Node) -> bool:
    args, kwargs = graph.arguments(node)
    return len(args) == 1 and all(value is None for name, value in kwargs.items() if name != "training")
