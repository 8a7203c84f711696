"""The attacks of each threat model."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from keras_advdetect import attacks as a
from keras_advdetect import detectors
from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.data import ImageSet
from keras_advdetect.evaluation.trials import Budget, Runner, show_budget
from keras_advdetect.fitting import Recipe, fit_detectors
from keras_advdetect.guard import GuardedModel
from keras_advdetect.progress import progress

QUERIES = 150
TARGETS = 9  # wrong classes aimed at in turn: all of ten, or the likeliest of more
MIN_SPARE = 100  # images from which the attacker fits a guard


def default_budgets(guard: GuardedModel) -> list[Budget]:
    return [(math.inf, share * guard.card.budget) for share in (0.25, 0.5, 1)]


def standard_suite(runner: Runner) -> list[a.Attack]:
    """Attacks that know nothing of the guard, across norms, budgets and confidences."""
    recipe, epsilon = Recipe.measure(runner.guard.classifier, runner.clean), runner.guard.card.budget
    budgets, l2 = [radius for _, radius in default_budgets(runner.guard)], 0.33 * epsilon * math.sqrt(recipe.values)
    return [
        a.FGSM(epsilon),
        *(a.PGD(budget, 10) for budget in budgets),
        a.PGD(l2, 10, norm=2),
        a.PGD(0.2 * epsilon * recipe.values, 10, norm=1, early_stop=True, confidence=recipe.lead / 2),
        a.AutoPGD(epsilon / 2, 30, loss="dlr", early_stop=True),
        a.DeepFool(),
        a.CarliniWagner(steps=20),
        a.CarliniWagner(recipe.lead, 20),
        *(a.AveragedPGD(budget, 12, mirror=recipe.mirror) for budget in budgets),
        a.Square(epsilon, QUERIES, early_stop=True),
    ]


def knowing_the_classifier(runner: Runner, suite: Sequence[a.Attack]) -> None:
    for attack in suite:
        runner.run("classifier", attack, runner.everything, "targeted" * attack.targeted)


def querying_the_service(runner: Runner, budget: Budget, spare: ImageSet) -> list[str]:
    """The attacker has the classifier too, and sees the service's answers. Returns notes on what was left out."""
    norm, radius = budget
    _retry(runner, budget)
    for note, weights in (("on the flag", {"flag_weight": 1e3}), ("on the error", {"error_weight": 0.2})):
        square = a.GuardSquare(radius, QUERIES, norm=norm, score_weight=0, **weights)  # type: ignore[arg-type]
        runner.run("service", square, runner.remaining("service", most=48), note)
    if len(spare) < MIN_SPARE:
        return [f"No attacker's own guard was fitted: that needs {MIN_SPARE} images beyond those attacked."]
    with progress("Fitting the attacker's own guard", None, runner.verbose):
        own = _own_guard(runner, spare)
    transfer = a.WeightedPGD(
        radius, 40, norm=norm, slack=np.maximum(-np.median(own.inspect(spare[:64].images)["score"]), 0) / 2
    )
    runner.run("service", transfer, runner.remaining("service"), "from own guard", model=own)
    return []


def _retry(runner: Runner, budget: Budget) -> None:
    """Send one attack at several strengths, and keep the first that passes."""
    norm, radius = budget
    origin, labels = runner.clean.images, runner.clean.labels
    result, waiting = origin.copy(), runner.everything
    for attack in (a.PGD(radius, 10, norm=norm), a.AveragedPGD(radius, 12, norm=norm, mirror=False)):
        change = np.zeros_like(origin)
        change[waiting] = runner.attack(attack, waiting, "to retry") - origin[waiting]
        for share in (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 1):
            images = origin[waiting] + np.float32(share) * change[waiting]
            waiting = _submit(runner.guard, images, labels, result, waiting)
    runner.record(f"Retries {show_budget(budget)}", "Retries", "service", budget, runner.everything, result)


def _submit(
    guard: GuardedModel, images: np.ndarray, labels: np.ndarray, result: np.ndarray, waiting: np.ndarray
) -> np.ndarray:
    """Try `images` for the `waiting` rows. Keep in `result` those that fool, and return the rows that did not pass."""
    answers = guard.inspect(images)
    fooled = answers["class_id"] != labels[waiting]
    result[waiting[fooled]] = images[fooled]
    return waiting[~fooled | answers["is_adversarial"]]


def _own_guard(runner: Runner, spare: ImageSet) -> GuardedModel:
    """A guard of the same design, on other images and another seed."""
    known = {getattr(detectors, name) for name in detectors.__all__}
    alike = [kind() for name in runner.guard.card.detectors for kind in known if getattr(kind, "name", None) == name]
    # Hardening would take most of the report's time, so the attacker's own gets a tenth of the training.
    alike = [detectors.RobustHead(epochs=20) if each.stands_alone else each for each in alike]
    return fit_detectors(
        runner.guard.classifier,
        spare[: max(3 * chunk_size(spare.spec.shape), MIN_SPARE)],
        detectors=alike or None,
        fpr=0.03,
        seed=int(runner.rng.integers(2**30)),
        verbose=False,
    )


def with_the_gradients(runner: Runner, budgets: Sequence[Budget], guides: ImageSet) -> None:
    """Each budget gets the cheap attacks, and the largest of each norm gets all."""
    for budget in sorted(budgets):
        norm, radius = budget
        runner.run("guard", a.WeightedPGD(radius, norm=norm), runner.remaining("guard", budget))
        runner.run("guard", a.SelectivePGD(radius, norm=norm), runner.remaining("guard", budget))
        if budget == max(each for each in budgets if each[0] == norm):
            _everything_else(runner, budget, guides)


def _everything_else(runner: Runner, budget: Budget, guides: ImageSet) -> None:
    norm, radius = budget
    for weight in (0.1, 10):
        weighted = a.WeightedPGD(radius, norm=norm, weight=weight)
        runner.run("guard", weighted, runner.remaining("guard", budget), f"weight {weight}")
    runner.run("guard", a.OrthogonalPGD(radius, norm=norm), runner.remaining("guard", budget))
    runner.run("guard", a.RBIM(radius, 30, norm=norm), runner.remaining("guard", budget))

    rows = runner.remaining("guard", budget)
    # The guide is the other-class image whose own class the attacked image leans to most.
    leaning = np.where(guides.labels == runner.clean.labels[rows, None], -np.inf, runner.logits[rows][:, guides.labels])
    runner.run("guard", a.FeatureMatching(radius, norm=norm, guides=guides.images[leaning.argmax(1)]), rows)

    _aim_at_each_class(runner, budget)


def _aim_at_each_class(runner: Runner, budget: Budget) -> None:
    norm, radius = budget
    rows = runner.remaining("guard", budget)
    result, waiting = runner.clean.images[rows], np.arange(len(rows))
    # A weight suits one steepness of the score. The selective attack suits any, but is less exact.
    kinds = (
        a.SelectivePGD(radius, norm=norm, targeted=True),
        a.WeightedPGD(radius, norm=norm, weight=3, targeted=True),
    )
    for aimed, (place, targets) in itertools.product(kinds, enumerate(runner.rivals.T[:TARGETS], 1)):
        images = runner.attack(aimed, rows[waiting], f"at rival {place}", targets[rows[waiting]])
        waiting = _submit(runner.guard, images, runner.clean.labels[rows], result, waiting)
    runner.record(f"PGD {show_budget(budget)} at each class", "Aimed", "guard", budget, rows, result)
