"""Attack generation as a Beam transform."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.utils.shared import Shared

from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import Records
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.fitting import Recipe, generate_examples
from keras_advdetect.loading import read
from keras_advdetect.tfx import storage

SHARD_CHUNKS = 4  # about 1,000 small images, or 64 photos


@dataclasses.dataclass(frozen=True)
class Plan:
    """What all workers must agree on.

    Attributes:
        model: The URI of the `Model` artifact.
        output: The URI under which the shards are written.
        shards: The shard of each record that is to be attacked, by its `key_of`.
    """

    model: str
    output: str
    spec: InputSpec
    class_names: tuple[str, ...] | None
    recipe: Recipe
    shards: dict[bytes, int]
    seed: int


class Attack(beam.PTransform):
    """From serialized `tf.Example`s to files of attacked examples, whose URIs it yields.

    The plan fixes each image's shard, and a shard's seed follows from its number. So the result is the same with any
    number of workers.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan

    def expand(self, records: Any) -> Any:
        return records | beam.FlatMap(_assign, self.plan) | beam.GroupByKey() | beam.ParDo(_AttackShard(self.plan))


def key_of(record: bytes) -> bytes:
    return hashlib.sha256(record).digest()[:8]


def shards_for(keys: Sequence[bytes], shape: Sequence[int]) -> dict[bytes, int]:
    """Deal records into shards of equal size, each small enough for a worker to hold with its attacked copies."""
    count = math.ceil(len(keys) / (SHARD_CHUNKS * chunk_size(shape)))
    return {key: place % count for place, key in enumerate(keys)}


def _assign(record: bytes, plan: Plan) -> Iterator[tuple[int, bytes]]:
    if (shard := plan.shards.get(key_of(record))) is not None:
        yield shard, record


class _AttackShard(beam.DoFn):
    def __init__(self, plan: Plan) -> None:
        self.plan, self.handle = plan, Shared()

    def setup(self) -> None:
        # One copy, with its compiled attacks, for all threads of a worker process.
        self.classifier = self.handle.acquire(lambda: Classifier(storage.load_model(self.plan.model)))

    def process(self, shard: tuple[int, Iterable[bytes]]) -> Iterator[str]:
        (number, records), plan = (shard[0], sorted(shard[1])), self.plan
        source = Records(lambda: records, plan.class_names)
        clean = read(self.classifier, source, len(records), plan.seed, spec=plan.spec)
        examples = generate_examples(
            self.classifier, clean, recipe=plan.recipe, seed=(plan.seed, number), verbose=False
        )
        with storage.uploading(plan.output) as folder:
            examples.save(folder / f"{number:06}.npz")
        yield f"{plan.output}/{number:06}.npz"
