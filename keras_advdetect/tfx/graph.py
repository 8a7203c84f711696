"""Joins the components."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorflow.io import gfile
from tfx import v1 as tfx

import keras_advdetect as kad
from keras_advdetect.guard import load
from keras_advdetect.loading.reading import DEFAULT_SIDE
from keras_advdetect.tfx import storage
from keras_advdetect.tfx.blessing import LastOtherBlessed
from keras_advdetect.tfx.components import EvaluateGuard, FitGuard, GenerateAttacks, ImageExampleGen, ImportClassifier
from keras_advdetect.tfx.trainer import ARCHITECTURES


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a pipeline fits and judges its guard.

    Attributes:
        max_false_alarms: The most, on clean images, that a guard may have and be pushed.
        min_detection: The least, as a mean over the attacks that know only the classifier.
        max_images: How many images the report attacks.
        attacked_images: How many are attacked for fitting, or 0 for as many as fitting uses.
        adaptive: Whether the report attacks the guard itself too.
    """

    detectors: str = "default"
    fpr: float = 0.01
    max_false_alarms: float = 0.03
    min_detection: float = 0.75
    max_images: int = 200
    attacked_images: int = 0
    adaptive: bool = True
    seed: int = 0


def classifier_components(
    data: str, model: str, shape: Sequence[int] | None = None, epochs: int = 5, seed: int = 0
) -> tuple[Any, Any, str]:
    """The examples, the classifier, and the split to guard it with.

    `model` is a file to import, or the name of one of `kad.models` to train on images of `shape`.
    """
    train = model in ARCHITECTURES
    if shape is None and train:
        raise ValueError(f"Training {model} needs the images' shape, such as (32, 32, 3).")
    if shape is None:
        with storage.fetched(model) as file:
            shape = [side or DEFAULT_SIDE for side in kad.Classifier(load(file)).input_shape]
    # A guard is better for being fitted on images that its classifier has not seen.
    shares = {"train": 0.55, "guard": 0.3, "eval": 0.15} if train else {"train": 0.8, "eval": 0.2}
    examples = ImageExampleGen(
        source=data, shape=json.dumps(shape), shares=json.dumps(shares), digest=digest(data), code=_code()
    )
    if not train:
        return examples, ImportClassifier(path=model, digest=digest(model)), "train"
    trainer = tfx.components.Trainer(
        examples=examples.outputs["examples"],
        run_fn="keras_advdetect.tfx.trainer.run_fn",
        custom_config={"architecture": model, "shape": list(shape), "epochs": epochs, "seed": seed, "code": _code()},
    )
    return examples, trainer, "guard"


def guard_components(
    examples: Any, model: Any, serving_dir: str, settings: Settings, split: str = "train", kubeflow: bool = False
) -> dict[str, Any]:
    """Everything after a `Trainer`, by name, from the channels `model` and `examples` (with an `eval` split)."""
    common = {"examples": examples, "seed": settings.seed, "code": _code()}
    fitting = {**common, "model": model, "split": split, "fpr": settings.fpr}
    attack = GenerateAttacks(**fitting, max_images=settings.attacked_images)
    fit = FitGuard(**fitting, attacked=attack.outputs["attacked"], detectors=settings.detectors)
    guard, artifacts = fit.outputs["guard"], tfx.types.standard_artifacts
    history = {"model": tfx.dsl.Channel(artifacts.Model), "model_blessing": tfx.dsl.Channel(artifacts.ModelBlessing)}
    if kubeflow:  # which takes the stock strategies alone
        last = tfx.dsl.Resolver(tfx.dsl.experimental.LatestBlessedModelStrategy, **history)
    else:
        last = tfx.dsl.Resolver(LastOtherBlessed, current=guard, **history)
    evaluate = EvaluateGuard(
        **common,
        guard=guard,
        baseline=last.with_id("LastBlessed").outputs["model"],
        max_false_alarms=float(settings.max_false_alarms),
        min_detection=float(settings.min_detection),
        max_images=settings.max_images,
        adaptive=int(settings.adaptive),
    )
    destination = tfx.proto.PushDestination(filesystem={"base_directory": serving_dir})
    push = tfx.components.Pusher(model=guard, model_blessing=evaluate.outputs["blessed"], push_destination=destination)
    return {"attack": attack, "fit": fit, "last_blessed": last, "evaluate": evaluate, "push": push}


def digest(pattern: str) -> str:
    """A hash of the files at `pattern`, and below it: of local ones' bytes, and of remote ones' sizes and times."""
    files = gfile.glob(pattern) if not gfile.exists(pattern) else [pattern]
    files += [
        f"{parent}/{name}"
        for top in filter(gfile.isdir, files)
        for parent, _, names in gfile.walk(top)
        for name in names
    ]
    total = hashlib.sha256()
    for file in sorted(file for file in files if not gfile.isdir(file)):
        if "://" in file:
            total.update(repr((file, gfile.stat(file).length, gfile.stat(file).mtime_nsec)).encode())
        else:
            with open(file, "rb") as stream:
                total.update(file.encode() + hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()


def _code() -> str:
    sources = sorted(Path(kad.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
