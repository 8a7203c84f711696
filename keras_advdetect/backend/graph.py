"""Walks over Keras's symbolic graphs. Keras has no public way to do this."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras import KerasTensor

from keras_advdetect.backend.internals import is_keras

Node = Any  # one call of a layer or an op, with `operation`, `input_tensors` and `outputs`
Call = Callable[..., Any]


def producer(tensor: KerasTensor) -> Node:
    """The call that made `tensor`."""
    operation, index, _ = tensor._keras_history
    return operation._inbound_nodes[index]


def nodes(inputs: Iterable[KerasTensor], outputs: Iterable[KerasTensor]) -> list[Node]:
    """The calls between `inputs` and `outputs`, each after those that it reads."""
    known, order, pending = {id(tensor) for tensor in inputs}, [], list(outputs)
    while pending:  # no recursion: deep networks would pass Python's limit
        if id(pending[-1]) in known:
            pending.pop()
            continue
        node = producer(pending[-1])
        if missing := [tensor for tensor in node.input_tensors if id(tensor) not in known]:
            pending += reversed(missing)
        else:
            order.append(node)
            known.update(id(tensor) for tensor in node.outputs)
    return order


def replay(inputs: Any, outputs: Any, values: Any, call: Call) -> Any:
    """Compute `outputs` from `values` of `inputs`, doing each step as `call(operation, *args, **kwargs)`."""
    inputs = keras.tree.flatten(inputs)
    known = {id(tensor): value for tensor, value in zip(inputs, keras.tree.flatten(values), strict=True)}
    for node in nodes(inputs, keras.tree.flatten(outputs)):
        args, kwargs = node.arguments.fill_in(known)
        results = keras.tree.flatten(call(node.operation, *args, **kwargs))
        known.update(zip(map(id, node.outputs), results, strict=True))
    return keras.tree.map_structure(lambda tensor: known[id(tensor)], outputs)


def ends(model: Any) -> tuple[Any, Any] | None:
    """The symbolic inputs and outputs that wholly define `model`, or None if it has a `call` of its own."""
    if type(model).call is keras.Sequential.call:
        model = model._functional
    if isinstance(model, keras.Function) and is_keras(type(model).call):
        return model._inputs_struct, model._outputs_struct
    return None


def cuts(source: KerasTensor, sink: KerasTensor) -> list[KerasTensor]:
    """The tensors, in order, through which every path from `source` to `sink` passes."""
    order = nodes([source], [sink])
    last_read = {id(tensor): step for step, node in enumerate(order) for tensor in node.input_tensors}
    live, found = [source], []
    for step, node in enumerate(order):
        live = [tensor for tensor in [*live, *node.outputs] if last_read.get(id(tensor), -1) > step]
        if len(live) == 1:
            found.append(live[0])
    return found


def sublayers(layer: keras.Layer) -> Sequence[keras.Layer]:
    """`layer` and every layer inside it."""
    return layer._flatten_layers()


def arguments(node: Node) -> tuple[Sequence[Any], dict[str, Any]]:
    """The positional and keyword arguments of a call."""
    return node.arguments.args, node.arguments.kwargs
