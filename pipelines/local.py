"""Run the pipeline on this machine, and push the guard to ROOT/serving_model/<version>.

With no arguments it guards a small classifier of the digits that come with the package.
"""

import argparse
import filecmp
import shutil
import sys
from pathlib import Path

import numpy as np
from options import LOCAL_BEAM, add_options, components
from tfx import v1 as tfx
from tfx.orchestration.metadata import Metadata

from keras_advdetect import digits
from keras_advdetect.files import replacing


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a .keras or .h5 file, or resnet18, capsnet or cnn_r to train one")
    parser.add_argument("--data", help="a folder with a sub-folder for each class, an .npz, TFRecords or a TFDS name")
    parser.add_argument("--root", type=Path, default="results/pipeline", help="for artifacts, metadata and the guard")
    parser.add_argument("--workers", type=int, default=1, help="processes that generate attacks")
    add_options(parser)
    args = parser.parse_args()
    if (args.model is None) != (args.data is None):
        parser.error("give both --model and --data, or neither")
    return args


def demo_files(folder: Path) -> tuple[str, str]:
    model, data = folder / "classifier.keras", folder / "digits.npz"
    if not data.exists():
        images, labels = digits.load()
        with replacing(model) as partial:
            digits.train_classifier(images[:3000], labels[:3000]).save(partial)
        with replacing(data) as partial:
            np.savez(partial, images=np.uint8(np.round(255 * images[3000:])), labels=labels[3000:])
    return str(model), str(data)


def latest(store: object, kind: str) -> object:
    """The artifact of that type which the last run made, or took from the cache."""
    run = max(store.get_contexts_by_type("pipeline_run"), key=lambda context: context.id)
    executions = [execution.id for execution in store.get_executions_by_context(run.id)]
    made = {event.artifact_id for event in store.get_events_by_execution_ids(executions) if event.type == event.OUTPUT}
    return next(artifact for artifact in store.get_artifacts_by_type(kind) if artifact.id in made)


def publish(pushed: Path, serving: Path) -> Path:
    """Show a pushed version to the server in one rename, since `Pusher` copies file by file."""
    newest = max((int(each.name) for each in serving.glob("[0-9]*") if each.name.isdecimal()), default=0)
    graph = serving / str(newest) / "saved_model.pb"
    if graph.exists() and filecmp.cmp(graph, pushed / graph.name, shallow=False):
        return graph.parent
    with replacing(serving / str(newest + 1)) as partial:
        shutil.copytree(pushed, partial)
    return serving / str(newest + 1)


def main() -> int:
    args = arguments()
    root = args.root.resolve()
    if not args.model:
        args.model, args.data = demo_files(root / "demo")
    steps = components(args, str(root / "pushed"))
    workers = [f"--direct_num_workers={args.workers}", "--direct_running_mode=multi_processing"]
    steps["attack"].with_beam_pipeline_args(LOCAL_BEAM + workers if args.workers > 1 else LOCAL_BEAM)

    root.mkdir(parents=True, exist_ok=True)
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(root / "metadata.sqlite"))
    pipeline = tfx.dsl.Pipeline("guard", str(root / "artifacts"), metadata, list(steps.values()), enable_cache=True)
    tfx.orchestration.LocalDagRunner().run(pipeline)

    with Metadata(metadata) as connection:
        report, blessing, pushed = (
            Path(latest(connection.store, kind).uri) for kind in ("ModelEvaluation", "ModelBlessing", "PushedModel")
        )
    shutil.rmtree(root / "pushed", ignore_errors=True)  # the artifact holds the same files
    print(f"Report: {report / 'report.html'}")
    if (blessing / "NOT_BLESSED").exists():
        print(f"Not pushed. {(blessing / 'NOT_BLESSED').read_text()}")
        return 1
    print(f"Pushed: {publish(pushed, root / 'serving_model')}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
