"""The result of an evaluation, for people and for machines."""

import copy
import html
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_advdetect.data import ImageSet
from keras_advdetect.evaluation import figures, page, text
from keras_advdetect.evaluation.checks import Check
from keras_advdetect.evaluation.trials import Budget, Runner
from keras_advdetect.files import PathLike, replacing
from keras_advdetect.metrics import Rate

SUFFIXES = (".html", ".json")


class Report:
    """Print it, `save` it as `.html` or `.json`, or show it in a notebook."""

    def __init__(
        self,
        runner: Runner,
        clean: ImageSet,
        outputs: dict[str, np.ndarray],
        ordinary: dict[str, Rate],
        budgets: Sequence[Budget],
        checks: Sequence[Check],
        notes: Sequence[str],
    ) -> None:
        card = runner.guard.card
        self._figures: dict[str, Any] = {
            "guard": {"detectors": list(card.detectors), "fitted_on": list(card.attacks), "fpr": card.fpr},
            "clean": figures.clean_figures(clean.labels, outputs, card.class_names),
            "ordinary_changes": {name: figures.rate("false_alarm_rate", value) for name, value in ordinary.items()},
            "attacks": {trial.name: figures.attack_figures(runner, trial, outputs) for trial in runner.trials},
            "worst_case": figures.worst_cases(runner, budgets),
            "checks": [check._asdict() for check in checks],
            "notes": list(notes),
        }
        self._scores, self._trials = outputs["score"], runner.trials
        self._gallery = page.gallery(runner, clean, outputs)

    def to_dict(self) -> dict[str, Any]:
        """Every figure. Beside each rate `x` stand `x_interval` (95%) and `x_n`. A rate of no images is None."""
        return copy.deepcopy(self._figures)

    def to_html(self) -> str:
        """One self-contained page."""
        return page.render(self._figures, self._scores, self._trials, self._gallery)

    def save(self, path: PathLike) -> None:
        """Write the page or the figures, by the suffix: `.html` or `.json`."""
        check_path(path)
        as_json = Path(path).suffix.lower() == ".json"
        with replacing(path) as partial:
            partial.write_text(json.dumps(self._figures, indent=2) if as_json else self.to_html(), "utf-8")

    def breaches(self, max_false_alarms: float | None = None, max_undetected: float | None = None) -> list[str]:
        """A sentence for each limit that the guard is past."""
        found = [
            ("False alarms are", self._figures["clean"]["false_alarm_rate"], max_false_alarms),
            ("Undetected success is", self._figures["worst_case"]["undetected_success_rate"], max_undetected),
        ]
        return [
            f"{what} {value:.2%}, past the limit of {limit:.2%}."
            for what, value, limit in found
            if limit is not None and value > limit
        ]

    def __str__(self) -> str:
        return text.summary(self._figures)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        # In a frame, so that its styles and the notebook's leave each other alone.
        return (
            f'<iframe sandbox srcdoc="{html.escape(self.to_html())}" style="width:100%;height:80vh;border:0"></iframe>'
        )


def check_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in SUFFIXES:
        raise ValueError(f"A report is saved as {' or '.join(SUFFIXES)}. Received: {path}")
