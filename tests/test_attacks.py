import dataclasses
import gc
import math

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method
from cleverhans.tf2.attacks.momentum_iterative_method import momentum_iterative_method
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import keras_advdetect as kad
from keras_advdetect import attacks as a
from keras_advdetect.attacks import base, loop
from keras_advdetect.attacks.victim import Target
from keras_advdetect.backend import cache, convolution, frozen
from tests import forms

RADII = {math.inf: 0.3, 2: 4.0, 1: 60.0}
BUDGETED = [
    *(a.FGSM(RADII[norm], norm=norm) for norm in (math.inf, 2)),
    a.BIM(0.3),
    *(a.PGD(radius, 10, norm=norm) for norm, radius in RADII.items()),
    a.PGD(4.0, 10, norm=2, early_stop=True, quantize=True),
    a.MIM(0.3),
    a.AveragedPGD(0.3, 10, mirror=False),
    a.AutoPGD(0.3, 10, loss="dlr", early_stop=True),
    a.AutoPGD(60.0, 20, norm=1),
    a.Square(0.3, 150, early_stop=True),
    a.Square(6.0, 150, norm=2),
    a.RayS(0.3, 150, quantize=True),
]
MINIMAL = [a.DeepFool(), a.DeepFool(norm=math.inf, quantize=True), a.CarliniWagner(), a.CarliniWagner(3, quantize=True)]


def name(attack):
    return f"{type(attack).__name__}-{getattr(attack, 'norm', 2)}"


@pytest.fixture(scope="module")
def classifier(model):
    return kad.Classifier(model)


@pytest.fixture(scope="module")
def batch(classifier, data):
    images, labels = data["test"]
    right = classifier.predict(images).argmax(1) == labels
    return images[right][:24], labels[right][:24]


@pytest.fixture(scope="module")
def light_guard(model, data):
    """A guard whose attacks are quick to trace, and which a search can get past."""
    few = tuple(part[:300] for part in data["fit"])
    return kad.fit_detectors(model, few, detectors=[kad.detectors.Margin()], attacks=[a.FGSM(0.2)], fpr=0.2, seed=0)


def sizes(change, norm):
    return np.linalg.norm(change.reshape(len(change), -1), norm, axis=1)


@pytest.mark.parametrize("attack", BUDGETED + MINIMAL, ids=name)
def test_each_attack_fools_repeats_and_keeps_to_the_range(classifier, batch, attack):
    attack = dataclasses.replace(attack, seed=1)
    result = attack(classifier, *batch)
    assert (result.shape, result.dtype) == (batch[0].shape, batch[0].dtype)
    assert result.min() >= 0 and result.max() <= 1
    assert np.mean(classifier.predict(result).argmax(1) != batch[1]) >= (0.95 if attack in MINIMAL else 0.5)
    assert np.array_equal(result, attack(classifier, *batch))
    if attack.quantize:
        np.testing.assert_allclose(result * 255, np.round(result * 255), atol=1e-3)


@pytest.mark.parametrize("attack", BUDGETED, ids=name)
@settings(deadline=None, derandomize=True, max_examples=4)
@given(shares=st.lists(st.floats(0, 2), min_size=3, max_size=3))
def test_each_image_keeps_to_its_own_budget(classifier, batch, attack, shares):
    budgets, images = attack.epsilon * np.array(shares), batch[0][:3]
    result = dataclasses.replace(attack, epsilon=budgets)(classifier, images, batch[1][:3])
    assert np.all(sizes(result - images, attack.norm) <= budgets * 1.0001 + 1e-4)


@pytest.mark.parametrize("attack", [BUDGETED[1], BUDGETED[2], BUDGETED[-3], BUDGETED[-1], MINIMAL[0]], ids=name)
def test_a_result_does_not_depend_on_its_batch(classifier, batch, attack):
    attack = dataclasses.replace(attack, seed=0)
    together, apart = attack(classifier, *batch), attack(classifier, batch[0][5:8], batch[1][5:8])
    assert np.mean(np.abs(together[5:8] - apart) > 1e-4) < 0.005


