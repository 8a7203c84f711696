"""The one cache of traced functions. Tracing takes seconds, so each is kept for as long as the model that it runs."""

import gc
import weakref
from collections.abc import Callable, Hashable
from typing import Any

_functions: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def cached(model: Any, key: Hashable, trace: Callable[[], Any]) -> Any:
    """The function that is kept for `model` under `key`, traced now if there is none. It must not refer to `model`."""
    functions = _functions.setdefault(model, {})
    if key not in functions:
        functions[key] = trace()
    return functions[key]


def clear_cache(model: Any) -> None:
    """Drop the functions of `model`: to free their copies of its weights, or because those have changed."""
    _functions.pop(model, None)
    gc.collect()
