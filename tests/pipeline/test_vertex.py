"""Runs the compiled definition step by step through TFX's container entry point, as Vertex AI would."""

import graphlib
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor as entry_point

import keras_advdetect as kad
from tests import forms

PIPELINES = Path(__file__).parents[2] / "pipelines"


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    def compile_with(*words):
        common = ["--root", tmp_path, "--image", "guard:1", "--output", tmp_path / "pipeline.json"]
        runpy.run_path(str(PIPELINES / "vertex.py"))["main"](list(map(str, [*common, *words])))
        return json.loads((tmp_path / "pipeline.json").read_text())["pipelineSpec"]

    monkeypatch.syspath_prepend(PIPELINES)
    return compile_with


def run_step(spec, name, made, root):
    """The artifacts that one task makes, from those `made` by the tasks before it."""
    task = spec["root"]["dag"]["tasks"][name]
    component = spec["components"][task["componentRef"]["name"]]
    container = spec["deploymentSpec"]["executors"][component["executorLabel"]].get("container")
    kinds = {key: each["artifactType"] for key, each in component["outputDefinitions"]["artifacts"].items()}
    if container is None:  # a resolver, which finds nothing in a first run
        return {key: [] for key in kinds}
    links = {key: each["taskOutputArtifact"] for key, each in task["inputs"].get("artifacts", {}).items()}
    inputs = {key: made[link["producerTask"]][link["outputArtifactKey"]] for key, link in links.items()}
    outputs = {
        key: {"name": f"projects/1/artifacts/{name}-{key}", "type": kind, "uri": str(root / name / key)}
        for key, kind in kinds.items()
    }
    invocation = {
        "inputs": {
            "artifacts": {key: {"artifacts": each} for key, each in inputs.items()},
            "parameters": {
                key: each["runtimeValue"]["constantValue"] for key, each in task["inputs"]["parameters"].items()
            },
        },
        "outputs": {
            "artifacts": {key: {"artifacts": [each]} for key, each in outputs.items()},
            "outputFile": str(root / name / "executor_output.json"),
        },
    }
    assert container["command"][-1] == entry_point.__name__
    words = [word.replace("{{$}}", json.dumps(invocation)) for word in container["args"]]
    entry_point.main(entry_point._parse_flags(words))
    written = json.loads((root / name / "executor_output.json").read_text())["artifacts"]
    return {key: [{**each, **written[key]["artifacts"][0]}] for key, each in outputs.items()}


def test_every_step_runs_to_a_pushed_guard_that_the_next_run_can_find(compiled, model, data, tmp_path):
    # Each digit has a grey margin, which only the declared crop removes.
    images, labels = (part[:700] for part in data["fit"])
    wide = np.pad(forms.pictures(images[..., 0]), [(0, 0), (2, 2), (9, 9)], constant_values=200)
    for row, (picture, label) in enumerate(zip(wide, labels, strict=True)):
        (tmp_path / f"pictures/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(tmp_path / f"pictures/{label}/{row}.png")
    model.save(tmp_path / "model.keras")
    options = "--resize crop --resize-to 32 --detectors fast --attacked-images 150 --max-images 8 --no-adaptive"
    options += " --max-false-alarms 0.5 --min-detection 0"
    spec = compiled("--model", tmp_path / "model.keras", "--data", tmp_path / "pictures", *options.split())

    made, tasks = {}, spec["root"]["dag"]["tasks"]
    order = graphlib.TopologicalSorter({name: task.get("dependentTasks", []) for name, task in tasks.items()})
    for name in order.static_order():
        made[name] = run_step(spec, name, made, tmp_path)

    # The resolvers take the newest blessing whose `blessed` is 1, and the model that it names.
    ((blessing,), (guard,)) = made["EvaluateGuard"]["blessing"], made["FitGuard"]["guard"]
    assert (blessing["metadata"]["blessed"], blessing["metadata"]["current_model_id"]) == (1, guard["name"])
    (pushed,) = (tmp_path / "serving_model").iterdir()
    files = [tf.io.encode_png(picture[..., None]).numpy() for picture in wide[:50]]
    served = tf.saved_model.load(str(pushed)).signatures["pictures"](tf.constant(files))
    fitted = kad.guard.load(Path(guard["uri"], "guard.keras"))
    assert fitted.card.pixels.preprocessing == kad.Preprocessing("crop", resize_to=32)
    expected = fitted.inspect(images[:50])["reconstruction_error"]
    np.testing.assert_allclose(served["reconstruction_error"], expected, rtol=1e-3)


@pytest.mark.parametrize("beam", [[], ["--runner=DataflowRunner"]])
def test_the_heavy_steps_or_their_workers_get_gpus(compiled, beam):
    spec = compiled("--model", "resnet18", "--shape", 32, 32, 3, "--data", "cifar10", *beam)
    steps = {name: each.get("container", {}) for name, each in spec["deploymentSpec"]["executors"].items()}
    on_gpu = {
        name.removesuffix("_executor") for name, each in steps.items() if "accelerator" in each.get("resources", {})
    }
    on_workers = "worker_accelerator=type:nvidia-tesla-t4;" in " ".join(steps["GenerateAttacks_executor"]["args"])
    assert on_gpu - {"GenerateAttacks"} == {"Trainer", "FitGuard", "EvaluateGuard"}
    assert ("GenerateAttacks" in on_gpu, on_workers) == (not beam, bool(beam))


def test_the_dockerfile_copies_files_that_exist():
    text = (PIPELINES / "Dockerfile").read_text()
    sources = [name for line in re.findall(r"^COPY (\w.*) \S+$", text, re.MULTILINE) for name in line.split()]
    assert sources and all((PIPELINES.parent / name).exists() for name in sources)
