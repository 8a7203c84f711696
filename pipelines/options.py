"""The options that both pipeline scripts take, and the components that they describe."""

import argparse
import dataclasses
from typing import Any

from keras_advdetect.cli.options import PREPROCESSING, SHARED, preprocessing
from keras_advdetect.tfx import Settings, classifier_components, guard_components

LOCAL_BEAM = ["--runner=FnApiRunner", "--sdk_container_image=unused"]  # or Beam would download another runner
SETTINGS = [field for field in dataclasses.fields(Settings) if field.name != "preprocessing"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=int, nargs=3, metavar=("H", "W", "C"), help="of the images, to train on")
    parser.add_argument("--epochs", type=int, default=5, help="to train for (default: %(default)s)")
    for name in ("--class-names", *PREPROCESSING):
        parser.add_argument(name, **SHARED[name])
    for field in SETTINGS:
        kind = {"action": argparse.BooleanOptionalAction} if field.type is bool else {"type": field.type}
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", default=field.default, help="(default: %(default)s)", **kind
        )


def components(args: argparse.Namespace, serving_dir: str, vertex: bool = False) -> dict[str, Any]:
    """Every step of the pipeline, by name."""
    settings = Settings(**{field.name: getattr(args, field.name) for field in SETTINGS})
    examples, classifier, split = classifier_components(
        args.data, args.model, args.shape, args.epochs, settings.seed, preprocessing(args), args.class_names
    )
    channels = examples.outputs["examples"], classifier.outputs["model"]
    return {
        "examples": examples,
        "classifier": classifier,
        **guard_components(*channels, serving_dir, settings, split, kubeflow=vertex),
    }
