"""The report in words."""

import textwrap
from typing import Any

from keras_advdetect.evaluation.figures import THREATS

Figures = dict[str, Any]
WIDTH = 100


def show(figures: Figures, name: str) -> str:
    """A rate with its interval."""
    low, high = figures[f"{name}_interval"]
    return "-" if figures[name] is None else f"{figures[name]:.1%} ({100 * low:.1f}-{100 * high:.1f})"


def verdict(figures: Figures) -> list[str]:
    """What a reader must know, in plain sentences."""
    clean, worst = figures["clean"], figures["worst_case"]
    through = {threat: each["undetected_success_rate"] for threat, each in worst["threat_models"].items()}
    sentences = [f"The guard flags {clean['false_alarm_rate']:.1%} of clean images."]
    if "classifier" in through:
        sentences.append(
            f"An attacker who knows only the classifier gets {through['classifier']:.0%} of images past it, "
            "taking the best attack for each."
        )
    if "guard" in through:
        sentences.append(
            f"One who can query it gets {through['service']:.0%} past, and one who has its gradients "
            f"{through['guard']:.0%}."
        )
        if max(through["guard"], through["service"]) > 0.5:
            sentences.append("Do not rely on it against an attacker who knows that it is there.")
    else:
        sentences.append("Attackers who know of the guard were not tried, and they usually do far better.")
    if not all(check["passed"] for check in figures["checks"]):
        sentences.append("A check on the attacks failed, so the guard may be weaker than these figures say.")
    return sentences


def summary(figures: Figures) -> str:
    """One screen. Attacks on the guard's gradients appear as their worst case at each budget."""
    clean, worst = figures["clean"], figures["worst_case"]
    name, noisiest = max(clean["classes"].items(), key=lambda item: item[1]["false_alarm_rate_interval"][0])
    changed = ", ".join(f"{key} {each['false_alarm_rate']:.1%}" for key, each in figures["ordinary_changes"].items())
    lines = [
        *textwrap.wrap(" ".join(verdict(figures)), WIDTH),
        "",
        f"Clean, n={clean['accuracy_n']}: accuracy {show(clean, 'accuracy')}, "
        f"false alarms {show(clean, 'false_alarm_rate')}",
        *[f"  in class {name!r:.30}: {show(noisiest, 'false_alarm_rate')}"] * (clean["false_alarm_rate"] > 0),
        f"  under {changed}",
        f"{'(95% intervals; * seen in fitting)':50}{'n':>4}{'fooled':>7}{'detected':>19}{'undetected':>20}",
    ]
    key = "undetected_success_rate"
    for threat, overall in worst["threat_models"].items():
        lines.append(f"{THREATS[threat] + ', worst case':80}{show(overall, key):>20}")
        if threat == "guard":
            lines += [f"  {budget:78}{show(each, key):>20}" for budget, each in worst["white_box_budgets"].items()]
            continue
        lines += [
            f"  {name + ' *' * (threat == 'classifier' and each['seen_in_fitting']):48.48}{each['success_rate_n']:4}"
            f"{each['success_rate']:7.0%}{show(each, 'detection_rate'):>20}{show(each, key):>19}"
            for name, each in figures["attacks"].items()
            if each["threat_model"] == threat
        ]
    failed = [f"FAILED: {check['name']}: {check['found']}." for check in figures["checks"] if not check["passed"]]
    return "\n".join([*lines, *failed, *figures["notes"]])
