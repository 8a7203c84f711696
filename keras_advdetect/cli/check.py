"""The command `check`: does the main job work on this machine's device, and how fast?"""

import contextlib
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import keras_advdetect as kad
from keras_advdetect import digits
from keras_advdetect.backend.devices import describe
from keras_advdetect.cli.common import Result
from keras_advdetect.cli.options import DATA, NewCommand
from keras_advdetect.data import ImageSet
from keras_advdetect.guard import load
from keras_advdetect.loading import read
from keras_advdetect.metrics import Rate
from keras_advdetect.progress import progress

IMAGES = 1_500  # are read, or as many as the data has
TESTED_SHARE = 0.3  # of those are kept from fitting
ATTACKED = 64
MIN_AGREEMENT = 0.99  # an image that lies on the threshold may fall either way
MIN_DETECTION = 0.75


class Check(NamedTuple):
    """A share that was measured, and whether it is as it should be."""

    name: str
    rate: Rate
    passed: bool


def register(command: NewCommand) -> None:
    add = command(check, "model.keras pictures/")
    add("model", type=Path, nargs="?", help="a .keras classifier (default: a small one of digits, trained now)")
    add("data", nargs="?", help=f"clean images for it: {DATA}")


def check(args: Namespace) -> Result:
    """Fit, attack and export on the device that TensorFlow finds, time each, and compare the answers with a CPU's."""
    if args.model and not args.data:
        raise ValueError("Give clean images for the model too, or give neither.")
    verbose, seconds = not args.quiet, dict[str, float]()

    @contextlib.contextmanager
    def timed(label: str) -> Iterator[None]:
        start = time.perf_counter()
        with progress(label, None, verbose):
            yield
        seconds[label] = time.perf_counter() - start

    model, clean = _subject(args)
    tested = round(TESTED_SHARE * len(clean))
    test, few = clean[:tested], clean[: min(tested, ATTACKED)]
    with timed(f"Fitting on {len(clean) - tested} images"):
        guard = kad.fit_detectors(model, clean[tested:], seed=0, verbose=False)
    with timed(f"PGD on {len(few)} images"):
        strong = kad.attacks.PGD(guard.card.budget, 10, seed=0)(guard, few.images, few.labels)
    with timed(f"Carlini-Wagner on {len(few)} images"):
        minimal = kad.attacks.CarliniWagner()(guard, few.images, few.labels)
    images = np.concatenate([test.images, strong, minimal])
    with timed(f"Judging {len(images)} images"):
        here = guard.predict(images, verbose=0)
    with tempfile.TemporaryDirectory() as folder, timed("Exporting, and judging them on the CPU"):
        version = kad.export(guard, folder)
        with tf.device("CPU"):
            served = _served(version, images)

    checks = compare(here, served, test, len(few))
    lines = [
        f"TensorFlow {tf.__version__} and Keras {keras.__version__}, on {describe()}. Times include compiling.",
        *(f"  {label:42}{took:7.1f} s" for label, took in seconds.items()),
        *(f"{'pass' if each.passed else 'FAIL'}  {each.name}: {each.rate}" for each in checks),
    ]
    facts = [{"name": each.name, **each.rate._asdict(), "passed": each.passed} for each in checks]
    status = int(not all(each.passed for each in checks))
    return Result("\n".join(lines), {"device": describe(), "seconds": seconds, "checks": facts}, status)


def _subject(args: Namespace) -> tuple[keras.Model, ImageSet]:
    if args.model:
        model, ds = load(args.model), args.data
    else:
        images, labels = digits.load()
        model, ds = digits.train_classifier(images[:3000], labels[:3000]), (images[3000:], labels[3000:])
    return model, read(kad.Classifier(model), ds, IMAGES).distinct()


def _served(version: str, images: np.ndarray) -> dict[str, np.ndarray]:
    export = tf.saved_model.load(version)
    signature = export.signatures["serving_default"]
    dtype = signature.structured_input_signature[1]["images"].dtype
    parts = [signature(images=tf.cast(part, dtype)) for part in np.array_split(images, len(images) // 16 + 1)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def compare(here: dict[str, np.ndarray], cpu: dict[str, np.ndarray], test: ImageSet, attacked: int) -> list[Check]:
    """The rows of the answers are the test images, then so many under PGD, and then as many under Carlini-Wagner."""
    clean, strong, minimal = slice(len(test)), slice(len(test), -attacked), slice(-attacked, None)
    labels = test.labels[:attacked]
    agree = Rate.of((here["class_id"] == cpu["class_id"]) & (here["is_adversarial"] == cpu["is_adversarial"]))
    alarms = Rate.of(cpu["is_adversarial"][clean])
    caught = Rate.of(cpu["is_adversarial"][strong][cpu["class_id"][strong] != labels])
    fooling = Rate.of((cpu["class_id"][minimal] != labels)[here["class_id"][minimal] != labels])
    return [
        Check("The export on the CPU gives the same class and flag", agree, agree.value >= MIN_AGREEMENT),
        # A threshold from a few hundred images scatters, so only three times the 1% asked for is a fault.
        Check("The threshold holds on the CPU, where it flags of clean images", alarms, alarms.interval[0] <= 0.03),
        Check("Minimal attacks still fool the model on the CPU", fooling, 0 < fooling.total == fooling.hits),
        Check("The guard flags PGD", caught, caught.value >= MIN_DETECTION),
    ]
