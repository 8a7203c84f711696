"""The command `attack`."""

import dataclasses
from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image

import keras_advdetect as kad
from keras_advdetect.attacks.victim import Target
from keras_advdetect.cli.common import Result, named
from keras_advdetect.cli.options import NewCommand, amount, count
from keras_advdetect.files import replacing
from keras_advdetect.guard import load
from keras_advdetect.loading import read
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


def register(command: NewCommand) -> None:
    example = "model.keras pictures/ --attack pgd --epsilon 8/255 --output attacked/"
    add = command(attack, example, "model", "data", "--bounds", "--class-names", "--seed")
    add("--output", "-o", type=Path, required=True, help="a new folder for the pictures, by their true class")
    add("--attack", type=str.lower, choices=ATTACKS, default="pgd", help="(default: %(default)s)")
    add("--epsilon", type=amount, help="the budget, as a fraction of the pixel range (default: 8/255)")
    add("--norm", choices=["inf", "2", "1"], help="the budget's norm")
    add("--steps", type=count, help="steps, or queries for square")
    add("--max-images", type=count, default=1000, help="(default: %(default)s)")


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
    known = {"spec": card.pixels, "class_names": card.class_names} if card and not args.bounds else {}
    clean = read(
        classifier, named(args), args.max_images, args.seed or 0, split="test", verbose=not args.quiet, **known
    )
    with progress("Attacking", len(clean), not args.quiet) as advance:
        images = method(
            Target(classifier.with_bounds(clean.spec.bounds), Target.of(model).guard if card else None),
            clean.images,
            clean.labels,
            on_batch=advance,
        )
    with replacing(args.output) as partial:
        for index, (picture, label) in enumerate(zip(clean.spec.to_pictures(images), clean.labels, strict=True)):
            # A name from a guard's file may be anything, and must not lead out of the folder.
            name = clean.class_names[label] if clean.class_names else ""
            folder = partial / (name if Path(name).name == name and name.strip(".") else str(label))
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture).save(folder / f"{index:06}.png")
    fooled = int(np.sum(classifier.predict(images).argmax(1) != clean.labels))
    text = f"Wrote {len(clean)} pictures to {args.output}. The classifier has {fooled} of them wrong."
    return Result(text, {"path": str(args.output), "pictures": len(clean), "misclassified": fooled})
