import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from keras_advdetect.backend import convolution, frozen

sizes = st.tuples(st.integers(1, 5), st.integers(1, 5))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(sizes, st.integers(1, 3), st.sampled_from(["same", "valid", 1]), st.sampled_from([1, 3, 5]), sizes)
def test_gradients_are_tensorflows_own(size, stride, padding, channels, extra):
    keras.utils.set_random_seed(0)
    images = keras.random.normal((2, size[0] + extra[0], size[1] + extra[1], channels))
    layer = layers.Conv2D(2, size, stride, "same" if padding == "same" else "valid", activation="tanh")
    pad = layers.ZeroPadding2D(int(padding == 1))
    source = keras.Input(images.shape[1:])
    output = layer(pad(source))

    def gradients(run, weights=()):
        with tf.GradientTape() as tape:
            tape.watch(images)
            result = run(images)
        return [result, *tape.gradient(result, [images, *(weight.value for weight in weights)])]

    expected = gradients(lambda x: layer(pad(x)), layer.weights)
    for found in (
        gradients(frozen.freeze(source, output)),
        gradients(lambda x: convolution.in_training(layer, pad(x)), layer.weights),
    ):
        for ours, theirs in zip(found, expected, strict=False):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_graphs_that_share_their_weights_hold_them_once():
    model = keras.Sequential([keras.Input((8, 8, 8)), layers.Conv2D(8, 3), layers.Flatten(), layers.Dense(4)])
    run, images = frozen.freeze(model.inputs[0], model.outputs[0], hold=frozen.shared), tf.ones((1, 8, 8, 8))
    first, second = (tf.function(lambda x: tf.gradients(run(x), x)[0]).get_concrete_function(images) for _ in range(2))
    assert (3, 3, 8, 8) in [each.shape for each in first.captured_inputs]
    assert list(map(id, first.captured_inputs)) == list(map(id, second.captured_inputs))
    expected = tf.function(lambda x: tf.gradients(model(x), x)[0])(images)
    assert second(images).numpy() == pytest.approx(expected.numpy(), abs=1e-5)
