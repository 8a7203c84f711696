"""Writes a guard as a numbered SavedModel."""

import importlib.metadata
import itertools
import json
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from keras_advdetect.files import PathLike
from keras_advdetect.guard import FORMAT_VERSION, GuardedModel
from keras_advdetect.serving.signatures import signatures

CARD = Path("assets.extra", "card.json")
WARMUP = Path("assets.extra", "tf_serving_warmup_requests")


def export(guard: GuardedModel, directory: PathLike, *, details: bool = False) -> str:
    """Write the next version under `directory` for TF Serving, and return its path.

    The version is checked against the guard first, appears whole or not at all, and never replaces another.

    Args:
        details: Whether to add the signature `details`, with the scores and probabilities. They help an attacker.
    """
    if not isinstance(guard, GuardedModel):
        raise TypeError(f"Expected a guard from `fit_detectors`. Received: {type(guard).__name__}")
    if not guard.card.calibration_images:
        raise ValueError("The guard has no threshold yet, and would flag every image. Call `calibrate` first.")
    base = Path(directory)
    base.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=base) as folder:
        partial = Path(folder, "version")
        _write(guard, partial, details)
        _check_operations(partial)
        _check_answers(guard, partial)
        for version in itertools.count(max(versions(base), default=0) + 1):
            try:
                return str(partial.rename(base / str(version)))
            except OSError:  # another export took this number
                if not (base / str(version)).exists():
                    raise
    raise AssertionError


def versions(directory: Path) -> list[int]:
    return sorted(int(entry.name) for entry in directory.iterdir() if entry.name.isdecimal())


def _write(guard: GuardedModel, path: Path, details: bool) -> None:
    archive, offered = keras.export.ExportArchive(), signatures(guard, details)
    for name, (function, spec) in offered.items():
        archive.add_endpoint(name, function, [spec])
    archive.write_out(str(path), verbose=False)

    (path / CARD).parent.mkdir()
    card = guard.card.public()
    packages = {name: importlib.metadata.version(name) for name in ("keras-advdetect", "keras")}
    card["versions"] = {**packages, "tensorflow": tf.__version__, "format": FORMAT_VERSION}
    (path / CARD).write_text(json.dumps({**card, "signatures": list(offered)}, indent=2))

    spec, dtype = guard.card.pixels, offered["serving_default"][1].dtype
    grey = np.full((8, *spec.unit_shape), 128, np.uint8)
    requests = [("serving_default", "images", tf.cast(spec.from_pictures(grey[:n]), dtype)) for n in (1, 8)]
    if "pictures" in offered:
        requests.append(("pictures", "pictures", tf.io.encode_png(grey[:1])))
    with tf.io.TFRecordWriter(str(path / WARMUP)) as writer:
        for signature, key, values in requests:
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature
            log.predict_log.request.inputs[key].CopyFrom(tf.make_tensor_proto(values.numpy()))
            writer.write(log.SerializeToString())


def _check_operations(path: Path) -> None:
    graph = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    for node in itertools.chain(graph.node, *(function.node_def for function in graph.library.function)):
        if (
            "PyFunc" in node.op
            or node.op.startswith("Xla")
            or ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b)
        ):
            raise ValueError(
                f"TF Serving cannot run Python or XLA, which the model needs at {node.name} ({node.op}). "
                "Write that layer with `keras.ops`, and without `jit_compile`."
            )


def _check_answers(guard: GuardedModel, path: Path) -> None:
    spec, served = guard.card.pixels, tf.saved_model.load(str(path)).signatures["serving_default"]
    rng = np.random.default_rng(0)
    noise = spec.from_unit(rng.random((3, *spec.unit_shape), np.float32))
    lifelike = np.reshape(guard.reconstruct(noise, np.arange(3) % guard.classifier.num_classes), noise.shape)
    images = tf.cast(np.concatenate([noise, lifelike]), served.structured_input_signature[1]["images"].dtype)
    found, expected = served(images=images), guard.inspect(images)
    clear = (np.diff(np.sort(expected["logits"])[:, -2:])[:, 0] > 0.05) & (np.abs(expected["score"]) > 0.1)
    for name, values in found.items():
        if not np.allclose(values.numpy()[clear], expected[name][clear], rtol=0.01 * values.dtype.is_floating):
            raise RuntimeError(f"The export's {name} differs from the guard's, so it was not written.")
