import keras
import numpy as np
import pytest

import keras_advdetect as kad
from keras_advdetect import digits
from keras_advdetect.data.duplicates import perceptual_hashes
from keras_advdetect.fitting.split import split


def test_a_guard_for_a_retrained_classifier_starts_from_the_old_denoisers(guard, data):
    images, labels = digits.load()
    retrained = digits.train_classifier(images[500:2500], labels[500:2500], epochs=3)
    few, attack = tuple(part[:400] for part in data["test"]), kad.attacks.BIM(0.15, 5)
    new = kad.fit_detectors(retrained, few, detectors="fast", attacks=[attack], start_from=guard, seed=0, verbose=False)

    before, after = (
        np.concatenate(
            [weight.ravel() for weight in each.get_layer("fine_denoiser").get_weights() if weight.shape[:2] == (1, 1)]
        )
        for each in (guard, new)
    )
    assert np.corrcoef(before, after)[0, 1] > 0.9 and not np.array_equal(before, after)
    assert set(guard.card.fitted_on) < set(new.card.fitted_on)
    images, labels = (part[-200:] for part in data["test"])
    out = new.inspect(kad.attacks.MIM(0.2)(new, images, labels))
    assert np.array_equal(new.inspect(images)["class_id"], np.argmax(retrained(images), 1))
    assert out["is_adversarial"][out["class_id"] != labels].mean() > 0.95


def test_what_the_old_guard_learned_from_never_sets_the_new_threshold(guard, model, data):
    classifier, seen = kad.Classifier(model), guard.card.fitted_on
    fitting, held_out = split(classifier, data["fit"], None, 0.01, 1, False, seen)
    assert not set(perceptual_hashes(held_out.images)) & set(seen)
    assert len(held_out) > 500 and len(fitting) > 900
    old = np.isin(perceptual_hashes(data["fit"][0]), seen)
    with pytest.raises(ValueError, match="that `start_from` was not fitted on"):
        split(classifier, tuple(part[old] for part in data["fit"]), None, 0.01, 1, False, seen)


def test_a_guard_that_cannot_be_started_from_is_refused(guard, model, data):
    with pytest.raises(TypeError, match="must be a guard"):
        kad.fit_detectors(model, data["fit"], start_from=model)
    smaller = keras.Sequential([keras.Input((14, 14, 1)), keras.layers.UpSampling2D(), model])
    with pytest.raises(ValueError, match=r"takes images of shape \(28, 28, 1\)"):
        kad.fit_detectors(smaller, (data["fit"][0][:, ::2, ::2], data["fit"][1]), start_from=guard, verbose=False)
