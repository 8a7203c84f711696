"""The components. `code` is any text that changes when this package does, since TFX's cache does not look at code."""

import contextlib
import json
import logging

import apache_beam as beam
import numpy as np
import tensorflow as tf
from tfx.components.evaluator import executor as stock_evaluator
from tfx.dsl.component.experimental.annotations import BeamComponentParameter, InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.experimental.simple_artifacts import Dataset
from tfx.types.standard_artifacts import Examples, Model, ModelBlessing, ModelEvaluation

import keras_advdetect as kad
from keras_advdetect import data
from keras_advdetect.data import records
from keras_advdetect.data.duplicates import first_copies_in
from keras_advdetect.files import fetched
from keras_advdetect.fitting import Recipe
from keras_advdetect.fitting.examples import fitting_limit
from keras_advdetect.fitting.split import rows_to_fit
from keras_advdetect.guard import load
from keras_advdetect.loading import read
from keras_advdetect.tfx import attacking, storage
from keras_advdetect.tfx.blessing import worse

SHARDS = 8  # files for each split, so that Beam can read them side by side
PLANNING_IMAGES = 2048  # from which the pixel range and the attacks' budgets are found


@component
def ImageExampleGen(
    examples: OutputArtifact[Examples],
    source: Parameter[str],
    shape: Parameter[str],
    shares: Parameter[str] = '{"train": 0.7, "eval": 0.3}',
    preprocessing: Parameter[str] = "{}",
    class_names: Parameter[str] = "null",
    digest: Parameter[str] = "",
    code: Parameter[str] = "",
) -> None:
    """Examples at the model's size, from a picture folder, a CSV file, an `.npz`, a TFDS name or TFRecords.

    A hash of an image's pixels decides its split, and its near copies follow it there.

    Args:
        source: The path or the name of the data.
        shape: The model's input shape, as JSON.
        shares: The share of the images that each split gets, as JSON.
        preprocessing: The fields of a `kad.Preprocessing`, as JSON. The examples carry it on to the guard.
        class_names: The classes in the model's order, as JSON.
        digest: Any text that changes when the data does.
    """
    splits, size = json.loads(shares), tuple(json.loads(shape))
    declared = kad.Preprocessing(**json.loads(preprocessing))
    opened = data.open_source(source, size, class_names=json.loads(class_names), preprocessing=declared)
    edges = np.cumsum(list(splits.values()))[:-1] / sum(splits.values())
    first, keys = first_copies_in(opened), []
    with storage.uploading(examples.uri) as folder, contextlib.ExitStack() as stack:
        writers = []
        for name in splits:
            (folder / f"Split-{name}").mkdir()
            paths = [f"{folder}/Split-{name}/data_tfrecord-{index:05}-of-{SHARDS:05}.gz" for index in range(SHARDS)]
            writers.append([stack.enter_context(tf.io.TFRecordWriter(path, "GZIP")) for path in paths])
        for images, labels in data.once(opened):
            # The pictures of an `.npz` come at their own size, and are resized when they are read.
            ready = opened.pictures and (*images.shape[1:], 1)[:3] == (*size, 1)[:3]
            applied = (opened.preprocessing or declared) if ready else None
            for row, key in enumerate(data.fingerprints(images).tolist()):
                keys.append(key)
                split = np.searchsorted(edges, keys[first[len(keys) - 1]] / 2**64)
                record = records.write(images[row], None if labels is None else labels[row], applied)
                writers[split][key % SHARDS].write(record)
        (folder / storage.CLASS_NAMES).write_text(json.dumps(opened.class_names))
    examples.split_names = json.dumps(list(splits))


@component
def ImportClassifier(model: OutputArtifact[Model], path: Parameter[str], digest: Parameter[str] = "") -> None:
    """A `Model` artifact from a `.keras` or `.h5` file. `digest` is any text that changes when the file does."""
    with fetched(path) as file, storage.uploading(model.uri) as folder:
        load(file).save(folder / "model.keras")


