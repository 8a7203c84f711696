"""The private names of Keras and TensorFlow that have no public form, other than those of `graph`."""

import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_advdetect.backend.types import Tensor


def is_keras(value: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return value.__module__.partition(".")[0] == "keras"


def is_keras_layer(operation: Any) -> bool:
    """Whether `operation` is one of the layers that Keras ships. Models do not count."""
    return isinstance(operation, keras.Layer) and not isinstance(operation, keras.Model) and is_keras(type(operation))


def has_own_weights(layer: keras.Layer) -> bool:
    """Whether `layer` has weights besides those of the layers inside it."""
    return bool(layer._trainable_variables or layer._non_trainable_variables)


def built_shapes(model: keras.Model) -> list[tuple[int | None, ...]]:
    """The shapes of the inputs with which a subclassed model was first called, if it has been."""
    shapes: list[tuple[int | None, ...]] = []
    if built := model._build_shapes_dict:
        keras.tree.map_shape_structure(shapes.append, next(iter(built.values())))
    return shapes


def copy_lambda(layer: keras.layers.Lambda, name: str | None) -> keras.layers.Lambda:
    """A float32 `Lambda` with the same function. Its config would hold a Python lambda as bytecode."""
    return keras.layers.Lambda(layer.function, layer._output_shape, None, layer.arguments, name=name, dtype="float32")


def logits_behind(probabilities: Tensor) -> Tensor | None:
    """The input of the Keras softmax or sigmoid that made this tensor, if one did."""
    return getattr(probabilities, "_keras_logits", None)


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """As `tf.custom_gradient`, for a function with one result, but it lets the graph be freed.

    In a graph, TensorFlow registers each gradient function for the life of the process. That would keep the whole
    graph, with its copy of the weights. So the graph holds the function, and the registry only a weak reference.
    """

    def call(*args: Tensor) -> Tensor:
        result = tf.custom_gradient(function)(*args)
        if tf.is_symbolic_tensor(result):
            registry = importlib.import_module("tensorflow.python.framework.ops")._gradient_registry._registry
            entry = registry[result.op.get_attr("_gradient_op_type").decode()]
            result.graph.gradient_functions = [*getattr(result.graph, "gradient_functions", ()), entry["type"]]
            reference: Any = weakref.ref(entry["type"])
            entry["type"] = lambda *gradients: reference()(*gradients)
        return result

    return call


def uses_onednn() -> bool:
    """Whether TensorFlow runs oneDNN's CPU kernels. It only picks the faster of two ways, so a guess does no harm."""
    try:
        return bool(importlib.import_module("tensorflow.python.util._pywrap_util_port").IsMklEnabled())
    except (ImportError, AttributeError):
        return False


def saved_model_nodes(saved_model_pb: bytes) -> Iterator[Any]:
    """The `NodeDef` of every operation in the contents of a `saved_model.pb`, those inside functions included."""
    message = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2").SavedModel
    graph: tf.compat.v1.GraphDef = message.FromString(saved_model_pb).meta_graphs[0].graph_def
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def
