"""What several commands share."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import keras_advdetect as kad
from keras_advdetect import files
from keras_advdetect.guard import load


class Result(NamedTuple):
    """What a command prints, as text or with `--json` as facts, and its exit code."""

    text: str
    facts: dict[str, Any]
    status: int = 0


def load_guard(path: Path) -> kad.GuardedModel:
    if not isinstance(guard := load(path), kad.GuardedModel):
        raise ValueError(f"{path} is a model with no detectors. Make a guard of it with `keras-advdetect fit`.")
    return guard


def check_writable(path: Path) -> None:
    """Fail now, rather than after the work."""
    if files.as_uri(path):
        files.exists(path)  # fails if TensorFlow has no such file system
        return
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OSError(f"Cannot write the file {path}.")


def check_guard_path(path: Path) -> None:
    if path.suffix != ".keras":
        raise ValueError(f"A guard is saved as a .keras file. Received: {path}")
    check_writable(path)


def saved(guard: kad.GuardedModel, path: Path) -> Result:
    guard.save(path)
    card, name = guard.card, files.as_uri(path) or str(path)
    text = (
        f"Wrote {name}. It takes images of shape {card.pixels.shape} in {card.pixels}, "
        f"and is set for {100 * (card.fpr or 0):g}% false alarms on {card.calibration_images} images."
    )
    if card.outliers:
        text += (
            f" Another {card.outliers} were left out, because they score like attacks or cannot be judged."
            " If they are clean, calibrate with --keep-outliers."
        )
    if card.memorised:
        text += " The images seem to be the classifier's training images: calibrate on new ones to catch more."
    return Result(text, {"path": name, **card.printable()})
