"""The options that several commands share, and their types."""

import argparse
import dataclasses
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

from keras_advdetect.data.preprocessing import RESIZES, Preprocessing
from keras_advdetect.data.resampling import INTERPOLATIONS

# Adds a command from its function, an example and its shared options. It returns the command's `add_argument`.
NewCommand = Callable[..., Callable[..., Any]]

DATA = (
    "a folder with a sub-folder for each class, a .csv file with the columns path and label, an .npz file, "
    "TFRecords, or a TFDS name such as mnist or mnist@test"
)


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


def colour(text: str) -> Any:
    """A name, a grey level, or three levels with commas."""
    if not text[:1].isdecimal():
        return text
    return channels(text) if "," in text else amount(text)


def preprocessing(args: argparse.Namespace, base: Preprocessing | None = None) -> Preprocessing:
    """`base`, or the default, with the changes that the options of `PREPROCESSING` ask for."""
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Preprocessing)}
    changes = {name: value for name, value in given.items() if value is not None}
    return dataclasses.replace(base or Preprocessing(), **changes)


# None stands for an option that was not given, so that a guard's own setting holds.
PREPROCESSING: dict[str, dict[str, Any]] = {
    "--resize": {"choices": RESIZES, "help": "how a picture gets the model's aspect ratio (default: stretch)"},
    "--resize-to": {
        "type": count,
        "metavar": "SIDE",
        "help": "resize to this side first, such as 256, and cut the model's size from the centre",
    },
    "--interpolation": {
        "choices": INTERPOLATIONS,
        "metavar": "KERNEL",
        "help": f"one of {', '.join(INTERPOLATIONS)} (default: bilinear)",
    },
    "--antialias": {
        "action": argparse.BooleanOptionalAction,
        "help": "Pillow and load_img antialias, which is the default; tf.image and image_dataset_from_directory do not",
    },
    "--background": {
        "type": colour,
        "metavar": "COLOUR",
        "help": "behind transparent parts: a name, a grey level, or R,G,B (default: white)",
    },
    "--white-level": {
        "type": count,
        "metavar": "VALUE",
        "help": "white in 16-bit files, such as 4095 for 12-bit data (default: found while fitting)",
    },
}

SHARED: dict[str, dict[str, Any]] = {
    **PREPROCESSING,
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
    "--class-names": {"nargs": "+", "metavar": "NAME", "help": "the classes in the model's order, if not A to Z"},
    "--seed": {"type": int, "help": "makes the result repeatable"},
    "--json": {"action": "store_true", "help": "print the result as JSON"},
    "--quiet": {"action": "store_true", "help": "show no progress"},
}
