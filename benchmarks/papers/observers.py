"""Reproduce the table and the picture of Sivamani, Sahay and El Gamal (2020), for one classifier of [0, 1] images.

Each row is an attack, its strength, the images to fit on and the passes over them, such as `CW2:5:4000:3`.
"""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_advdetect as kad
from benchmarks import common
from keras_advdetect.backend.batching import batched
from keras_advdetect.data import ImageSet
from keras_advdetect.detectors.base import Score, TrainingSet
from keras_advdetect.files import replacing
from keras_advdetect.metrics import auroc

ATTACKS: dict[str, Callable[[float], kad.attacks.Attack]] = {
    "FGSM": kad.attacks.FGSM,
    "PGD": lambda epsilon: kad.attacks.PGD(epsilon, 100, epsilon / 2, random_start=False),
    "CW2": lambda confidence: kad.attacks.CarliniWagner(confidence),
    "DeepFool": lambda overshoot: kad.attacks.DeepFool(overshoot=overshoot),
}
ROWS = ("FGSM:0.2:10000:2", "PGD:0.2:1000:4", "CW2:0:4000:4", "DeepFool:0.02:10000:4")
# The members, and the votes that flag an image.
RULES = {
    **{f"D{member}": ([member], 1) for member in (1, 2, 3, 4)},
    "D1 and D4": ([1, 4], 2),
    "D1 or D4": ([1, 4], 1),
    "D2 and D3": ([2, 3], 2),
    "D2 or D3": ([2, 3], 1),
    "2 of D2-D4": ([2, 3, 4], 2),
    "2 of 4": ([1, 2, 3, 4], 2),
}
SHARD = 250  # attacked images in each saved file
CHECKED = 250  # of the images fitted on are scored too. Observers that cannot tell even those apart have not converged


class Row(NamedTuple):
    attack: str
    strength: float
    images: int
    epochs: float

    @classmethod
    def parse(cls, text: str) -> "Row":
        attack, strength, images, epochs = text.split(":")
        return cls(attack, float(strength), int(images), float(epochs))

    def __str__(self) -> str:
        return f"{self.attack}:{self.strength:g}:{self.images}:{self.epochs:g}"


class PaperObservers(kad.detectors.Observers):
    """They learn from clean and attacked images alone, as in the paper. A guard's see harmless corruptions too."""

    def fit(self, training: TrainingSet, features: np.ndarray) -> Score:
        columns = ("sources", "perturbations", "attacked", "fooled")
        kept = {name: getattr(training, name)[~training.corrupted] for name in columns}
        return super().fit(dataclasses.replace(training, **kept), features)


def attacked(classifier: kad.Classifier, row: Row, data: common.Arrays, count: int, folder: Path) -> np.ndarray:
    """The first `count` images under the row's attack. Rows share the shards that are saved in `folder`."""
    attack, shards = ATTACKS[row.attack](row.strength), []
    for start in range(0, count, SHARD):
        path = folder / f"{row.attack}-{row.strength:g}-{start}.npy"
        if not path.exists():
            with replacing(path) as partial, partial.open("wb") as file:
                np.save(file, attack(classifier, *(part[start : start + SHARD] for part in data)))
        shards.append(np.load(path))
    return np.concatenate(shards)[:count]


def fit(classifier: kad.Classifier, row: Row, clean: ImageSet, hostile: np.ndarray, full: bool) -> Callable:
    """Fit the observers, and return a function from images to their classes and the four logits."""
    recipe, fingerprints = kad.fitting.Recipe.measure(classifier, clean), kad.data.fingerprints(clean.images)
    changes, names = (hostile - clean.images).astype(np.float16), np.full(len(clean), row.attack)
    examples = kad.Examples(clean, np.arange(len(clean)), changes, names, (row.attack,), recipe, fingerprints)
    observers = PaperObservers(epochs=row.epochs, **({"batch_size": 256, "learning_rate": 0.01} if full else {}))
    guard = kad.fit_guard(classifier, examples, detectors=[observers], seed=0)
    network, vote = guard.classifier.network, guard.get_layer("observer_vote")
    logits = [vote.get_layer(f"observer_{member}")(tap) for member, tap in enumerate(network.output["taps"], 1)]
    return batched(network.input, [keras.ops.argmax(network.output["logits"], 1), keras.ops.hstack(logits)])


