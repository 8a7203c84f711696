"""The command `fit`."""

from argparse import Namespace
from pathlib import Path

import keras_advdetect as kad
from keras_advdetect.cli.common import Result, check_guard_path, load_guard, saved
from keras_advdetect.cli.options import PREPROCESSING, NewCommand, preprocessing
from keras_advdetect.fitting.assembly import PRESETS
from keras_advdetect.guard import load


def register(command: NewCommand) -> None:
    example = "model.keras pictures/ --output guard.keras"
    add = command(fit, example, "model", "data", "--fpr", "--bounds", "--class-names", "--seed", *PREPROCESSING)
    add("--output", "-o", type=Path, default="guard.keras", help="the guard to write (default: %(default)s)")
    add("--validation-data", help="clean images to set the threshold on (default: a part of the data)")
    add("--detectors", choices=PRESETS, default="default", help="which guard to build")
    add("--start-from", type=Path, metavar="GUARD", help="the guard from before a retraining, to fit faster")
    add("--taps", nargs="+", metavar="LAYER", help="the layers to watch (default: the last four stages)")


def fit(args: Namespace) -> Result:
    """Fit a guard to a classifier, on clean images."""
    check_guard_path(args.output)
    if args.output.resolve() == args.model.resolve():
        raise ValueError(f"The guard would replace the classifier {args.model}. Give another --output.")
    guard = kad.fit_detectors(
        load(args.model),
        args.data,
        validation_data=args.validation_data,
        fpr=args.fpr,
        detectors=args.detectors,
        taps=args.taps,
        bounds=args.bounds,
        preprocessing=preprocessing(args),
        class_names=args.class_names,
        start_from=args.start_from and load_guard(args.start_from),
        seed=args.seed,
        verbose=not args.quiet,
    )
    return saved(guard, args.output)
