"""Copies a model of any kind into one flat float32 graph that shares nothing with it."""

import collections
import inspect
from typing import Any

import keras
import numpy as np
from keras import KerasTensor

from keras_advdetect.backend import graph

COPY = "_copy"


class Copier:
    """A `graph.replay` step that calls a copy of each layer, and opens the models and blocks that it meets."""

    def __init__(self, trace: bool) -> None:
        self.trace = trace  # whether to open layers that have a `call` of their own
        self.named: dict[str, list[KerasTensor]] = collections.defaultdict(list)
        self.weight_pairs: list[tuple[keras.Variable, keras.Variable]] = []  # (original, copy)
        self.baked = False  # whether some weight became a constant, and so is not among the pairs
        # Both tables hold the objects whose ids are their keys, or Python could give an id to another.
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
        # Augmentation layers take it that they are training unless they are told otherwise.
        if "training" in kwargs or "training" in inspect.signature(operation.call).parameters:
            kwargs["training"] = False
        self._path.append(operation.name)
        try:
            result = self._open(operation, args, kwargs)
        finally:
            path, self._path = self._path, self._path[:-1]
        if result is None:
            result = self._call_copy(operation, args, kwargs)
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
        if not (self.trace and composite and not type(operation).__module__.startswith("keras.src.layers")):
            return None
        try:
            result = self.through(operation.call, *args, **kwargs)
        except Exception:  # a `call` may do anything, and what cannot be traced is kept whole
            return None
        self.baked |= len(operation.weights) > sum(len(layer.weights) for layer in operation._layers)
        return result

    def _call_copy(self, operation: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = keras.tree.map_structure(_constant, (args, kwargs))
        if id(operation) in self._copies:
            return self._copies[id(operation)][0](*args, **kwargs)
        self._names[operation.name] += 1
        # A loaded model's layers have names that Keras will hand out again, to the layers added beside them.
        name = f"{operation.name}{COPY}{self._names[operation.name]}"
        try:
            copy = rebuild(operation, name)
            result = copy(*args, **kwargs)
            pairs = list(zip(getattr(operation, "weights", ()), getattr(copy, "weights", ()), strict=True))
            for original, weight in pairs:
                weight.assign(keras.ops.cast(original.value, weight.dtype))
        except Exception:  # as is a layer that its own config cannot rebuild
            copy = Borrowed(operation, name=name)
            result = copy(*args, **kwargs)
            pairs = list(zip(operation.weights, copy.weights, strict=True))
        self._copies[id(operation)] = copy, operation
        self.weight_pairs += pairs
        return result


def rebuild(operation: Any, name: str | None = None) -> Any:
    """A float32 layer like `operation`, with fresh weights."""
    if type(operation) is keras.layers.Lambda:
        return keras.layers.Lambda(operation.function, operation._output_shape, None, operation.arguments, name=name)
    copy = type(operation).from_config(operation.get_config())
    copy.name = name or copy.name
    if isinstance(copy, keras.Layer):
        for layer in graph.sublayers(copy):
            layer.dtype_policy = "float32"
    return copy


class Borrowed(keras.Layer):
    """Runs a layer that cannot be copied, on copies of its weights."""

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.kind = type(layer)
        copies = [self.add_weight(w.shape, keras.initializers.Constant(w.numpy()), w.dtype) for w in layer.weights]
        originals = layer.weights

        def run(*args: Any, **kwargs: Any) -> Any:  # in a closure, Keras does not take the layer for ours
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
    problems = set()
    for layer in graph.sublayers(model):
        if isinstance(layer, Borrowed):
            problems.add(f"{layer.kind.__name__} needs a `get_config` that rebuilds it")
        parts: list[Any] = [type(layer), getattr(layer, "function", None), getattr(layer, "activation", None)]
        for part in filter(lambda part: inspect.isclass(part) or inspect.isfunction(part), parts):
            if part.__name__ == "<lambda>":
                name = layer.name.partition(COPY)[0]
                problems.add(f"layer {name} holds a Python lambda: replace it with a registered function")
            elif part.__module__.split(".")[0] != "keras" and ">" not in keras.saving.get_registered_name(part):
                culprit = layer.kind if part is Borrowed else part
                problems.add(f"{culprit.__name__} needs `@keras.saving.register_keras_serializable()`")
    return sorted(problems)


def _symbolic(x: Any) -> bool:
    return isinstance(x, KerasTensor)


def _constant(x: Any) -> Any:
    return keras.ops.convert_to_tensor(np.array(x.numpy())) if isinstance(x, keras.Variable) else x
