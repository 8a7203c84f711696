"""Runs a graph over any number of images, in bounded memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from keras import KerasTensor

from keras_advdetect.backend import frozen
from keras_advdetect.backend.devices import accelerated
from keras_advdetect.backend.types import Tensor
from keras_advdetect.progress import Advance


def _images_per(photos: int, image_shape: Sequence[int]) -> int:
    """How many of these images have about the pixels of `photos` photos at 224 px: a power of two, up to 256."""
    return int(np.clip(2 ** round(math.log2(photos * 224 * 224 / math.prod(image_shape[:2]))), 1, 256))


def chunk_size(image_shape: Sequence[int]) -> int:
    """How many images to copy or transform at once: 256 small images, or 16 photos."""
    return _images_per(16, image_shape)


def in_chunks(images: np.ndarray) -> list[np.ndarray]:
    """`images` as views of `chunk_size` images each, for work that makes copies."""
    size = chunk_size(images.shape[1:])
    return np.split(images, range(size, len(images), size))


def batch_size(image_shape: Sequence[int]) -> int:
    """The images to run at once. On a CPU, more than four photos outgrow the caches, and each costs a tenth more."""
    return _images_per(16 if accelerated() else 4, image_shape)


def padded(rows: np.ndarray, size: int) -> np.ndarray:
    """`rows`, with the last one repeated until there are `size`. XLA would compile anew for a shorter batch."""
    return rows[np.minimum(np.arange(size), len(rows) - 1)]


def select(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Whole rows from `chosen` where `condition` holds, else from `other`. A broadcast `tf.where` is far slower."""
    return tf.raw_ops.Select(condition=condition, x=chosen, y=other)


def batched(
    images: KerasTensor,
    outputs: Any,
    shape: Sequence[int] | None = None,
    weights: Literal["live", "frozen", "rough"] = "live",
) -> Callable[..., Any]:
    """Compile the graph from `images` to `outputs`. Frozen weights are faster, and rough ones more so: see `frozen`.

    The result takes an array, or a count and a function from a slice to that part of the images.
    """
    shape = shape or images.shape[1:]
    if weights == "live":
        graph = frozen.never_alone(frozen.live(images, outputs))
    else:
        graph = frozen.freeze(images, outputs, hold=frozen.shared, rough=weights == "rough")
    function = tf.function(graph, autograph=False).get_concrete_function(tf.TensorSpec((None, *shape)))
    size = batch_size(shape)

    def run(source: Any, read: Callable[[slice], np.ndarray] | None = None, on_batch: Advance | None = None) -> Any:
        count, read = (source, read) if read else (len(source), source.__getitem__)
        parts = []
        for start in range(0, max(count, 1), size):
            batch = read(slice(start, start + size)) if count else np.zeros((1, *shape))
            parts.append(function(tf.constant(batch, tf.float32)))
            if on_batch:
                on_batch(min(size, count - start))
        return tf.nest.map_structure(lambda *values: np.concatenate(values)[:count], *parts)

    return run
