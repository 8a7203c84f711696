"""The report's charts, as SVG. Those about attackers show the worst case for each image, as the tiles do."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from keras_advdetect.evaluation.figures import Figures
from keras_advdetect.evaluation.text import THROUGH, attacks_of
from keras_advdetect.guard.decision import CERTAIN

ATTACKERS = {
    "queries": ("only queries", "#0072b2"),
    "classifier": ("classifier's weights", "#e69f00"),
    "service": ("and own guard", "#009e73"),
    "guard": ("guard's gradients", "#b3261e"),
}
MAX_BARS = 10


class Chart(NamedTuple):
    title: str
    explanation: str
    svg: bytes


def draw(figures: Figures, scores: dict[str, np.ndarray]) -> list[Chart]:
    """`scores` has those of the clean images, and of each attacker's successful attacks."""
    charts: list[tuple[str, str, Callable[[Axes], None]]] = [
        (
            "How many images each attacker gets through",
            "The same figures as the tiles above. Shorter is safer. The thin lines are 95% intervals.",
            lambda axes: _attackers(axes, figures),
        ),
        (
            "The weak spots",
            "The attacks on the classifier that got most through. The top bar can be far longer than any one of them, "
            "because an attacker can try them all on each image and needs only one to work.",
            lambda axes: _weak_spots(axes, figures),
        ),
        (
            "What more false alarms would buy",
            "How many images an attacker with the classifier's weights gets through, if the guard is set stricter. "
            "The other attackers adapt to the setting, so each is one point, at the setting that was tested.",
            lambda axes: _tradeoff(axes, figures),
        ),
        (
            "The guard's scores",
            "An image is flagged to the right of the dotted line. Attacks to the left of it got through.",
            lambda axes: _histograms(axes, scores),
        ),
        (
            "Which detectors caught each attack",
            "Each detector's share of the score, for the attacks that were caught. It says nothing of those missed.",
            lambda axes: _shares(axes, figures),
        ),
    ]
    return [Chart(title, explanation, _svg(plot)) for title, explanation, plot in charts]


def _svg(plot: Callable[[Axes], None]) -> bytes:
    figure, file = Figure((5.2, 3.4), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    plot(axes)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=3, fontsize=9, frameon=False)
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
    return file.getvalue()


def _literal(name: str) -> str:
    """A user's text, which Matplotlib must not read as mathematics."""
    return name[:32].replace("$", r"\$")


def _bars(axes: Axes, bars: list[tuple[str, str, Figures]]) -> None:
    for place, (_, colour, each) in enumerate(bars):
        axes.barh(place, each[THROUGH], color=colour)
        axes.plot(each[f"{THROUGH}_interval"], [place, place], color="black", linewidth=1)
    axes.set_yticks(range(len(bars)), [_literal(label) for label, _, _ in bars])
    axes.set(xlim=(0, 1.02), xlabel="images that get through")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _attackers(axes: Axes, figures: Figures) -> None:
    worst, bars = figures["worst_case"], []
    for threat, each in worst["threat_models"].items():
        bars.append((*ATTACKERS[threat], each))
        if "with_history" in each:
            bars.append(("only queries, with history", ATTACKERS[threat][1], each["with_history"]))
    bars += [(f"within {budget}", "#e0a09b", each) for budget, each in worst["white_box_budgets"].items()]
    _bars(axes, bars)


def _weak_spots(axes: Axes, figures: Figures) -> None:
    bars = [(name, "#f3cf80", each) for name, each in attacks_of(figures, "classifier")[:MAX_BARS]]
    if bars:
        overall = figures["worst_case"]["threat_models"]["classifier"]
        bars.insert(0, ("best attack for each image", ATTACKERS["classifier"][1], overall))
    _bars(axes, bars)


def _tradeoff(axes: Axes, figures: Figures) -> None:
    rows, clean = [row for row in figures["tradeoff"] if row[THROUGH] is not None], figures["clean"]
    axes.plot([row["fpr"] for row in rows], [row[THROUGH] for row in rows], color=ATTACKERS["classifier"][1])
    tested = max(clean["false_alarm_rate"], 0.001)
    for threat, each in figures["worst_case"]["threat_models"].items():
        label, colour = ATTACKERS[threat]
        axes.plot(tested, each[THROUGH], "o", color=colour, label=label)
    axes.set(xscale="log", xlabel="clean images flagged", ylabel="images that get through", ylim=(-0.03, 1.03))
    axes.set_xlim(0.0008, 1.25 * max(tested, 0.1))
    axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _histograms(axes: Axes, scores: dict[str, np.ndarray]) -> None:
    every = np.concatenate([[0.0], *scores.values()])
    low, high = np.quantile(every[np.abs(every) < CERTAIN / 2], [0, 0.995])
    edges = np.linspace(min(low, 0) - 1e-3, max(high, 0) + 1e-3, 60).tolist()
    for name, values in scores.items():
        label, colour = ATTACKERS.get(name, ("clean", "#bbbbbb"))
        style: dict[str, Any] = {"color": colour, "histtype": "bar" if name == "clean" else "step", "label": label}
        axes.hist(values.clip(edges[0], edges[-1]), edges, weights=np.full(len(values), 1 / len(values)), **style)
    axes.axvline(0, color="black", linestyle=":")
    axes.set(xlabel="score", ylabel="share of images")
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _shares(axes: Axes, figures: Figures) -> None:
    caught = [(name, each) for name, each in attacks_of(figures, "classifier") if each["detection_rate"]][:MAX_BARS]
    left = np.zeros(len(caught))
    for detector in dict.fromkeys(figures["guard"]["detectors"]):
        shares = [each["detector_shares"][detector] for _, each in caught]
        axes.barh(range(len(caught)), shares, left=left, label=_literal(detector))
        left += shares
    axes.set_yticks(range(len(caught)), [_literal(name) for name, _ in caught])
    axes.set_xlim(0, 1)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
