"""The whole job in one go, on the digits that come with the package."""

import tempfile
from argparse import Namespace
from pathlib import Path

import keras_advdetect as kad
from keras_advdetect import digits
from keras_advdetect.cli.common import Result
from keras_advdetect.cli.options import NewCommand
from keras_advdetect.metrics import Rate
from keras_advdetect.progress import progress

ATTACKS = {
    "FGSM": kad.attacks.FGSM(0.2),
    "PGD": kad.attacks.PGD(0.2, seed=0),
    "Carlini-Wagner": kad.attacks.CarliniWagner(),
    "PGD on the guard itself": kad.attacks.WeightedPGD(0.2),
}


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

    lines = [
        f"The classifier has {right.mean():.1%} of {len(right)} new digits right.",
        "Flagged over gRPC, of clean digits and of the attacks that fooled the classifier:",
        *(f"  {name:26}{rate.hits:4} of {rate.total:<5}{rate.value:7.1%}" for name, rate in flagged.items()),
        "The last attacker has the guard's gradients. `evaluate` measures that case, and `hardened` resists it.",
    ]
    return Result("\n".join(lines), {"accuracy": right.mean(), "flagged": {k: v._asdict() for k, v in flagged.items()}})
