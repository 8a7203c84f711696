"""The parser of the command line."""

import argparse
from typing import Any

import keras_advdetect as kad
from keras_advdetect.cli import attack, calibrate, check, demo, evaluate, export, fit, scan, serve
from keras_advdetect.cli.options import PREPROCESSING, SHARED


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="keras-advdetect",
        description="Guard a Keras image classifier against adversarial inputs, measure the guard, and serve it.",
        epilog="Exit codes: 0 done, 1 a guard is past a limit given to `evaluate` or fails `check`, 2 bad input.",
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
        files = (
            each.add_argument_group(
                "preprocessing",
                "How a picture file becomes the model's input. A guard remembers what it was fitted with.",
            )
            if set(shared) & set(PREPROCESSING)
            else each
        )
        for name in (*shared, "--json", "--quiet"):
            (files if name in PREPROCESSING else each).add_argument(name, **SHARED[name])
        return each.add_argument

    for module in (demo, check, fit, calibrate, evaluate, scan, attack, export, serve):
        module.register(command)
    return root