@component(use_beam=True)
def GenerateAttacks(
    model: InputArtifact[Model],
    examples: InputArtifact[Examples],
    attacked: OutputArtifact[Dataset],
    split: Parameter[str] = "train",
    max_images: Parameter[int] = 0,
    fpr: Parameter[float] = 0.01,
    preprocessing: Parameter[str] = "null",
    seed: Parameter[int] = 0,
    code: Parameter[str] = "",
    beam_pipeline: BeamComponentParameter[beam.Pipeline] = None,
) -> None:
    """Attack images of a split through Beam, and write shards of `kad.Examples`. The rest are left to calibrate on.

    Args:
        max_images: How many images to attack at most. 0 is as many as `FitGuard` will use.
        fpr: The false-alarm rate that the guard will get, which decides how many images must be left.
        preprocessing: The fields of a `kad.Preprocessing` as JSON, for examples that hold original picture files.
    """
    classifier, source = kad.Classifier(storage.load_model(model.uri)), storage.read_split(examples, split)
    fields = json.loads(preprocessing)
    declared = None if fields is None else kad.Preprocessing(**fields)
    sample = read(classifier, data.Described(source, declared), PLANNING_IMAGES, seed)
    spec, limit = sample.spec, max_images or fitting_limit(sample.images[0].size)
    rows = rows_to_fit(data.open_source(source, spec.shape, preprocessing=spec.preprocessing), fpr, limit, seed)
    keys = [attacking.key_of(record) for record in source.read()]
    shards = attacking.shards_for([keys[row] for row in rows], spec.shape)
    recipe = Recipe.measure(classifier, sample)
    plan = attacking.Plan(model.uri, attacked.uri, spec, sample.class_names, recipe, shards, seed)
    with beam_pipeline as pipeline:
        _ = pipeline | beam.io.ReadFromTFRecord(storage.split_files(examples, split)) | attacking.Attack(plan)
    attacked.set_int_custom_property("shards", len(set(shards.values())))


@component
def FitGuard(
    model: InputArtifact[Model],
    examples: InputArtifact[Examples],
    attacked: InputArtifact[Dataset],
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
        with fetched(uri) as file:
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
    blessing: OutputArtifact[ModelBlessing],
    baseline: InputArtifact[Model] = None,
    split: Parameter[str] = "eval",
    max_false_alarms: Parameter[float] = 0.03,
    min_detection: Parameter[float] = 0.75,
    max_images: Parameter[int] = 0,
    adaptive: Parameter[int] = 1,
    seed: Parameter[int] = 0,
    code: Parameter[str] = "",
) -> None:
    """Write the report, and bless the guard if it is within the limits and no worse than `baseline`.

    `Settings` describes the parameters.
    """
    source, options = storage.read_split(examples, split), {"max_images": max_images or None, "seed": seed}
    limits = {"max_false_alarms": max_false_alarms, "min_detection": min_detection}
    report = kad.evaluate(storage.load_model(guard.uri), source, adaptive=bool(adaptive), **options, **limits)
    reasons = report.breaches()
    if baseline is not None and baseline.uri != guard.uri:
        before = kad.evaluate(storage.load_model(baseline.uri), source, adaptive=False, **options)
        reasons += worse(report, before)
    with storage.uploading(evaluation.uri) as folder:
        report.save(folder / "report.html")
        report.save(folder / "report.json")
    with storage.uploading(blessing.uri) as folder:
        (folder / ("NOT_BLESSED" if reasons else "BLESSED")).write_text("\n".join(reasons))
    blessing.set_int_custom_property("blessed", int(not reasons))
    blessing.set_int_custom_property("current_model_id", guard.id)
    if reasons:
        logging.getLogger(__name__).warning("The guard is not blessed, and will not be pushed. %s", " ".join(reasons))


class VertexEvaluator(EvaluateGuard.EXECUTOR_SPEC.executor_class, stock_evaluator.Executor):  # type: ignore[name-defined]
    """`EvaluateGuard`'s executor, as a subclass of the stock `Evaluator`'s.

    Vertex AI finds the last blessed guard by its resource name. TFX's container entry point puts that name in place of
    the number `current_model_id`, but only for such a subclass, and only in an output called `blessing`.
    """
