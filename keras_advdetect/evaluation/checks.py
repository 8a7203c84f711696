"""Checks on the attacks, not on the guard. A guard that looks perfect has usually met a weak attack."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from keras_advdetect import attacks as a
from keras_advdetect.evaluation.trials import Budget, Runner, show_budget
from keras_advdetect.metrics import Rate

MORE_STEPS = 10  # times the usual gradient steps
MORE_QUERIES = 4  # times the usual queries
MAX_LOSS = 1 / 8  # the share of successes that more steps may lose, since they take another path
MAX_GAIN = 0.25  # the share of the remaining images that more steps may get through
MAX_SEARCH_GAIN = 1 / 16  # the same for random search


class Check(NamedTuple):
    name: str
    passed: bool
    found: str


class Benchmark(NamedTuple):
    """The error of the best published robust classifier on a data set, at an L∞ radius."""

    name: str
    channels: int
    max_side: float
    classes: int
    radius: float
    error: float


# From AutoAttack's list and RobustBench. An error includes the clean images that the classifier has wrong, which a
# report does not attack, so a guard is held to half of it.
BENCHMARKS = (
    Benchmark("MNIST", 1, 32, 10, 0.3, 0.037),
    Benchmark("CIFAR-10", 3, 64, 10, 8 / 255, 0.263),
    Benchmark("ImageNet", 3, math.inf, 1000, 4 / 255, 0.404),
)


def larger_budgets_do_no_worse(runner: Runner) -> list[Check]:
    ladder = sorted(
        (trial.family, trial.budget, Rate.of(trial.fooled()), trial.name)
        for trial in runner.trials
        if trial.threat == "classifier" and trial.budget
    )
    compared, worse = 0, []
    for (family, low, before, _), (next_family, high, after, name) in itertools.pairwise(ladder):
        if (family, low[0]) == (next_family, high[0]) and low < high:
            compared += 1
            if after.value < before.interval[0]:
                worse.append(name)
    found = f"{', '.join(worse)} fooled fewer than at a smaller budget" if worse else f"{compared} pairs were compared"
    return [Check("A larger budget does no worse", not worse, found)] if compared else []


def on_the_guard(runner: Runner, budget: Budget) -> list[Check]:
    """Whatever the longer searches get past the guard counts in the worst case too."""
    return [
        _unbounded(runner),
        *_more_steps(runner, budget),
        _random_search(runner, budget),
        *_against_robust_classifiers(runner),
    ]


def _unbounded(runner: Runner) -> Check:
    """The budget grows in stages, since the steps grow with it, and the largest steps turn a photo into noise."""
    few = runner.all_rows[: runner.effort.check_images]
    waiting = np.setdiff1d(few, _evaded_by_gradients(runner))
    for radius in sorted({min(factor * runner.guard.card.budget, 1.0) for factor in (2, 8, math.inf)}):
        waiting = _survivors(runner, a.WeightedPGD(radius, 4 * runner.effort.steps), waiting)
    found = f"it did on {len(few) - len(waiting)} of {len(few)} images"
    return Check("An unbounded attack always succeeds", not len(waiting), found)


def _more_steps(runner: Runner, budget: Budget) -> list[Check]:
    longer = a.WeightedPGD(budget[1], MORE_STEPS * runner.effort.steps, norm=budget[0])
    remaining = len(runner.remaining("guard", budget))  # if there are none, no check can change the verdict
    solved = _evaded_by_gradients(runner, budget, "WeightedPGD")[: runner.effort.check_images if remaining else 0]
    lost = len(_survivors(runner, longer, solved))
    gained = _try_on_the_remaining(runner, longer, budget, "ten times the steps")
    found = f"ten times the steps lost {lost} of {len(solved)} successes" if remaining else "no image remained"
    return [
        Check("More steps do no worse", lost <= max(MAX_LOSS * len(solved), 1), found),
        Check("More steps change little", gained.hits <= max(MAX_GAIN * gained.total, 2), _gain(gained)),
    ]


def _random_search(runner: Runner, budget: Budget) -> Check:
    search = a.GuardSquare(budget[1], MORE_QUERIES * runner.effort.score_queries, norm=budget[0])
    gained = _try_on_the_remaining(runner, search, budget)
    passed = gained.hits <= max(MAX_SEARCH_GAIN * gained.total, 1)
    return Check("Random search does not beat gradients", passed, _gain(gained))


def _against_robust_classifiers(runner: Runner) -> list[Check]:
    """Detecting attacks is about as hard as classifying them (Tramèr, 2022), so a far better result is suspect."""
    height, width, channels = runner.clean.spec.unit_shape
    like = next(
        (each for each in BENCHMARKS if each.channels == channels and max(height, width) <= each.max_side), None
    )
    if like is None or runner.logits.shape[1] < like.classes:  # no published figure applies
        return []
    budget = math.inf, like.radius
    waiting, least = runner.remaining("guard", budget), like.error / 2 * len(runner.clean)
    if len(runner.clean) - len(waiting) < least:
        waiting = _survivors(runner, a.WeightedPGD(like.radius, 2 * runner.effort.steps), waiting)
    through = len(runner.clean) - len(waiting)
    found = (
        f"at {show_budget(budget)}, at least {through} of {len(runner.clean)} images got through, "
        f"where the best robust {like.name} classifier has {like.error:.1%} wrong"
    )
    return [Check("The result is not far better than robust classifiers get", through >= least, found)]


def _try_on_the_remaining(runner: Runner, attack: a.Attack, budget: Budget, note: str = "") -> Rate:
    """Run a costly attack on a few remaining images, and on the rest only if it gets any of those through."""
    before = runner.remaining("guard", budget)
    rows, rest = np.split(before, [runner.effort.check_images])
    runner.run("guard", attack, rows, note)
    if len(runner.remaining("guard", budget)) < len(before):
        runner.run("guard", attack, rest, note)
        rows = before
    return Rate(len(before) - len(runner.remaining("guard", budget)), len(rows))


def _gain(gained: Rate) -> str:
    return f"{gained.hits} of {gained.total} remaining images got through" if gained.total else "no image remained"


def _survivors(runner: Runner, attack: a.Attack, rows: np.ndarray) -> np.ndarray:
    """The rows that `attack` does not get past the guard. This is not recorded as a trial."""
    return runner.submit(rows, runner.attack(attack, rows, "as a check"), runner.clean.images.copy())


def _evaded_by_gradients(runner: Runner, budget: Budget | None = None, family: str | None = None) -> np.ndarray:
    trials = (t for t in runner.trials if t.threat == "guard" and t.within(budget) and family in (None, t.family))
    return np.unique(np.concatenate([runner.all_rows[:0], *(trial.evaded for trial in trials)]))
