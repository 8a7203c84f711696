"""The report's figures, as plain data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect import calibration, metrics
from keras_advdetect.evaluation.trials import Budget, Runner, Trial, show_budget
from keras_advdetect.metrics import Rate

THREATS = {
    "classifier": "The attacker knows the classifier",
    "service": "The attacker can also query the service, or fit a guard",
    "guard": "The attacker has the guard's gradients",
}
RELATIVES = {"MIM": "BIM", "AutoPGD": "PGD"}  # a guard fitted on one has all but seen the other


def rate(name: str, value: Rate) -> dict[str, Any]:
    """A rate with its interval and its n. A rate of nothing is None."""
    return {
        name: value.value if value.total else None,
        f"{name}_interval": list(value.interval),
        f"{name}_n": value.total,
    }


def clean_figures(labels: np.ndarray, outputs: dict[str, np.ndarray], names: Sequence[str] | None) -> dict[str, Any]:
    flags = outputs["is_adversarial"]
    return {
        **rate("accuracy", Rate.of(outputs["class_id"] == labels)),
        **rate("false_alarm_rate", Rate.of(flags)),
        "classes": {
            str(names[label] if names else label): rate("false_alarm_rate", Rate.of(flags[labels == label]))
            for label in np.unique(labels)
        },
    }


def attack_figures(runner: Runner, trial: Trial, clean: dict[str, np.ndarray]) -> dict[str, Any]:
    fooled, card = trial.fooled(), runner.guard.card
    scores, parts = trial.outputs["score"][fooled], trial.outputs["detector_scores"][fooled]
    figures = {
        "threat_model": trial.threat,
        "budget": trial.budget and show_budget(trial.budget),
        "seen_in_fitting": RELATIVES.get(trial.family, trial.family) in card.attacks or trial.family in card.attacks,
        **rate("success_rate", Rate.of(fooled)),
        **rate("detection_rate", Rate.of(scores > 0)),
        **rate("detection_rate_8_bit", Rate.of(trial.rounded["is_adversarial"][trial.fooled(rounded=True)])),
        **rate("undetected_success_rate", Rate.of(trial.undetected())),
        "auroc": _number(metrics.auroc(clean["score"], scores)),
        "reconstruction_auroc": _number(
            metrics.auroc(clean["reconstruction_error"], trial.outputs["reconstruction_error"][fooled])
        ),
    }
    for fpr, name in ((0.01, "detection_rate_at_1_percent"), (0.001, "detection_rate_at_0.1_percent")):
        enough = len(clean["score"]) >= calibration.images_needed(fpr)
        figures |= rate(name, Rate.of(scores > calibration.threshold(clean["score"], fpr)) if enough else Rate(0, 0))
    caught = np.abs(parts[(scores > 0) & np.isfinite(parts).all(1)]) + 1e-12
    shares = (caught / caught.sum(1, keepdims=True)).mean(0) if len(caught) else np.zeros(len(card.detectors))
    return {**figures, "detector_shares": dict(zip(card.detectors, shares.tolist(), strict=True))}


def worst_cases(runner: Runner, budgets: Sequence[Budget]) -> dict[str, Any]:
    """Undetected success, taking the worst attack for each image. An attacker has the weaker ones' attacks too."""

    def worst(threat: str, within: Budget | None = None) -> dict[str, Any]:
        weaker: list[Any] = list(THREATS)[: list(THREATS).index(threat) + 1]
        return rate("undetected_success_rate", Rate.of(np.any([runner.evaded(each, within) for each in weaker], 0)))

    tried = {trial.threat for trial in runner.trials}
    return {
        **worst("guard"),
        "threat_models": {threat: worst(threat) for threat in THREATS if threat in tried},
        "white_box_budgets": {show_budget(budget): worst("guard", budget) for budget in budgets},
    }


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
