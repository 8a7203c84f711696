"""The whole job in one go, on the digits that come with the package."""

import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

import keras_advdetect as kad
from keras_advdetect import digits
from keras_advdetect.cli.common import Result
from keras_advdetect.cli.options import NewCommand
from keras_advdetect.metrics import Rate
from keras_advdetect.progress import progress

ATTACKS = {
    "FGSM": kad.attacks.FGSM(0.2),
    "PGD": kad.attacks.PGD(0.2, seed=0),
    "PGD, saved as a JPEG": kad.attacks.JpegPGD(0.2, quality=75),
    "Carlini-Wagner": kad.attacks.CarliniWagner(),
    "PGD on the guard itself": kad.attacks.WeightedPGD(0.2),
}
RETRIED, RETRIES = 60, 25  # digits, and queries for each


def register(command: NewCommand) -> None:
    add = command(demo, "--output demo")
    add("--output", "-o", type=Path, help="a folder in which to keep the guard and its export")


def demo(args: Namespace) -> Result:
    """Train a small classifier, guard it, serve it, and send it clean and attacked digits."""
    images, labels = digits.load()
    verbose, train, fit, test = not args.quiet, slice(3000), slice(3000, 5000), slice(5000, None)
    with progress("Training a classifier", None, verbose):
        model = digits.train_classifier(images[train], labels[train])
    guard = kad.fit_detectors(model, (images[fit], labels[fit]), seed=0, verbose=verbose)
    images, labels = images[test], labels[test]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.output or scratch)
        with progress("Exporting", None, verbose):
            guard.save(folder / "guard.keras")
            kad.export(guard, folder / "models")
        with kad.serving.Server(folder / "models", port=0) as server, kad.serving.Client(server.address) as client:
            clean = client.predict(images)
            right = clean["class_id"] == labels
            flagged = {"clean digits": Rate.of(clean["is_adversarial"])}
            images, labels = images[right][:200], labels[right][:200]
            for name, attack in ATTACKS.items():
                with progress(name, None, verbose):
                    answers = client.predict(attack(guard, images, labels))
                flagged[name] = Rate.of(answers["is_adversarial"][answers["class_id"] != labels])
            with progress("Retrying queries", None, verbose):
                few = images[:RETRIED], labels[:RETRIED]
                warped = kad.attacks.Warp()(guard.classifier, *few)
                with kad.serving.Server(folder / "models", port=0, history="memory", upstream=server.address) as front:
                    servers = {"without the history": server, "with the history": front}
                    through = {name: _retried(each.address, *few, warped) for name, each in servers.items()}

    lines = [
        f"The classifier has {right.mean():.1%} of {len(right)} new digits right.",
        "Flagged over gRPC, of clean digits and of the attacks that fooled the classifier:",
        *map(_line, flagged.items()),
        "The last attacker has the guard's gradients. `evaluate` measures that case, and `hardened` resists it.",
        "Digits that get through when an attacker with the classifier retries a warp, a little stronger each time:",
        *map(_line, through.items()),
    ]
    rates = {"flagged": flagged, "retried": through}
    facts = {title: {name: rate._asdict() for name, rate in each.items()} for title, each in rates.items()}
    return Result("\n".join(lines), {"accuracy": right.mean(), **facts})


def _retried(address: str, images: np.ndarray, labels: np.ndarray, attacked: np.ndarray) -> Rate:
    """The digits that get through when an attack is turned up, one query at a time, until one passes."""
    through = np.zeros(len(images), bool)
    with kad.serving.Client(address) as client:
        for strength in np.linspace(0, 1, RETRIES, dtype=np.float32):
            answers = client.predict(images + strength * (attacked - images))
            through |= (answers["class_id"] != labels) & ~answers["is_adversarial"]
    return Rate.of(through)


def _line(row: tuple[str, Rate]) -> str:
    name, rate = row
    return f"  {name:26}{rate.hits:4} of {rate.total:<5}{rate.value:7.1%}"
