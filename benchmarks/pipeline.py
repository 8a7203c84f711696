"""Time attack generation on Beam beside the library's own, and again on ten times the images. It needs `[tfx]`."""

import itertools
import shutil
import tempfile
from pathlib import Path

import apache_beam as beam
import tensorflow as tf
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import keras_advdetect as kad
from benchmarks import common
from keras_advdetect.data import records
from keras_advdetect.loading import read
from keras_advdetect.tfx import attacking


def attack(model: Path, data: str, count: int, on_beam: bool) -> float:
    """Seconds from the model's file and a file of records to the saved examples."""
    classifier = kad.Classifier(kad.guard.load(model))
    sample = read(classifier, data, 256)
    recipe = kad.fitting.Recipe.measure(classifier, sample)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(model, f"{folder}/model.keras")
        batches = kad.data.open_source(data, sample.spec.shape).batches()
        with tf.io.TFRecordWriter(path := f"{folder}/images.tfrecord") as writer:
            for pair in itertools.islice((pair for batch in batches for pair in zip(*batch, strict=True)), count):
                writer.write(records.write(*pair))

        def by_library() -> None:
            kad.generate_examples(kad.guard.load(model), path, recipe=recipe, seed=0).save(f"{folder}/examples.npz")

        def by_beam() -> None:
            shards = attacking.shards_for(list(map(attacking.key_of, records.stream([path]))), sample.spec.shape)
            plan = attacking.Plan(folder, f"{folder}/out", sample.spec, None, recipe, shards, 0)
            with beam.Pipeline(FnApiRunner()) as pipeline:
                _ = pipeline | beam.io.ReadFromTFRecord(path) | attacking.Attack(plan)

        return common.seconds(by_beam if on_beam else by_library)


def main() -> None:
    parser = common.parser(__doc__, "pipeline")
    parser.add_argument("--images", type=int, default=3000)
    args, rows = parser.parse_args(), []
    for count, on_beam in ((args.images, False), (args.images, True), (10 * args.images, True)):
        took, memory = common.apart(attack, args.model, args.data, count, on_beam)
        rows.append(["Beam" if on_beam else "library", count, f"{count / took:.0f}", f"{memory:.2f} GiB"])
    header = ["attacked by", "images", "images a second", "peak memory"]
    common.publish(args.output / f"{args.model.stem}.md", common.table(header, rows))


if __name__ == "__main__":
    main()
