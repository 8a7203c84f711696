"""Run a Python program, and write how many passes of the classifier it asked for, and its peak memory.

    python -m benchmarks.tally OUT.json PROGRAM.py ARGUMENTS...

A pass is one image forwards, or one backwards. Only the job's own passes count: the attacks', the guard's answers, and
the rows that detectors learn from. Probes and checks are overhead. The guard must be the default one.
"""

import json
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

import keras_advdetect as kad
from benchmarks import common
from keras_advdetect.attacks.victim import Victim
from keras_advdetect.fitting import assembly

VIEWS = 3  # the image itself, its denoised view and its geometric view


def start() -> tf.Variable:
    """From now on, count passes in the variable returned."""
    passes = tf.Variable(0, dtype=tf.int64)

    def in_a_graph(method: Callable[..., Any], views: int) -> Callable[..., Any]:
        def counted(images: Any) -> Any:
            with tf.control_dependencies([passes.assign_add(views * tf.shape(images, tf.int64)[0])]):
                return tf.identity(images)

        backwards = tf.custom_gradient(lambda images: (tf.identity(images), counted))
        return lambda self, images, *args: method(self, backwards(counted(images)), *args)

    def by_rows(function: Callable[..., Any], rows: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            passes.assign_add(VIEWS * len(rows(*args)))
            return function(*args, **kwargs)

        return counted

    for name, views in {"logits": 1, "logits_and_distance": 1, "features": 1, "guard_outputs": VIEWS}.items():
        setattr(Victim, name, in_a_graph(getattr(Victim, name), views))
    kad.GuardedModel.inspect = by_rows(kad.GuardedModel.inspect, lambda _, images, *rest: images)
    assembly._run = by_rows(assembly._run, lambda training, *rest: training.sources)
    return passes


def main() -> None:
    passes, (output, *sys.argv) = start(), sys.argv[1:]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        Path(output).write_text(json.dumps({"passes": int(passes), "memory": common.peak_memory()}))


if __name__ == "__main__":
    main()
