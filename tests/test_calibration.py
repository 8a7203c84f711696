"""The false-alarm promise: near copies count once, and attacked calibration images do not move the threshold."""

import dataclasses
import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_advdetect as kad
from keras_advdetect import calibration, digits
from keras_advdetect.backend.datasets import epoch_length
from keras_advdetect.data import duplicates, fingerprints, open_source
from keras_advdetect.fitting.split import fitting_count, rows_to_fit, split


def video(images, labels, frames, shake=1):
    """Each image as a scene, with sensor noise, flicker and a camera that shakes by so many pixels."""
    rng = np.random.default_rng(0)
    shaken = [np.roll(image, rng.integers(-shake, shake + 1, 2), (0, 1)) for image in np.repeat(images, frames, 0)]
    lit = np.stack(shaken) * rng.uniform(0.85, 1, (len(shaken), 1, 1, 1))
    return np.float32(np.clip(lit + rng.normal(0, 3 / 255, lit.shape), 0, 1)), np.repeat(labels, frames)


def as_jpeg(images):
    def saved(image):
        Image.fromarray(np.uint8(255 * image[..., 0])).save(file := io.BytesIO(), "JPEG", quality=80)
        return np.asarray(Image.open(file))

    return np.stack([saved(image) for image in images])


@pytest.fixture(scope="module")
def classifier(model):
    return kad.Classifier(model)


@pytest.fixture
def spare(guard):
    """The guard, with its threshold and card put back afterwards."""
    card, threshold = guard.card, guard.threshold
    yield guard
    if guard.card is not card:
        guard.set_threshold(threshold)
        guard.card = card


@pytest.fixture(scope="module")
def attacked(guard, data):
    return kad.attacks.FGSM(0.25)(guard, *(part[-400:] for part in data["test"]))


def test_distinct_digits_are_not_merged():
    rows, _ = duplicates.new_rows(digits.load()[0])
    assert len(rows) >= 0.995 * 6000


@pytest.mark.parametrize(
    "change",
    [
        lambda x: np.float32(np.round(255 * x)) * np.float32(1 / 255),
        lambda x: np.uint8(np.round(255 * x))[..., 0],
        lambda x: np.repeat(2 * x - 1, 3, 3),
        lambda x: x[:, :, ::-1],
        lambda x: np.roll(x, (1, -1), (1, 2)),
        lambda x: np.clip(x + np.random.default_rng(0).normal(0, 4 / 255, x.shape), 0, 1),
        as_jpeg,
    ],
    ids=["rounding", "bytes", "colour in another range", "mirror", "shift", "noise", "JPEG"],
)
def test_a_changed_copy_of_a_known_image_is_left_out(data, change):
    images = data["test"][0][:600]
    fitted, calibrated = (duplicates.perceptual_hashes(part).tolist() for part in (images[:200], images[200:400]))
    rows, left_out = duplicates.new_rows(change(images), fitted, calibrated)
    assert np.sum(rows < 400) <= 8 and np.sum(rows >= 400) >= 198
    assert left_out[:2] == pytest.approx((200, 200), abs=5)


@settings(deadline=None, derandomize=True, max_examples=20)
@given(st.lists(st.integers(0, 29), max_size=80), st.integers(0, 30))
def test_exact_copies_count_once_and_exact_hashes_of_format_1_still_match(picks, known):
    images = np.random.default_rng(0).random((30, 12, 10, 3), np.float32)
    rows, left_out = duplicates.new_rows(images[picks], fingerprints(images[:known]).tolist())
    assert [picks[row] for row in rows] == [pick for pick in dict.fromkeys(picks) if pick >= known]
    assert left_out.fitting == sum(pick < known for pick in picks) and sum(left_out) + len(rows) == len(picks)


def test_images_that_all_look_alike_are_still_told_apart(data):
    parts = data["test"][0][0] + 0.1 * data["test"][0][1:400]  # one product, with a faint mark that differs
    assert len(duplicates.new_rows(parts)[0]) > 390


