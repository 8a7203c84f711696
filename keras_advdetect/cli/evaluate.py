"""The command `evaluate`."""

import argparse
import dataclasses
from argparse import Namespace
from pathlib import Path

import keras_advdetect as kad
from keras_advdetect.cli.attack import ATTACKS
from keras_advdetect.cli.common import Result, check_writable, load_guard
from keras_advdetect.cli.options import NewCommand, amount, count, rate
from keras_advdetect.evaluation.report import check_path


def register(command: NewCommand) -> None:
    example = "guard.keras test/ --output report.html --max-false-alarms 2%"
    add = command(evaluate, example, "guard", "data", "--seed")
    add("--output", "-o", type=Path, action="append", default=[], help="an .html or .json report; may be repeated")
    several = {"nargs": "+", "action": "extend"}
    names = f"attacks to run in place of the standard ones: {', '.join(ATTACKS)}"
    add("--attack", type=str.lower, choices=ATTACKS, metavar="NAME", help=names, **several)
    add("--epsilon", type=amount, help="L-infinity budgets, such as 8/255 (default: from the guard)", **several)
    add("--attacked", metavar="DATA", help="pictures attacked elsewhere, in a sub-folder for each true class")
    add("--max-images", type=count, help="how many images are attacked (default: 200, or 32 photos)")
    add("--adaptive", action=argparse.BooleanOptionalAction, default=True, help="whether to attack the guard itself")
    gate = "exit with 1 unless the sample shows that"
    add("--max-false-alarms", type=rate, metavar="RATE", help=f"{gate} no more clean images are flagged")
    add("--max-undetected", type=rate, metavar="RATE", help=f"{gate} no more get through, over all attacks run")
    add("--min-detection", type=rate, metavar="RATE", help=f"{gate} so many attacks on the classifier are flagged")


def evaluate(args: Namespace) -> Result:
    """Attack a guard, and report what gets through."""
    for path in args.output:
        check_path(path)
        check_writable(path)
    guard = load_guard(args.guard)
    names = ("epsilon", "attacked", "adaptive", "max_images", "seed", *kad.evaluation.Limits._fields)
    attacks = args.attack and _attacks(args.attack, args.epsilon or [guard.card.budget])
    options = {name: getattr(args, name) for name in names}
    report = kad.evaluate(guard, args.data, attacks=attacks, verbose=not args.quiet, **options)
    for path in args.output:
        report.save(path)
    return Result(str(report), {**report.to_dict(), "breaches": report.breaches()}, int(report.passed is False))


def _attacks(names: list[str], radii: list[float]) -> list[kad.attacks.Attack]:
    """Each attack at each budget, or once if it takes none."""
    attacks = []
    for kind in (ATTACKS[name] for name in names):
        budgeted = any(field.name == "epsilon" for field in dataclasses.fields(kind))
        attacks += [kind(epsilon=radius) for radius in radii] if budgeted else [kind()]
    return attacks
