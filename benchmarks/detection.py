"""Set both presets beside the papers' methods and ART's detectors, on attacks from Foolbox and ART.

The classifier takes [0, 1] images, and must not have been trained on the last 5,000 of the training split.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from art.defences.detector.evasion import BinaryInputDetector
from art.defences.preprocessor import FeatureSqueezing, SpatialSmoothing
from art.estimators.classification import TensorFlowV2Classifier
from keras import layers

import keras_advdetect as kad
from benchmarks import common, families
from keras_advdetect import calibration, metrics
from keras_advdetect.backend import frozen
from keras_advdetect.backend.batching import batched
from keras_advdetect.data import corruptions
from keras_advdetect.data.input_spec import to_8_bits

Scorer = Callable[[np.ndarray], np.ndarray]
GUARDS = {
    "default": None,
    "fast": "fast",
    "Observers": [kad.detectors.Observers()],
    "DARCCC": [kad.detectors.Reconstruction()],
}


def fitted_guards(folder: Path, classifier: kad.Classifier, train: common.Arrays) -> dict[str, kad.GuardedModel]:
    """The steps of `fit_detectors`, with one set of attacked examples for all methods."""
    fitting, held_out = kad.fitting.split.split(classifier, train, None, 0.01, 0, False)

    def generate() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        kad.generate_examples(classifier, fitting, seed=0).save(folder / "examples.npz")

    def fit(name: str) -> None:
        guard = kad.fit_guard(classifier, kad.Examples.load(folder / "examples.npz"), detectors=GUARDS[name], seed=0)
        guard.calibrate(held_out).save(folder / f"{name}.keras")

    for name, step in {"examples": generate, **{name: functools.partial(fit, name) for name in GUARDS}}.items():
        print(f"{name}: {common.kept(folder / f'{name}.json', functools.partial(common.seconds, step)):.0f} s")
    return {name: kad.guard.load(folder / f"{name}.keras") for name in GUARDS}


def art_detectors(classifier: kad.Classifier, train: common.Arrays, linf: float) -> dict[str, Scorer]:
    images, labels = (part[:3250] for part in train)
    attacks = kad.attacks.FGSM(linf), kad.attacks.PGD(linf, 5, seed=0)
    both = np.concatenate(
        [images, *(attack(classifier, images[i::2], labels[i::2]) for i, attack in enumerate(attacks))]
    )
    truth = np.eye(2, dtype=np.float32)[(np.arange(len(both)) >= len(images)).astype(int)]

    def binary(view: Scorer) -> Scorer:
        keras.utils.set_random_seed(0)
        seen = view(both)
        convolutions = [
            layers.Conv2D(filters, 3, stride, "same", activation="relu")
            for filters, stride in ((16, 1), (32, 2), (32, 2))
        ]
        network = keras.Sequential(
            [
                keras.Input(seen.shape[1:]),
                layers.BatchNormalization(momentum=0.9),
                *convolutions,
                layers.GlobalAveragePooling2D(),
                layers.Dense(2),
            ]
        )
        loss, optimizer = keras.losses.CategoricalCrossentropy(from_logits=True), keras.optimizers.Adam(3e-3)
        detector = BinaryInputDetector(TensorFlowV2Classifier(network, 2, seen.shape[1:], loss, optimizer))
        detector.fit(seen, truth, batch_size=128, nb_epochs=8)
        return lambda x: np.diff(detector.detect(view(x), batch_size=256)[0]["predictions"])[:, 0]

    def squeezing(x: np.ndarray) -> np.ndarray:
        squeezers = FeatureSqueezing((0, 1), 1 if linf > 0.1 else 5), SpatialSmoothing(2)
        plain, *others = (
            keras.ops.softmax(classifier.predict(each)) for each in (x, *(squeeze(x)[0] for squeeze in squeezers))
        )
        return np.max([np.abs(other - plain).sum(1) for other in others], 0)

    second_stage = batched(classifier.network.input, classifier.network.output["taps"][1])
    return {"ART input": binary(np.asarray), "ART activations": binary(second_stage), "ART squeezing": squeezing}


def main() -> None:
    parser = common.parser(__doc__, "detection")
    parser.add_argument("--linf", type=float, default=8 / 255)
    parser.add_argument("--l2", type=float, default=0.5)
    parser.add_argument("--images", type=int, default=150, help="to attack, from the second half of the test split")
    args = parser.parse_args()
    model, folder = kad.guard.load(args.model), args.output / args.model.stem
    classifier, rng = kad.Classifier(model), np.random.default_rng(0)
    peers = families.Peers(model, frozen.freeze(model.inputs[0], model.outputs[0]))
    train = tuple(part[-5000:] for part in common.load(args.data, "train", peers.shape))
    clean, truth = (part[len(part) // 2 :] for part in common.load(args.data, "test", peers.shape))
    images, labels = (part[classifier.predict(clean).argmax(1) == truth][: args.images] for part in (clean, truth))

    suite = families.families(peers, args.linf, args.l2)
    digits = args.linf > 0.1
    averaged = {
        f"Averaged PGD, {share} of the budget": families.averaged(peers, share * args.linf, not digits)
        for share in (0.25, 0.5, 1)[digits:]
    }
    sets = {
        "clean": clean,
        **{
            name: to_8_bits(corruptions.apply(change, clean[:1000], rng))
            for name, change in corruptions.CORRUPTIONS.items()
        },
    }
    for name, family in (suite | averaged).items():
        attacked = families.attacked(folder / "attacks" / f"{name}.npy", family, images, labels)
        for form, each in (("floats", attacked), ("8-bit", to_8_bits(attacked))):
            sets[f"{name}/{form}"] = each[classifier.predict(each).argmax(1) != labels[: len(each)]]

    def by_guard(name: str) -> dict[str, list]:
        """Each detector's part of the score, then the flag."""
        found = {key: fitted[name].inspect(each) for key, each in sets.items()}
        return {key: np.c_[out["detector_scores"], out["is_adversarial"]].tolist() for key, out in found.items()}

    def by_art() -> dict[str, dict[str, list]]:
        scorers = art_detectors(classifier, train, args.linf)
        return {
            name: {key: score(each).tolist() if len(each) else [] for key, each in sets.items()}
            for name, score in scorers.items()
        }

    fitted = fitted_guards(folder, classifier, train)
    parts = {}
    for name, guard in fitted.items():
        found = common.kept(folder / f"{name}-scores.json", functools.partial(by_guard, name))
        parts[name] = {key: np.reshape(each, (-1, len(guard.card.detectors) + 1)) for key, each in found.items()}
    scores = {name: {key: each[:, :-1].sum(1) for key, each in found.items()} for name, found in parts.items()}
    scores |= common.kept(folder / "art-scores.json", by_art)
    ablation = {
        f"without {name}": {key: np.delete(each[:, :-1], index, 1).sum(1) for key, each in parts["default"].items()}
        for index, name in enumerate(fitted["default"].card.detectors)
    }
    text = [comparison(scores, suite, averaged), comparison(ablation, suite, averaged)]
    for name in ("default", "fast"):
        flags = parts[name]["clean"][:, -1]
        worst = max(flags[truth == label].mean() for label in np.unique(truth))
        text.append(f"At its own threshold, {name} flags {metrics.Rate.of(flags)}, and {worst:.1%} of its worst class.")
    common.publish(folder / "table.md", "\n".join(text))


