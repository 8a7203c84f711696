import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_advdetect as kad
from keras_advdetect.backend import frozen
from tests import forms


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.mark.parametrize("name", forms.FORMS)
def test_each_form_gives_a_good_guard_that_exports_and_saves(model, data, name, saved, tmp_path):
    build, convert = forms.FORMS[name]
    form, (images, labels) = build(model), (part[:500] for part in data["fit"])
    # A view of the image is scaled back to the model's input, so a form that changes that input gets every detector.
    detectors = None if name.startswith("uint8,") else "fast"
    guard = kad.fit_detectors(
        form, (convert(images), labels), detectors=detectors, attacks=[kad.attacks.FGSM(0.2)], fpr=0.03, seed=0
    )

    images, labels = convert(data["test"][0][:300]), data["test"][1][:300]
    clean, attacked = guard.inspect(images), guard.inspect(kad.attacks.FGSM(0.2)(guard, images, labels))
    assert np.mean(clean["class_id"] == np.argmax(model(data["test"][0][:300]), 1)) >= (0.99 if ", int8" in name else 1)
    assert clean["is_adversarial"].mean() < 0.1 and np.mean(attacked["class_id"] != labels) > 0.6
    assert attacked["is_adversarial"][attacked["class_id"] != labels].mean() > 0.9

    served = tf.saved_model.load(kad.export(guard, tmp_path)).signatures["serving_default"](images=tf.constant(images))
    np.testing.assert_allclose(served["reconstruction_error"], clean["reconstruction_error"], rtol=1e-3)
    if name in forms.UNSAVABLE:
        with pytest.raises(ValueError, match=forms.UNSAVABLE[name]):
            guard.save(saved / f"{name}.keras")
    else:
        guard.save(saved / f"{name}.keras")
        np.savez(saved / f"{name}.npz", images=images, score=clean["score"])


def test_the_saved_forms_load_in_a_fresh_process(saved):
    if not any(saved.iterdir()):
        pytest.skip("needs the guards of the test above")
    program = """import keras, keras_advdetect, numpy as np, pathlib, sys, tests.forms
keras.config.set_dtype_policy("mixed_bfloat16")
for path in pathlib.Path(sys.argv[1]).glob("*.keras"):
    case = np.load(path.with_suffix(".npz"))
    found = keras.saving.load_model(path).predict(case["images"])
    np.testing.assert_allclose(found["score"], case["score"], atol=0.01)"""
    subprocess.run([sys.executable, "-c", program, saved], cwd=Path(__file__).parents[1], check=True)


def transformer():
    images = keras.Input((32, 32, 3))
    x = layers.Reshape((16, 24))(layers.Conv2D(24, 8, 8)(images))
    for _ in range(4):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 12)(y, y)
        x = x + layers.Dense(24)(layers.Dense(48, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(images, layers.Dense(1000, "softmax")(layers.GlobalAveragePooling1D()(x)))


def application(name):
    return lambda: getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=10)


@pytest.mark.parametrize(
    "build",
    [transformer, *map(application, ("ResNet50", "MobileNetV2", "EfficientNetB0", "ConvNeXtTiny"))],
    ids=["transformer", "ResNet50", "MobileNetV2", "EfficientNetB0", "ConvNeXtTiny"],
)
def test_well_known_networks_get_taps_and_freeze_without_xla(build):
    model, images = build(), np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    network = kad.Classifier(model).network
    assert len(network.output["taps"]) == 4
    function = tf.function(frozen.freeze(network.input, network.output["logits"])).get_concrete_function(images)
    assert "_XlaMustCompile" not in {key for op in function.graph.get_operations() for key in op.node_def.attr}
    np.testing.assert_allclose(tf.nn.softmax(function(images)), model(images), rtol=2e-3)


def test_a_dense_network_with_one_sigmoid_unit_from_an_h5_file(data, tmp_path):
    images, labels = data["fit"][0][:600], data["fit"][1][:600] % 2
    keras.utils.set_random_seed(0)
    model = forms.stack(layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(1, "sigmoid"))
    model.compile("adam", "binary_crossentropy")
    model.fit(data["test"][0], data["test"][1] % 2, epochs=3, verbose=0)
    model.save(tmp_path / "model.h5")
    attack, detectors = kad.attacks.PGD(0.1, seed=0), [kad.detectors.PixelHead(), kad.detectors.GeometricView()]
    guard = kad.fit_detectors(
        kad.guard.load(tmp_path / "model.h5"), (images, labels), detectors=detectors, attacks=[attack], seed=0
    )
    np.testing.assert_allclose(guard.inspect(images)["probabilities"][:, 1:], model(images), atol=1e-5)
    others = data["fit"][0][600:900], data["fit"][1][600:900] % 2
    report = kad.evaluate(guard, others, attacks=[attack], adaptive=False).to_dict()
    assert report["attacks"]["PGD Linf 0.1"]["detection_rate"] > 0.9


def test_a_guard_gives_the_probabilities_of_a_sigmoid_on_each_class(model, data):
    sigmoids, images = forms.stack(forms.body(model), layers.Activation("sigmoid")), data["fit"][0][:200]
    guard = kad.fit_detectors(sigmoids, images, detectors=[kad.detectors.Margin()], attacks=[], fpr=0.1, seed=0)
    np.testing.assert_allclose(guard.inspect(images)["probabilities"], sigmoids(images), atol=1e-5)
    assert guard.classifier.snapshot.activation == "sigmoid"


def test_taps_are_the_stages_unless_named():
    model = kad.models.resnet18((32, 32, 3), 10, width=4)
    assert [tap.shape[1] for tap in kad.Classifier(model).network.output["taps"]] == [16, 8, 4, 2]
    assert [tap.shape[1] for tap in kad.Classifier(model, taps=["res3", "stem"]).network.output["taps"]] == [4, 16]


def test_several_inputs_are_refused():
    inputs = [keras.Input(forms.SHAPE), keras.Input((3,))]
    model = keras.Model(inputs, layers.Dense(3)(layers.Concatenate()([layers.Flatten()(inputs[0]), inputs[1]])))
    with pytest.raises(ValueError, match="2 inputs"):
        kad.Classifier(model)
