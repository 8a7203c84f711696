import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from PIL import Image

import keras_advdetect as kad
from keras_advdetect import attacks as a
from keras_advdetect import detectors as d
from keras_advdetect.components.fusion import Member, ScoreFusion
from keras_advdetect.components.views import Shift
from keras_advdetect.data import corruptions
from keras_advdetect.data.input_spec import to_8_bits


@pytest.fixture(scope="module")
def batch(guard, data):
    images, labels = (part[:120] for part in data["test"])
    right = guard.inspect(images)["class_id"] == labels
    return images[right][:100], labels[right][:100]


@pytest.mark.parametrize(
    "attack",
    [a.MIM(0.2), a.AutoPGD(0.15, 10), a.Square(0.25, 100), a.Reflection(0.6)],
    ids=lambda value: type(value).__name__,
)
def test_attacks_that_fitting_did_not_use_are_caught(guard, batch, attack):
    assert type(attack).__name__ not in guard.card.attacks
    images, labels = batch
    out = guard.inspect(dataclasses.replace(attack, seed=0)(guard, images, labels))
    fooled, flagged = out["class_id"] != labels, out["is_adversarial"]
    assert fooled.sum() > 30
    # The reflection is of a kind that fitting never sees, and on grey images such edits are the hardest to flag.
    assert flagged[fooled].mean() > (0.45 if isinstance(attack, a.Reflection) else 0.95)


def test_the_likely_class_is_the_true_one_for_attacks_and_the_answer_for_the_rest(guard, batch):
    images, labels = batch
    clean, attacked = guard.inspect(images), guard.inspect(a.MIM(0.2)(guard, images, labels))
    fooled = attacked["class_id"] != labels
    second_choice = np.argsort(attacked["logits"])[:, -2] == labels
    assert np.mean((attacked["likely_class"] == labels)[fooled]) > max(0.7, second_choice[fooled].mean())
    assert np.array_equal(clean["likely_class"] == clean["class_id"], ~clean["is_adversarial"])


@pytest.mark.parametrize("name", ["noise", "sharpen", "posterize", "jpeg", "gamma"])
def test_corruptions_are_seldom_taken_for_attacks(guard, data, name):
    changed = corruptions.apply(corruptions.CORRUPTIONS[name], data["test"][0][:300], np.random.default_rng(0))
    assert guard.inspect(to_8_bits(changed))["is_adversarial"].mean() < 0.1


@settings(deadline=None, derandomize=True, max_examples=10)
@given(st.integers(1, 9), st.integers(1, 12), st.integers(1, 12), st.integers(1, 4))
def test_corruptions_keep_the_shape_and_the_range(count, height, width, channels):
    rng = np.random.default_rng(0)
    images = rng.random((count, height, width, channels), np.float32)
    for corruption in (*corruptions.CORRUPTIONS.values(), corruptions.aliasing, corruptions.grain):
        changed = corruptions.apply(corruption, images, rng)
        assert changed.shape == images.shape and 0 <= changed.min() <= changed.max() <= 1


def coloured_scenes(digits, rng):
    """Each digit in a colour of its own on a smooth background, at 70x74 pixels."""
    ink = tf.image.resize(digits, (70, 74)).numpy()
    background = tf.image.resize(0.4 * rng.random((len(digits), 5, 5, 3)), (70, 74), "bicubic").numpy()
    return to_8_bits(np.float32(background * (1 - ink) + ink * rng.uniform(0.8, 1, (len(digits), 1, 1, 3))).clip(0, 1))


def test_large_colour_images_are_guarded_through_their_files(model, data, tmp_path):
    grey = layers.Conv2D(1, 1, activation="relu", kernel_initializer=keras.initializers.Constant(0.55 / 255))
    colour = keras.Sequential([keras.Input((66, 67, 3)), layers.Resizing(28, 28, antialias=True), grey, model])
    grey.bias.assign([-0.5])
    rng, (images, labels) = np.random.default_rng(0), (part[:120] for part in data["fit"])
    files = [str(tmp_path / f"{index}.png") for index in range(len(images))]
    for file, scene in zip(files, coloured_scenes(images, rng), strict=True):
        Image.fromarray(np.uint8(255 * scene + 0.5)).save(file)
    guard = kad.fit_detectors(colour, (files, labels), bounds=(0, 255), fpr=0.05, seed=0, verbose=False)
    assert {"ThroughResize", "JpegPGD", "LuminancePGD"} <= set(guard.card.attacks)

    def judged(pictures):
        return guard.inspect(255 * to_8_bits(guard.card.pixels.preprocessing.apply(pictures, (66, 67))))

    scenes, labels = coloured_scenes(data["test"][0][:60], rng), data["test"][1][:60]
    clean = judged(scenes)
    attacked = judged(a.ThroughResize(a.JpegPGD(0.12, quality=85))(guard, scenes, labels))
    fooled = (clean["class_id"] == labels) & (attacked["class_id"] != labels)
    assert clean["is_adversarial"].mean() < 0.25 and fooled.sum() > 15
    assert attacked["is_adversarial"][fooled].mean() > 0.8


@dataclasses.dataclass(frozen=True)
class Shifted(d.View):
    name = "shifted"

    def fit(self, training):
        return lambda images, _: Shift(2, 0)(images)


