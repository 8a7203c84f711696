"""The three steps of fitting in a row: generate examples, fit detectors on them, and calibrate."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect.attacks import Attack
from keras_advdetect.backend.cache import clear_cache
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import Described, Preprocessing
from keras_advdetect.detectors import Detector
from keras_advdetect.fitting.assembly import Detectors, choose, fit_guard
from keras_advdetect.fitting.examples import generate_examples
from keras_advdetect.fitting.split import split
from keras_advdetect.fitting.summary import summary
from keras_advdetect.fitting.warm_start import denoisers_of, learned_from
from keras_advdetect.guard import GuardedModel
from keras_advdetect.guard.calibrating import calibrate_on
from keras_advdetect.progress import Verbose


def fit_detectors(
    model: Any,
    ds: Any,
    *,
    validation_data: Any = None,
    fpr: float | None = 0.01,
    detectors: Detectors = None,
    attacks: Sequence[Attack] | None = None,
    taps: Sequence[str] | None = None,
    bounds: Any = None,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    start_from: GuardedModel | None = None,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> GuardedModel:
    """Guard a Keras image classifier against adversarial inputs. `model` itself is not changed.

    This attacks a sample of the clean images, trains detectors to tell the results from the originals, and sets the
    threshold on clean images that the detectors have not seen.

    Args:
        model: A trained Keras classifier, or a `Classifier`.
        ds: Clean images, at best a few thousand that the model was not trained on. Without labels, the model's own
            answers are used. These forms hold images as the model takes them:

            - a pair `(images, labels)` of arrays, or the images alone;
            - a `tf.data.Dataset` or `keras.utils.PyDataset`, in any structure that `model.fit` takes;
            - the path of an `.npz` file of floats, with `images` and `labels` or `x_train` and `y_train`.

            These hold pictures, for which the model's pixel range and channel order are found:

            - the path of a folder with one sub-folder for each class;
            - a pair `(file names, labels)`, a `tf.data.Dataset` of such pairs, or a pandas DataFrame or the path of
              a `.csv` file with columns such as `path` and `label`;
            - a Hugging Face `Dataset`;
            - a TFDS name, such as `"mnist"` or `"mnist@test"`;
            - the path or pattern of TFRecord files, or the path of an `.npz` file of `uint8`.
        validation_data: Clean images to set the threshold on, in any of those forms. By default, 35% of `ds`.
        fpr: The share of clean images that may be flagged, between 0 and 1. None keeps the rule of a detector's
            paper, and goes with `[Observers()]` or `[Reconstruction()]` alone.
        detectors: None for the default guard, `"fast"`, `"hardened"`, or a list of `kad.detectors`.
        attacks: The `kad.attacks` to fit on. By default a mix, with budgets that suit the model.
        taps: The names of the layers that detectors watch. By default, the ends of the model's last four stages.
        bounds: The model's values for black and white, `(low, high)`, as numbers or with one for each channel. By
            default they are inferred from arrays, and for pictures they are the usual range that is most accurate.
        preprocessing: How a picture file is brought to the model's size, now and whenever the guard is given a file.
            By default it is stretched, with antialiasing. See `kad.Preprocessing`.
        class_names: The classes in the order of the model's outputs. By default, sub-folders and labels that are
            names count in alphabetical order, or as numbers if all of them are numbers.
        start_from: The guard of this classifier before it was retrained. Its denoisers are tuned instead of trained
            anew, which is faster. The images that it learned from are not used to set the threshold.
        seed: Makes the result repeatable.
        verbose: Whether to show progress and a closing summary, on standard error.

    Returns:
        A calibrated `GuardedModel`. Its `card` has the facts of the summary.

    Raises:
        ValueError: If there are too few distinct images, a picture cannot be read, or the model does badly on the
            data. The message names the likely cause, such as the pixel range or the order of the labels.
        TypeError: If `model` or `ds` has none of these forms.

    Example:
        >>> guard = kad.fit_detectors(model, "pictures/", preprocessing=kad.Preprocessing("crop"))
        >>> guard.predict(images)["is_adversarial"]
    """
    chosen = choose(detectors)
    if fpr is None and (len(chosen) > 1 or type(chosen[0]).own_threshold is Detector.own_threshold):
        raise ValueError("fpr=None needs a method with a rule of its own: [Observers()] or [Reconstruction()] alone.")
    attacks = [attacks] if isinstance(attacks, Attack) else attacks
    if not all(isinstance(attack, Attack) for attack in attacks or ()):
        raise TypeError(f"`attacks` must hold attacks, such as `kad.attacks.PGD()`. Received: {attacks!r}")
    if not any(detector.needs_attacks for detector in chosen):
        attacks = attacks or []
    denoisers_of(start_from)  # so that a wrong one is refused at once
    ds = Described(ds, preprocessing, class_names)
    seeds = np.random.default_rng(seed).integers(2**30, size=3).tolist()
    classifier = Classifier(model, bounds=bounds, taps=taps)
    if class_names is not None and len(class_names) != classifier.num_classes:
        raise ValueError(f"The model has {classifier.num_classes} classes. Received: {len(class_names)} class names")
    fitting, held_out = split(classifier, ds, validation_data, fpr, seeds[0], verbose, learned_from(start_from))
    denoisers_of(start_from, fitting.spec.shape)

    examples = generate_examples(classifier, fitting, attacks=attacks, seed=seeds[1], verbose=verbose)
    clear_cache(classifier.network)  # the compiled attacks hold several copies of the weights
    guard = fit_guard(classifier, examples, detectors=chosen, start_from=start_from, seed=seeds[2], verbose=verbose)
    answers = calibrate_on(guard, held_out, fpr, chosen[0].own_threshold if fpr is None else None, verbose=verbose)
    if held_out.labelled:
        guard.card = dataclasses.replace(guard.card, accuracy=float(np.mean(answers == held_out.labels)))
    if verbose:
        print(summary(guard.card, fitting.left_out), file=sys.stderr)
    return guard