@pytest.mark.parametrize("attack", [a.PGD(0.4), a.AutoPGD(0.4, 20), a.DeepFool(), a.CarliniWagner()], ids=name)
def test_targets_are_reached(classifier, batch, attack):
    targets = (batch[1] + 3) % 10
    result = dataclasses.replace(attack, targeted=True)(classifier, batch[0], targets)
    assert np.mean(classifier.predict(result).argmax(1) == targets) > 0.9


def test_confidence_is_reached(classifier, batch):
    logits = classifier.predict(a.CarliniWagner(5)(classifier, *batch))
    assert np.all(logits.max(1) - logits[np.arange(24), batch[1]] > 5)


@pytest.mark.parametrize("norm", [np.inf, 2])
def test_results_are_cleverhanss_own(classifier, batch, norm):
    images, labels = batch
    logits, radius = tf.function(lambda x: classifier.network(x)["logits"] / 1.0), RADII[norm] / 2
    options = {"norm": norm, "clip_min": 0, "clip_max": 1, "y": labels}
    stepped = logits, tf.constant(images), radius, radius / 4, 5
    pairs = [
        (a.FGSM(radius, norm=norm), fast_gradient_method(*stepped[:3], **options)),
        (a.BIM(radius, 5, radius / 4, norm=norm), projected_gradient_descent(*stepped, **options)),
        (a.PGD(radius, 5, radius / 4, norm=norm, random_start=False), projected_gradient_descent(*stepped, **options)),
        (a.MIM(radius, 5, radius / 4, norm=norm), momentum_iterative_method(*stepped, sanity_checks=False, **options)),
    ]
    # CleverHans's loss rounds away the gradient of an image that the model is very sure of.
    doubtful = np.diff(np.sort(logits(images))[:, -2:])[:, 0] < 9
    assert doubtful.sum() > 5
    for attack, expected in pairs:
        assert np.mean(np.abs(attack(classifier, images, labels) - expected)[doubtful] > 1e-3) < 0.002, attack


@pytest.mark.parametrize("attack", [a.PGD(1.0, 3, norm=2), a.PGD(1.0, 3, norm=1), a.MIM(), *MINIMAL[::2]], ids=name)
def test_a_zero_gradient_gives_no_nan(batch, attack):
    flat = keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), layers.Dense(10, kernel_initializer="zeros")])
    assert np.isfinite(attack(flat, *batch)).all()


def test_a_saturated_softmax_is_attacked_as_well_as_its_logits(model, batch):
    sharp = keras.models.clone_model(model)
    sharp.set_weights([*model.get_weights()[:-2], *(200 * weight for weight in model.get_weights()[-2:])])
    assert np.all(np.sort(sharp(batch[0]), 1)[:, -2] < 1e-8)  # too little to show in the winner's float32
    assert np.mean(np.argmax(sharp(a.BIM(0.3)(sharp, *batch)), 1) != batch[1]) > 0.95


def test_a_bare_model_is_attacked_as_it_now_is(model, batch):
    changing = keras.models.clone_model(model)
    before = a.FGSM(0.1)(changing, *batch)
    changing.set_weights(model.get_weights())
    after = a.FGSM(0.1)(changing, *batch)
    assert np.mean(before != after) > 0.1 > 100 * np.mean(after != a.FGSM(0.1)(model, *batch))


def test_many_calls_neither_retrace_nor_grow_memory(model, batch):
    def call(times):
        for index in range(times):
            a.BIM(0.1 + index / 1e4, 1 + index % 2)(model, batch[0][: 1 + index % 4], batch[1][: 1 + index % 4])
        gc.collect()
        return len(cache.entries(Target.of(model).owner)), psutil.Process().memory_info().rss

    (graphs, memory), (later_graphs, later_memory) = call(20), call(500)
    assert later_graphs == graphs and later_memory - memory < 5 << 20  # what is in use now, and not the process's peak


