"""The options that several commands share, and their types."""

import argparse
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

# Adds a command from its function, an example and its shared options. It returns the command's `add_argument`.
NewCommand = Callable[..., Callable[..., Any]]

DATA = "a folder with a sub-folder for each class, an .npz file, or a TFDS name such as mnist or mnist@test"


def amount(text: str) -> float:
    """A number, a fraction such as 8/255, or a percentage."""
    try:
        return float(Fraction(text.removesuffix("%"))) / (100 if text.endswith("%") else 1)
    except ZeroDivisionError:
        raise ValueError from None


def rate(text: str) -> float:
    if not 0 <= amount(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a rate from 0 to 1, such as 0.01 or 1%")
    return amount(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above zero")
    return int(text)


def channels(text: str) -> list[float]:
    return [amount(part) for part in text.split(",")]


SHARED: dict[str, dict[str, Any]] = {
    "model": {"type": Path, "help": "a Keras classifier, as .keras or .h5"},
    "guard": {"type": Path, "help": "a guard, as .keras"},
    "data": {"help": DATA},
    "--fpr": {"type": rate, "default": 0.01, "help": "the share of clean images that may be flagged (default: 0.01)"},
    "--bounds": {
        "type": channels,
        "nargs": 2,
        "metavar": ("LOW", "HIGH"),
        "help": "the model's values for black and white, such as 0 255, in place of the guess",
    },
    "--class-names": {"nargs": "+", "metavar": "NAME", "help": "the sub-folders in the model's order, if not A to Z"},
    "--seed": {"type": int, "help": "repeats the result"},
    "--json": {"action": "store_true", "help": "print the result as JSON"},
    "--quiet": {"action": "store_true", "help": "show no progress"},
}
