"""The commands' options and help."""

import argparse
from fractions import Fraction
from pathlib import Path
from typing import Any

import keras_advdetect as kad
from keras_advdetect.cli import commands, demo, pictures
from keras_advdetect.fitting.assembly import PRESETS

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


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="keras-advdetect",
        description=kad.__doc__,
        epilog="Exit codes: 0 done, 1 a guard is past a limit given to `evaluate`, 2 bad input.",
    )
    root.add_argument("--version", action="version", version=kad.__version__)
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: Any, example: str, *shared: str) -> Any:
        each = subparsers.add_parser(
            run.__name__,
            help=run.__doc__,
            description=run.__doc__,
            epilog=f"example:\n  keras-advdetect {run.__name__} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        each.set_defaults(run=run)
        for name in (*shared, "--json", "--quiet"):
            each.add_argument(name, **SHARED[name])
        return each.add_argument

    add = command(demo.demo, "--output demo")
    add("--output", "-o", type=Path, help="a folder in which to keep the guard and its export")

    example = "model.keras pictures/ --output guard.keras"
    add = command(commands.fit, example, "model", "data", "--fpr", "--bounds", "--class-names", "--seed")
    add("--output", "-o", type=Path, default="guard.keras", help="the guard to write (default: %(default)s)")
    add("--validation-data", help="clean images to set the threshold on (default: a part of the data)")
    add("--detectors", choices=PRESETS, default="default", help="which guard to build")
    add("--taps", nargs="+", metavar="LAYER", help="the layers to watch (default: the last four stages)")

    add = command(commands.calibrate, "guard.keras recent/ --fpr 0.001", "guard", "data", "--fpr")
    add("--output", "-o", type=Path, help="the guard to write (default: replace the one given)")

    example = "guard.keras test/ --output report.html --max-false-alarms 2%"
    add = command(commands.evaluate, example, "guard", "data", "--seed")
    add("--output", "-o", type=Path, action="append", default=[], help="an .html or .json report; may be repeated")
    add("--max-images", type=count, default=200, help="how many images are attacked (default: %(default)s)")
    add("--adaptive", action=argparse.BooleanOptionalAction, default=True, help="whether to attack the guard itself")
    add("--max-false-alarms", type=rate, metavar="RATE", help="exit with 1 if more clean images are flagged")
    add("--max-undetected", type=rate, metavar="RATE", help="exit with 1 if more get through, over all attacks run")

    add = command(pictures.scan, "guard.keras uploads/ --output flags.csv", "guard", "--bounds")
    add("folder", type=Path, help="pictures, at any depth, or one picture")
    add("--output", "-o", type=Path, required=True, help="the CSV file to write")

    example = "model.keras pictures/ --attack pgd --epsilon 8/255 --output attacked/"
    add = command(pictures.attack, example, "model", "data", "--bounds", "--class-names", "--seed")
    add("--output", "-o", type=Path, required=True, help="a new folder for the pictures, by their true class")
    add("--attack", type=str.lower, choices=pictures.ATTACKS, default="pgd", help="(default: %(default)s)")
    add("--epsilon", type=amount, help="the budget, as a fraction of the pixel range (default: 8/255)")
    add("--norm", choices=["inf", "2", "1"], help="the budget's norm")
    add("--steps", type=count, help="steps, or queries for square")
    add("--max-images", type=count, default=1000, help="(default: %(default)s)")

    add = command(commands.export, "guard.keras models/guard", "guard")
    add("model_dir", type=Path, help="the folder of numbered versions")
    add("--details", action="store_true", help="add a signature with the scores, which help an attacker")

    add = command(commands.serve, "models/guard --port 8500 --model-name guard")
    add("model_dir", type=Path, help="the folder of numbered versions; the newest is served")
    add("--port", type=int, default=8500, help="0 takes a free one (default: %(default)s)")
    add("--model-name", default="guard", help="(default: %(default)s)")
    add("--host", default="127.0.0.1", help="0.0.0.0 opens it to the network, without TLS (default: %(default)s)")
    return root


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
