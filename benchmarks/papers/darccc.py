"""Reproduce the curves and pictures of Frosst, Sabour and Hinton (2018)."""

import argparse
import functools
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_advdetect as kad
from benchmarks import common
from benchmarks.papers import darccc_pictures
from benchmarks.papers.training import trained
from keras_advdetect.files import replacing

MODELS = {
    "capsnet": kad.models.capsnet,
    "masked_cnn_r": kad.models.cnn_r,
    "cnn_r": functools.partial(kad.models.cnn_r, masked=False),
}
DATA = {"mnist": ((28, 28, 1), 6), "fashion_mnist": ((28, 28, 1), 6), "svhn_cropped": ((32, 32, 3), 3)}  # with epochs
EPSILONS, STEPS, WEIGHTS = (0.05, 0.1, 0.2, 0.3, 0.4), (10, 30, 100), (0.1, 1, 10)


def surrogate(shape: tuple[int, ...]) -> keras.Model:
    """The separate network on which black-box attacks are made."""
    convolutions = [layers.Conv2D(filters, 5, 2, "same", activation="relu") for filters in (32, 64)]
    dense = [layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(128, "relu"), layers.Dense(10)]
    model = keras.Sequential([keras.Input(shape), *convolutions, *dense])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def measure(
    model: keras.Model, other: keras.Model, held_out: common.Arrays, test: common.Arrays, path: Path, aimed: int
) -> dict:
    fitting, validation = (tuple(part[rows] for part in held_out) for rows in (slice(100), slice(100, None)))
    detectors = [kad.detectors.Reconstruction()]
    guard = kad.fit_detectors(model, fitting, validation_data=validation, detectors=detectors, fpr=None, seed=0)
    clean = guard.inspect(test[0])
    right = clean["class_id"] == test[1]
    images, labels = (part[right][:500] for part in test)

    def rates(out: dict[str, np.ndarray], worked: np.ndarray) -> dict[str, float]:
        flags = out["is_adversarial"]
        caught = flags[worked].mean() if worked.any() else np.nan
        return {
            "success": worked.mean(),
            "detected": flags.mean(),
            "successes detected": caught,
            "undetected success": np.mean(worked & ~flags),
        }

    black_box = {epsilon: kad.attacks.FGSM(epsilon)(other, images, labels) for epsilon in EPSILONS}
    outputs = {epsilon: guard.inspect(attacked) for epsilon, attacked in black_box.items()}
    curves = {"black-box FGSM": {epsilon: rates(out, out["class_id"] != labels) for epsilon, out in outputs.items()}}

    sources = images[:aimed]
    targets = (labels[:aimed] + 1 + np.arange(len(sources)) % 9) % 10  # each wrong class in turn
    evaded = {}
    for name, weight in [("BIM", 0), *((f"R-BIM, weight {weight}", weight) for weight in WEIGHTS)]:
        # No step can leave a ball of 0.01 x steps, so a longer run is a shorter one continued.
        attacked, curves[name] = sources, {}
        for steps, more in zip(STEPS, np.diff(STEPS, prepend=0), strict=True):
            attacked = kad.attacks.RBIM(1.0, int(more), 0.01, weight=weight, targeted=True)(guard, attacked, targets)
            out = guard.inspect(attacked)
            curves[name][steps] = rates(out, out["class_id"] == targets)
        evaded[name] = attacked, (out["class_id"] == targets) & ~out["is_adversarial"]
    best, passed = max(evaded.values(), key=lambda pair: pair[1].sum())

    shown = np.concatenate([images[:5], black_box[0.3][:5]])
    with replacing(path.with_suffix(".npz")) as partial:
        np.savez(
            partial,
            clean=clean["reconstruction_error"],
            attacked=outputs[0.3]["reconstruction_error"],
            threshold=guard.threshold,
            inputs=shown,
            redrawn=guard.reconstruct(shown, guard.inspect(shown)["class_id"]),
            every_class=guard.reconstruct(np.repeat(images[:1], 10, 0), np.arange(10)),
            sources=sources[passed][:10],
            evaded=best[passed][:10],
        )
    counts = {"clean": len(right), "black box": len(images), "white box": len(sources)}
    return {"accuracy": right.mean(), "false alarms": clean["is_adversarial"].mean(), "n": counts, "curves": curves}


def reproduce(name: str, source: str, args: argparse.Namespace) -> None:
    (shape, epochs), folder = DATA[name], args.output / (f"{name}-full" if args.full else name)
    folder.mkdir(parents=True, exist_ok=True)
    everything, test = (common.load(source, split, shape) for split in ("train", "test"))
    cut = len(everything[0]) * 11 // 12
    train, held_out = (tuple(part[rows] for part in everything) for rows in (slice(cut), slice(cut, None)))
    other, results = trained(folder / "surrogate.keras", lambda: surrogate(shape), train, 1, False), {}
    for kind in args.models:
        build = functools.partial(MODELS[kind], shape, 10)
        model = trained(folder / f"{kind}.keras", build, train, 50 if args.full else epochs, args.full)
        path = folder / f"{kind}-results.json"
        results[kind] = common.kept(path, functools.partial(measure, model, other, held_out, test, path, args.aimed))
    darccc_pictures.draw(folder, results)
    rows = [[key, *(f"{each[key]:.2%}" for each in results.values())] for key in ("accuracy", "false alarms")]
    for curve, points in results[args.models[0]]["curves"].items():
        for point in points:
            found = (each["curves"][curve][point] for each in results.values())
            rows.append(
                [f"{curve}, {point}", *("{success:.0%} / {successes detected:.0%}".format(**each) for each in found)]
            )
    common.publish(folder / "table.md", common.table([f"{name}: success / successes detected", *results], rows))


def main() -> None:
    parser = common.parser(__doc__, "darccc", model=False)
    parser.add_argument(
        "data", nargs="*", default=list(DATA), help=f"among {list(DATA)}, from TFDS or as NAME=FILE.npz"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--aimed", type=int, default=54, help="images for the white-box attacks")
    parser.add_argument("--full", action="store_true", help="the paper's learning rate, for 50 epochs")
    args = parser.parse_args()
    for entry in args.data:
        name, _, source = entry.partition("=")
        reproduce(name, source or name, args)


if __name__ == "__main__":
    main()
