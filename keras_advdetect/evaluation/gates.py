"""Pass or fail. A gate passes only when the whole 95% interval of a rate lies within its limit."""

import math
from typing import NamedTuple

from keras_advdetect import metrics
from keras_advdetect.evaluation.figures import Figures


class Limits(NamedTuple):
    """The limits that a guard is held to, as shares from 0 to 1. None is no limit."""

    max_false_alarms: float | None = None
    max_undetected: float | None = None
    min_detection: float | None = None


def gates(figures: Figures, limits: Limits) -> list[Figures]:
    """For each limit: its `name`, its `status` (`pass`, `fail` or `undecided`), `images_needed` and a `text`."""
    found = []
    if (limit := limits.max_false_alarms) is not None:
        found.append(
            _gate("max_false_alarms", limit, figures["clean"], "false_alarm_rate", "False alarms are", "clean")
        )
    if (limit := limits.max_undetected) is not None:
        key = "undetected_success_rate"
        found.append(_gate("max_undetected", limit, figures["worst_case"], key, "Undetected success is", "attacked"))
        for each in figures["attacks"].values():
            if each["threat_model"] == "external":
                subject = "Undetected success on the pictures attacked elsewhere is"
                found.append(_gate("max_undetected", limit, each, key, subject, "such"))
    if (limit := limits.min_detection) is not None:
        found.append(_gate("min_detection", limit, figures["detection"], "detection_rate", "Detection is", "attacked"))
    return found


def _gate(name: str, limit: float, figures: Figures, key: str, subject: str, kind: str) -> Figures:
    value, count, (low, high) = figures[key] or 0.0, figures[f"{key}_n"], figures[f"{key}_interval"]
    if name.startswith("min"):
        beyond, shown, needed = value < limit, low >= limit, metrics.trials_needed(1 - value, 1 - limit)
        side, bound = "below", f"as low as {low:.2%}"
    else:
        beyond, shown, needed = value > limit, high <= limit, metrics.trials_needed(value, limit)
        side, bound = "past", f"as high as {high:.2%}"
    if needed and (effective := figures.get(f"{key}_effective_n")):
        needed = math.ceil(needed * count / effective)
    if beyond:
        status, text = "fail", f"{subject} {value:.2%}, {side} the limit of {_percent(limit)}."
    elif shown:
        status, text = (
            "pass",
            f"{subject} {value:.2%}, safely within the limit of {_percent(limit)} (n={count:,}).",
        )
    else:
        advice = f"At this rate that takes {needed:,} {kind} images." if needed else "At this rate no sample can."
        status, text = (
            "undecided",
            (
                f"{subject} {value:.2%}, but on {count:,} images it could be {bound}, "
                f"so the sample does not show that the limit of {_percent(limit)} holds. {advice}"
            ),
        )
    needed = needed if status == "undecided" else None
    return {"name": name, "limit": limit, "status": status, "images_needed": needed, "text": text}


def _percent(limit: float) -> str:
    return f"{round(100 * limit, 6)}%"