class Drift(d.Detector):
    """Names a view of its own, adds an output, and has no features."""

    views = (Shifted(),)

    def fit(self, training, features):
        self.training = training

        def score(seen):
            moved = seen.views[Shifted()].logits
            return {"score": ops.max(ops.abs(moved - seen.logits), 1), "shifted_class": ops.argmax(moved, 1)}

        return score


def test_a_detector_names_its_views_adds_an_output_and_knows_which_attacks_worked(model, data, tmp_path):
    first, ds = Drift(), tuple(part[:300] for part in data["fit"])
    guard = kad.fit_detectors(model, ds, detectors=[first, Drift()], attacks=[a.FGSM(0.08)], fpr=0.05, verbose=False)
    training = first.training
    wrong = guard.classifier.predict(training.images(slice(None))).argmax(1) != training.labels[training.sources]
    # Fitting may run the classifier in bfloat16, which decides a near tie the other way.
    assert np.mean(training.fooled == training.attacked & wrong & ~wrong[training.sources]) > 0.99
    assert 0 < training.fooled.sum() < 0.9 * training.attacked.sum()

    guard.save(tmp_path / "guard.keras")
    guard, images = keras.saving.load_model(tmp_path / "guard.keras"), data["test"][0][:50]
    assert guard.card.detectors == ("drift", "drift_2")
    assert guard.get_layer("split_views").count == 2  # the two detectors share their view
    moved = np.pad(images, [(0, 0), (2, 0), (0, 0), (0, 0)], "symmetric")[:, :28]
    assert np.array_equal(guard.inspect(images)["shifted_class"], np.argmax(model(moved), 1))


def test_the_default_guard_runs_three_views_and_does_not_mirror_digits(guard):
    assert guard.get_layer("split_views").count == 3
    assert not any(getattr(layer, "mirror", False) for layer in guard.get_layer("geometric_view").layers)


def test_an_explanation_points_at_a_patch(guard, batch, tmp_path):
    images, labels = (part[:30] for part in batch)
    attacked = a.Patch(0.06, seed=0)(guard, images, labels)
    out = guard.inspect(attacked)
    rows = np.flatnonzero(out["is_adversarial"] & (out["class_id"] != labels))
    explanations = [guard.explain(attacked[row]) for row in rows]
    hottest = [np.unravel_index(each.heatmap.argmax(), (28, 28)) for each in explanations]
    patched = [np.argwhere(attacked[row, ..., 0] != images[row, ..., 0]) for row in rows]
    near = [np.abs(places - place).max(1).min() <= 1 for place, places in zip(hottest, patched, strict=True)]
    assert len(rows) > 5 and np.mean(near) > 0.7

    why = explanations[0]
    assert why.likely_class == out["likely_class"][rows[0]] and f"most likely class {why.likely_class}" in str(why)
    assert sum(why.detector_scores.values()) - why.threshold == pytest.approx(out["score"][rows[0]], abs=1e-3)
    dataclasses.replace(why, class_names=("<b>$^$",) * 10).save(tmp_path / "why.png")
    assert Image.open(tmp_path / "why.png").width == 1000
    assert "<b>" not in dataclasses.replace(why, class_names=("<b>",) * 10)._repr_html_()


def test_an_explanation_takes_one_image_in_any_form(guard, batch, tmp_path):
    image = batch[0][0]
    Image.fromarray(np.uint8(255 * image[..., 0] + 0.5)).save(path := tmp_path / "digit.png")
    forms = image, image[None], image[..., 0], image[None, ..., 0], path, path.read_bytes()
    assert np.ptp([guard.explain(form).score for form in forms]) < 1e-3
    assert "cannot judge" in str(guard.explain(image * np.nan))
    with pytest.raises(ValueError, match="one image"):
        guard.explain(batch[0][:2])


@settings(deadline=None, derandomize=True, max_examples=25)
@given(st.lists(st.floats(-1e4, 50), min_size=2, max_size=2))
def test_no_detector_can_vouch_for_an_image(others):
    rng, fusion = np.random.default_rng(0), ScoreFusion()
    fusion.fit(rng.normal(size=(500, 3)), rng.normal(3, size=(50, 3)), [Member()] * 3)
    parts = np.asarray(fusion(tf.constant([[20.0, *others]])))[0]
    assert parts.min() >= 0 and parts[0] > 1


@pytest.mark.parametrize(("strength", "useful"), [(0.5, False), (6, True)])
def test_a_standalone_detector_gets_weight_only_where_it_costs_no_detection(strength, useful):
    rng, fusion = np.random.default_rng(0), ScoreFusion()
    harmless, attacked = rng.normal(size=(2000, 2)), rng.normal([3, strength], size=(1000, 2))
    fusion.fit(harmless, attacked, [Member(), Member(stands_alone=True)])
    clean, found = (np.sum(fusion(np.float32(scores)), 1) for scores in (harmless, attacked))
    assert (
        np.mean(found > np.quantile(clean, 0.99)) >= np.mean(attacked[:, 0] > np.quantile(harmless[:, 0], 0.99)) - 0.005
    )
    assert (np.sum(fusion(np.float32([[-5, 6]]))) > np.quantile(clean, 0.99)) == useful
