"""Runs independent jobs side by side."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

from keras_advdetect.backend.devices import accelerated

Item = TypeVar("Item")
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


def prefetched(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`, but the next few results are made on threads while the caller works on the last."""
    with ThreadPoolExecutor(THREADS) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