def test_the_work_grows_with_the_images_and_not_with_their_pairs(monkeypatch):
    pairs, measure = [], duplicates._squared_distances
    monkeypatch.setattr(duplicates, "_squared_distances", lambda a, b: pairs.append(len(a) * len(b)) or measure(a, b))
    monkeypatch.setattr(duplicates, "LEAF_SIZE", 100)
    scenes = np.random.default_rng(0).integers(20, 100, (3200, 128))
    frames = np.tile(scenes, (2, 1)) + np.random.default_rng(1).integers(0, 2, (6400, 128))
    assert np.array_equal(duplicates.first_copies(frames), np.arange(6400) % 3200)
    assert sum(pairs) <= 6400 * (duplicates.LANDMARKS + 2 * duplicates.TREES * 100)


def test_copies_that_differ_strongly_are_joined_too(data):
    images, _ = video(*(part[:50] for part in data["fit"]), 20, shake=4)
    assert 48 <= len(duplicates.new_rows(images)[0]) <= 60


@pytest.mark.parametrize(("scenes", "frames"), [(50, 20), (8, 100)])
def test_many_frames_of_few_scenes_are_refused(model, data, scenes, frames):
    with pytest.raises(ValueError, match=r"at least 149 distinct .* near copies"):
        kad.fit_detectors(model, video(*(part[:scenes] for part in data["fit"]), frames), verbose=False)


def test_an_endless_augmenting_stream_of_few_images_is_refused(model, data, monkeypatch):
    def augment(images, labels):
        return tf.clip_by_value(images + tf.random.normal(tf.shape(images), 0, 0.02, seed=0), 0, 1), labels

    monkeypatch.setattr("keras_advdetect.fitting.split.MAX_IMAGES", 100)
    monkeypatch.setattr("keras_advdetect.data.sampling.OVERSAMPLING", 1)
    few = tuple(part[:100] for part in data["fit"])
    stream = tf.data.Dataset.from_tensor_slices(few).repeat().shuffle(500, 0).batch(250)
    with pytest.raises(ValueError, match="Received: 100. Another"):
        kad.fit_detectors(model, stream.map(augment), verbose=False)


@pytest.mark.parametrize(
    ("build", "elements"),
    [
        (lambda ds: ds.shuffle(9).repeat().map(abs, 2).batch(32).prefetch(1), 4),
        (lambda ds: ds.batch(10).repeat(5).map(abs).with_options(tf.data.Options()), 10),
        (lambda ds: ds.repeat(3).repeat().take(1000), 100),
        (lambda ds: ds.map(abs), None),
        (lambda ds: ds.repeat().shuffle(1000), None),
        (lambda ds: ds.take(10).repeat(), None),
        (lambda ds: ds.filter(lambda x: x > 0).repeat(), None),
    ],
)
def test_the_first_epoch_of_a_repeating_stream_is_found(build, elements):
    assert epoch_length(build(tf.data.Dataset.range(100))) == elements


