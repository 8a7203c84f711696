"""Writes a guard as a numbered SavedModel."""

import importlib.metadata
import json
import os
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.io import gfile
from tensorflow_serving.apis import prediction_log_pb2

from keras_advdetect import files
from keras_advdetect.backend import internals
from keras_advdetect.files import PathLike
from keras_advdetect.guard import FORMAT_VERSION, GuardedModel
from keras_advdetect.serving.signatures import signatures

CARD = Path("assets.extra", "card.json")
WARMUP = Path("assets.extra", "tf_serving_warmup_requests")


def export(guard: GuardedModel, directory: PathLike, *, details: bool = False) -> str:
    """Write a guard as the next numbered SavedModel version for TF Serving.

    The export's answers are checked against the guard's before it is published, and it never replaces another
    version. A local version appears whole or not at all. A bucket cannot rename a folder, so there
    `saved_model.pb` is written last, and only one export should run at a time.

    Args:
        guard: A calibrated guard.
        directory: The folder of versions, as a local path or a URI that `tf.io.gfile` can write, such as `gs://`.
        details: Whether to add the signature `details`, with the scores and probabilities. They help an attacker.

    Returns:
        The path of the new version.

    Raises:
        ValueError: If the guard is not calibrated, or has a layer that TF Serving cannot run.
        OSError: If the folder cannot be written.

    Example:
        >>> kad.export(guard, "models/guard")
        'models/guard/1'
    """
    if not isinstance(guard, GuardedModel):
        raise TypeError(f"Expected a guard from `fit_detectors`. Received: {type(guard).__name__}")
    if not guard.card.calibration_images:
        raise ValueError("The guard has no threshold yet, and would flag every image. Call `calibrate` first.")
    uri = files.as_uri(directory)
    base = uri.rstrip("/") if uri else os.fspath(directory)
    with files.os_errors(base):
        gfile.makedirs(base)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=None if uri else base) as folder:
            partial = Path(folder, "version")
            _write(guard, partial, details)
            _check_operations(partial)
            _check_answers(guard, partial)
            if not uri:
                return _rename_to_next_version(partial, base)
            files.upload(partial, target := f"{base}/{_next_version(base)}", last="saved_model.pb")
            return target


def _next_version(base: str) -> int:
    names = (name.rstrip("/") for name in gfile.listdir(base))
    return max((int(name) for name in names if name.isdecimal()), default=0) + 1


def _rename_to_next_version(partial: Path, base: str) -> str:
    while True:
        target = Path(base, str(_next_version(base)))
        try:
            return str(partial.rename(target))
        except OSError:
            if not target.exists():  # otherwise another export took this number first
                raise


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
    for node in internals.saved_model_nodes((path / "saved_model.pb").read_bytes()):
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
    # Reconstructions look more like data than noise does, so they try the other side of the threshold.
    lifelike = np.reshape(guard.reconstruct(noise, np.arange(3) % guard.classifier.num_classes), noise.shape)
    images = tf.cast(np.concatenate([noise, lifelike]), served.structured_input_signature[1]["images"].dtype)
    found, expected = served(images=images), guard.inspect(images)
    # Near a class boundary or the threshold, rounding alone may change the answer.
    clear = (np.diff(np.sort(expected["logits"])[:, -2:])[:, 0] > 0.05) & (np.abs(expected["score"]) > 0.1)
    for name, values in found.items():
        if not np.allclose(values.numpy()[clear], expected[name][clear], rtol=0.01 * values.dtype.is_floating):
            raise RuntimeError(f"The export's {name} differs from the guard's, so it was not written.")
