"""Measure the query history: what gets past it, what it flags wrongly, and what a look-up costs."""

import functools
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

import keras_advdetect as kad
from benchmarks import common
from benchmarks.query_attacks import ATTACKS, Target
from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.cli.options import amount
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.serving.index import SCALE

PARTS = (*ATTACKS, "false-alarms", "copies", "latency")
FRAMES = 20


def attack(name: str, guard: kad.GuardedModel, test: common.Arrays, count: int, epsilon: float, queries: int) -> dict:
    """Of the first `count` images that the classifier has right, how many get through at each stage.

    Then other clean images are sent, to count those that the history flags because of what the attack left in it.
    """
    images, labels = (part[: 3 * count] for part in test)
    right = np.flatnonzero(guard.inspect(guard.card.pixels.from_unit(images))["class_id"] == labels)[:count]
    target = Target(guard, images[right], labels[right], epsilon)
    ATTACKS[name](target, queries)
    others = guard.card.pixels.from_unit(test[0][3 * count :][: 10 * count])
    out = guard.inspect(others)
    added = target.history.check(others, out["class_id"], out["is_adversarial"]) & ~out["is_adversarial"]
    through = {stage: int(hits.sum()) for stage, hits in target.outcomes.items()}
    return {"images": len(right), **through, "bystanders": len(others), "of them flagged": int(added.sum())}


def false_alarms(guard: kad.GuardedModel, earlier: np.ndarray, images: np.ndarray, held: int) -> dict:
    """The flags that the history adds on `images`, once it holds `held` entries.

    Past the last of `earlier`, it is filled with random crops of them, each under the guard's answer for its source.
    """
    spec, history = guard.card.pixels, kad.serving.History(guard)
    answers = guard.inspect(spec.from_unit(earlier[:held]))
    for rows, batch in _with_crops(earlier, held):
        history.add(spec.from_unit(batch), answers["class_id"][rows], answers["is_adversarial"][rows])
    out = guard.inspect(inputs := spec.from_unit(images))
    causes = history.causes(inputs, out["class_id"], out["is_adversarial"])
    counts = {cause.name.lower(): int((causes == cause).sum()) for cause in list(kad.serving.Cause)[1:4]}
    return {"held": held, "radius": round(history.radius, 3), "images": len(images), **counts}


def _with_crops(images: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng, size, sides = np.random.default_rng(0), chunk_size(images.shape[1:]), images.shape[1:3]
    for start in range(0, count, size):
        places = np.arange(start, min(start + size, count))
        batch = images[places % len(images)]
        for row in np.flatnonzero(places >= len(images)):
            share = rng.uniform(0.5, 0.9)
            down, across = (np.int32(rng.uniform(0, 1 - share) * side + share * np.arange(side)) for side in sides)
            batch[row] = batch[row].take(down, 0).take(across, 1)
        yield places % len(images), batch


def copies(guard: kad.GuardedModel, images: np.ndarray) -> dict:
    """The flags that the history adds on copies of images that it has seen.

    Each kind gives three counts: copies that the guard passes, those of them that the history flags, and those of
    these that are flagged although their original passed and had the same class.
    """
    spec, rng = guard.card.pixels, np.random.default_rng(0)
    first = guard.inspect(spec.from_unit(images))
    kinds = {
        "sent again": [images],
        "JPEG at 90, 75 and 50": [_as_jpeg(images, quality) for quality in (90, 75, 50)],
        "still scene": (images + rng.normal(0, 3 / 255, images.shape).astype(np.float32) for _ in range(FRAMES)),
    }
    results = {}
    for name, frames in kinds.items():
        history, counts = kad.serving.History(guard), np.zeros(3, int)
        history.check(spec.from_unit(images), first["class_id"], first["is_adversarial"])
        for frame in frames:
            out = guard.inspect(inputs := spec.from_unit(to_8_bits(frame.clip(0, 1))))
            added = history.check(inputs, out["class_id"], out["is_adversarial"]) & ~out["is_adversarial"]
            merely_alike = added & ~first["is_adversarial"] & (out["class_id"] == first["class_id"])
            counts += np.sum([~out["is_adversarial"], added, merely_alike], 1)
        results[name] = counts.tolist()
    return results


def _as_jpeg(images: np.ndarray, quality: int) -> np.ndarray:
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(np.uint8(np.round(255 * image)).squeeze()).save(file, "JPEG", quality=quality)
    return np.float32([Image.open(file) for file in files]).reshape(images.shape) / 255


def latency(guard: kad.GuardedModel, images: np.ndarray, store: str) -> dict:
    """Milliseconds for one new image, in the guard and in a history of a million entries.

    Sketching a million photos would take long, so the entries are random mixtures of the sketches of `images`.
    """
    inputs, rng = guard.card.pixels.from_unit(images[:300]), np.random.default_rng(0)
    history = kad.serving.History(guard, store)
    real, outlines = history._entries(inputs, np.zeros(len(inputs), int), np.zeros(len(inputs), bool))
    for _ in range(100):
        entries = np.resize(real, 10_000)
        mixed = outlines[rng.integers(len(outlines), size=(4, len(entries))), 0].sum(0)
        entries["outline"] = np.round(SCALE * mixed / np.linalg.norm(mixed, axis=1, keepdims=True))
        history._index.add(entries)
    rows = iter(inputs[:, None])
    runs = {"guard": lambda: guard.inspect(inputs[:1]), "history": lambda: history.check(next(rows), [0], [False])}
    times = common.side_by_side(runs, min(len(inputs) - 1, 50))
    return {"store": store.partition(":")[0], **{name: round(1000 * each, 2) for name, each in times.items()}}


def main() -> None:
    parser = common.parser(__doc__, "history", model=False)
    parser.add_argument("guard", type=Path, help="a guard, as .keras")
    parser.add_argument("data", help="a TFDS name or an .npz file, with a train and a test split")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--images", type=int, default=100, help="to attack, and to copy")
    parser.add_argument("--epsilon", type=amount, default=8 / 255)
    parser.add_argument("--queries", type=int, default=600)
    parser.add_argument("--held", type=int, default=100_000)
    parser.add_argument("--store", default="memory", help="for the part `latency`")
    args = parser.parse_args()
    # An attack's graph waits on one thread while the guard answers on another.
    tf.config.threading.set_inter_op_parallelism_threads(4)
    guard = kad.guard.load(args.guard)
    shape = guard.card.pixels.unit_shape
    test = common.load(args.data, "test", shape)
    parts = {
        **{
            name: functools.partial(attack, name, guard, test, args.images, args.epsilon, args.queries)
            for name in ATTACKS
        },
        "false-alarms": lambda: false_alarms(guard, common.load(args.data, "train", shape)[0], test[0], args.held),
        "copies": lambda: copies(guard, test[0][: args.images]),
        "latency": lambda: latency(guard, test[0], args.store),
    }
    rows = []
    for name in args.parts:
        result = common.kept(args.output / args.guard.stem / f"{name}.json", parts[name])
        rows.append([name, ", ".join(f"{key}: {value}" for key, value in result.items())])
    common.publish(args.output / f"{args.guard.stem}.md", common.table(["part", "result"], rows))


if __name__ == "__main__":
    main()
