"""Runs independent jobs side by side."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

from keras_advdetect.backend.devices import accelerated

Result = TypeVar("Result")

THREADS = 2  # TensorFlow spreads each large operation over all cores already, and each job holds its own activations


def side_by_side(jobs: Iterable[Callable[[], Result]]) -> list[Result]:
    """The results of `jobs`, in order. While one is in Python, or in operations too small to spread, another runs.

    A GPU gains nothing from that, and a `tf.distribute` scope holds in one thread only, so there the jobs take turns.
    """
    if accelerated() or tf.distribute.has_strategy():
        return [job() for job in jobs]
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda job: job(), jobs))
