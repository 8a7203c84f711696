"""Copies a model of any kind into one flat float32 graph that shares nothing with it."""

import collections
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor

from keras_advdetect.backend import graph, internals
from keras_advdetect.classifier.gradients import GradientRepair

COPY = "_copy"  # follows the original's name in the name of each copied layer


class Method(NamedTuple):
    """How to copy a model. The defaults give the best copy, and the other values are for models that they get wrong."""

    trace: bool = True  # open layers that have a `call` of their own. A `call` can branch on what a symbol hides
    borrow: bool = False  # run custom layers themselves, since a config can lose arguments. They cannot then be saved
    cast: str | None = None  # turn the images back into the integer type that the model takes
    last_resort: bool = False  # as in `GradientRepair`


class Copier:
    """A `graph.replay` step that calls a copy of each layer, and opens the models and blocks that it meets."""

    def __init__(self, method: Method) -> None:
        self.method, self.repair = method, GradientRepair(method.last_resort)
        self.named: dict[str, list[KerasTensor]] = collections.defaultdict(list)
        self.weight_pairs: list[tuple[keras.Variable, keras.Variable]] = []  # (original, copy)
        self.baked = False  # whether some weight became a constant, and so is not among the pairs
        # Both tables keep alive the objects whose ids are their keys, so that Python cannot reuse an id.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._results: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._names: collections.Counter[str] = collections.Counter()
        self._path: list[str] = []

    def __call__(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        # A decoder reads the same features as the class scores: give it the same tensors.
        key = (id(operation), id(args[0]))
        reusable = len(keras.tree.flatten(args)) == 1 and not any(map(_symbolic, keras.tree.flatten(kwargs)))
        if reusable and key in self._results:
            return self._results[key][0]
        # Augmentation layers default to training mode, and a model may force a layer into it.
        if "training" in kwargs or "training" in inspect.signature(operation.call).parameters:
            kwargs["training"] = False
        self._path.append(operation.name)
        try:
            result = self._open(operation, args, kwargs)
        finally:
            path, self._path = self._path, self._path[:-1]
        if result is None:
            result = self._call_copy(operation, args, kwargs)
            result = self.repair(result) if _symbolic(result) else result
        if reusable:
            self._results[key] = result, (operation, args)
        if _symbolic(result):
            for start in range(len(path)):
                self.named["/".join(path[start:])].append(result)
        return result

    def through(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Copy what `function` does to symbolic tensors."""
        fresh = keras.tree.map_structure(
            lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype) if _symbolic(x) else x, (args, kwargs)
        )
        inputs, values = ([x for x in keras.tree.flatten(side) if _symbolic(x)] for side in (fresh, (args, kwargs)))
        return graph.replay(inputs, function(*fresh[0], **fresh[1]), values, self)

    def _open(self, operation: Any, args: Any, kwargs: Any) -> Any:
        if ends := graph.ends(operation):
            return graph.replay(*ends, args[0], self)
        composite = isinstance(operation, keras.Layer) and len(graph.sublayers(operation)) > 1
        if not (self.method.trace and composite and not internals.is_keras_layer(operation)):
            return None
        try:
            result = self.through(operation.call, *args, **kwargs)
        except Exception:  # a `call` may do anything, and what cannot be traced is kept whole
            return None
        self.baked |= internals.has_own_weights(operation)
        return result

    def _call_copy(self, operation: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = keras.tree.map_structure(_constant, (args, kwargs))
        if id(operation) in self._copies:
            return self._copies[id(operation)][0](*args, **kwargs)
        self._names[operation.name] += 1
        # A loaded model's layers have names that Keras will hand out again, to the layers added beside them.
        name = f"{operation.name}{COPY}{self._names[operation.name]}"
        copy = None
        if not self.method.borrow or internals.is_keras(type(operation)):
            with contextlib.suppress(Exception):  # the layer's own config may not rebuild it
                rebuilt = rebuild(operation, name, quantized=True)
                result = rebuilt(*args, **kwargs)
                copy, pairs = rebuilt, _copy_weights(operation, rebuilt) if isinstance(rebuilt, keras.Layer) else []
        if copy is None:
            copy = Borrowed(operation, name=name)
            result = copy(*args, **kwargs)
            pairs = list(zip(operation.weights, copy.weights, strict=True))
        self._copies[id(operation)] = copy, operation
        self.weight_pairs += pairs
        return result


def rebuild(operation: Any, name: str | None = None, quantized: bool = False) -> Any:
    """A layer like `operation` that computes in float32, with fresh weights. With `quantized`, int8 stays int8."""
    if type(operation) is keras.layers.Lambda:
        return internals.copy_lambda(operation, name)
    config = operation.get_config()
    # `from_config` refuses to open a SavedModel, but the user has opened this one already.
    copy = type(operation)(**config) if _is_saved_model(type(operation)) else type(operation).from_config(config)
    copy.name = name or copy.name
    if isinstance(copy, keras.Layer):
        for layer in graph.sublayers(copy):
            quantization, separator, _ = layer.dtype_policy.name.rpartition("_from_")
            layer.dtype_policy = f"{quantization}{separator}float32" if quantized else "float32"
    return copy


def _copy_weights(layer: keras.Layer, copy: keras.Layer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Give `copy` the weights of `layer`, and return the pairs `(original, copy)`."""
    # Quantising a layer in place leaves its weights in another order than building it does.
    order = (lambda weight: weight.name) if layer.quantization_mode else (lambda weight: 0)
    pairs = list(zip(sorted(layer.weights, key=order), sorted(copy.weights, key=order), strict=True))
    for original, weight in pairs:
        weight.assign(keras.ops.cast(original.value, weight.dtype))
    for part in graph.sublayers(copy):
        if isinstance(part, keras.layers.Normalization):
            part.finalize_state()  # it computes with constants that it takes from its weights here
    return pairs


class Borrowed(keras.Layer):
    """Runs a layer that cannot be copied, on copies of its weights."""

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.kind = type(layer)
        copies = [self.add_weight(w.shape, keras.initializers.Constant(w.numpy()), w.dtype) for w in layer.weights]
        originals = layer.weights

        def run(*args: Any, **kwargs: Any) -> Any:  # a closure, so that Keras does not track the original
            with keras.StatelessScope(
                [(w, keras.ops.convert_to_tensor(c)) for w, c in zip(originals, copies, strict=True)]
            ):
                return layer(*args, **kwargs)

        self._run = run
        self.built = True

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


def unloadable(model: keras.Model) -> list[str]:
    """What keeps `model` from loading in safe mode in another process, and the cure for each."""
    return sorted({problem for layer in graph.sublayers(model) for problem in _problems(layer)})


def _problems(layer: keras.Layer) -> Iterator[str]:
    kind, name = layer.kind if isinstance(layer, Borrowed) else type(layer), layer.name.partition(COPY)[0]
    if _is_saved_model(kind):
        yield (
            f"layer {name} is a TFSMLayer, which Keras does not load in safe mode: use `export`, which works, or guard "
            "the Keras model that the SavedModel was made from"
        )
    elif isinstance(layer, Borrowed):
        yield f"{kind.__name__} needs a `get_config` that rebuilds it"
    parts: list[Any] = [kind, getattr(layer, "function", None), getattr(layer, "activation", None)]
    for part in filter(lambda part: inspect.isclass(part) or inspect.isfunction(part), parts):
        if part.__name__ == "<lambda>":
            yield f"layer {name} holds a Python lambda: replace it with a registered function"
        elif not internals.is_keras(part) and ">" not in keras.saving.get_registered_name(part):
            yield f"{part.__name__} needs `@keras.saving.register_keras_serializable()`"


def _is_saved_model(kind: type) -> bool:
    return kind is keras.layers.TFSMLayer


def _symbolic(x: Any) -> bool:
    return isinstance(x, KerasTensor)


def _constant(x: Any) -> Any:
    return keras.ops.convert_to_tensor(np.array(x.numpy())) if isinstance(x, keras.Variable) else x
