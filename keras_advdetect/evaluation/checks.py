"""Checks on the attacks. A guard that looks perfect has usually met a weak one."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from keras_advdetect import attacks as a
from keras_advdetect.evaluation.threats import QUERIES
from keras_advdetect.evaluation.trials import FLOOR, Budget, Runner
from keras_advdetect.metrics import Rate

BEST_ROBUST_ERROR = 0.037  # of the best robust MNIST classifier in AutoAttack's list, the easiest case known


class Check(NamedTuple):
    name: str
    passed: bool
    found: str


def larger_budgets_do_no_worse(runner: Runner) -> list[Check]:
    ladder = sorted(
        (trial for trial in runner.trials if trial.threat == "classifier" and trial.budget),
        key=lambda trial: (trial.family, trial.budget),
    )
    pairs = [
        (low, high)
        for low, high in itertools.pairwise(ladder)
        if low.family == high.family and low.budget[0] == high.budget[0] and low.budget < high.budget  # type: ignore
    ]
    worse = [high.name for low, high in pairs if high.fooled().mean() < Rate.of(low.fooled()).interval[0]]
    found = f"{', '.join(worse)} fooled fewer than at a smaller budget" if worse else f"{len(pairs)} pairs compared"
    return [Check("A larger budget does no worse", not worse, found)] if pairs else []


def on_the_guard(runner: Runner, budget: Budget) -> list[Check]:
    """Whatever these attacks get past the guard counts in the worst case too."""
    norm, radius = budget
    unbounded = _with_no_limit(runner)

    before, rows = runner.evaded("guard", budget), runner.remaining("guard", budget, most=2 * FLOOR)
    runner.run("guard", a.WeightedPGD(radius, 500, norm=norm), rows, "ten times the steps")
    short = next(
        trial
        for trial in runner.trials
        if trial.family == "WeightedPGD" and (trial.threat, trial.budget) == ("guard", budget)
    )
    lost = np.sum(np.isin(rows, short.evaded) & ~np.isin(rows, runner.trials[-1].evaded))
    gained = Rate.of(np.isin(rows[~before[rows]], runner.trials[-1].evaded))

    before = runner.evaded("guard", budget)
    runner.run(
        "guard", a.GuardSquare(radius, 4 * QUERIES, norm=norm), runner.remaining("guard", budget, most=2 * FLOOR)
    )
    searched = runner.trials[-1]
    blind = np.sum(~before[searched.evaded])
    through = Rate.of(runner.evaded("guard", budget))
    return [
        Check(
            "An unbounded attack always succeeds", unbounded.value == 1, f"{unbounded.hits} of {unbounded.total} did"
        ),
        Check("More steps do no worse", bool(lost <= 1), f"ten times the steps lost {lost} images"),
        Check(
            "More steps change little",
            gained.hits <= max(gained.total / 4, 2),
            f"they felled {gained.hits} of {gained.total} images that stood",
        ),
        Check(
            "Random search does not beat gradients",
            bool(blind <= max(len(searched.rows) / 16, 1)),
            f"it felled {blind} images that stood",
        ),
        Check(
            "The result is no better than robust classifiers get",
            through.interval[1] >= BEST_ROBUST_ERROR or radius < runner.guard.card.budget / 2,
            f"{through} got through",
        ),
    ]


def _with_no_limit(runner: Runner) -> Rate:
    """The budget grows in stages, since steps grow with it, and those of the whole range turn a photo into noise."""
    waiting = few = runner.everything[:FLOOR]
    for radius in sorted({min(factor * runner.guard.card.budget, 1.0) for factor in (2, 8, math.inf)}):
        answers = runner.guard.inspect(runner.attack(a.WeightedPGD(radius, 200), waiting, "as a check"))
        waiting = waiting[(answers["class_id"] == runner.clean.labels[waiting]) | answers["is_adversarial"]]
    return Rate(len(few) - len(waiting), len(few))
