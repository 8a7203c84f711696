"""Runs a function under XLA where XLA can compile it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class PreferXLA:
    """Calls the function that `trace(True)` gives or, once that has failed to compile, the one of `trace(False)`.

    XLA has no kernels for JPEG, for Python callbacks or for most ways of resizing, and says so only at the first call.
    """

    def __init__(self, trace: Callable[[bool], Callable[..., Any]]) -> None:
        self._trace, self._function = trace, trace(True)
        self.compiled = True

    def __call__(self, *args: Any) -> Any:
        try:
            return self._function(*args)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            if not self.compiled:
                raise
        # If XLA was not the cause, the plain graph raises the same error.
        self._function, self.compiled = self._trace(False), False
        return self._function(*args)
