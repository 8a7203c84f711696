"""The command `evaluate`."""

import argparse
from argparse import Namespace
from pathlib import Path

import keras_advdetect as kad
from keras_advdetect.cli.common import Result, check_writable, load_guard
from keras_advdetect.cli.options import NewCommand, count, rate
from keras_advdetect.evaluation.report import check_path


def register(command: NewCommand) -> None:
    example = "guard.keras test/ --output report.html --max-false-alarms 2%"
    add = command(evaluate, example, "guard", "data", "--seed")
    add("--output", "-o", type=Path, action="append", default=[], help="an .html or .json report; may be repeated")
    add("--max-images", type=count, default=200, help="how many images are attacked (default: %(default)s)")
    add("--adaptive", action=argparse.BooleanOptionalAction, default=True, help="whether to attack the guard itself")
    add("--max-false-alarms", type=rate, metavar="RATE", help="exit with 1 if more clean images are flagged")
    add("--max-undetected", type=rate, metavar="RATE", help="exit with 1 if more get through, over all attacks run")


def evaluate(args: Namespace) -> Result:
    """Attack a guard, and report what gets through."""
    for path in args.output:
        check_path(path)
        check_writable(path)
    options = {"adaptive": args.adaptive, "max_images": args.max_images, "seed": args.seed, "verbose": not args.quiet}
    report = kad.evaluate(load_guard(args.guard), args.data, **options)
    for path in args.output:
        report.save(path)
    breaches = report.breaches(args.max_false_alarms, args.max_undetected)
    return Result("\n".join([str(report), *breaches]), {**report.to_dict(), "breaches": breaches}, int(bool(breaches)))
