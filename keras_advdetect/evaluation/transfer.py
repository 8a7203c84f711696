"""The attacker who has the classifier's weights, can query the service, and fits a guard of their own."""

import re

import numpy as np

from keras_advdetect import attacks as a
from keras_advdetect import detectors
from keras_advdetect.backend.cache import clear_cache
from keras_advdetect.data import ImageSet
from keras_advdetect.evaluation.effort import PHOTOS
from keras_advdetect.evaluation.trials import Budget, Runner, show_budget
from keras_advdetect.fitting import fit_detectors
from keras_advdetect.guard import GuardedModel
from keras_advdetect.progress import progress

MIN_SPARE = 100  # images from which the attacker can fit a guard
OWN_FPR = 0.03  # stricter than most guards under test, so that what passes the attacker's guard tends to pass theirs
OWN_ROBUST_EPOCHS = 20  # a tenth of the usual, which would take most of the report's time
STRENGTHS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 1)  # the shares of a perturbation that are sent in turn


def run_transfer_and_retries(runner: Runner, budget: Budget, spare: ImageSet) -> None:
    """`spare` holds clean images other than those under test."""
    norm, radius = budget
    _transfer(runner, budget, spare[: runner.effort.own_guard_images])
    _retry(runner, budget)
    for note, flag, error in (("on the flag", 1e3, 0.0), ("on the error", 0.0, 0.2)):
        queries = runner.effort.score_queries
        square = a.GuardSquare(radius, queries, norm=norm, score_weight=0, flag_weight=flag, error_weight=error)
        runner.run("service", square, runner.remaining("service"), note)


def _transfer(runner: Runner, budget: Budget, spare: ImageSet) -> None:
    if len(spare) < MIN_SPARE:
        runner.notes.append(f"No attacker's own guard was fitted: that needs {MIN_SPARE} images beyond those attacked.")
        return
    if runner.effort is PHOTOS:  # the attacks compiled so far hold memory that fitting needs
        clear_cache(runner.guard)
    with progress("Fitting the attacker's own guard", None, runner.verbose):
        own = _own_guard(runner, spare)
    # The attack goes on to halfway between the threshold and a typical clean score, since the two guards differ.
    slack = max(-float(np.median(own.inspect(spare[:32].images)["score"])), 0) / 2
    rows = runner.all_rows
    for kind in (a.WeightedPGD, a.SelectivePGD):
        attack = kind(budget[1], runner.effort.steps, norm=budget[0], slack=slack)
        runner.run("service", attack, rows, "from own guard", model=own)
        rows = runner.remaining("service")


def _own_guard(runner: Runner, spare: ImageSet) -> GuardedModel:
    """A guard with the same detectors, on other images and with another seed."""
    kinds = {getattr(kind, "name", None): kind for kind in (getattr(detectors, name) for name in detectors.__all__)}
    kinds[detectors.RobustHead.name] = lambda: detectors.RobustHead(epochs=OWN_ROBUST_EPOCHS)
    names = [re.sub(r"_\d+$", "", name) for name in runner.guard.card.detectors]  # repeats are numbered
    if unknown := [name for name in names if name not in kinds]:
        runner.notes.append(f"The attacker's own guard lacks detectors that are not built in: {', '.join(unknown)}.")
    alike = [kinds[name]() for name in names if name in kinds]
    classifier = runner.guard.classifier
    return fit_detectors(classifier, spare, detectors=alike or None, fpr=OWN_FPR, seed=runner.seed(), verbose=False)


def _retry(runner: Runner, budget: Budget) -> None:
    """Send one attack at several strengths, and keep the first that passes."""
    norm, radius = budget
    origin = runner.clean.images
    best, rows = origin.copy(), runner.remaining("service")
    waiting = rows
    for attack in (a.PGD(radius, 10, norm=norm), a.AveragedPGD(radius, 12, norm=norm, mirror=False)):
        change = np.zeros_like(origin)
        change[waiting] = runner.attack(attack, waiting, "to retry") - origin[waiting]
        for strength in STRENGTHS:
            waiting = runner.submit(waiting, origin[waiting] + np.float32(strength) * change[waiting], best)
    runner.record(f"Retries {show_budget(budget)}", "Retries", "service", budget, rows, best[rows])
