"""Joins the components into a pipeline."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorflow.io import gfile
from tfx import v1 as tfx
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec

import keras_advdetect as kad
from keras_advdetect.guard import load
from keras_advdetect.loading.reading import usual_shape
from keras_advdetect.tfx.blessing import LastOtherBlessed
from keras_advdetect.tfx.components import (
    EvaluateGuard,
    FitGuard,
    GenerateAttacks,
    ImageExampleGen,
    ImportClassifier,
    VertexEvaluator,
)
from keras_advdetect.tfx.trainer import ARCHITECTURES


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a pipeline fits its guard, and what the guard must achieve to be pushed.

    Attributes:
        detectors: `"default"`, `"fast"` or `"hardened"`.
        fpr: The share of clean images that the threshold is set to flag.
        max_false_alarms: The highest false-alarm rate with which a guard is pushed.
        min_detection: The least share of successful attacks on the classifier that it must flag.
        max_images: How many images the report attacks, or 0 for its default: 200, or 32 photos.
        attacked_images: How many are attacked for fitting, or 0 for as many as fitting uses.
        adaptive: Whether the report attacks the guard itself too.
        seed: Makes the result repeatable.
        preprocessing: How picture files are resized, where the examples come from your own `ExampleGen`. Those of
            `classifier_components` carry their own.
    """

    detectors: str = "default"
    fpr: float = 0.01
    max_false_alarms: float = 0.03
    min_detection: float = 0.75
    max_images: int = 0
    attacked_images: int = 0
    adaptive: bool = True
    seed: int = 0
    preprocessing: kad.Preprocessing | None = None


def classifier_components(
    data: str,
    model: str,
    shape: Sequence[int] | None = None,
    epochs: int = 5,
    seed: int = 0,
    preprocessing: kad.Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
) -> tuple[Any, Any, str]:
    """The first two components of a pipeline, for users who have none of their own.

    Args:
        data: A picture folder, a CSV file, an `.npz`, TFRecords or a TFDS name.
        model: A `.keras` or `.h5` file to import, or the name of one of `kad.models` to train.
        shape: The images' `(height, width, channels)`. Training needs it, and an imported model has its own.
        epochs: How long to train.
        seed: Makes training repeatable.
        preprocessing: How picture files are brought to that shape, in training and in the guard.
        class_names: The classes in the model's order, if that is not alphabetical.

    Returns:
        The component that makes the examples, the one that makes the classifier, and the name of the split to fit the
        guard on.
    """
    train = model in ARCHITECTURES
    if shape is None and train:
        raise ValueError(f"Training {model} needs the images' shape, such as (32, 32, 3).")
    if shape is None:
        shape = usual_shape(kad.Classifier(load(model)))
    # A guard is better for being fitted on images that its classifier has not seen.
    shares = {"train": 0.55, "guard": 0.3, "eval": 0.15} if train else {"train": 0.7, "eval": 0.3}
    examples = ImageExampleGen(
        source=data,
        shape=json.dumps(shape),
        shares=json.dumps(shares),
        preprocessing=_as_json(preprocessing or kad.Preprocessing()),
        class_names=json.dumps(class_names),
        digest=digest(data),
        code=_code(),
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
    """The components that follow a `Trainer`: they attack, fit, evaluate and push a guard.

    Args:
        examples: The channel of `Examples`, which need an `eval` split.
        model: The channel of the `Model`, which must hold a `.keras` file.
        serving_dir: Where a blessed guard is pushed.
        settings: How the guard is fitted and judged.
        split: The split to fit on, at best one that the classifier was not trained on.
        kubeflow: Whether the pipeline is for `KubeflowV2DagRunner`, which compiles it for Vertex AI.

    Returns:
        The components, under the keys `attack`, `fit`, `last_blessed`, `evaluate` and `push`.
    """
    common = {"examples": examples, "seed": settings.seed, "code": _code()}
    fitting = {**common, "model": model, "split": split, "fpr": settings.fpr}
    attack = GenerateAttacks(
        **fitting, max_images=settings.attacked_images, preprocessing=_as_json(settings.preprocessing)
    )
    fit = FitGuard(**fitting, attacked=attack.outputs["attacked"], detectors=settings.detectors)
    guard, artifacts = fit.outputs["guard"], tfx.types.standard_artifacts
    history = {"model": tfx.dsl.Channel(artifacts.Model), "model_blessing": tfx.dsl.Channel(artifacts.ModelBlessing)}
    if kubeflow:  # its compiler takes only the stock strategies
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
    if kubeflow:
        evaluate.executor_spec = ExecutorClassSpec(VertexEvaluator)
    destination = tfx.proto.PushDestination(filesystem={"base_directory": serving_dir})
    push = tfx.components.Pusher(model=guard, model_blessing=evaluate.outputs["blessing"], push_destination=destination)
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


def _as_json(preprocessing: kad.Preprocessing | None) -> str:
    return json.dumps(preprocessing and dataclasses.asdict(preprocessing))


def _code() -> str:
    sources = sorted(Path(kad.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
