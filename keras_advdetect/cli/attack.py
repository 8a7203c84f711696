"""The command `attack`."""

import collections
import dataclasses
import inspect
import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import keras_advdetect as kad
from keras_advdetect.attacks.victim import Target
from keras_advdetect.backend.batching import batch_size
from keras_advdetect.cli.common import Result
from keras_advdetect.cli.options import PREPROCESSING, NewCommand, amount, count, preprocessing
from keras_advdetect.data import Described, ImageSet, InputSpec, pictures
from keras_advdetect.files import replacing
from keras_advdetect.guard import load
from keras_advdetect.loading import read
from keras_advdetect.progress import progress

MAX_VALUES = 1 << 25  # in the full-size pictures that are held at once


def _needs_no_arguments(kind: Any) -> bool:
    if not (inspect.isclass(kind) and issubclass(kind, kad.attacks.Attack)) or inspect.isabstract(kind):
        return False
    return all(each.default is not each.empty for each in inspect.signature(kind).parameters.values())


ATTACKS = {
    name.lower(): kind
    for name in sorted(kad.attacks.__all__)
    if _needs_no_arguments(kind := getattr(kad.attacks, name))
}


def setting(text: str) -> tuple[str, int | float]:
    """NAME=NUMBER."""
    name, value = text.split("=")
    return name.replace("-", "_"), int(value) if value.isdecimal() else amount(value)


def register(command: NewCommand) -> None:
    example = "model.keras pictures/ --attack pgd --epsilon 8/255 --output attacked/"
    add = command(attack, example, "model", "data", "--bounds", "--class-names", "--seed", *PREPROCESSING)
    add("--output", "-o", type=Path, required=True, help="a new folder for the pictures, by their true class")
    names = f"one of {', '.join(ATTACKS)} (default: %(default)s)"
    add("--attack", type=str.lower, choices=ATTACKS, default="pgd", metavar="NAME", help=names)
    add("--epsilon", type=amount, help="the budget, as a fraction of the pixel range (default: 8/255)")
    add("--norm", choices=["inf", "2", "1"], help="the budget's norm")
    add("--steps", type=count, help="the number of steps, or of queries for an attack that has no gradients")
    other = "any other number that the attack takes, such as area=0.05 for patch; may be repeated"
    add("--set", type=setting, action="append", default=[], metavar="NAME=NUMBER", help=other)
    add("--max-images", type=count, default=1000, help="(default: %(default)s)")


def attack(args: Namespace) -> Result:
    """Write attacked copies of pictures as PNG files, each at its own size."""
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise FileExistsError(f"{args.output} exists. Give a new folder.")
    method, model = _chosen(args), load(args.model)
    classifier = kad.Classifier(model, bounds=args.bounds)
    clean = _read(args, classifier, getattr(model, "card", None))
    target = dataclasses.replace(Target.of(model), classifier=classifier.with_bounds(clean.spec.bounds))
    fooled = 0
    with replacing(args.output) as partial, progress("Attacking", len(clean), not args.quiet) as advance:
        for rows, attacked in _attacked(method, target, clean):
            files = [tf.io.encode_png(picture).numpy() for picture in attacked]
            for row, file in zip(rows, files, strict=True):
                folder = partial / _folder_name(clean, clean.labels[row])
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{row:06}.png").write_bytes(file)
            fooled += int(np.sum(classifier.predict(_as_seen(attacked, clean.spec)).argmax(1) != clean.labels[rows]))
            advance(len(rows))
    text = f"Wrote {len(clean)} pictures to {args.output}. The classifier has {fooled} of them wrong."
    return Result(text, {"path": str(args.output), "pictures": len(clean), "misclassified": fooled})


def _chosen(args: Namespace) -> kad.attacks.Attack:
    kind = ATTACKS[args.attack]
    fields = {field.name for field in dataclasses.fields(kind)} - {"quantize", "seed", "targeted"}
    given = {"epsilon": args.epsilon, "norm": args.norm, "queries" if "queries" in fields else "steps": args.steps}
    options = {key: value for key, value in [*given.items(), *args.set] if value is not None}
    if unknown := set(options) - fields:
        raise ValueError(f"{args.attack} takes no {min(unknown)}. It takes: {', '.join(sorted(fields))}.")
    return kind(**options, quantize=True, seed=args.seed)


def _read(args: Namespace, classifier: kad.Classifier, card: Any) -> ImageSet:
    """The clean images. A guard knows how to read them, unless an option says otherwise."""
    options: dict[str, Any] = {"split": "test", "verbose": not args.quiet}
    if card:
        declared = preprocessing(args, card.pixels.preprocessing)
        spec = dataclasses.replace(card.pixels, bounds=args.bounds or card.pixels.bounds, preprocessing=declared)
        options |= {"spec": spec, "class_names": card.class_names}
    ds = Described(args.data, preprocessing(args), args.class_names)
    return read(classifier, ds, args.max_images, args.seed or 0, **options)


def _attacked(method: kad.attacks.Attack, target: Target, clean: ImageSet) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of rows of `clean`, with their attacked 8-bit pictures."""
    spec, needs_guard = clean.spec, _needs_guard(method, target)
    if needs_guard and target.guard and not spec.preprocessing.keeps_pixels:
        raise ValueError(f"{type(method).__name__} runs at the model's size, and this guard would resize that again.")

    def original(row: int) -> np.ndarray:
        if needs_guard or clean.files is None:
            return spec.to_unit(clean.images[row]).clip(0, 1)
        return pictures.full_size(clean.files[row], spec)

    groups = collections.defaultdict(list)  # an attack is compiled once for each size
    for row in range(len(clean)):
        groups[original(row).shape].append(row)
    for shape, members in groups.items():
        size = batch_size(shape) if shape == spec.unit_shape else max(MAX_VALUES // math.prod(shape), 1)
        for rows in np.split(np.array(members), range(size, len(members), size)):
            if shape == spec.unit_shape and spec.preprocessing.keeps_pixels:
                yield rows, spec.to_pictures(method(target, clean.images[rows], clean.labels[rows]))
                continue
            originals = np.stack([original(row) for row in rows])
            unit = kad.attacks.ThroughResize(method)(target, originals, clean.labels[rows], spec=spec)
            yield rows, np.round(255 * (unit[..., ::-1] if spec.bgr else unit)).astype(np.uint8)


def _needs_guard(method: kad.attacks.Attack, target: Target) -> bool:
    """Whether the attack uses the guard's detectors or its decoder, which `ThroughResize` does not pass on."""
    try:
        method.check(Target(kad.Classifier(dataclasses.replace(target.classifier.snapshot, decoder=None))))
    except (TypeError, ValueError):
        return True
    return False


def _as_seen(attacked: np.ndarray, spec: InputSpec) -> np.ndarray:
    """What the model gets from the files, with no check for scaling attacks in between."""
    prepared = [spec.preprocessing.prepare(tf.constant(picture), spec.shape)[0] for picture in attacked]
    return spec.from_pictures(np.stack(prepared))


def _folder_name(clean: ImageSet, label: int) -> str:
    """A name from a guard's file may be anything, and must not lead out of the output folder."""
    name = clean.class_names[label] if clean.class_names else ""
    return name if Path(name).name == name and name.strip(".") else str(label)
