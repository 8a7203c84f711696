"""Whether a classifier and a data set belong together: in pixel range, channel order and label order."""

import dataclasses
import math
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.data.image_set import ImageSet
from keras_advdetect.data.input_spec import InputSpec, own_bounds, usual_scalings
from keras_advdetect.progress import Verbose, progress

# A label maps to an answer if at least so many of its images get that answer, and at least this share of them.
MIN_ALIKE = 5
MIN_MAJORITY = 0.55
IMAGES_PER_CLASS = 12  # are classified to check the label order, so that most classes reach MIN_ALIKE
MIN_KEPT = 0.25  # a class with this accuracy has not traded places with another
# Skill is accuracy on a scale from chance, 0, to perfect, 1. These limits are loose, to stop only clear mistakes.
GOOD_SKILL = 0.5  # above it, nothing is wrong
WEAK_SKILL = 0.15  # above it, a classifier that no other scaling helps is merely weak
CLEAR_GAIN = 0.3  # the skill that another scaling must add to be named as the cause
GOOD_ACCURACY = 0.9  # on data with one dominant class, skill says little
MIN_JUDGED = 20  # images, below which accuracy is mostly luck
HOPELESS = 0.4  # a scaling that is this far behind in accuracy is not tried on more pictures


def best_scaling(
    classifier: Classifier, pictures: np.ndarray, labels: np.ndarray | None, white_level: int | None, verbose: Verbose
) -> InputSpec:
    """The usual scaling under which the classifier is most accurate, for pictures whose white is 255.

    `white_level` is what white was in their files, if those have 16 bits.
    """
    shape, count = pictures.shape[1:], _probe_size(pictures)
    scalings = usual_scalings(shape, classifier.dtype, white_level)
    if classifier.bounds:
        orders = (False, True) if shape[2:] == (3,) else (False,)
        scalings = [InputSpec(shape, classifier.dtype, classifier.bounds, bgr) for bgr in orders]
    if labels is None and not classifier.bounds:
        raise ValueError(
            "These pictures have no labels, so nothing shows which pixel range the model takes. "
            "Give `bounds`, such as (0, 1) or (0, 255), or put them in one sub-folder for each class."
        )
    if labels is None:
        return scalings[0]
    scores = _accuracies(classifier, scalings, pictures[:count], labels[:count], verbose)
    # Many models do about as well on a wrong scale. A rarer scaling must win by more than luck.
    luck = math.sqrt(max(scores) * (1 - max(scores)) / len(labels[:count]))
    return next(each for each, score in zip(scalings, scores, strict=True) if score >= max(scores) - luck)


def check(classifier: Classifier, clean: ImageSet, names: Sequence[str] | None, verbose: Verbose) -> None:
    """Stop if the labels are in another order, or the classifier is near chance, and name the likely cause."""
    count, size = classifier.num_classes, _probe_size(clean.images)
    many = clean[: max(size, IMAGES_PER_CLASS * len(np.unique(clean.labels)))]
    answers = classifier.predict(many.images).argmax(1)
    _check_order(many.labels, answers, names)
    probe, answers = many[:size], answers[:size]
    accuracy = float(np.mean(answers == probe.labels))
    # What the same answers would score if they had nothing to do with the images.
    chance = float(np.mean(np.bincount(answers, minlength=count)[probe.labels])) / len(probe)
    skill = (accuracy - chance) / max(1 - chance, 1e-6)
    if skill > GOOD_SKILL or accuracy > GOOD_ACCURACY or len(probe) < MIN_JUDGED:
        return
    # Stretched over their own range, since images that were scaled twice fill little of their bounds.
    pictures = dataclasses.replace(probe.spec, bounds=own_bounds(probe.images)).to_pictures(probe.images)
    scalings = usual_scalings(probe.spec.shape, classifier.dtype)
    scores = _accuracies(classifier, scalings, pictures, probe.labels, verbose)
    best = scalings[int(np.argmax(scores))]
    if max(scores) > accuracy + CLEAR_GAIN * (1 - chance):
        cause = "channel order" if best.bgr != probe.spec.bgr else "pixel range"
        cause = f"The likely cause is the {cause}: it gets {max(scores):.0%} right with images in {best}."
    elif skill > WEAK_SKILL:
        return  # a weak classifier, rather than a mistake
    else:
        cause = "Check the pixel range, the preprocessing and the label order, and that the model is trained."
    raise ValueError(
        f"The classifier is near chance on this data, with {accuracy:.0%} right on values from "
        f"{probe.images.min():.3g} to {probe.images.max():.3g}. {cause}"
    )


def _check_order(labels: np.ndarray, answers: np.ndarray, names: Sequence[str] | None) -> None:
    """Stop if classes trade places. A weak classifier merges classes, but only a wrong label order swaps them."""
    usual = {}
    for label in np.unique(labels).tolist():
        votes = np.bincount(answers[labels == label])
        usual[label] = int(votes.argmax()) if votes.max() >= max(MIN_ALIKE, MIN_MAJORITY * votes.sum()) else None
    taken = list(usual.values())
    moved = {label: answer for label, answer in usual.items() if answer is not None and answer != label}
    moved = {label: answer for label, answer in moved.items() if taken.count(answer) == 1}
    moved = {label: answer for label, answer in moved.items() if not _keeps(answer, labels, answers)}
    if len(moved) < 2:
        return
    found = ", ".join(
        f"{answer} for {repr(names[label]) if names else label}" for label, answer in list(moved.items())[:3]
    )
    message = f"The label order is not the model's: it mostly answers {found}."
    if names:
        order = {moved.get(label, label): name for label, name in enumerate(names)}
        message += " Give the classes in the model's order, with `class_names` or `--class-names`."
        if sorted(order) == list(range(len(names))):
            message += f" That seems to be: {shlex.join(order[index] for index in sorted(order))}"
    raise ValueError(message)


def _keeps(label: int, labels: np.ndarray, answers: np.ndarray) -> bool:
    """Whether the classifier has a fair share of this label's images right."""
    return bool(np.sum(answers[labels == label] == label) > MIN_KEPT * np.sum(labels == label))


def _probe_size(images: np.ndarray) -> int:
    return max(2 * chunk_size(images.shape[1:]), 48)


def _accuracies(
    classifier: Classifier, scalings: Sequence[InputSpec], pictures: Any, labels: np.ndarray, verbose: Verbose
) -> list[float]:
    """The accuracy under each scaling, or zero for one that is far behind after a quarter of the pictures."""

    def right(scaling: InputSpec, rows: slice) -> np.ndarray:
        return classifier.predict(scaling.from_pictures(pictures[rows])).argmax(1) == labels[rows]

    cut, scores = max(len(pictures) // 4, 1), []
    with progress("Finding the model's pixel range", len(scalings), verbose) as advance:
        trials = [right(scaling, slice(cut)) for scaling in scalings]
        least = np.mean(trials, 1).max() - HOPELESS
        for scaling, trial in zip(scalings, trials, strict=True):
            hopeful = trial.mean() >= least
            scores.append(float(np.mean([*trial, *right(scaling, slice(cut, None))])) if hopeful else 0.0)
            advance(1)
    return scores
