"""The snapshot gives the model's own answers and a useful gradient, and leaves the model alone."""

import gc
import json
import re
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_advdetect as kad
from keras_advdetect.classifier.copying import unloadable
from tests import forms
from tests.forms import SHAPE, body, built, functional, stack, to_bytes

registered = keras.saving.register_keras_serializable("tests")


@pytest.fixture(scope="module")
def batch(data):
    return tuple(part[:32] for part in data["test"])


def accuracy(model, images, labels):
    return np.mean(np.argmax(model(images), 1) == labels)


def reloaded(classifier, folder):
    """The snapshot's network through a file, in safe mode."""
    assert not unloadable(classifier.network)
    classifier.network.save(folder / "network.keras")
    return keras.saving.load_model(folder / "network.keras")


@registered
def jpeg(images):
    compressed = tf.map_fn(lambda image: tf.image.adjust_jpeg_quality(image, 50), images)
    return tf.ensure_shape(compressed, images.shape)


@registered
def bright_pixels_in_each_row(images):
    return tf.math.count_nonzero(images > 0.5, (2, 3), dtype=tf.float32)


@registered
class RoundsAndClassifies(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(10)

    def build(self, shape):
        self.dense.build((None, 784))

    def call(self, images):
        return self.dense(tf.reshape(tf.round(images * 15) / 15, (-1, 784)))


BLOCKERS = {
    "rounding": lambda x: ops.round(x * 255) / 255,
    "a cast to uint8": lambda x: layers.Rescaling(1 / 255)(ops.cast(x * 255, "uint8")),
    "a cast to uint8 in a Lambda": lambda x: layers.Rescaling(1 / 255)(layers.Lambda(to_bytes)(x)),
    "a threshold": lambda x: ops.cast(x > 0.15, "float32"),
    "JPEG": lambda x: layers.Lambda(jpeg, output_shape=SHAPE)(x),
    "area resizing": lambda x: layers.Resizing(28, 28, "area")(layers.UpSampling2D()(x)),
}


@pytest.mark.parametrize("name", BLOCKERS)
def test_gradients_pass_straight_through_a_step_that_has_none(model, batch, name, tmp_path):
    logits = body(model)
    blocked = functional(lambda x: logits(BLOCKERS[name](x)))
    classifier = kad.Classifier(blocked)
    np.testing.assert_allclose(classifier.predict(batch[0]), blocked(batch[0]), atol=1e-4)
    assert (
        accuracy(blocked, *batch) > 0.8 > 0.3 > accuracy(blocked, kad.attacks.FGSM(0.2)(classifier, *batch), batch[1])
    )

    images, network = tf.constant(batch[0]), reloaded(classifier, tmp_path)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(images)
        scores = network(images)["logits"][:, 0], logits(images)[:, 0]
    ours, smooth = (np.linalg.norm(tape.gradient(score, images)) for score in scores)
    assert 0.5 < ours / smooth < 2  # DeepFool and Carlini-Wagner need the gradient's size too


def test_gradients_pass_through_rounding_inside_a_layer(batch, tmp_path):
    blocked = stack(RoundsAndClassifies())
    network, images = reloaded(kad.Classifier(blocked), tmp_path), tf.constant(batch[0])
    with tf.GradientTape() as tape:
        tape.watch(images)
        logits = network(images)["logits"]
        first = logits[:, 0]
    np.testing.assert_allclose(logits, blocked(images), atol=1e-5)
    np.testing.assert_allclose(np.ravel(tape.gradient(first, images)[0]), blocked.weights[0][:, 0], atol=1e-5)
    labels = np.argmax(logits, 1)
    assert accuracy(blocked, kad.attacks.FGSM(0.2)(blocked, batch[0]), labels) < 0.3


def test_a_mask_or_the_models_own_straight_through_step_keeps_its_gradient(model, batch):
    def front(x):
        x = x + ops.stop_gradient(ops.round(x * 15) / 15 - x)
        return x * ops.cast(x > 0.5, "float32")

    logits, images = body(model), tf.constant(batch[0])
    masked = functional(lambda x: logits(front(x)))
    network = kad.Classifier(masked).network
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(images)
        scores = network(images)["logits"], masked(images)
    np.testing.assert_allclose(*(tape.gradient(score, images) for score in scores), atol=1e-4)


def test_without_a_gradient_only_gradient_attacks_are_refused(batch, tmp_path):
    blocked = stack(layers.Lambda(bright_pixels_in_each_row), layers.Dense(10))
    for attack in (kad.attacks.FGSM(0.2), kad.attacks.DeepFool()):
        with pytest.raises(ValueError, match="no gradient"):
            attack(blocked, batch[0])
    assert "NoGradient" in [type(layer).__name__ for layer in reloaded(kad.Classifier(blocked), tmp_path).layers]
    # With each class centred on these images, no single class wins whatever the pixels are.
    blocked.layers[-1].bias.assign(-np.mean(blocked(batch[0]), 0))
    attacked = kad.attacks.Square(0.6, 30, seed=0)(blocked, batch[0])
    assert accuracy(blocked, attacked, np.argmax(blocked(batch[0]), 1)) < 0.7


class ForcesTraining(keras.Model):
    def __init__(self, raw=False, **kwargs):
        super().__init__(**kwargs)
        self.raw, self.norm, self.drop = raw, layers.BatchNormalization(), layers.Dropout(0.5)
        self.head = keras.Sequential([layers.Flatten(), layers.Dense(10)])

    def call(self, x):
        return self.head(self.drop(self.norm(tf.identity(x) if self.raw else x, training=True), training=True))


@pytest.mark.parametrize(
    "build",
    [lambda: functional(ForcesTraining().call), lambda: built(ForcesTraining())],
    ids=["functional", "subclassed"],
)
def test_layers_forced_into_training_mode_are_left_alone_and_copied_in_inference_mode(batch, build):
    model = build()
    before = [variable.numpy() for variable in model.variables]
    classifier = kad.Classifier(model)
    kad.attacks.FGSM(0.1)(model, *batch)
    np.testing.assert_allclose(classifier.predict(batch[0])[:2], classifier.predict(batch[0][:2]), atol=1e-4)
    assert all(map(np.array_equal, before, model.variables))


def test_training_mode_that_cannot_be_reached_is_refused_and_the_model_left_alone():
    model = built(ForcesTraining(raw=True))
    before = [variable.numpy() for variable in model.variables]
    with pytest.raises(ValueError, match="training mode"):
        kad.Classifier(model)
    assert all(map(np.array_equal, before, model.variables))


def test_an_adapted_normalization_is_copied_and_followed(model, batch):
    norm = layers.Normalization()
    normalized = stack(norm, body(model))
    for scale in (1, 3):
        norm.adapt(scale * batch[0])
        np.testing.assert_allclose(kad.Classifier(normalized).predict(batch[0]), normalized(batch[0]), atol=1e-4)
        followed = kad.attacks.victim.Target.of(normalized).classifier
        np.testing.assert_allclose(followed.predict(batch[0]), normalized(batch[0]), atol=1e-4)


def test_a_layer_whose_config_loses_an_argument_is_run_as_it_is(model, batch):
    class Forgetful(keras.Layer):
        def __init__(self, scale=1.0, **kwargs):
            super().__init__(**kwargs)
            self.scale = scale

        def call(self, x):
            return x * self.scale

        def get_config(self):
            return {}

    forgetful = stack(Forgetful(0.1), body(model))
    classifier = kad.Classifier(forgetful)
    np.testing.assert_allclose(classifier.predict(batch[0]), forgetful(batch[0]), atol=1e-4)
    assert "Forgetful needs a `get_config` that rebuilds it" in unloadable(classifier.network)


def test_a_model_that_depends_on_its_integer_type_is_given_it(model, batch):
    convert = layers.Lambda(lambda x: tf.image.convert_image_dtype(x, tf.float32))
    wide, pictures = stack(convert, body(model), dtype="uint8"), forms.pictures(batch[0])
    np.testing.assert_allclose(kad.Classifier(wide).predict(pictures), wide(pictures), atol=1e-4)
    assert accuracy(wide, kad.attacks.FGSM(0.2)(wide, pictures, batch[1]), batch[1]) < 0.3


class Task(keras.Model):
    """As KerasHub's classifiers: `predict` runs the preprocessor, and a call does not."""

    def predict(self, images):
        return self(self.preprocessor(images))


def test_a_preprocessor_that_only_predict_runs_is_copied(model, batch):
    images, large = keras.Input(SHAPE), 255 * np.kron(batch[0], np.ones((2, 2, 1), np.float32))
    task = Task(images, body(model)(images))
    task.preprocessor = keras.Sequential([layers.Resizing(28, 28), layers.Rescaling(1 / 255)])
    classifier = kad.Classifier(task)
    assert (classifier.input_shape, classifier.native_size) == ((None, None, 1), (28, 28))
    np.testing.assert_allclose(classifier.predict(large), task.predict(large), atol=1e-4)

    rescale = layers.Rescaling(1 / 255)
    inside = Task(images, model(rescale(images)))
    inside.preprocessor = rescale  # the call runs it, so it must not run twice
    assert np.mean(kad.Classifier(inside).predict(255 * batch[0]).argmax(1) == batch[1]) > 0.8


@pytest.mark.parametrize(
    "mix", [lambda a, b: layers.Average()([a, b]), lambda a, b: 0.4 * a + 0.6 * b], ids=["Average", "weighted"]
)
def test_an_average_of_saturated_softmaxes_has_taps_and_is_attacked(model, batch, mix, tmp_path):
    first, second = (body(model) for _ in range(2))
    second.name = "second"
    shift = layers.Cropping2D(((1, 0), (2, 0))), layers.ZeroPadding2D(((0, 1), (0, 2)))
    members = [stack(*parts, layers.Rescaling(200.0), layers.Softmax()) for parts in ([first], [*shift, second])]
    ensemble = functional(lambda x: mix(*(member(x) for member in members)))
    classifier = kad.Classifier(ensemble)
    assert [tap.shape[1] for tap in classifier.network.output["taps"]] == [7, 7, 768, 768]
    logits = reloaded(classifier, tmp_path)(batch[0])["logits"]
    np.testing.assert_allclose(ops.softmax(logits), ensemble(batch[0]), atol=1e-3)
    attacked = kad.attacks.BIM(0.25)(classifier, *batch)
    assert np.mean(np.asarray(ensemble(attacked))[np.arange(32), batch[1]] < 0.1) > 0.9  # both members are fooled


@pytest.mark.parametrize(
    "build",
    [
        lambda logits: stack(logits, layers.Activation("sigmoid")),
        lambda logits: stack(logits, layers.Lambda(tf.sigmoid)),
        lambda logits: functional(lambda x: (ops.sigmoid(logits(x)) + ops.sigmoid(logits(x / 2))) / 2),
    ],
    ids=["layer", "hidden", "average"],
)
def test_a_sigmoid_on_each_class_is_recognised(model, batch, build):
    sigmoids = build(body(model))
    classifier = kad.Classifier(sigmoids)
    assert (classifier.snapshot.activation, kad.Classifier(model).snapshot.activation) == ("sigmoid", "softmax")
    np.testing.assert_allclose(ops.sigmoid(classifier.predict(batch[0])), sigmoids(batch[0]), atol=1e-5)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantised_model_stays_quantised_and_saves(model, batch, mode, tmp_path):
    small = body(model)
    small.layers[-1].quantize(mode)
    classifier = kad.Classifier(small)
    np.testing.assert_allclose(reloaded(classifier, tmp_path)(batch[0])["logits"], small(batch[0]), atol=1e-4)
    assert accuracy(small, kad.attacks.FGSM(0.2)(classifier, *batch), batch[1]) < 0.3


def test_a_keras_2_model_is_named():
    legacy = type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential"})()
    for use in (kad.Classifier, lambda model: kad.attacks.FGSM()(model, np.zeros((1, *SHAPE)))):
        with pytest.raises(TypeError, match="Keras 2 model"):
            use(legacy)


@pytest.mark.parametrize(
    "build",
    [
        lambda: stack(layers.Flatten(), layers.Dense(1, "sigmoid")),
        lambda: kad.models.cnn_r((8, 8, 1), 3),
        lambda: kad.models.capsnet((8, 8, 1), 3),
    ],
    ids=["one sigmoid unit", "cnn_r", "capsnet"],
)
def test_a_snapshot_adds_no_private_name_of_keras(build):
    classifier = kad.Classifier(build())
    parts = [keras.saving.serialize_keras_object(part) for part in (classifier.network, classifier.decoder) if part]
    assert not re.findall(r"keras\.src[\w.]*", json.dumps(parts))


@pytest.mark.parametrize("build", [body, lambda model: built(forms.RawTensorFlow(body(model)))], ids=["flat", "whole"])
def test_an_attacked_model_is_freed_with_its_copy_and_its_graphs(model, batch, build):
    def graphs():
        gc.collect()
        gc.collect()  # TensorFlow dismantles a graph in a finaliser, and only then is it garbage
        return sum(isinstance(each, tf.Graph) for each in gc.get_objects())

    before, short_lived = graphs(), build(model)
    kad.attacks.BIM(0.1, 2)(short_lived, *batch)
    alive = [weakref.ref(each) for each in (short_lived, kad.attacks.victim.Target.of(short_lived).classifier.network)]
    del short_lived
    assert graphs() <= before
    assert [each() for each in alive] == [None, None]
