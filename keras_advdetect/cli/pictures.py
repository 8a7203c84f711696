"""The commands that work on picture files."""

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
from PIL import Image

import keras_advdetect as kad
from keras_advdetect.classifier import handful, read
from keras_advdetect.cli.commands import Result, check_writable, load_guard, named
from keras_advdetect.data import pictures
from keras_advdetect.files import replacing
from keras_advdetect.guard import OUTPUTS, load
from keras_advdetect.pixels import Pixels
from keras_advdetect.progress import progress

ATTACKS = {
    name.lower(): getattr(kad.attacks, name)
    for name in (
        "FGSM",
        "BIM",
        "PGD",
        "MIM",
        "AutoPGD",
        "AveragedPGD",
        "DeepFool",
        "CarliniWagner",
        "RBIM",
        "Square",
        "WeightedPGD",
    )
}


def scan(args: Namespace) -> Result:
    """Judge every picture in a folder, and write a CSV file."""
    if not args.folder.exists():
        raise FileNotFoundError(f"{args.folder} does not exist.")
    check_writable(args.output)
    if args.output.suffix.lower() in (".keras", *pictures.SUFFIXES):
        raise ValueError(f"--output is the CSV file to write. Received: {args.output}")
    guard = load_guard(args.guard)
    pixels = dataclasses.replace(guard.card.pixels, bounds=args.bounds or guard.card.pixels.bounds)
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
        for row in _judged(guard, pixels, pictures.find(args.folder)):
            writer.writerow({key: _as_text(value) if isinstance(value, str) else value for key, value in row.items()})
            counts.update(pictures=1, flagged=int(row["is_adversarial"]), unreadable=int("error" in row))
            advance(1)
    text = "Flagged {flagged} of {pictures} pictures, {unreadable} of them as unreadable.".format(**counts)
    return Result(f"{text} Wrote {args.output}.", {"path": str(args.output), **counts})


def _judged(guard: kad.GuardedModel, pixels: Pixels, files: Iterator[Path]) -> Iterator[dict[str, Any]]:
    def picture(file: Path) -> np.ndarray | str:
        try:
            return np.asarray(pictures.resize(pictures.read(file), pixels.shape))
        except ValueError as error:
            return str(error)

    names = guard.card.class_names
    with ThreadPoolExecutor(2) as pool:
        while batch := list(itertools.islice(files, handful(pixels.shape))):
            loaded = list(pool.map(picture, batch))
            good = np.array([each for each in loaded if not isinstance(each, str)], np.uint8)
            outputs = guard.inspect(pixels.from_pictures(good.reshape(-1, *pixels.unit_shape)))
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


def attack(args: Namespace) -> Result:
    """Write attacked copies of images, as PNG files."""
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise FileExistsError(f"{args.output} exists. Give a new folder.")
    kind = ATTACKS[args.attack]
    fields = {field.name for field in dataclasses.fields(kind)}
    given = {"epsilon": args.epsilon, "norm": args.norm, "queries" if "queries" in fields else "steps": args.steps}
    options = {key: value for key, value in given.items() if value is not None}
    if unknown := set(options) - fields:
        raise ValueError(f"{args.attack} takes no --{min(unknown)}.")
    method, model = kind(**options, quantize=True, seed=args.seed), load(args.model)
    classifier, card = kad.Classifier(model, bounds=args.bounds), getattr(model, "card", None)
    known = {"pixels": card.pixels, "class_names": card.class_names} if card and not args.bounds else {}
    clean = read(
        classifier, named(args), args.max_images, args.seed or 0, split="test", verbose=not args.quiet, **known
    )
    with progress("Attacking", len(clean), not args.quiet) as advance:
        images = method(classifier.within(clean.pixels), clean.images, clean.labels, on_batch=advance)
    with replacing(args.output) as partial:
        for index, (picture, label) in enumerate(zip(clean.pixels.to_pictures(images), clean.labels, strict=True)):
            # A name from a guard's file may be anything, and must not lead out of the folder.
            name = clean.class_names[label] if clean.class_names else ""
            folder = partial / (name if Path(name).name == name and name.strip(".") else str(label))
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture).save(folder / f"{index:06}.png")
    fooled = int(np.sum(classifier.predict(images).argmax(1) != clean.labels))
    text = f"Wrote {len(clean)} pictures to {args.output}. The classifier has {fooled} of them wrong."
    return Result(text, {"path": str(args.output), "pictures": len(clean), "misclassified": fooled})
