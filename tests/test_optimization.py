import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advdetect.backend.optimizers import Adam, Muon
from keras_advdetect.backend.threads import THREADS, prefetched, side_by_side
from keras_advdetect.components.optimization import minimize


def test_the_fused_adam_takes_the_steps_of_keras():
    ours, theirs = (keras.Variable(np.float32([[1, -2], [0.5, 3]])) for _ in range(2))
    fused, stock = Adam([ours], weight_decay=0.1), keras.optimizers.Adam(0.05, weight_decay=0.1)
    for step in range(5):
        fused.apply([tf.sin(ours.value)], tf.constant(step), tf.constant(0.05))
        stock.apply([tf.sin(theirs.value)], [theirs])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 4, 5), (4, 9)])
def test_muon_steps_about_equally_far_in_every_direction(shape):
    kernel, gradient = keras.Variable(tf.zeros(shape)), tf.random.normal(shape) * np.geomspace(1, 30, shape[-1])
    Muon([kernel], 0.0).apply([gradient], tf.constant(0), tf.constant(0.1))
    lengths = np.linalg.svd(kernel.numpy().reshape(-1, shape[-1]), compute_uv=False)
    assert 0.06 < lengths.min() <= lengths.max() < 0.125 and np.sum(kernel.numpy() * gradient) < 0


@pytest.mark.parametrize("method", [Adam, Muon])
def test_minimize_finds_a_linear_map(method):
    layer, truth = keras.layers.Dense(3), np.float32(np.random.default_rng(0).normal(size=(4, 3)))
    layer.build((None, 4))

    def loss(random):
        x = random.normal((16, 4))
        return tf.reduce_mean((layer(x) - x @ truth - 1) ** 2)

    minimize(loss, layer.weights, 310, np.random.default_rng(0), 0.1, method=method)
    np.testing.assert_allclose(np.vstack(layer.get_weights()), np.vstack([truth, np.ones(3)]), atol=0.02)


def test_jobs_run_at_the_same_time_and_answer_in_order():
    meeting = threading.Barrier(2, timeout=30)
    assert side_by_side([lambda n=n: (meeting.wait(), n)[1] for n in range(4)]) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        side_by_side([lambda: 1, lambda: 1 / 0])


def test_prefetching_keeps_the_order_and_reads_only_a_little_ahead():
    items = iter(range(100))
    results = prefetched(str, items)
    assert [next(results) for _ in range(3)] == ["0", "1", "2"] and next(items) == 3 + THREADS
