"""The command `scan`."""

import collections
import csv
import dataclasses
import itertools
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import keras_advdetect as kad
from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.cli.common import Result, check_writable, load_guard
from keras_advdetect.cli.options import NewCommand
from keras_advdetect.data import pictures
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.files import replacing
from keras_advdetect.guard import OUTPUTS
from keras_advdetect.progress import progress


def register(command: NewCommand) -> None:
    add = command(scan, "guard.keras uploads/ --output flags.csv", "guard", "--bounds")
    add("folder", type=Path, help="pictures, at any depth, or one picture")
    add("--output", "-o", type=Path, required=True, help="the CSV file to write")


def scan(args: Namespace) -> Result:
    """Judge every picture in a folder, and write a CSV file."""
    if not args.folder.exists():
        raise FileNotFoundError(f"{args.folder} does not exist.")
    check_writable(args.output)
    if args.output.suffix.lower() in (".keras", *pictures.SUFFIXES):
        raise ValueError(f"--output is the CSV file to write. Received: {args.output}")
    guard = load_guard(args.guard)
    spec = dataclasses.replace(guard.card.pixels, bounds=args.bounds or guard.card.pixels.bounds)
    if not (total := sum(1 for _ in pictures.find(args.folder))):
        raise ValueError(f"{args.folder} holds no pictures ({', '.join(pictures.SUFFIXES)}).")
    counts = collections.Counter(pictures=0, flagged=0, unreadable=0)
    with (
        replacing(args.output) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
        progress("Scanning", total, not args.quiet) as advance,
    ):
        writer = csv.DictWriter(file, ["path", *OUTPUTS, "class_name", "error"])
        writer.writeheader()
        for row in _judged(guard, spec, pictures.find(args.folder)):
            writer.writerow({key: _as_text(value) if isinstance(value, str) else value for key, value in row.items()})
            counts.update(pictures=1, flagged=int(row["is_adversarial"]), unreadable=int("error" in row))
            advance(1)
    text = "Flagged {flagged} of {pictures} pictures, {unreadable} of them as unreadable.".format(**counts)
    return Result(f"{text} Wrote {args.output}.", {"path": str(args.output), **counts})


def _judged(guard: kad.GuardedModel, spec: InputSpec, files: Iterator[Path]) -> Iterator[dict[str, Any]]:
    def picture(file: Path) -> np.ndarray | str:
        try:
            return np.asarray(pictures.resize(pictures.read(file), spec.shape))
        except ValueError as error:
            return str(error)

    names = guard.card.class_names
    with ThreadPoolExecutor(2) as pool:
        while batch := list(itertools.islice(files, chunk_size(spec.shape))):
            loaded = list(pool.map(picture, batch))
            good = np.array([each for each in loaded if not isinstance(each, str)], np.uint8)
            outputs = guard.inspect(spec.from_pictures(good.reshape(-1, *spec.unit_shape)))
            answers = zip(*(outputs[name].tolist() for name in OUTPUTS), strict=True)
            for file, each in zip(batch, loaded, strict=True):
                if isinstance(each, str):
                    yield {"path": str(file), "is_adversarial": True, "error": each}
                else:
                    row = dict(zip(OUTPUTS, next(answers), strict=True))
                    yield {"path": str(file), **row, "class_name": names[row["class_id"]] if names else ""}


def _as_text(cell: str) -> str:
    """A cell that no spreadsheet takes for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
