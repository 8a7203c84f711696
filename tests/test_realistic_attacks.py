import dataclasses
import io

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

import keras_advdetect as kad
from keras_advdetect import attacks as a


@pytest.fixture(scope="module")
def classifier(model):
    """The digit classifier, on the mean of three channels."""
    grey = layers.Conv2D(1, 1, kernel_initializer=keras.initializers.Constant(1 / 3))
    return kad.Classifier(keras.Sequential([keras.Input((28, 28, 3)), grey, model]), bounds=(0, 1))


@pytest.fixture(scope="module")
def batch(classifier, data):
    images, labels = np.repeat(data["test"][0][:40], 3, 3), data["test"][1][:40]
    right = classifier.predict(images).argmax(1) == labels
    return images[right][:24], labels[right][:24]


def is_luminance(change, images):
    return np.array_equal(change[..., 0], change[..., 2]) and np.abs(change).max() <= 0.2 + 1e-6


def is_smooth(change, images):
    on_black = (images[:, 1:] == 0) & (images[:, :-1] == 0)
    return np.abs(change).max() <= 0.3 + 1e-6 and np.abs(np.diff(change, axis=1))[on_black].max() <= 2 * 0.3 / 4 + 1e-6


def is_one_square(change, images):
    return all(np.ptp(np.argwhere(each.any(2)), axis=0).max() < 11 for each in change)


def keeps_to_the_border(change, images):
    return not change[:, 4:-4, 4:-4].any() and change[:, 3, 4:-4].any()


def stays_near_the_ink(change, images):
    return not change[np.asarray(keras.ops.max_pool(images, 5, 1, "same")) == 0].any()


def is_a_tone_curve(change, images):
    return all(np.ptp(each[..., 0][image[..., 0] == 0]) == 0 for each, image in zip(change, images, strict=True))


def is_a_blend_with_the_mirror_image(change, images):
    return np.all(np.abs(change) <= 0.6 * np.abs(images[:, ::-1] - images) + 1e-6)


def is_a_gain(change, images):
    return np.all(np.abs(change) <= 0.95 * images + 1e-6)


@pytest.mark.parametrize(
    ("attack", "keeps_its_form"),
    [
        (a.LuminancePGD(0.2), is_luminance),
        (a.LowFrequencyPGD(0.3), is_smooth),
        (a.Patch(0.15, seed=0), is_one_square),
        (a.Frame(0.15), keeps_to_the_border),
        (a.Warp(1.5), stays_near_the_ink),
        (a.Recolor(0.9), is_a_tone_curve),
        (a.Shading(0.95), is_a_gain),
        (a.Reflection(0.6), is_a_blend_with_the_mirror_image),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_each_attack_fools_and_keeps_its_form(classifier, batch, attack, keeps_its_form):
    images, labels = batch
    attacked = attack(classifier, images, labels)
    assert attacked.min() >= 0 and attacked.max() <= 1
    assert np.mean(classifier.predict(attacked).argmax(1) != labels) >= 0.5
    assert keeps_its_form(attacked - images, images)
    assert np.array_equal(attacked, attack(classifier, images, labels))


def test_an_attack_stops_at_its_confidence_and_reaches_targets(classifier, batch):
    images, targets = batch[0], (batch[1] + 3) % 10
    attack = a.LuminancePGD(0.4, targeted=True, step_size=0.05, confidence=2)
    early, late = (
        np.sort(logits, 1)[:, -1] - np.sort(logits, 1)[:, -2]
        for each in (attack, dataclasses.replace(attack, early_stop=False))
        for logits in [classifier.predict(each(classifier, images, targets))]
        if np.mean(logits.argmax(1) == targets) > 0.9
    )
    assert 2 < np.median(early) < 4 < np.median(late)


def through_pillow(images, quality):
    files = [io.BytesIO() for _ in images]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(np.uint8(255 * image + 0.5)).save(file, "JPEG", quality=quality)
    return np.float32([Image.open(file) for file in files]) / 255


def test_the_jpeg_attack_gives_what_pillow_would_decode_and_survives_saving(classifier, batch):
    images, labels = batch
    np.testing.assert_allclose(
        a.JpegPGD(0, 40)(classifier, images, labels), through_pillow(images, 40), atol=1.01 / 255
    )
    saved = through_pillow(a.JpegPGD(0.2, 40)(classifier, images, labels), 40)
    assert np.mean(classifier.predict(saved).argmax(1) != labels) > 0.8


def test_pictures_of_several_sizes_are_attacked_through_the_resize(classifier, batch):
    sizes, labels = [(60, 90), (45, 45)] * 6, batch[1][:12]
    pictures = [
        np.asarray(Image.fromarray(np.uint8(255 * image)).resize(size))
        for image, size in zip(batch[0], sizes, strict=False)
    ]
    attacked = a.ThroughResize(a.PGD(51 / 255, 10, seed=0))(classifier, pictures, labels)
    for before, after in zip(pictures, attacked, strict=True):
        assert after.dtype == np.uint8 and np.abs(after.astype(int) - before).max() == 51
    small = np.float32([Image.fromarray(each).resize((28, 28), Image.Resampling.BILINEAR) for each in attacked]) / 255
    assert np.mean(classifier.predict(small).argmax(1) != labels) > 0.7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: a.JpegPGD(quality=0), "from 1 to 100"),
        (lambda model, x: a.LuminancePGD(norm=2), "norm"),
        (lambda model, x: a.LowFrequencyPGD(scale=0)(model, x[..., :1]), "at least 1"),
        (lambda model, x: a.ThroughResize()(model, x), "pixel range"),
        (lambda model, x: a.ThroughResize()(kad.Classifier(model, bounds=(0, 1)), x), r"\(H, W, 1\)"),
    ],
)
def test_bad_input_is_named(model, batch, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, batch[0])
