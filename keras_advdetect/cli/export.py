"""The command `export`."""

from argparse import Namespace
from pathlib import Path

import keras_advdetect as kad
from keras_advdetect.cli.common import Result, load_guard
from keras_advdetect.cli.options import NewCommand
from keras_advdetect.progress import progress


def register(command: NewCommand) -> None:
    add = command(export, "guard.keras models/guard", "guard")
    add("model_dir", type=Path, help="the folder of numbered versions")
    add("--details", action="store_true", help="add a signature with the scores, which help an attacker")


def export(args: Namespace) -> Result:
    """Write a guard as the next version for TF Serving."""
    guard = load_guard(args.guard)
    with progress("Exporting", None, not args.quiet):
        path = kad.export(guard, args.model_dir, details=args.details)
    return Result(path, {"path": path})