def test_other_ranges_and_types_come_back_as_they_went(model, batch):
    wide = keras.Sequential([keras.Input((28, 28, 1)), layers.Rescaling(1 / 255), model])
    pictures = np.uint8(np.round(batch[0] * 255))
    result = a.FGSM(8 / 255)(wide, pictures, batch[1])
    assert result.dtype == np.uint8 and np.abs(result.astype(int) - pictures).max() == 8


@pytest.mark.parametrize(("white", "stated"), [(65535, False), (4095, False), (1000, True)])
def test_deeper_integer_images_keep_their_depth_and_their_budget(model, batch, white, stated):
    deep = forms.stack(layers.Rescaling(1 / white), model)
    images = np.uint16(np.round(batch[0] * 0.99 * white))  # off the 8-bit grid
    result = a.FGSM(0.01)(kad.Classifier(deep, bounds=(0, white)) if stated else deep, images, batch[1])
    assert result.dtype == np.uint16 and np.abs(result.astype(int) - images).max() == white // 100


def largest_change(model, images):
    return np.abs(a.FGSM(0.05)(model, images) - images).max()


def test_a_bright_batch_gets_its_whole_budget_or_an_error(model, batch):
    def signed():
        return forms.stack(layers.Flatten(), layers.Dense(10))

    bright = np.float32(0.3 + 0.7 * batch[0])
    assert largest_change(forms.stack(layers.Rescaling(0.5, 0.5), model), bright) == pytest.approx(0.1, rel=1e-4)
    assert largest_change(signed(), np.float32(np.round(128 + 127 * batch[0]) / 127.5 - 1)) == pytest.approx(0.1, 1e-4)
    seen = signed()
    with pytest.raises(ValueError, match="ambiguous"):
        largest_change(seen, bright)
    for images in (2 * batch[0] - 1, bright, batch[0]):
        assert largest_change(seen, images) == pytest.approx(0.1, rel=1e-4)
    with pytest.raises(ValueError, match=r"earlier calls on this model used the pixel range \[-1, 1\]"):
        largest_change(seen, 255 * batch[0])


def test_ordinary_images_need_no_bounds(batch):
    model = forms.stack(layers.Flatten(), layers.Dense(10))
    foggy = np.float32(np.round(100 + 80 * batch[0][:1]) / 255)
    for images, width in ((foggy, 1), (255 * batch[0], 255), ((batch[0] - np.float32(0.1)) * 4, 4)):
        assert largest_change(kad.Classifier(model), images) == pytest.approx(0.05 * width, rel=1e-4)


@pytest.mark.parametrize(
    "attack",
    [
        a.WeightedPGD(0.3, 4),
        a.SelectivePGD(4.0, 4, norm=2, quantize=True),
        a.OrthogonalPGD(60.0, 4, norm=1),
        a.GuardSquare(0.3, 8),
        a.RayS(0.3, 30),
    ],
    ids=name,
)
def test_attacks_on_the_guard_keep_each_images_budget(light_guard, batch, attack):
    budgets, images = attack.epsilon * np.array([0, 0.1, 0.5, 1]), batch[0][:4]
    result = dataclasses.replace(attack, epsilon=budgets, seed=0)(light_guard, images, batch[1][:4])
    spent = sizes(result - images, attack.norm)
    assert np.all(spent <= budgets * 1.0001 + 1e-4) and np.max(spent[1:] / budgets[1:]) > 0.2
    assert result.min() >= 0 and result.max() <= 1


def test_rays_passes_a_guard_more_often_when_it_sees_the_flag(light_guard, batch):
    blind, aware = (
        light_guard.inspect(a.RayS(0.25, 200)(each, *batch)) for each in (light_guard.classifier, light_guard)
    )
    passed = [np.mean((out["class_id"] != batch[1]) & ~out["is_adversarial"]) for out in (blind, aware)]
    assert np.mean(blind["class_id"] != batch[1]) > 0.9 and passed[1] > passed[0] + 0.1


