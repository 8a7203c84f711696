"""The components. `code` is any text that changes when this package does, since TFX's cache does not look at code."""

import contextlib
import json
import logging
import math

import apache_beam as beam
import numpy as np
import tensorflow as tf
from tfx.dsl.component.experimental.annotations import BeamComponentParameter, InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, Model, ModelBlessing, ModelEvaluation

import keras_advdetect as kad
from keras_advdetect import data
from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.data import records
from keras_advdetect.fitting import Recipe
from keras_advdetect.fitting.examples import fitting_limit
from keras_advdetect.fitting.split import CALIBRATION_SHARE, check_count
from keras_advdetect.guard import load
from keras_advdetect.loading import read
from keras_advdetect.tfx import attacking, blessing, storage
from keras_advdetect.tfx.storage import AttackedExamples

SHARDS = 8  # files for each split, so that Beam can read them side by side


@component
def ImageExampleGen(
    examples: OutputArtifact[Examples],
    source: Parameter[str],
    shape: Parameter[str],
    shares: Parameter[str] = '{"train": 0.8, "eval": 0.2}',
    digest: Parameter[str] = "",
    code: Parameter[str] = "",
) -> None:
    """Examples from a picture folder, an `.npz`, a TFDS name or TFRecords. An image's pixels decide its split.

    `shape` and `shares` are JSON. `digest` is any text that changes when the data does.
    """
    splits, size = json.loads(shares), tuple(json.loads(shape))
    opened = data.open_source(source, size)
    edges = np.cumsum(list(splits.values())) / sum(splits.values())
    with storage.uploading(examples.uri) as folder, contextlib.ExitStack() as stack:
        writers = []
        for name in splits:
            (folder / f"Split-{name}").mkdir()
            paths = [f"{folder}/Split-{name}/data_tfrecord-{index:05}-of-{SHARDS:05}.gz" for index in range(SHARDS)]
            writers.append([stack.enter_context(tf.io.TFRecordWriter(path, "GZIP")) for path in paths])
        for images, labels in data.once(opened):
            for row, key in enumerate(data.fingerprints(images).tolist()):
                record = records.write(images[row], None if labels is None else labels[row])
                writers[np.searchsorted(edges[:-1], key / 2**64)][key % SHARDS].write(record)
        (folder / storage.CLASS_NAMES).write_text(json.dumps(opened.class_names))
    examples.split_names = json.dumps(list(splits))


@component
def ImportClassifier(model: OutputArtifact[Model], path: Parameter[str], digest: Parameter[str] = "") -> None:
    """A `Model` artifact from a `.keras` or `.h5` file. `digest` is any text that changes when the file does."""
    with storage.fetched(path) as file, storage.uploading(model.uri) as folder:
        load(file).save(folder / "model.keras")


@component(use_beam=True)
def GenerateAttacks(
    model: InputArtifact[Model],
    examples: InputArtifact[Examples],
    attacked: OutputArtifact[AttackedExamples],
    split: Parameter[str] = "train",
    max_images: Parameter[int] = 0,
    fpr: Parameter[float] = 0.01,
    seed: Parameter[int] = 0,
    code: Parameter[str] = "",
    beam_pipeline: BeamComponentParameter[beam.Pipeline] = None,
) -> None:
    """Attack a split, but for enough to calibrate on. With `max_images=0`, as many as `FitGuard` will use."""
    classifier, source = kad.Classifier(storage.load_model(model.uri)), storage.read_split(examples, split)
    count = sum(1 for _ in source.read())
    needed = check_count(count, fpr)
    sample = read(classifier, source, 2048, seed)
    # A hash picks the images, so their number varies a little around this.
    most = min((1 - CALIBRATION_SHARE) * count, max(count - 1.3 * needed, 1))
    wanted = min(max_images or fitting_limit(sample.images[0].size), most)
    shards = math.ceil(wanted / (4 * chunk_size(sample.spec.shape)))
    recipe = Recipe.measure(classifier, sample)
    plan = attacking.Plan(
        model.uri, attacked.uri, sample.spec, sample.class_names, recipe, wanted / count, shards, seed
    )
    with beam_pipeline as pipeline:
        _ = pipeline | beam.io.ReadFromTFRecord(storage.split_files(examples, split)) | attacking.Attack(plan)
    attacked.set_int_custom_property("shards", shards)


@component
def FitGuard(
    model: InputArtifact[Model],
    examples: InputArtifact[Examples],
    attacked: InputArtifact[AttackedExamples],
    guard: OutputArtifact[Model],
    split: Parameter[str] = "train",
    detectors: Parameter[str] = "default",
    fpr: Parameter[float] = 0.01,
    seed: Parameter[int] = 0,
    code: Parameter[str] = "",
) -> None:
    """Fit on the attacked examples, on all GPUs if there are several, and calibrate on the rest of the split."""
    parts: list[kad.Examples] = []
    for uri in sorted(tf.io.gfile.glob(f"{attacked.uri}/*.npz")):
        with storage.fetched(uri) as file:
            parts.append(kad.Examples.load(file))
        if sum(len(part.clean) for part in parts) >= fitting_limit(parts[0].clean.images[0].size):
            break
    several = len(tf.config.list_logical_devices("GPU")) > 1
    with (tf.distribute.MirroredStrategy() if several else tf.distribute.get_strategy()).scope():
        fitted = kad.fit_guard(storage.load_model(model.uri), kad.Examples.join(parts), detectors=detectors, seed=seed)
    fitted.calibrate(storage.read_split(examples, split), fpr)
    with storage.uploading(guard.uri) as folder:
        fitted.save(folder / "guard.keras")
        (folder / kad.export(fitted, folder)).rename(folder / "Format-Serving")  # where `Pusher` looks


@component
def EvaluateGuard(
    guard: InputArtifact[Model],
    examples: InputArtifact[Examples],
    evaluation: OutputArtifact[ModelEvaluation],
    blessed: OutputArtifact[ModelBlessing],
    baseline: InputArtifact[Model] = None,
    split: Parameter[str] = "eval",
    max_false_alarms: Parameter[float] = 0.03,
    min_detection: Parameter[float] = 0.75,
    max_images: Parameter[int] = 200,
    adaptive: Parameter[int] = 1,
    seed: Parameter[int] = 0,
    code: Parameter[str] = "",
) -> None:
    """Write the report, and bless the guard if it is within the limits and no worse than `baseline`."""
    source, options = storage.read_split(examples, split), {"max_images": max_images, "seed": seed}
    report = kad.evaluate(storage.load_model(guard.uri), source, adaptive=bool(adaptive), **options)
    reasons = report.breaches(max_false_alarms) + blessing.too_few_detected(report, min_detection)
    if baseline is not None and baseline.uri != guard.uri:
        before = kad.evaluate(storage.load_model(baseline.uri), source, adaptive=False, **options)
        reasons += blessing.worse(report, before)
    with storage.uploading(evaluation.uri) as folder:
        report.save(folder / "report.html")
        report.save(folder / "report.json")
    with storage.uploading(blessed.uri) as folder:
        (folder / ("NOT_BLESSED" if reasons else "BLESSED")).write_text("\n".join(reasons))
    blessed.set_int_custom_property("blessed", int(not reasons))
    blessed.set_int_custom_property("current_model_id", guard.id)
    if reasons:
        logging.getLogger(__name__).warning("The guard is not blessed, and will not be pushed. %s", " ".join(reasons))
