"""The one loop that every attack runs in. It stays on the device, and drops images that are finished."""

from collections.abc import Callable

import tensorflow as tf

from keras_advdetect.backend.batching import select
from keras_advdetect.backend.devices import accelerated
from keras_advdetect.backend.types import Tensor

State = dict[str, Tensor]  # each value has one row for each image


def iterate(step: Callable[[State, Tensor], State], state: State, steps: Tensor) -> State:
    """Apply `step(state, index)`, which returns the entries that it changes, up to `steps` times.

    If the state has the entry `done`, an image's state stays as it is once that is true.
    """
    droppable = "done" in state

    def unfinished(index: Tensor, state: State) -> Tensor:
        return (index < steps) & ~tf.reduce_all(state["done"]) if droppable else index < steps

    def advance(index: Tensor, state: State) -> tuple[Tensor, State]:
        changes = _step_unfinished(step, state, index) if droppable else step(state, index)
        return index + 1, {**state, **{key: tf.ensure_shape(value, state[key].shape) for key, value in changes.items()}}

    return tf.while_loop(unfinished, advance, (tf.constant(0), state), parallel_iterations=1)[1]


def _step_unfinished(step: Callable[[State, Tensor], State], state: State, index: Tensor) -> State:
    if accelerated():  # XLA needs fixed shapes
        return {key: select(state["done"], state[key], value) for key, value in step(state, index).items()}
    order = tf.argsort(tf.cast(state["done"], tf.int32), stable=True)
    count = tf.reduce_sum(tf.cast(~state["done"], tf.int32))
    # oneDNN generates its kernels anew for each batch size, so keep to a few: 1, 2, 3, 4, 6, 8, 12, 16, ...
    sizes = tf.constant(sorted({base << power for base in (1, 3) for power in range(24)}))
    rows = order[: tf.reduce_min(tf.where(sizes >= count, sizes, sizes[-1]))]
    changes = step({key: tf.gather(value, rows) for key, value in state.items()}, index)
    return {
        key: tf.tensor_scatter_nd_update(state[key], rows[:count, None], value[:count])
        for key, value in changes.items()
    }


def per_image(values: Tensor) -> Tensor:
    """`(N,)` values in a shape that broadcasts over images."""
    return values[:, None, None, None]
