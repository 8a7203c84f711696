"""Runs a graph over any number of images, in bounded memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import KerasTensor

from keras_advdetect import frozen


def batch_size(image_shape: Sequence[int]) -> int:
    """A batch that keeps the cores busy in bounded memory: 256 small images, or 16 photos."""
    return int(np.clip(2 ** round(math.log2(16 * 224 * 224 / math.prod(image_shape[:2]))), 1, 256))


def batched(images: KerasTensor, outputs: Any, shape: Sequence[int] | None = None) -> Callable[..., Any]:
    """Compile the graph from `images` to `outputs`, on live weights: freezing costs more than a pass over a sample.

    The result takes an array, or a count and a function from a slice to that part of the images.
    """
    shape = shape or images.shape[1:]
    function = tf.function(frozen.live(images, outputs), autograph=False)
    function, size = function.get_concrete_function(tf.TensorSpec((None, *shape))), batch_size(shape)

    def run(source: Any, read: Callable[[slice], np.ndarray] | None = None) -> Any:
        count, read = (source, read) if read else (len(source), source.__getitem__)
        parts = [
            function(tf.constant(read(slice(start, start + size)) if count else np.zeros((1, *shape)), tf.float32))
            for start in range(0, max(count, 1), size)
        ]
        return tf.nest.map_structure(lambda *values: np.concatenate(values)[:count], *parts)

    return run
