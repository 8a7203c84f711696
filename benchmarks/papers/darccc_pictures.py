"""DARCCC's curves and pictures, from the saved results."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

STRIPS = {
    "inputs": "clean, and FGSM",
    "redrawn": "redrawn",
    "every_class": "the first, from\neach class",
    "sources": "sources",
    "evaded": "R-BIM images\nthat passed",
}


def draw(folder: Path, results: dict[str, dict]) -> None:
    _curves(results).savefig(folder / "curves.png", dpi=75)
    _pictures({kind: dict(np.load(folder / f"{kind}-results.npz")) for kind in results}).savefig(
        folder / "pictures.png", dpi=75
    )


def _curves(results: dict[str, dict]) -> Figure:
    names, measures = list(next(iter(results.values()))["curves"]), ("success", "detected", "successes detected")
    figure = Figure((13, 6), layout="constrained")
    grid = figure.subplots(len(measures), len(names), sharey=True, sharex="col")
    for column, name in enumerate(names):
        grid[0, column].set_title(name)
        grid[-1, column].set_xlabel("steps" if column else "ε")
        for axes, measure in zip(grid[:, column], measures, strict=True):
            for kind, each in results.items():
                points = each["curves"][name]
                axes.plot([float(x) for x in points], [point[measure] for point in points.values()], "o-", label=kind)
            axes.set_ylabel("" if column else measure)
    grid[0, 0].legend()
    return figure


def _pictures(saved: dict[str, dict[str, np.ndarray]]) -> Figure:
    figure = Figure((13, 4.6), layout="constrained")
    grid = figure.subplots(1 + len(STRIPS), len(saved), squeeze=False, height_ratios=[3, *[1] * len(STRIPS)])
    for column, (kind, arrays) in zip(grid.T, saved.items(), strict=True):
        for key, label in (("clean", "clean"), ("attacked", "FGSM, ε 0.3")):
            column[0].hist(arrays[key], 40, density=True, alpha=0.6, label=label)
        column[0].axvline(arrays["threshold"], color="black", linestyle=":", label="threshold")
        column[0].set(title=f"{kind}: distances", yticks=[])
        for axes, key in zip(column[1:], STRIPS, strict=True):
            blank = np.ones((10 - len(arrays[key]), *arrays[key].shape[1:]))
            axes.imshow(np.hstack([*arrays[key], *blank]).squeeze(), cmap="gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
    grid[0, 0].legend()
    for axes, label in zip(grid[1:, 0], STRIPS.values(), strict=True):
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    return figure