def comparison(scores: dict[str, dict], suite: dict[str, families.Family], averaged: dict) -> str:
    """Percent flagged, with every method's threshold set on the same clean images."""

    def flagged(method: str, name: str, fpr: float = 0.01, forms: tuple[str, ...] = ("/floats", "/8-bit")) -> float:
        found = np.concatenate([scores[method][name + form] for form in forms])
        return 100 * np.mean(found > calibration.threshold(np.array(scores[method]["clean"]), fpr))

    def line(label: str, count: object, value: Callable[[str], float], form: str = ".1f") -> list[object]:
        return [label, count, *(format(value(method), form) for method in scores)]

    def mean(names: list[str], **options: object) -> Callable[[str], float]:
        return lambda method: np.nanmean([flagged(method, name, **options) for name in names])

    def auroc(method: str) -> float:
        return np.mean(
            [metrics.auroc(scores[method]["clean"], np.array(scores[method][f"{name}/floats"])) for name in suite]
        )

    sizes, rows = {key: len(each) for key, each in next(iter(scores.values())).items()}, []
    for name, family in (suite | averaged).items():
        label = name + " *" * family.like_fitting + " †" * family.held_out
        rows.append(line(label, f"{sizes[name + '/floats']}+{sizes[name + '/8-bit']}", mean([name]), ".0f"))
    rows += [
        line("**mean of the 16**", "", mean(list(suite))),
        line("**worst of the 16**", "", lambda method: min(flagged(method, name) for name in suite)),
        line("mean, unlike fitting", "", mean([name for name in suite if not suite[name].like_fitting])),
        line("mean, held out", "", mean([name for name in suite if suite[name].held_out])),
        line("mean, floats", "", mean(list(suite), forms=("/floats",))),
        line("mean, 8-bit", "", mean(list(suite), forms=("/8-bit",))),
        line("mean at 0.1% false alarms", "", mean(list(suite), fpr=0.001)),
        line("mean AUROC", "", auroc, ".3f"),
        *(line(f"false alarms, {name}", sizes[name], mean([name], forms=("",))) for name in corruptions.CORRUPTIONS),
    ]
    return common.table(["% flagged", "n", *scores], rows)


if __name__ == "__main__":
    main()
