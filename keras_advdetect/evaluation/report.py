"""The result of an evaluation, for people and for machines."""

import copy
import html
import json
from pathlib import Path

from keras_advdetect.evaluation import page, text
from keras_advdetect.evaluation.figures import Figures
from keras_advdetect.evaluation.gates import Limits, gates
from keras_advdetect.files import PathLike, replacing

SUFFIXES = (".html", ".json")


class Report:
    """What `evaluate` found. Print it for one screen of text, or show it in a notebook for the whole page.

    Example:
        >>> report = kad.evaluate(guard, "test_pictures/", max_false_alarms=0.02)
        >>> report.save("report.html")
        >>> report.to_dict()["worst_case"]["undetected_success_rate"]
    """

    def __init__(self, figures: Figures, limits: Limits, evidence: page.Evidence) -> None:
        decided = gates(figures, limits)
        passed = all(gate["status"] == "pass" for gate in decided) if decided else None
        self._figures: Figures = {"passed": passed, "gates": decided, **figures}
        self._limits, self._evidence = limits, evidence

    @property
    def passed(self) -> bool | None:
        """Whether the sample shows that every limit given to `evaluate` holds. It is None if none was given."""
        return self._figures["passed"]

    def breaches(
        self,
        max_false_alarms: float | None = None,
        max_undetected: float | None = None,
        min_detection: float | None = None,
    ) -> list[str]:
        """A sentence for each limit that the sample does not show to hold. An empty list is a pass.

        A limit holds when the rate's whole 95% interval is within it. If only the measured rate is, the sentence says
        how many images would settle it. With no arguments, the limits are those that were given to `evaluate`.

        Args:
            max_false_alarms: The largest share of clean images that may be flagged, from 0 to 1.
            max_undetected: The largest share of images that some attack may get past the guard.
            min_detection: The least share of successful attacks on the classifier that must be flagged.
        """
        limits = Limits(max_false_alarms, max_undetected, min_detection)
        decided = gates(self._figures, self._limits if limits == Limits() else limits)
        return [gate["text"] for gate in decided if gate["status"] != "pass"]

    def to_dict(self) -> Figures:
        """Every figure. Beside each rate `x` stand `x_interval` (95%) and `x_n`. A rate of no images is None."""
        return copy.deepcopy(self._figures)

    def to_html(self) -> str:
        """The report as one self-contained web page."""
        return page.render(self._figures, self._evidence)

    def save(self, path: PathLike) -> None:
        """Write the page to an `.html` file, or the figures to a `.json` file. `path` may be a URI.

        Raises:
            ValueError: If `path` has another suffix.
        """
        check_path(path)
        as_json = Path(path).suffix.lower() == ".json"
        with replacing(path) as partial:
            content = json.dumps(self._figures, indent=2) if as_json else self.to_html()
            partial.write_text(content, "utf-8", "backslashreplace")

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