@pytest.mark.parametrize("validation", [False, True])
def test_the_split_takes_one_frame_of_a_scene(classifier, data, validation):
    images, labels = video(*(part[:300] for part in data["fit"]), 6)
    scene = dict(zip(fingerprints(images), np.arange(1800) // 6, strict=True))
    ds, others = ((images[:900], labels[:900]), (images, labels)) if validation else ((images, labels), None)
    sides = split(classifier, ds, others, 0.01, 0, False)
    scenes = [scene[key] for side in sides for key in fingerprints(side.images)]
    # A few scenes give two frames, which lie two pixels apart with no frame between them.
    assert 297 <= len(set(scenes)) <= len(scenes) <= 325 and len(sides[1]) >= 99


def test_the_pipeline_splits_as_the_library_does(classifier, data):
    ds = video(*(part[:300] for part in data["fit"]), 3)
    rows = rows_to_fit(open_source(ds, (28, 28, 1)), 0.01, 6000, 0)
    assert len(rows) == pytest.approx(len(split(classifier, ds, None, 0.01, 0, False)[0]), abs=3)
    assert len(set(rows // 3)) >= len(rows) - 5


def test_calibrating_keeps_the_rate_and_its_images_are_left_out_of_reports(spare, data):
    images, labels = (part[:600] for part in data["test"])
    spare.card = dataclasses.replace(spare.card, fpr=0.05)
    assert spare.calibrate((images[:400], labels[:400]), verbose=False).card.fpr == 0.05
    assert spare.inspect(images[:400])["is_adversarial"].mean() == pytest.approx(0.05, abs=0.005)
    rescaled = np.float32(np.round(255 * images)) * np.float32(1 / 255)
    unseen = spare.read((rescaled, labels), 1000)
    assert len(unseen) == pytest.approx(200, abs=3) and unseen.left_out.calibration == pytest.approx(400, abs=3)
    with pytest.raises(ValueError, match="already seen every one"):
        kad.evaluate(spare, (images[:400], labels[:400]))


def test_attacked_calibration_images_do_not_move_the_threshold(spare, data, attacked):
    images, labels = (part[:1000].copy() for part in data["test"])
    images[:20], labels[:20] = attacked[:20], data["test"][1][-400:][:20]
    with pytest.warns(UserWarning, match="score far above the rest"):
        spare.calibrate((images, labels), verbose=False)
    assert 20 <= spare.card.outliers <= 25
    assert spare.inspect(attacked[20:])["is_adversarial"].mean() > 0.99
    assert 0.003 < spare.inspect(images[20:])["is_adversarial"].mean() <= 0.015

    spare.calibrate((images, labels), keep_outliers=True, verbose=False)
    assert spare.card.outliers == 0 and spare.inspect(images)["is_adversarial"].mean() <= 0.011


@pytest.mark.parametrize("clean", [400, 0])
def test_a_set_that_is_largely_attacked_is_refused_and_changes_nothing(spare, data, attacked, clean):
    card, threshold = spare.card, spare.threshold
    with pytest.raises(ValueError, match="threshold was not moved"):
        spare.calibrate(np.concatenate([data["test"][0][:clean], attacked[:200]]), verbose=False)
    assert spare.card is card and spare.threshold == threshold


@pytest.mark.parametrize("count", [1, 30])
def test_images_that_cannot_be_judged_count_as_flagged_or_are_left_out(spare, data, count, recwarn):
    clean = spare.read(tuple(part[:600] for part in data["test"]), 600)
    images = clean.images.copy()
    images[:count, 0, 0] = 3
    spare.calibrate(dataclasses.replace(clean, images=images), verbose=False)
    flags = spare.inspect(images)["is_adversarial"]
    warned = any("cannot judge 30" in str(warning.message) for warning in recwarn)
    assert warned == (count == 30) and spare.card.outliers == pytest.approx(30 * warned, abs=3 * warned)
    assert flags[:count].all() and 3 <= flags.sum() - spare.card.outliers <= 0.01 * len(flags)


@pytest.mark.parametrize("count", [99, 400, 2000])
@pytest.mark.parametrize(
    "draw",
    [lambda rng, n: rng.exponential(1, n), lambda rng, n: rng.gamma(3, 1, n), lambda rng, n: rng.lognormal(0, 0.7, n)],
    ids=["exponential", "sum of three", "heavier"],
)
def test_clean_scores_are_almost_never_taken_for_outliers(draw, count):
    rng, trimmed = np.random.default_rng(0), 0
    for _ in range(300):
        scores = draw(rng, count)
        fence = calibration.outlier_fence(scores, 0.01)
        trimmed += not calibration.can_absorb(scores[scores > fence], count, fence, 0.01)
    assert trimmed <= 9


@pytest.mark.parametrize(
    "distinct, limit, fitted", [(400, 498, 260), (600, 498, 300), (700, 498, 301), (2000, 498, 498), (700, 6000, 455)]
)
def test_photos_beyond_300_go_to_calibration_until_its_threshold_is_steady(distinct, limit, fitted):
    assert fitting_count(distinct, 0, 0.01, limit) == fitted
