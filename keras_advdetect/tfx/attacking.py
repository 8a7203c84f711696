"""Attack generation as a Beam transform."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.utils.shared import Shared

from keras_advdetect.classifier import Classifier
from keras_advdetect.data import Records
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.fitting import Recipe, generate_examples
from keras_advdetect.loading import read
from keras_advdetect.tfx import storage


@dataclasses.dataclass(frozen=True)
class Plan:
    """What all workers must agree on.

    Attributes:
        model: The URI of the `Model` artifact.
        output: The URI under which the shards are written.
        share: Of the images, that are attacked.
    """

    model: str
    output: str
    spec: InputSpec
    class_names: tuple[str, ...] | None
    recipe: Recipe
    share: float
    shards: int
    seed: int


class Attack(beam.PTransform):
    """From serialized `tf.Example`s to files of attacked examples, whose URIs it yields.

    An image's shard follows from its bytes, and a shard's seed from its number, so workers make no difference.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan

    def expand(self, records: Any) -> Any:
        return records | beam.FlatMap(_assign, self.plan) | beam.GroupByKey() | beam.ParDo(_AttackShard(self.plan))


def _assign(record: bytes, plan: Plan) -> Iterator[tuple[int, bytes]]:
    rank = int.from_bytes(hashlib.sha256(b"%d %b" % (plan.seed, record)).digest()[:6]) / 2**48
    if rank < plan.share:
        yield int(rank / plan.share * plan.shards), record


class _AttackShard(beam.DoFn):
    def __init__(self, plan: Plan) -> None:
        self.plan, self.handle = plan, Shared()

    def setup(self) -> None:
        # One copy, with its compiled attacks, for all threads of a worker process.
        self.classifier = self.handle.acquire(lambda: Classifier(storage.load_model(self.plan.model)))

    def process(self, shard: tuple[int, Iterable[bytes]]) -> Iterator[str]:
        (number, records), plan = (shard[0], list(shard[1])), self.plan
        source = Records(lambda: records, plan.class_names)
        clean = read(self.classifier, source, len(records), plan.seed, spec=plan.spec)
        examples = generate_examples(
            self.classifier, clean, recipe=plan.recipe, seed=(plan.seed, number), verbose=False
        )
        with storage.uploading(plan.output) as folder:
            examples.save(folder / f"{number:06}.npz")
        yield f"{plan.output}/{number:06}.npz"