def in_tf32(x):
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32) + 0x1000, -0x2000), tf.float32)


@pytest.mark.parametrize("attack", MINIMAL[::2], ids=name)
def test_a_minimal_attack_still_fools_in_tf32(model, classifier, batch, attack):
    x, rounded = attack(classifier, *batch), forms.body(model)
    rounded.set_weights([in_tf32(weight) for weight in rounded.get_weights()])
    fooled = classifier.predict(x).argmax(1) != batch[1]
    for layer in rounded.layers:
        x = layer(in_tf32(x))
    assert fooled.mean() > 0.95 and np.all(np.argmax(x, 1)[fooled] != batch[1][fooled])


@pytest.mark.parametrize("compiles", [True, False])
def test_on_an_accelerator_batches_have_one_size_and_xla_is_used_where_it_can_be(model, batch, monkeypatch, compiles):
    resized = forms.stack(layers.Resizing(28, 28, "bilinear" if compiles else "bicubic"), model)
    attack, images, labels = a.BIM(0.2, 3, early_stop=True), batch[0][:11], batch[1][:11]
    expected, classifier = attack(resized, images, labels), kad.Classifier(resized)
    for module in (base, loop, frozen):
        monkeypatch.setattr(module, "accelerated", lambda: True)
    monkeypatch.setattr(base, "batch_size", lambda shape: 8)
    monkeypatch.delattr(convolution, "backward")  # cuDNN's own is left in place
    batches, pad = [], base.padded
    monkeypatch.setattr(base, "padded", lambda rows, size: batches.append(pad(rows, size)) or batches[-1])
    assert np.mean(np.abs(attack(classifier, images, labels) - expected) > 1e-3) < 0.005
    (function,) = (each for each in cache.entries(classifier.network).values() if hasattr(each, "compiled"))
    assert function.compiled == compiles and set(map(len, batches)) == {8}


def test_rbim_lowers_the_error_beside_bim(guard, batch):
    targets = (batch[1] + 1) % 10
    plain, both = (guard.inspect(kind(0.3, 30, targeted=True)(guard, batch[0], targets)) for kind in (a.BIM, a.RBIM))
    assert np.mean(both["class_id"] == targets) > 0.3
    assert both["reconstruction_error"].mean() < 0.9 * plain["reconstruction_error"].mean()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: a.PGD(-0.1), "not negative"),
        (lambda m, x, y: a.PGD(8), "pass 8 / 255"),
        (lambda m, x, y: a.PGD(0.1, step_size=2), "pass 2 / 255"),
        (lambda m, x, y: a.PGD(128, norm=2)(m, x, y), "28 apart"),
        (lambda m, x, y: a.PGD()(m.with_bounds((0, 1)), np.uint8(x), y), "Pass them as floats"),
        (lambda m, x, y: a.PGD(steps=0), "above zero"),
        (lambda m, x, y: a.DeepFool(norm=1), "norm"),
        (lambda m, x, y: a.PGD(targeted=True)(m, x, y + 10), "Targets are out of range"),
        (lambda m, x, y: a.PGD(targeted=True)(m, x), "classes to reach"),
        (lambda m, x, y: a.PGD([0.1, 0.2])(m, x, y), "2 values"),
        (lambda m, x, y: a.PGD()(kad.Classifier(m, bounds=(0, 1)), 3 * x, y), "outside the bounds"),
        (lambda m, x, y: a.RBIM()(m, x, y), "needs a decoder"),
        (lambda m, x, y: a.SelectivePGD()(m, x, y), "attacks a guard"),
    ],
)
def test_bad_input_is_named(classifier, batch, call, message):
    with pytest.raises(ValueError, match=message):
        call(classifier, *batch)
