"""Time each job through each interface, against its floor: the classifier's own passes that the job needs.

Each job runs in a process of its own, so its time includes compiling, and its peak memory is its own.
"""

import contextlib
import dataclasses
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

import keras_advdetect as kad
from benchmarks import common, tally
from keras_advdetect.backend.batching import batch_size
from keras_advdetect.data import formats, pictures
from keras_advdetect.files import replacing

a = kad.attacks
ATTACKS = [
    *(a.FGSM(), a.BIM(), a.PGD(steps=10), a.MIM(), a.AutoPGD(steps=10), a.AveragedPGD(steps=10), a.DeepFool()),
    *(a.CarliniWagner(steps=20), a.RBIM(steps=10), a.Square(queries=20), a.WeightedPGD(steps=10)),
]


@dataclasses.dataclass(frozen=True)
class Case:
    """A classifier, the folder that holds its pictures and results, and how many images are attacked."""

    model: Path
    folder: Path
    attacked: int
    reported: int

    def __truediv__(self, name: str) -> Path:
        return self.folder / name


def write_pictures(case: Case, data: str, counts: dict[str, int]) -> None:
    """Folders to fit and to test on."""
    shape = kad.Classifier(kad.guard.load(case.model)).input_shape
    images, labels = common.load(data, "train", shape)
    if sum(counts.values()) > len(images):
        raise ValueError(f"The data has {len(images)} images, and {sum(counts.values())} were asked for.")
    order = np.random.default_rng(0).permutation(len(images))
    for name, rows in zip(counts, np.split(order, np.cumsum(list(counts.values()))), strict=False):
        with replacing(case / name) as partial:
            for row in rows:
                (partial / str(labels[row])).mkdir(parents=True, exist_ok=True)
                picture = Image.fromarray(np.uint8(np.round(255 * images[row])).squeeze())
                picture.save(partial / f"{labels[row]}/{row}.png", compress_level=1)


def in_python(case: Case, job: str) -> dict[str, Any]:
    passes = tally.start()
    with _prepared(case, job) as (run, uncounted):
        passes.assign(tally.VIEWS * uncounted)
        return {"seconds": common.seconds(run), "passes": int(passes), "memory": common.peak_memory()}


@contextlib.contextmanager
def _prepared(case: Case, job: str) -> Iterator[tuple[Callable[[], Any], int]]:
    """The call to time, and how many images it passes through the guard that the tally cannot count."""
    name, _, interface = job.partition(", ")
    if name == "fit":
        model = kad.guard.load(case.model)
        yield lambda: kad.fit_detectors(model, case / "fit", seed=0).save(case / "guard.keras"), 0
        return
    guard, files = kad.guard.load(case / "guard.keras"), list(formats.find(case / "test"))
    spec = guard.card.pixels
    if attack := next((each for each in ATTACKS if type(each).__name__ == name), None):
        few = guard.read(case / "test", case.attacked)
        yield lambda: attack(guard, few.images, few.labels), 0
    elif name != "predict":
        calls = {
            "calibrate": lambda: guard.calibrate(case / "test"),
            "evaluate": lambda: kad.evaluate(guard, case / "test", max_images=case.reported, seed=0),
            "save": lambda: guard.save(case / "copy.keras"),
            "load": lambda: kad.guard.load(case / "guard.keras"),
            "export": lambda: kad.export(guard, case / "models"),
        }
        yield calls[name], 0
    else:
        images = np.empty((len(files), *spec.shape), np.float32)
        if interface != "files over gRPC":
            for row, file in enumerate(files):
                images[row] = pictures.model_input(file, spec)
        with _predictor(case, guard, interface) as predict:
            yield lambda: predict(files if interface == "files over gRPC" else images), len(files)


@contextlib.contextmanager
def _predictor(case: Case, guard: kad.GuardedModel, interface: str) -> Iterator[Callable[[Any], Any]]:
    if interface == "Python":
        yield lambda images: guard.predict(images, verbose=0)
    elif interface == "SavedModel":
        model, size = tf.saved_model.load(case / "models/1"), batch_size(guard.card.pixels.shape)
        serve = model.signatures["serving_default"]
        yield lambda images: [serve(tf.constant(part)) for part in np.split(images, range(size, len(images), size))]
    else:
        with kad.serving.Server(case / "models", port=0) as server, kad.serving.Client(server.address) as client:
            yield client.predict


