from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from keras_advdetect.backend import convolution, frozen, internals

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
    runs = [gradients(frozen.freeze(source, output))]
    for onednn in (False, True):
        with mock.patch.object(internals, "uses_onednn", return_value=onednn):
            runs.append(gradients(lambda x: convolution.training_step(layer, pad(x)), layer.weights))
    for found in runs:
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


def scores_and_gradient(run, images):
    both = tf.function(lambda x: (y := run(x), tf.gradients(y[:, 0], x)[0]), autograph=False)
    return [each.numpy() for each in both(images)]


def with_trained_norms(model):
    rng = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.set_weights([rng.uniform(0.5, 1.5, each.shape) for each in layer.weights])
    return model


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kind", ["depthwise", "small map"])
def test_folded_forms_give_the_layers_own_answers(kind, stride):
    if kind == "depthwise":
        shape, layer = (7, 6, 5), layers.DepthwiseConv2D(3, stride, "same", depth_multiplier=2)
    else:
        shape, layer = (2, 2, 5), layers.Conv2D(6, 3, stride, "same", bias_initializer="random_normal")
    steps = [keras.Input(shape), layer, layers.BatchNormalization(), layers.Flatten(), layers.Dense(3, "tanh")]
    model, images = with_trained_norms(keras.Sequential(steps)), tf.random.normal((3, *shape))
    for gradients in (True, False):
        found = scores_and_gradient(frozen.freeze(model.inputs[0], model.outputs[0], gradients), images)
        for ours, theirs in zip(found, scores_and_gradient(model, images), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(("channels", "rounded"), [(3, True), (8, False)])
def test_a_rough_graph_is_close_and_never_rounds_pixels(channels, rounded, monkeypatch):
    monkeypatch.setattr(frozen, "bfloat16_pays", lambda: True)
    source = keras.Input((8, 8, channels))
    x = layers.Conv2D(16, 3, padding="same", activation="relu")(source)
    y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(x)))
    y = layers.MaxPool2D()(layers.Add()([y, layers.Conv2D(16, 3, padding="same")(y)]))
    model = with_trained_norms(keras.Model(source, layers.Dense(3)(keras.ops.mean(y, (1, 2)))))
    images = tf.random.uniform((4, 8, 8, channels))
    scores, gradient = scores_and_gradient(frozen.freeze(source, model.output, rough=True), images)
    exact, exact_gradient = scores_and_gradient(model, images)
    error = np.abs(scores - exact).max() / np.abs(exact).max()
    assert scores.dtype == np.float32 and (1e-5 < error < 0.02 if rounded else error < 1e-5)
    assert np.mean(np.sign(gradient) == np.sign(exact_gradient)) > 0.9


@pytest.mark.parametrize("count, computed", [(1, 2), (2, 2), (3, 3)])
def test_a_lone_image_is_doubled_where_it_would_stall_and_its_gradient_is_not(count, computed, monkeypatch):
    monkeypatch.setattr(frozen, "onednn_may_stall", lambda: True)
    run = frozen.never_alone(lambda x: {"squares": x**2, "batch": tf.fill(tf.shape(x)[:1], tf.shape(x)[0])})

    @tf.function(input_signature=[tf.TensorSpec((None, 4))], autograph=False)
    def with_gradient(x):
        return (found := run(x)), tf.gradients(found["squares"], x)[0]

    found, gradient = with_gradient(x := tf.random.uniform((count, 4)))
    np.testing.assert_allclose([found["squares"], gradient], [x**2, 2 * x], rtol=1e-6)
    assert found["batch"].numpy().tolist() == [computed] * count
