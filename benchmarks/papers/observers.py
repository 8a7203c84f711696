"""Reproduce the table and the picture of Sivamani, Sahay and El Gamal (2020), for one classifier of [0, 1] images."""

import argparse
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_advdetect as kad
from benchmarks import common
from keras_advdetect.backend.batching import batched
from keras_advdetect.data import ImageSet

ATTACKS = {
    "FGSM": kad.attacks.FGSM(0.2),
    "PGD": kad.attacks.PGD(0.2, 100, 0.1, random_start=False),
    "CW2": kad.attacks.CarliniWagner(),
    "DeepFool": kad.attacks.DeepFool(),
}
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


def row(
    classifier: kad.Classifier, name: str, train: common.Arrays, test: common.Arrays, args: argparse.Namespace
) -> dict:
    attack, spec = ATTACKS[name], classifier.spec_of(test[0])
    # Without --full, an attack of many steps gets fewer images, and the observers more passes over them.
    share = 1 if args.full else {"FGSM": 1, "DeepFool": 1, "CW2": 0.3, "PGD": 0.1}[name]
    count = len(train[0]) if args.full else round(share * args.images)
    clean = ImageSet(train[0][-count:], train[1][-count:], spec)
    perturbations = (attack(classifier, clean.images, clean.labels) - clean.images).astype(np.float16)
    recipe = kad.fitting.Recipe.measure(classifier, clean)
    names, fingerprints = np.full(count, name), kad.data.fingerprints(clean.images)
    examples = kad.Examples(clean, np.arange(count), perturbations, names, (name,), recipe, fingerprints)
    observers = kad.detectors.Observers(epochs=args.epochs / share)
    if args.full:
        observers = kad.detectors.Observers(epochs=20, batch_size=256, learning_rate=0.01)
    guard = kad.fit_guard(classifier, examples, detectors=[observers], seed=0)

    network, vote = guard.classifier.network, guard.get_layer("observer_vote")
    logits = [vote.get_layer(f"observer_{member}")(tap) for member, tap in enumerate(network.output["taps"], 1)]
    watch = batched(network.input, [keras.ops.argmax(network.output["logits"], 1), keras.ops.hstack(logits)])
    images, labels = (part[: None if args.full else round(max(share, 0.2) * args.attacked)] for part in test)
    (answers, on_clean), (fooled_as, on_attacked) = watch(test[0]), watch(attack(classifier, images, labels))
    worked = (answers[: len(labels)] == labels) & (fooled_as != labels)
    result = {
        "fitted on": count,
        "attacked": len(labels),
        "clean": len(answers),
        "accuracy": np.mean(fooled_as == labels),
    }
    for rule, (members, quorum) in RULES.items():
        alarms, flags = ((each[:, np.subtract(members, 1)] > 0).sum(1) >= quorum for each in (on_clean, on_attacked))
        result[rule] = {"all": flags.mean(), "successful": flags[worked].mean(), "false alarms": alarms.mean()}
    return result


def feature_maps(classifier: kad.Classifier, image: np.ndarray, path: Path) -> None:
    pair = np.concatenate([image, ATTACKS["FGSM"](classifier, image)])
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


def main() -> None:
    parser = common.parser(__doc__, "observers")
    parser.add_argument("--images", type=int, default=10_000, help="to fit on")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--attacked", type=int, default=1000, help="test images to attack")
    parser.add_argument("--full", action="store_true", help="the paper's optimizer, and all images")
    args = parser.parse_args()
    classifier = kad.Classifier(kad.guard.load(args.model), bounds=(0, 1))
    folder = args.output / (f"{args.model.stem}-full" if args.full else args.model.stem)
    train, test = (common.load(args.data, split, classifier.input_shape) for split in ("train", "test"))
    rows = {
        name: common.kept(folder / f"{name}.json", lambda n=name: row(classifier, n, train, test, args))
        for name in ATTACKS
    }
    feature_maps(classifier, test[0][:1], folder / "feature-maps.png")
    lines = [
        [key, *(f"{each[key]:.5g}" for each in rows.values())] for key in ("fitted on", "attacked", "clean", "accuracy")
    ]
    lines += [
        [
            rule,
            *(
                " / ".join(f"{100 * v:.4g}" if k == "false alarms" else f"{100 * v:.1f}" for k, v in each[rule].items())
                for each in rows.values()
            ),
        ]
        for rule in RULES
    ]
    common.publish(folder / "table.md", common.table(["% detected: all / successful / false alarms", *rows], lines))


if __name__ == "__main__":
    main()
