"""The command `scan`."""

import collections
import csv
import dataclasses
import itertools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import keras_advdetect as kad
from keras_advdetect.backend.batching import batch_size
from keras_advdetect.backend.threads import prefetched
from keras_advdetect.cli.common import Result, check_writable, load_guard
from keras_advdetect.cli.options import PREPROCESSING, NewCommand, preprocessing
from keras_advdetect.data import formats, pictures
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.files import replacing
from keras_advdetect.guard import OUTPUTS
from keras_advdetect.progress import progress
from keras_advdetect.serving.signatures import REFUSED

ANSWERS = (*OUTPUTS, "score", "likely_class")
COLUMNS = ("path", *OUTPUTS, "class_name", "error", "score", "likely_class")
NAMED = 3  # of the files passed over, in the summary


def register(command: NewCommand) -> None:
    add = command(scan, "guard.keras uploads/ --output flags.csv", "guard", "--bounds", *PREPROCESSING)
    add("folder", type=Path, help="pictures, at any depth, or one picture")
    add("--output", "-o", type=Path, required=True, help="the CSV file to write")


def scan(args: Namespace) -> Result:
    """Judge every picture in a folder, and write a CSV file."""
    if not args.folder.exists():
        raise FileNotFoundError(f"{args.folder} does not exist.")
    check_writable(args.output)
    if args.output.suffix.lower() in (".keras", *formats.SUFFIXES):
        raise ValueError(f"--output is the CSV file to write. Received: {args.output}")
    guard = load_guard(args.guard)
    spec = guard.card.pixels
    spec = dataclasses.replace(
        spec, bounds=args.bounds or spec.bounds, preprocessing=preprocessing(args, spec.preprocessing)
    )
    spec.preprocessing.check_size(spec.shape[:2])
    if not spec.takes_pictures:
        raise ValueError(f"Picture files suit models with 1 or 3 channels. This guard takes {spec.shape}.")
    total, others, examples = _count(args.folder)
    skipped = f"Passed over {others} that are hidden or not pictures: {', '.join(examples)}"
    skipped += " and more." if others > NAMED else "."
    if not total:
        raise ValueError(f"{args.folder} holds no pictures. {skipped if others else 'It is empty.'}")
    counts = collections.Counter(pictures=0, flagged=0, unreadable=0, scaling_attacks=0, passed_over=others)
    with (
        replacing(args.output) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
        progress("Scanning", total, not args.quiet) as advance,
    ):
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for row in _judged(guard, spec, formats.find(args.folder)):
            writer.writerow({key: _as_cell(value) for key, value in row.items()})
            counts.update(pictures=1, flagged=int(row["is_adversarial"]))
            if "error" in row:
                counts["scaling_attacks" if isinstance(row["error"], pictures.ScalingAttack) else "unreadable"] += 1
            advance(1)
    lines = ["Flagged {flagged} of {pictures} pictures, {unreadable} of them as unreadable".format(**counts)]
    lines[0] += f" and {counts['scaling_attacks']} as image-scaling attacks." if counts["scaling_attacks"] else "."
    if others:
        lines.append(skipped)
    return Result(" ".join([*lines, f"Wrote {args.output}."]), {"path": str(args.output), **counts})


def _count(folder: Path) -> tuple[int, int, list[str]]:
    """The number of pictures, the number of other entries, and the names of the first of those."""
    total, others, examples = 0, 0, []
    for file, is_picture in formats.walk(folder):
        total, others = total + is_picture, others + (not is_picture)
        if not is_picture and others <= NAMED:
            examples.append(ascii(file.name))  # a name may hold a terminal's control codes
    return total, others, examples


def _judged(guard: kad.GuardedModel, spec: InputSpec, files: Iterator[Path]) -> Iterator[dict[str, Any]]:
    def image(file: Path) -> np.ndarray | ValueError:
        try:
            return pictures.model_input(file, spec)
        except ValueError as error:
            return type(error)(str(error))  # without the traceback, which holds the whole picture

    names = guard.card.class_names
    batches = iter(lambda: list(itertools.islice(files, batch_size(spec.shape))), [])
    for loaded in prefetched(lambda batch: {file: image(file) for file in batch}, batches):
        good = [each for each in loaded.values() if isinstance(each, np.ndarray)]
        outputs = guard.inspect(np.reshape(good, (-1, *spec.shape)))
        answers = zip(*(outputs[name].tolist() for name in ANSWERS), strict=True)
        for file, each in loaded.items():
            row: dict[str, Any]
            if isinstance(each, ValueError):
                row = {"is_adversarial": True, "score": REFUSED["score"], "error": each}
            else:
                row = dict(zip(ANSWERS, next(answers), strict=True))
                row["class_name"] = names[row["class_id"]] if names else ""
            yield {"path": str(file), **row}


def _as_cell(value: Any) -> Any:
    """A number as it is, and text in a form that no spreadsheet takes for a formula."""
    if isinstance(value, int | float):
        return value
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
