"""The one cache of what is costly to derive from a model, such as traced functions."""

import gc
from collections.abc import Callable, Hashable
from typing import Any

_ATTRIBUTE = "_keras_advdetect_cache"


class _Cache:
    """Lives on its model, so the two are freed together. A global table would keep a model whose entries refer to it.

    It is no dict, because Keras and TensorFlow search a model's dicts for things to save.
    """

    def __init__(self) -> None:
        self.entries: dict[Hashable, Any] = {}


def entries(model: Any) -> dict[Hashable, Any]:
    """All that is kept for `model`."""
    return vars(model).setdefault(_ATTRIBUTE, _Cache()).entries


def cached(model: Any, key: Hashable, make: Callable[[], Any]) -> Any:
    """The value that is kept for `model` under `key`, made now if there is none."""
    kept = entries(model)
    if key not in kept:
        kept[key] = make()
    return kept[key]


def clear_cache(model: Any) -> None:
    """Drop the entries of `model`: to free their copies of its weights, or because those have changed."""
    if vars(model).pop(_ATTRIBUTE, None) is not None:
        gc.collect()  # a traced graph is full of reference cycles
