"""The command `calibrate`."""

from argparse import Namespace
from pathlib import Path

from keras_advdetect.cli.common import Result, check_guard_path, load_guard, saved
from keras_advdetect.cli.options import NewCommand, rate


def register(command: NewCommand) -> None:
    add = command(calibrate, "guard.keras recent/ --fpr 0.001", "guard", "data")
    add("--fpr", type=rate, help="the share of clean images that may be flagged (default: the guard's own rate)")
    add("--keep-outliers", action="store_true", help="count images that score like attacks as clean too")
    add("--output", "-o", type=Path, help="the guard to write (default: replace the one given)")


def calibrate(args: Namespace) -> Result:
    """Move a guard's threshold, without fitting it again."""
    check_guard_path(args.output or args.guard)
    guard = load_guard(args.guard).calibrate(
        args.data, args.fpr, keep_outliers=args.keep_outliers, verbose=not args.quiet
    )
    return saved(guard, args.output or args.guard)
