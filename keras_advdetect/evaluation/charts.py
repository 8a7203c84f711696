"""The report's charts, as SVG."""

import collections
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from keras_advdetect.evaluation.trials import Trial, show_budget
from keras_advdetect.metrics import Rate

LABELS = {"classifier": "knows the classifier", "service": "queries the service", "guard": "has the gradients"}


def draw(figures: dict[str, Any], clean: np.ndarray, trials: Sequence[Trial]) -> dict[str, bytes]:
    by_threat = {
        label: np.concatenate(scores)
        for threat, label in LABELS.items()
        if (scores := [t.outputs["score"][t.fooled()] for t in trials if t.threat == threat and t.fooled().any()])
    }
    charts = {
        "Detection against the budget": lambda axes: _by_budget(axes, trials, None),
        "Undetected success against the budget": lambda axes: _by_budget(axes, trials, figures["worst_case"]),
        "ROC, for successful attacks": lambda axes: _roc(axes, clean, by_threat),
        "Scores": lambda axes: _histograms(axes, clean, by_threat),
        "Each detector's share of what was caught": lambda axes: _shares(axes, figures),
    }
    drawn = {}
    for title, chart in charts.items():
        figure, file = Figure((5.2, 3.4), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        chart(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=3, fontsize=8, frameon=False)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
        drawn[title] = file.getvalue()
    return drawn


def _by_budget(axes: Axes, trials: Sequence[Trial], worst: dict[str, Any] | None) -> None:
    """Detection, or with `worst`, undetected success. One axis can show one norm, so it is the most used."""
    norms = collections.Counter(trial.budget[0] for trial in trials if trial.budget)
    budgets = sorted({t.budget for t in trials if t.budget and t.budget[0] == norms.most_common(1)[0][0]})
    lines: dict[str, list[Any]] = collections.defaultdict(list)
    for trial in trials:
        rate = Rate.of(trial.undetected() if worst else ~trial.undetected()[trial.fooled()])
        if trial.threat == "classifier" and trial.budget in budgets and rate.total:
            lines[trial.family].append((budgets.index(trial.budget), rate.value, *rate.interval))
    for place, budget in enumerate(budgets):
        if worst and (each := worst["white_box_budgets"].get(show_budget(budget))):
            point = place, each["undetected_success_rate"], *each["undetected_success_rate_interval"]
            lines["with the guard's gradients"].append(point)
    for index, (family, points) in enumerate(lines.items()):
        x, y, low, high = np.transpose(sorted(points))
        axes.errorbar(x + 0.025 * (index - len(lines) / 2), y, [y - low, high - y], marker="o", ms=4, label=family)
    axes.set(xticks=range(len(budgets)), xticklabels=map(show_budget, budgets), ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _roc(axes: Axes, clean: np.ndarray, attacked: dict[str, np.ndarray]) -> None:
    alarms = np.geomspace(1 / len(clean), 1, 120)
    for label, scores in attacked.items():
        axes.plot(alarms, np.mean(scores > np.quantile(clean, 1 - alarms)[:, None], 1), label=label)
    axes.axvline(max(float(np.mean(clean > 0)), 1 / len(clean)), color="black", linestyle=":", label="threshold")
    axes.set(xscale="log", xlabel="false alarms", ylabel="detected", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _histograms(axes: Axes, clean: np.ndarray, attacked: dict[str, np.ndarray]) -> None:
    low, high = np.quantile(np.concatenate([clean, *attacked.values()]), [0, 0.995])
    edges = np.linspace(min(low, 0) - 1e-3, max(high, 0) + 1e-3, 60).tolist()
    for label, scores in {**attacked, "clean": clean}.items():
        style: dict[str, Any] = {"color": "grey", "alpha": 0.4} if label == "clean" else {"histtype": "step"}
        axes.hist(
            scores.clip(edges[0], edges[-1]), edges, weights=np.full(len(scores), 1 / len(scores)), label=label, **style
        )
    axes.axvline(0, color="black", linestyle=":", label="threshold")
    axes.set(xlabel="score", ylabel="share of images")


def _shares(axes: Axes, figures: dict[str, Any]) -> None:
    rows = {
        name: each["detector_shares"]
        for name, each in figures["attacks"].items()
        if each["threat_model"] == "classifier"
    }
    left = np.zeros(len(rows))
    for detector in dict.fromkeys(figures["guard"]["detectors"]):
        shares = [row[detector] for row in rows.values()]
        axes.barh(list(rows), shares, left=left, label=detector.replace("$", r"\$"))
        left += shares
    axes.invert_yaxis()
    axes.tick_params(labelsize=7)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
