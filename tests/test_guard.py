import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import keras_advdetect as kad
from keras_advdetect import calibration, digits, metrics
from keras_advdetect.detectors import Margin
from keras_advdetect.guard.decision import CERTAIN

QUICK = {"attacks": [kad.attacks.FGSM(0.2)], "verbose": False}


def test_outputs_have_the_promised_types_and_the_classifiers_answer(guard, model, data):
    images, _ = data["test"]
    out, expected = guard.predict(images, verbose=0), model.predict(images, verbose=0)
    assert {key: (value.dtype.name, value.ndim) for key, value in out.items()} == {
        "class_id": ("int64", 1),
        "is_adversarial": ("bool", 1),
        "reconstruction_error": ("float32", 1),
        "score": ("float32", 1),
        "probabilities": ("float32", 2),
    }
    assert np.array_equal(out["class_id"], expected.argmax(1))
    assert np.array_equal(out["is_adversarial"], out["score"] > 0)
    np.testing.assert_allclose(out["probabilities"], expected, atol=1e-5)
    assert 0 < out["is_adversarial"].mean() < 0.025


@pytest.mark.parametrize("count", [1, 700])
def test_an_array_too_large_to_copy_gets_the_same_answers(guard, data, count, monkeypatch):
    images = data["test"][0][:count]
    monkeypatch.setattr(kad.guard.model, "MAX_COPIED_BYTES", 0)
    expected = guard.inspect(images)
    for key, values in guard.predict(np.float64(images), verbose=0).items():
        np.testing.assert_allclose(values, expected[key], atol=1e-4)


def test_the_error_is_the_distance_to_the_reconstruction_and_tells_attacks_apart(guard, data):
    images, labels = (part[:200] for part in data["test"])
    clean, attacked = guard.inspect(images), guard.inspect(kad.attacks.PGD(0.2, seed=0)(guard, images, labels))
    distance = np.linalg.norm(np.reshape(guard.reconstruct(images, clean["class_id"]) - images, (200, -1)), axis=1)
    np.testing.assert_allclose(clean["reconstruction_error"], distance, rtol=1e-4)
    assert metrics.auroc(clean["reconstruction_error"], attacked["reconstruction_error"]) > 0.85


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, 2.0, -0.5])
def test_an_image_that_cannot_be_judged_is_flagged_alone(guard, data, value):
    images = data["test"][0][:4].copy()
    before = guard.inspect(images)
    images[1, 3, 3] = value
    after = guard.inspect(images)
    assert after["is_adversarial"][1] and np.isfinite(after["reconstruction_error"]).all()
    np.testing.assert_allclose(after["score"][[0, 2, 3]], before["score"][[0, 2, 3]], atol=1e-5)


def test_images_on_a_smaller_scale_than_the_guards_are_flagged(model, data):
    wide = keras.Sequential([keras.Input((28, 28, 1)), layers.Rescaling(1 / 255), model])
    images, labels = (part[:300] for part in data["fit"])
    guard = kad.fit_detectors(wide, (255 * images, labels), detectors=[Margin()], fpr=0.05, verbose=False)
    images = data["test"][0][:100]
    for wrong in (images, 2 * images - 1, (images - 0.13) / 0.31):
        assert guard.inspect(wrong)["is_adversarial"].all()
    assert np.all(guard.inspect(np.concatenate([20 * images, 0 * images]))["score"] < CERTAIN)  # dark, and black


def test_predict_takes_no_images_and_grey_ones_in_either_form(guard, data):
    images = data["test"][0][:5]
    with_axis, without, empty = (guard.predict(each, verbose=0) for each in (images, images[..., 0], images[:0]))
    for key, values in with_axis.items():
        assert np.array_equal(without[key], values)
        assert (empty[key].shape, empty[key].dtype) == ((0, *values.shape[1:]), values.dtype)
    with pytest.raises(ValueError, match="shape"):
        guard.predict(images[:, :20], verbose=0)


def test_the_summary_fits_one_screen_and_the_file_names_no_private_module(guard, tmp_path):
    lines = []
    guard.summary(print_fn=lines.append)
    assert len(lines) <= 24 and max(map(len, lines)) <= 120
    assert {"classifier", "decoder", "fusion", *guard.card.detectors} <= {line.split()[0] for line in lines}
    guard.save(tmp_path / "guard.keras")
    config = zipfile.ZipFile(tmp_path / "guard.keras").read("config.json").decode()
    modules = set(re.findall(r'"module": "([^"]+)"', config))
    assert "keras.layers" in modules
    assert all(re.fullmatch(r"keras(\.(layers|initializers))?|keras_advdetect\..*", module) for module in modules)


