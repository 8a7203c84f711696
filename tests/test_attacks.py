import dataclasses
import gc
import math
import resource

import keras
import numpy as np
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
from keras_advdetect.attacks.victim import Target
from keras_advdetect.backend import cache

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


@pytest.mark.parametrize("attack", [BUDGETED[1], BUDGETED[2], BUDGETED[-2], MINIMAL[0]], ids=name)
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


def test_a_thousand_calls_neither_retrace_nor_grow_memory(model, batch):
    def call(times):
        for index in range(times):
            a.BIM(0.1 + index / 1e4, 1 + index % 2)(model, batch[0][: 1 + index % 4], batch[1][: 1 + index % 4])
        gc.collect()
        return len(cache._functions[Target.of(model).owner]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    (graphs, memory), (later_graphs, later_memory) = call(20), call(1000)
    assert later_graphs == graphs and later_memory < 1.02 * memory


def test_other_ranges_and_types_come_back_as_they_went(model, batch):
    wide = keras.Sequential([keras.Input((28, 28, 1)), layers.Rescaling(1 / 255), model])
    pictures = np.uint8(np.round(batch[0] * 255))
    result = a.FGSM(8 / 255)(wide, pictures, batch[1])
    assert result.dtype == np.uint8 and np.abs(result.astype(int) - pictures).max() == 8


def test_rbim_lowers_the_error_beside_bim(guard, batch):
    targets = (batch[1] + 1) % 10
    plain, both = (guard.inspect(kind(0.3, 30, targeted=True)(guard, batch[0], targets)) for kind in (a.BIM, a.RBIM))
    assert np.mean(both["class_id"] == targets) > 0.3
    assert both["reconstruction_error"].mean() < 0.9 * plain["reconstruction_error"].mean()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: a.PGD(-0.1), "not negative"),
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
