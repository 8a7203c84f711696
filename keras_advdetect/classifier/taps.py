"""Chooses the inner tensors that detectors watch."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from keras import KerasTensor

from keras_advdetect.backend import graph

COUNT = 4  # as many as a ResNet has stages


def find(images: KerasTensor, logits: KerasTensor) -> list[KerasTensor]:
    """Up to `COUNT` tensors on the way from `images` to `logits`, the deepest last."""
    return _along_the_trunk(images, logits) or _in_the_branches(images, logits)


def _in_the_branches(images: KerasTensor, logits: KerasTensor) -> list[KerasTensor]:
    """For an ensemble, whose members meet only at the end: the last taps of each member, in turn."""
    node = graph.producer(logits)
    while len(node.input_tensors) == 1:
        node = graph.producer(node.input_tensors[0])
    branches = [reversed(find(images, tensor)) for tensor in node.input_tensors]
    in_turn = {id(tap): tap for taps in itertools.zip_longest(*branches) for tap in taps if tap is not None}
    return list(in_turn.values())[:COUNT][::-1]


def _along_the_trunk(images: KerasTensor, logits: KerasTensor) -> list[KerasTensor]:
    """The end of each of the last stages: where a single tensor passes, and its size is about to change."""
    learned: set[int] = set()
    candidates = []
    for node in graph.nodes([images], [logits]):
        if _learns(node) or any(id(tensor) in learned for tensor in node.input_tensors):
            learned.update(map(id, node.outputs))
    cuts = [cut for cut in graph.cuts(images, logits) if id(cut) in learned]
    for cut in cuts:
        padding = type(graph.producer(cut).operation).__name__.startswith("ZeroPadding")
        if cut.shape[-1] and not padding and any(map(_learns, graph.nodes([cut], [logits]))):
            candidates.append(cut)
    spatial = [cut for cut in candidates if len(cut.shape) > 2]
    stages = list({_stage(cut): cut for cut in spatial}.values())
    if len(stages) < COUNT:  # a shallow network, or one whose size never changes, as in a transformer
        blocks = [
            cut for cut, after in zip(candidates, [*candidates[1:], logits], strict=False) if _ends_block(cut, after)
        ]
        spread = np.linspace(len(blocks) - 1, 0, min(COUNT, len(blocks)), endpoint=len(blocks) <= COUNT)
        return [blocks[index] for index in np.unique(spread.round().astype(int))]
    return stages[-COUNT:]


def named(names: Sequence[str], tensors: Mapping[str, list[KerasTensor]]) -> list[KerasTensor]:
    """The outputs of the named layers. A nested layer may be named by its path, as `backbone/conv`."""
    for name in names:
        if name not in tensors:
            known = ", ".join(key for key in tensors if "/" not in key)
            raise ValueError(f"No layer named {name!r} to tap. The model has: {known}")
        if len({id(tensor) for tensor in tensors[name]}) > 1:
            paths = [key for key in tensors if key.endswith(f"/{name}")]
            raise ValueError(f"The tap {name!r} matches several tensors. Name one by its path: {paths}")
    return [tensors[name][0] for name in names]


def _learns(node: graph.Node) -> bool:
    layer = node.operation
    return bool(getattr(layer, "weights", ())) and type(layer).__name__ != "Normalization"


def _stage(cut: KerasTensor) -> tuple[int | None, ...]:
    return cut.shape[1:-1] if None not in cut.shape[1:] else cut.shape[-1:]


def _ends_block(cut: KerasTensor, after: KerasTensor) -> bool:
    """Whether the next thing to happen to `cut` is a layer that mixes its channels."""
    steps = graph.nodes([cut], [after])
    return any(len(weight.shape) > 1 for node in steps for weight in getattr(node.operation, "weights", ()))
