"""Which kind of device the work runs on."""

import tensorflow as tf


def accelerated() -> bool:
    """Whether there is a GPU. It takes larger batches, and loops under XLA, which is three times slower on a CPU."""
    return bool(tf.config.list_logical_devices("GPU"))