def as_a_program(case: Case, python: str, words: list[Any]) -> dict[str, Any]:
    """Its start-up counts too."""
    for leftover in ("attacked", "pipeline"):
        shutil.rmtree(case / leftover, ignore_errors=True)
    command = [python, "-m", "benchmarks.tally", case / "tally.json", *words]
    took = common.seconds(lambda: subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr))
    return {"seconds": took, **json.loads((case / "tally.json").read_text())}


def programs(case: Case) -> dict[str, list[Any]]:
    guard, test, reported = case / "guard.keras", case / "test", ("--max-images", case.reported)
    commands = {
        "fit": [case.model, case / "fit", "-o", guard, "--seed", 0],
        "calibrate": [guard, test, "-o", case / "copy.keras"],
        "export": [guard, case / "models"],
        "scan": [guard, test, "-o", case / "scan.csv"],
        "attack": [guard, test, "--steps", 10, "--max-images", case.attacked, "-o", case / "attacked"],
        "evaluate": [guard, test, *reported, "--seed", 0, "-o", case / "report.html"],
    }
    # Any guard is blessed, so that the run goes on to the end.
    pipeline = ["--model", case.model, "--data", case / "fit", "--root", case / "pipeline", *reported, "--no-adaptive"]
    return {
        **{f"{name}, command": ["keras_advdetect_launcher.py", name, *words] for name, words in commands.items()},
        "pipeline, TFX": ["pipelines/local.py", *pipeline, "--max-false-alarms", 1, "--min-detection", 0],
    }


JOBS = [
    *("fit, Python", "fit, command", "save, Python", "load, Python", "export, Python", "export, command"),
    *(f"predict, {interface}" for interface in ("Python", "SavedModel", "gRPC", "files over gRPC")),
    *("scan, command", "calibrate, Python", "calibrate, command"),
    *(f"{type(attack).__name__}, Python" for attack in ATTACKS),
    *("attack, command", "evaluate, Python", "evaluate, command", "pipeline, TFX"),
]
PASSLESS = ("save", "load", "export")


def measure(case: Case, job: str, tfx_python: str) -> dict[str, Any]:
    python = tfx_python if job == "pipeline, TFX" else sys.executable
    words = programs(case).get(job)
    return as_a_program(case, python, words) if words else common.apart(in_python, case, job)[0]


def main() -> None:
    parser = common.parser(__doc__, "jobs")
    parser.add_argument("--fit", type=int, default=700, help="images to fit on")
    parser.add_argument("--test", type=int, default=300, help="images to predict on")
    parser.add_argument("--attacked", type=int, default=32, help="images for each attack")
    parser.add_argument("--reported", type=int, default=8, help="images that a report attacks")
    parser.add_argument("--only", default="", help="a regular expression for the jobs to run, after one `fit`")
    parser.add_argument("--tfx-python", default=".venv-tfx/bin/python", help="one that has the `tfx` extra")
    args = parser.parse_args()
    case = Case(args.model, args.output / f"{args.model.stem}-{args.fit}", args.attacked, args.reported)
    if not (case / "test").exists():
        shutil.rmtree(case.folder, ignore_errors=True)
        common.apart(write_pictures, case, args.data, {"fit": args.fit, "test": args.test})
    unit, rows = common.one_pass(args.model, args.output), []
    for job in JOBS:
        if (path := case / f"{job}.json").exists() or re.search(args.only, job):
            found = common.kept(path, lambda job=job: measure(case, job, args.tfx_python))
            ratio = "" if job.startswith(PASSLESS) else f"{found['seconds'] / (found['passes'] * unit):.2f}×"
            took = f"{found['seconds']:.1f} s", f"{found['seconds'] / unit:,.0f}"
            rows.append([job, *took, found["passes"], ratio, f"{found['memory']:.1f} GiB"])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    common.publish(
        case / "table.md",
        common.table(["job", "time", "time in passes", "passes made", "over its floor", "peak memory"], rows),
    )


if __name__ == "__main__":
    main()
