import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import keras_advdetect as kad
from benchmarks.papers import darccc
from benchmarks.papers.routing import TiledRouting
from keras_advdetect import models
from keras_advdetect.detectors import Observers, Reconstruction, RobustHead
from keras_advdetect.models.capsules import Routing
from keras_advdetect.models.fourier import FourierConv2D
from tests import forms

DARCCC = [models.capsnet, models.cnn_r, lambda *args: models.cnn_r(*args, masked=False)]


def test_the_three_darccc_models_have_the_papers_size():
    assert {build((28, 28, 1), 10).count_params() for build in DARCCC} == {8_215_568}
    assert len({build((20, 24, 3), 4).count_params() for build in DARCCC}) == 1


def test_routing_equals_the_tiled_form():
    primary = np.random.default_rng(0).normal(size=(3, 40, 8)).astype(np.float32)
    ours, tiled = Routing(5, 16), TiledRouting(5, 16)
    expected = ours(primary)
    tiled.build(primary.shape)
    tiled.set_weights(ours.get_weights())
    np.testing.assert_allclose(tiled(primary), expected, atol=1e-5)


def test_the_fourier_convolution_equals_the_plain_one():
    images = np.random.default_rng(0).normal(size=(24, 20, 18, 3)).astype(np.float32)
    layer = FourierConv2D(4, 9, 2, use_bias=False)
    np.testing.assert_allclose(layer(images), tf.nn.conv2d(images, layer.kernel, 2, "VALID"), atol=1e-4)


@pytest.mark.parametrize("build", DARCCC[:2], ids=["capsnet", "masked_cnn_r"])
def test_a_darccc_model_trains_saves_and_guards_with_its_own_decoder(build, data, tmp_path):
    images, labels = data["test"][0][:900, 5:23, 5:23], data["test"][1][:900]
    keras.utils.set_random_seed(0)
    model = build((18, 18, 1), 10)
    model.compile(optimizer="adam")
    model.fit(images[:640], labels[:640], batch_size=32, verbose=0)
    model.save(tmp_path / "model.keras")
    model, held_out = keras.saving.load_model(tmp_path / "model.keras"), (images[700:], labels[700:])
    guard = kad.fit_detectors(
        model, (images[640:700], labels[640:700]), validation_data=held_out, detectors=[Reconstruction()], fpr=None
    )
    guard.save(tmp_path / "guard.keras")
    out = keras.saving.load_model(tmp_path / "guard.keras").inspect(held_out[0])
    own = np.reshape(model.reconstruct(held_out[0], out["class_id"]) - held_out[0], (200, -1))
    assert np.mean(out["class_id"] == held_out[1]) > 0.5 and out["is_adversarial"].sum() == 10
    np.testing.assert_allclose(out["reconstruction_error"], np.linalg.norm(own, axis=1), rtol=1e-3)
    assert kad.export(guard, tmp_path).endswith("1")


def test_the_darccc_command_runs_on_a_tfds_set_shaped_like_svhn(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=1560)
    colours = np.kron(rng.integers(2, size=(10, 4, 4, 3)), np.ones((1, 8, 8, 1)))
    images = np.uint8(200 * colours[labels] + rng.integers(50, size=(1560, 32, 32, 3)))
    splits = {"train": (images[60:], labels[60:]), "test": (images[:60], labels[:60])}
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    source = f"svhn_cropped={forms.store_in_tfds('like_svhn', splits, tmp_path)}"
    monkeypatch.setattr(sys, "argv", ["", source, "--models", "cnn_r", "--aimed", "1", "--output", str(tmp_path)])
    monkeypatch.setattr(darccc, "STEPS", (2, 4))
    monkeypatch.setitem(darccc.DATA, "svhn_cropped", (darccc.DATA["svhn_cropped"][0], 1))  # one epoch learns colours
    darccc.main()
    results = json.loads((tmp_path / "svhn_cropped/cnn_r-results.json").read_text())
    assert results["accuracy"] > 0.8 and results["n"]["clean"] == 60 and len(results["curves"]) == 5
    assert (tmp_path / "svhn_cropped/pictures.png").exists()


def test_observers_are_the_rest_of_the_classifier_and_vote(model, data, tmp_path):
    attack = kad.attacks.FGSM(0.2)
    guard = kad.fit_detectors(model, data["fit"], detectors=[Observers(epochs=6)], attacks=[attack], fpr=None, seed=0)
    observers = [layer for layer in guard.get_layer("observer_vote").layers if layer.name.startswith("observer_")]
    # Each is the rest of the classifier, 22 weights from ten classes to two, and 2 fixed ones for their difference.
    assert [each.count_params() for each in observers] == [
        sum(layer.count_params() for layer in model.layers[start:]) + 24 for start in (1, 2, 3)
    ]
    clean, labels = (part[:300] for part in data["test"])
    images = np.concatenate([clean, attack(model, clean, labels)])
    taps = guard.classifier.network(images)["taps"]
    votes = sum(np.ravel(observer(tap)) > 0 for observer, tap in zip(observers, taps, strict=True))
    guard.save(tmp_path / "guard.keras")
    flags = keras.saving.load_model(tmp_path / "guard.keras").inspect(images)["is_adversarial"]
    assert np.array_equal(flags, votes >= 2)
    assert flags[:300].mean() < 0.05 and flags[300:].mean() > 0.95


def test_hardening_keeps_more_attackers_out(model, guard, data, tmp_path):
    guard.save(tmp_path / "guard.keras")
    default = keras.saving.load_model(tmp_path / "guard.keras")
    hardened = kad.fit_detectors(model, data["fit"], detectors=[RobustHead(0.1, epochs=30)], fpr=0.08, seed=0)
    for each in (default, hardened):  # at one rate, on the same new images
        each.calibrate(tuple(part[1000:] for part in data["test"]), fpr=0.08)
    images, labels = (part[:100] for part in data["test"])

    def through(target):
        out = target.inspect(kad.attacks.WeightedPGD(0.1)(target, images, labels))
        return np.mean((out["class_id"] != labels) & ~out["is_adversarial"])

    assert through(hardened) < through(default) / 2
