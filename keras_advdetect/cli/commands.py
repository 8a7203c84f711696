"""The commands that are a library call each."""

import json
import os
import signal
import threading
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import keras_advdetect as kad
from keras_advdetect.evaluation.report import check_path
from keras_advdetect.guard import load
from keras_advdetect.progress import progress


class Result(NamedTuple):
    text: str
    facts: dict[str, Any]
    status: int = 0


def fit(args: Namespace) -> Result:
    """Fit a guard to a classifier, on clean images."""
    _check_guard_path(args.output)
    if args.output.resolve() == args.model.resolve():
        raise ValueError(f"The guard would replace the classifier {args.model}. Give another --output.")
    guard = kad.fit_detectors(
        load(args.model),
        named(args),
        validation_data=args.validation_data,
        fpr=args.fpr,
        detectors=args.detectors,
        taps=args.taps,
        bounds=args.bounds,
        seed=args.seed,
        verbose=not args.quiet,
    )
    return _saved(guard, args.output)


def calibrate(args: Namespace) -> Result:
    """Move a guard's threshold, without fitting it again."""
    _check_guard_path(args.output or args.guard)
    guard = load_guard(args.guard).calibrate(args.data, args.fpr, verbose=not args.quiet)
    return _saved(guard, args.output or args.guard)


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


def export(args: Namespace) -> Result:
    """Write a guard as the next version for TF Serving."""
    guard = load_guard(args.guard)
    with progress("Exporting", None, not args.quiet):
        path = kad.export(guard, args.model_dir, details=args.details)
    return Result(path, {"path": path})


def serve(args: Namespace) -> Result:
    """Answer TF Serving's gRPC calls from an export."""
    stop = threading.Event()
    with kad.serving.Server(args.model_dir, port=args.port, model_name=args.model_name, host=args.host) as server:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        facts = {"model_name": args.model_name, "version": server.version, "address": server.address}
        print(
            json.dumps(facts) if args.json else "Serving {model_name} version {version} on {address}".format(**facts),
            flush=True,
        )
        while not stop.wait(0.2):  # a signal that lands on one of gRPC's threads does not wake this one
            pass
    return Result("Stopped.", {"stopped": True})


def load_guard(path: Path) -> kad.GuardedModel:
    if not isinstance(guard := load(path), kad.GuardedModel):
        raise ValueError(f"{path} is a model with no detectors. Make a guard of it with `keras-advdetect fit`.")
    return guard


def named(args: Namespace) -> Any:
    """The data, with the order of its classes if one was given."""
    if args.class_names and not Path(args.data).is_dir():
        raise ValueError(f"--class-names orders the sub-folders of a folder, and {args.data} is not one.")
    return kad.Folder(args.data, args.class_names) if args.class_names else args.data


def check_writable(path: Path) -> None:
    """Fail now, rather than after the work."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OSError(f"Cannot write the file {path}.")


def _check_guard_path(path: Path) -> None:
    if path.suffix != ".keras":
        raise ValueError(f"A guard is saved as a .keras file. Received: {path}")
    check_writable(path)


def _saved(guard: kad.GuardedModel, path: Path) -> Result:
    guard.save(path)
    card = guard.card
    text = (
        f"Wrote {path}. It takes images of shape {card.pixels.shape} in {card.pixels}, "
        f"and is set for {100 * (card.fpr or 0):g}% false alarms on {card.calibration_images} images."
    )
    if card.memorised:
        text += " They seem to be the classifier's training images: calibrate on new ones to catch more."
    return Result(text, {"path": str(path), **card.public()})