def measure(
    classifier: kad.Classifier,
    row: Row,
    train: common.Arrays,
    test: common.Arrays,
    folder: Path,
    args: argparse.Namespace,
) -> dict:
    clean = ImageSet(train[0][: row.images], train[1][: row.images], classifier.spec_of(test[0]))
    hostile = attacked(classifier, row, train, len(clean), folder / "train")
    probes, labels = attacked(classifier, row, test, args.attacked, folder / "test"), test[1][: args.attacked]
    watch = fit(classifier, row, clean, hostile, args.full)
    (answers, on_clean), (fooled_as, on_attacked) = watch(test[0][: args.clean]), watch(probes)
    worked = (answers[: len(labels)] == labels) & (fooled_as != labels)

    def vote(logits: np.ndarray) -> np.ndarray:
        return np.sort(logits, 1)[:, -2]

    result = {
        "attacked": len(labels),
        "clean": len(answers),
        "accuracy": np.mean(fooled_as == labels),
        "median L2": np.median(np.linalg.norm((probes - test[0][: len(probes)]).reshape(len(probes), -1), axis=1)),
        "AUROC, fitted on": auroc(*(vote(watch(each[:CHECKED])[1]) for each in (clean.images, hostile))),
        "AUROC": auroc(vote(on_clean), vote(on_attacked[worked])),
        "detected at 1%": np.mean(vote(on_attacked[worked]) > np.quantile(vote(on_clean), 0.99)),
        "detected at 0.1%": np.mean(vote(on_attacked[worked]) > np.quantile(vote(on_clean), 0.999)),
    }
    for rule, (members, quorum) in RULES.items():
        alarms, flags = ((each[:, np.subtract(members, 1)] > 0).sum(1) >= quorum for each in (on_clean, on_attacked))
        result[rule] = {"all": flags.mean(), "successful": flags[worked].mean(), "false alarms": alarms.mean()}
    return result


def feature_maps(classifier: kad.Classifier, image: np.ndarray, path: Path) -> None:
    pair = np.concatenate([image, kad.attacks.FGSM(0.2)(classifier, image)])
    maps = np.asarray(classifier.network(pair)["taps"][0])
    figure = Figure((9, 2.3), layout="constrained")
    for axes, picture, channels, name in zip(figure.subplots(2, 9), pair, maps, ("clean", "FGSM"), strict=True):
        axes[0].imshow(picture.squeeze(), cmap="gray")
        axes[0].set_ylabel(name)
        for index, each in enumerate(axes[1:]):
            each.imshow(channels[..., index], vmin=0, vmax=maps[..., index].max())
        for each in axes:
            each.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


def cell(value: float | dict[str, float]) -> str:
    if not isinstance(value, dict):
        return f"{value:.5g}"
    return f"{100 * value['all']:.1f} / {100 * value['successful']:.1f} / {100 * value['false alarms']:.2f}"


def main() -> None:
    parser = common.parser(__doc__, "observers")
    parser.add_argument("--rows", nargs="+", type=Row.parse, default=list(map(Row.parse, ROWS)))
    parser.add_argument("--attacked", type=int, default=500, help="test images to attack")
    parser.add_argument("--clean", type=int, default=10_000, help="test images to count false alarms on")
    parser.add_argument("--full", action="store_true", help="use the paper's optimizer settings")
    args = parser.parse_args()
    classifier, folder = kad.Classifier(kad.guard.load(args.model), bounds=(0, 1)), args.output / args.model.stem
    train, test = (common.load(args.data, split, classifier.input_shape) for split in ("train", "test"))
    results = {
        str(row): common.kept(
            folder / f"{str(row).replace(':', '-')}{'-full' * args.full}.json",
            lambda row=row: measure(classifier, row, train, test, folder, args),
        )
        for row in args.rows
    }
    feature_maps(classifier, test[0][:1], folder / "feature-maps.png")
    lines = [[key, *(cell(each[key]) for each in results.values())] for key in next(iter(results.values()))]
    common.publish(folder / "table.md", common.table(["% detected: all / successful / false alarms", *results], lines))


if __name__ == "__main__":
    main()
