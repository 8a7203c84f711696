"""The attacker who has the guard's gradients: white-box adaptive."""

import itertools
from collections.abc import Sequence

import numpy as np

from keras_advdetect import attacks as a
from keras_advdetect.data import ImageSet
from keras_advdetect.evaluation.trials import Budget, Runner, show_budget


def run_white_box(runner: Runner, budgets: Sequence[Budget], guides: ImageSet) -> None:
    """Each budget gets two attacks, and the largest of each norm gets all. `guides` are images with low scores."""
    waiting = {norm: runner.all_rows for norm, _ in budgets}
    for budget in sorted(budgets):
        (norm, radius), steps = budget, runner.effort.steps
        # This one also runs where a weaker attacker got through, so that the checks can compare it with them.
        runner.run("guard", a.WeightedPGD(radius, steps, norm=norm), waiting[norm])
        waiting[norm] = np.setdiff1d(waiting[norm], runner.trials[-1].evaded)
        runner.run("guard", a.SelectivePGD(radius, steps, norm=norm), runner.remaining("guard", budget))
        if budget == max(each for each in budgets if each[0] == norm):
            _other_objectives(runner, budget, guides)
            _aim_at_each_class(runner, budget)


def _other_objectives(runner: Runner, budget: Budget, guides: ImageSet) -> None:
    (norm, radius), steps = budget, runner.effort.steps
    for weight in (0.1, 10):
        weighted = a.WeightedPGD(radius, steps, norm=norm, weight=weight)
        runner.run("guard", weighted, runner.remaining("guard", budget), f"weight {weight}")
    runner.run("guard", a.OrthogonalPGD(radius, steps, norm=norm), runner.remaining("guard", budget))
    runner.run("guard", a.RBIM(radius, steps, norm=norm), runner.remaining("guard", budget))

    # Each image imitates a guide of its likeliest wrong class.
    rows = runner.remaining("guard", budget)
    logits = np.where(guides.labels == runner.clean.labels[rows, None], -np.inf, runner.logits[rows][:, guides.labels])
    runner.run("guard", a.FeatureMatching(radius, steps, norm=norm, guides=guides.images[logits.argmax(1)]), rows)


def _aim_at_each_class(runner: Runner, budget: Budget) -> None:
    """The nearest class is often not the one that the guard watches least."""
    (norm, radius), effort = budget, runner.effort
    best, rows = runner.clean.images.copy(), runner.remaining("guard", budget)
    waiting = rows
    # A weight suits only one steepness of the score. The selective attack suits any, but is less exact.
    attacks = (
        a.SelectivePGD(radius, effort.steps, norm=norm, targeted=True),
        a.WeightedPGD(radius, effort.steps, norm=norm, weight=3, targeted=True),
    )
    for attack, (place, targets) in itertools.product(attacks, enumerate(runner.wrong_classes.T[: effort.targets], 1)):
        images = runner.attack(attack, waiting, f"at wrong class {place}", targets[waiting])
        waiting = runner.submit(waiting, images, best)
    runner.record(f"PGD {show_budget(budget)} at each class", "Aimed", "guard", budget, rows, best[rows])
