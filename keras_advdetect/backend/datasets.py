"""Looks inside a `tf.data` pipeline, for which TensorFlow has no public interface."""

import math

import tensorflow as tf

# Steps that keep the order of their input, and make one element of each.
ONE_FOR_ONE = ("Map", "ParallelMap", "Prefetch", "Options", "Take", "Cache")
INTEGERS = (tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.int64))
MAX_DRIVER = 50  # numbers. If they do stand for so few images, each has enough copies to be recognised by its pixels.


def epoch_length(ds: tf.data.Dataset) -> int | None:
    """How many elements `ds` gives before it repeats its source, or None if it does not, or that cannot be told.

    After that many, an augmenting pipeline gives only altered copies. A source of one element or of a few numbers
    does not count, since repeating one is the usual way to drive a generator or a class-balanced sampler.
    """
    if len(inputs := ds._inputs()) != 1:
        return None
    step, length = type(ds).__name__.lstrip("_").removesuffix("Dataset"), epoch_length(inputs[0])
    if step == "Repeat" and length is None:
        count, specs = int(inputs[0].cardinality()), tf.nest.flatten(inputs[0].element_spec)
        scalars = all(spec in INTEGERS for spec in specs)
        return count if count > (MAX_DRIVER if scalars else 1) else None
    if length and step in ("Batch", "ParallelBatch"):
        return math.ceil(length / int(ds._batch_size))
    return length if step in ("Repeat", *ONE_FOR_ONE) else None
