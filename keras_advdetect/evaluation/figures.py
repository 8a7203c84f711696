"""The report's figures, as plain data."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect import calibration, metrics
from keras_advdetect.evaluation.trials import Budget, Outputs, Runner, Threat, Trial, show_budget
from keras_advdetect.files import printable
from keras_advdetect.guard import Card
from keras_advdetect.metrics import Rate

Figures = dict[str, Any]

THREATS: dict[Threat, str] = {
    "queries": "The attacker has no weights, and only sends queries",
    "classifier": "The attacker has the classifier's weights",
    "service": "The attacker has those weights, queries and a guard of their own",
    "guard": "The attacker has the guard's gradients",
}
FALSE_ALARM_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)

# An attack counts as seen if fitting used it, or something that imitates it.
IMITATED_BY = {
    "FGSM": "BIM",
    "PGD": "BIM",
    "MIM": "BIM",
    "AutoPGD": "PGD",
    "CarliniWagner": "MidtoneDeepFool",
    **dict.fromkeys(("Square", "GuardSquare", "RayS", "SaltAndPepper"), "structured noise"),
}


def rate(name: str, value: Rate) -> Figures:
    """A rate with its interval and its n. A rate of nothing is None."""
    return {
        name: value.value if value.total else None,
        f"{name}_interval": list(value.interval),
        f"{name}_n": value.total,
    }


def class_name(card: Card, label: int) -> str:
    return printable(str(card.class_names[label] if card.class_names else label))


def clean_figures(card: Card, labels: np.ndarray, outputs: Outputs) -> Figures:
    flags = outputs["is_adversarial"]
    return {
        **rate("accuracy", Rate.of(outputs["class_id"] == labels)),
        **rate("false_alarm_rate", Rate.of(flags)),
        "classes": {
            class_name(card, label): rate("false_alarm_rate", Rate.of(flags[labels == label]))
            for label in np.unique(labels)
        },
    }


def attack_figures(card: Card, trial: Trial, clean: Outputs) -> Figures:
    fooled = trial.fooled()
    scores, errors = trial.outputs["score"][fooled], trial.outputs["reconstruction_error"][fooled]
    figures = {
        "threat_model": "queries" if trial.threat == "history" else trial.threat,
        "with_history": trial.threat == "history",
        "budget": trial.budget and show_budget(trial.budget),
        "seen_in_fitting": _seen_in_fitting(card, trial),
        **rate("success_rate", Rate.of(fooled)),
        **rate("detection_rate", Rate.of(trial.outputs["is_adversarial"][fooled])),
        **rate("detection_rate_8_bit", Rate.of(trial.rounded["is_adversarial"][trial.fooled(rounded=True)])),
        **rate("undetected_success_rate", Rate.of(trial.undetected())),
        "auroc": _number(metrics.auroc(clean["score"], scores)),
        "reconstruction_auroc": _number(metrics.auroc(clean["reconstruction_error"], errors)),
    }
    for fpr, name in ((0.01, "detection_rate_at_1_percent"), (0.001, "detection_rate_at_0.1_percent")):
        threshold = _threshold(clean["score"], fpr)
        figures |= rate(name, Rate(0, 0) if threshold is None else Rate.of(_flagged(trial.outputs, threshold)[fooled]))
    parts = trial.outputs["detector_scores"][fooled]
    caught = np.abs(parts[(scores > 0) & np.isfinite(parts).all(1)]) + 1e-12
    shares = (caught / caught.sum(1, keepdims=True)).mean(0) if len(caught) else np.zeros(len(card.detectors))
    return {**figures, "detector_shares": dict(zip(card.detectors, shares.tolist(), strict=True))}


def worst_cases(runner: Runner, budgets: Sequence[Budget]) -> Figures:
    """Undetected success, taking the best attack for each image. An attacker has the weaker ones' attacks too."""

    def worst(threat: Threat, within: Budget | None = None) -> Figures:
        return rate("undetected_success_rate", Rate.of(runner.evaded(threat, within)))

    attackers = {threat: worst(threat) for threat in THREATS if threat in runner.attackers}
    if "history" in runner.attackers:
        attackers["queries"]["with_history"] = worst("history")
    return {
        **worst("guard"),
        "threat_models": attackers,
        "white_box_budgets": {show_budget(budget): worst("guard", budget) for budget in budgets},
    }


def at_threshold(runner: Runner, threshold: float | None) -> Figures:
    """What the attacks on the classifier alone achieve if scores above `threshold` are flagged.

    `detection_rate` is each image's share of successful attacks that were flagged, averaged over the images. Its n
    counts images, and its interval allows for the attacks on one image being alike.
    """
    fooled, caught, evaded = np.zeros((3, len(runner.clean)))
    trials = [trial for trial in runner.trials if trial.threat == "classifier"]
    if threshold is None or not trials:
        return rate("detection_rate", Rate(0, 0)) | rate("undetected_success_rate", Rate(0, 0))
    for trial in trials:
        flagged, as_pictures = (_flagged(outputs, threshold) for outputs in (trial.outputs, trial.rounded))
        fooled[trial.rows] += trial.fooled()
        caught[trial.rows] += trial.fooled() & flagged
        evaded[trial.rows] += (trial.fooled() & ~flagged) | (trial.fooled(rounded=True) & ~as_pictures)
    shares = caught[fooled > 0] / fooled[fooled > 0]
    mean = float(shares.mean()) if len(shares) else None
    effective = metrics.effective_trials(shares, int(fooled.sum()))
    return {
        "detection_rate": mean,
        "detection_rate_interval": list(metrics.wilson(mean or 0.0, effective)),
        "detection_rate_n": len(shares),
        "detection_rate_effective_n": effective,
        **rate("undetected_success_rate", Rate.of(evaded > 0)),
    }


def tradeoff(runner: Runner, clean_scores: np.ndarray) -> list[Figures]:
    """`at_threshold` for a range of false-alarm rates, with thresholds from the report's own clean images."""
    return [
        {"fpr": fpr, "images_needed": calibration.images_needed(fpr)}
        | at_threshold(runner, _threshold(clean_scores, fpr))
        for fpr in FALSE_ALARM_RATES
    ]


def _flagged(outputs: Outputs, threshold: float) -> np.ndarray:
    """A flag that the score did not raise, such as that for a scaling attack, stays up at any threshold."""
    return (outputs["score"] > threshold) | (outputs["is_adversarial"] & (outputs["score"] <= 0))


def _seen_in_fitting(card: Card, trial: Trial) -> bool | None:
    """None where the attack came from outside, and its name does not tell."""
    words = re.sub("[^a-z]", "", trial.name.lower())
    family = trial.family or next((name for name in ("Square", "SaltAndPepper") if name.lower() in words), None)
    return None if family is None else family in card.attacks or IMITATED_BY.get(family) in card.attacks


def _threshold(clean_scores: np.ndarray, fpr: float) -> float | None:
    return calibration.threshold(clean_scores, fpr) if len(clean_scores) >= calibration.images_needed(fpr) else None


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