def test_a_saved_guard_loads_in_a_fresh_process(guard, data, tmp_path):
    guard.save(tmp_path / "guard.keras")
    np.save(tmp_path / "images.npy", data["test"][0][:20])
    program = """import keras, keras_advdetect, numpy as np
np.savez("out.npz", **keras.saving.load_model("guard.keras").predict(np.load("images.npy")))"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = guard.inspect(data["test"][0][:20])
    for key, values in np.load(tmp_path / "out.npz").items():
        np.testing.assert_allclose(values, expected[key], atol=1e-4)


@pytest.mark.parametrize("version", range(1, kad.guard.FORMAT_VERSION + 1))
def test_a_guard_of_each_released_format_gives_the_answers_that_it_gave_then(version):
    path = Path(__file__).parent / "saved" / f"format-{version}.keras"
    then = dict(np.load(path.with_suffix(".npz")))
    now = keras.saving.load_model(path).inspect(then.pop("images"))
    for key, values in then.items():
        np.testing.assert_allclose(now[key], values, rtol=1e-3, atol=1e-3)


def test_a_newer_format_is_refused(guard, tmp_path):
    guard.save(tmp_path / "old.keras")
    with zipfile.ZipFile(tmp_path / "old.keras") as old, zipfile.ZipFile(tmp_path / "new.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["format_version"] += 1
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(ValueError, match="newer release"):
        keras.saving.load_model(tmp_path / "new.keras")


def test_calibrating_moves_the_threshold_and_skips_images_that_were_fitted_on(guard, data, tmp_path):
    guard.save(tmp_path / "guard.keras")
    copy = keras.saving.load_model(tmp_path / "guard.keras")
    assert copy.card == guard.card
    copy.calibrate(data["test"], fpr=0.1)
    assert copy.predict(data["test"][0], verbose=0)["is_adversarial"].mean() == pytest.approx(0.1, abs=0.002)
    assert copy.calibrate(data["fit"], fpr=0.1).card.calibration_images == pytest.approx(
        1500 - len(guard.card.fitted_on), abs=5
    )
    with pytest.raises(ValueError, match="at least 9999"):
        copy.calibrate(data["test"], fpr=0.0001)


def test_fitting_repeats_with_a_seed_and_leaves_the_model_alone(model, data):
    images, labels = (part[:160] for part in data["fit"])
    before = model.get_weights(), model.get_config(), model.optimizer
    first, second = (
        kad.fit_detectors(
            model,
            (images, labels),
            seed=3,
            detectors=[kad.detectors.PixelHead(), kad.detectors.GeometricView()],
            **QUICK,
        )
        for _ in range(2)
    )
    np.testing.assert_allclose(first.inspect(images)["score"], second.inspect(images)["score"], atol=1e-3)
    assert all(map(np.array_equal, before[0], model.get_weights()))
    assert (model.get_config(), model.optimizer) == before[1:]
    assert not {id(weight) for weight in model.weights} & {id(weight) for weight in first.weights}


def test_false_alarms_hold_when_the_classifier_has_memorised_the_images(data):
    images, labels = (part[:1200] for part in digits.load())
    memorising = digits.train_classifier(images, labels, epochs=20)
    detectors = [kad.detectors.GeometricView(), kad.detectors.LightObservers(), Margin()]
    guard = kad.fit_detectors(memorising, (images, labels), detectors=detectors, fpr=0.02, seed=0, **QUICK)
    assert guard.card.memorised
    assert guard.inspect(data["test"][0])["is_adversarial"].mean() <= 0.04


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"ds": (x[:0], y[:0])}, "empty"),
        (lambda x, y: {"ds": (x[:100], y[:100])}, "at least 149"),
        (lambda x, y: {"ds": (np.repeat(x[:1], 500, 0), y[:500] * 0 + y[0])}, "distinct"),
        (lambda x, y: {"fpr": 0.0001}, "at least 10049"),
        (lambda x, y: {"fpr": 5}, "between 0 and 1"),
        (lambda x, y: {"fpr": None}, "rule of its own"),
        (lambda x, y: {"validation_data": (x, y)}, "99 others"),
        (lambda x, y: {"ds": (x[:, :20], y)}, r"shape \(28, 28, 1\)"),
        (lambda x, y: {"ds": (x * np.nan, y)}, "NaN"),
        (lambda x, y: {"ds": (x, y + 5)}, "classes 0 to 9"),
        (lambda x, y: {"ds": (x, (y + 1) % 10)}, "label order"),
        (lambda x, y: {"ds": (x / 255, y)}, "cause is the pixel range"),
        (lambda x, y: {"ds": (x, np.ones((len(y), 10)))}, "multi-label"),
        (lambda x, y: {"bounds": (0, 0.5)}, "outside the bounds"),
        (lambda x, y: {"taps": ["nowhere"]}, "No layer named"),
        (lambda x, y: {"detectors": "best"}, "must be one of"),
        (lambda x, y: {"model": keras.Sequential([keras.Input((28, 28, 1)), layers.Conv2D(1, 3)])}, "not a classifier"),
    ],
)
def test_bad_input_is_named_before_any_attack(model, data, change, message, capsys):
    with pytest.raises(ValueError, match=message):
        kad.fit_detectors(**{"model": model, "ds": data["fit"], **change(*data["fit"])})
    assert "Attacking" not in capsys.readouterr().err


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 3000), st.sampled_from([0.5, 0.1, 0.05, 0.01, 0.001]))
def test_the_threshold_is_the_lowest_that_holds_the_rate(count, fpr):
    if count < calibration.images_needed(fpr):
        with pytest.raises(ValueError, match="Too few"):
            calibration.threshold(np.arange(count), fpr)
        return
    # A new score is as likely to fall into any of the count + 1 gaps.
    gaps_above = count - calibration.threshold(np.arange(count), fpr)
    assert gaps_above / (count + 1) <= fpr + 1e-12 < (gaps_above + 1) / (count + 1)


def test_compiled_answers_follow_the_threshold_and_the_weights(guard, data, tmp_path):
    guard.save(tmp_path / "guard.keras")
    copy, images = kad.guard.load(tmp_path / "guard.keras"), data["test"][0][:20]

    def flagged():
        return [out["is_adversarial"].mean() for out in (copy.predict(images, verbose=0), copy.inspect(images))]

    assert max(flagged()) < 0.2
    for restore in (lambda: copy.set_weights(guard.get_weights()), lambda: copy.load_weights(tmp_path / "guard.keras")):
        copy.set_threshold(-1)
        assert flagged() == [1, 1]
        restore()
        assert max(flagged()) < 0.2
