"""Which kind of device the work runs on."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from keras_advdetect.backend import internals


def accelerated() -> bool:
    """Whether there is a GPU. It takes larger batches, and loops under XLA, which is three times slower on a CPU."""
    return bool(tf.config.list_logical_devices("GPU"))


def bfloat16_pays() -> bool:
    """Whether the work runs on a CPU that multiplies in bfloat16 itself, which doubles the speed of a convolution."""
    return "avx512_bf16" in _onednn_features()


def onednn_may_stall() -> bool:
    """Whether oneDNN lacks a kernel for some convolutions, and computes them in a loop hundreds of times slower.

    Without AVX-512, that of TensorFlow 2.22 does so for a batch of one image unless the kernel is a constant, and for
    the gradient of a kernel that is larger than its feature map.
    """
    return "avx2" in _onednn_features() and "avx512f" not in _onednn_features()


def _onednn_features() -> frozenset[str]:
    """The CPU's features, if oneDNN does the work."""
    return _cpu_features() if internals.uses_onednn() and not accelerated() else frozenset()


@functools.cache
def _cpu_features() -> frozenset[str]:
    processors = Path("/proc/cpuinfo")
    return frozenset(processors.read_text().split() if processors.exists() else ())


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Make a GPU multiply in float32, as a CPU does. Its default, TF32, blurs the faint patterns that a guard reads."""
    enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        if enabled:  # so that of two threads in here, the last to leave does not turn it off for good
            tf.config.experimental.enable_tensor_float_32_execution(True)


def describe() -> str:
    """The devices, in words."""
    if gpus := tf.config.list_physical_devices("GPU"):
        return ", ".join(tf.config.experimental.get_device_details(each).get("device_name", each.name) for each in gpus)
    if not internals.uses_onednn():
        return "the CPU, without oneDNN"
    return "the CPU, with oneDNN and bfloat16" if bfloat16_pays() else "the CPU, with oneDNN"
