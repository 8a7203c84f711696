"""Set the presets beside the papers' methods and ART's detectors, on realistic attacks and on Foolbox's and ART's.

The classifier takes [0, 1] images, and must not have been trained on the last 5,000 of the training split.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
from art.defences.detector.evasion import BinaryInputDetector
from art.defences.preprocessor import FeatureSqueezing, SpatialSmoothing
from art.estimators.classification import TensorFlowV2Classifier
from keras import layers

import keras_advdetect as kad
from benchmarks import common, families
from benchmarks.families import Family
from keras_advdetect import calibration, metrics
from keras_advdetect.backend import frozen
from keras_advdetect.backend.batching import batched
from keras_advdetect.data import corruptions
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.fitting.split import split

Scorer = Callable[[np.ndarray], np.ndarray]
Scores = dict[str, dict[str, np.ndarray]]  # by method, and then by set of images

GUARDS = {
    "default": None,
    "fast": "fast",
    "Observers": [kad.detectors.Observers()],
    "DARCCC": [kad.detectors.Reconstruction()],
    "hardened": "hardened",
    "textbook only": None,  # the default guard, with every realistic family left out of its fitting
}
TEXTBOOK = ("FGSM", "BIM", "PGD", "DeepFool", "MidtoneDeepFool", "AveragedPGD", "structured noise")
CORRUPTED_IMAGES = 400


def fitted_guard(folder: Path, name: str, classifier: kad.Classifier, train: common.Arrays) -> kad.GuardedModel:
    """The steps of `fit_detectors`, with one set of attacked examples for all methods."""
    fitting, held_out = split(classifier, train, None, 0.01, 0, False)

    def generate() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        kad.generate_examples(classifier, fitting, seed=0).save(folder / "examples.npz")

    def fit() -> None:
        examples = kad.Examples.load(folder / "examples.npz")
        if name == "textbook only":
            rows = np.isin(examples.attack_names, TEXTBOOK)
            kept = {key: getattr(examples, key)[rows] for key in ("sources", "perturbations", "attack_names")}
            examples = dataclasses.replace(examples, **kept, attacks=TEXTBOOK)
        guard = kad.fit_guard(classifier, examples, detectors=GUARDS[name], seed=0)
        guard.calibrate(held_out).save(folder / f"{name}.keras")

    for label, step in {"examples": generate, name: fit}.items():
        print(f"{label}: {common.kept(folder / f'{label}.json', functools.partial(common.seconds, step)):.0f} s")
    return kad.guard.load(folder / f"{name}.keras")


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
    parser.add_argument("--methods", nargs="*", choices=[*GUARDS, "ART"], default=[*list(GUARDS)[:4], "ART"])
    args = parser.parse_args()
    model, folder = kad.guard.load(args.model), args.output / args.model.stem
    classifier, rng = kad.Classifier(model), np.random.default_rng(0)
    peers = families.Peers(model, frozen.freeze(model.inputs[0], model.outputs[0]))
    train = tuple(part[-5000:] for part in common.load(args.data, "train", peers.shape))
    clean, truth = (part[len(part) // 2 :] for part in common.load(args.data, "test", peers.shape))
    right = classifier.predict(clean[: 2 * args.images]).argmax(1) == truth[: 2 * args.images]
    images, labels = (part[: len(right)][right][: args.images] for part in (clean, truth))

    digits = args.linf > 0.1
    realistic, held_out = families.realistic_families(peers.logits, peers.shape, args.linf)
    averaged = {
        f"Averaged PGD, {share} of the budget": families.averaged(peers, share * args.linf, not digits)
        for share in (0.25, 0.5, 1)[digits:]
    }
    groups = {
        "realistic": realistic,
        "held out": held_out,
        "usual": families.families(peers, args.linf, args.l2),
        "averaged": averaged,
    }
    sets, truths = {"clean": clean}, {}
    for name, corruption in corruptions.CORRUPTIONS.items():
        sets[name] = to_8_bits(corruptions.apply(corruption, clean[-CORRUPTED_IMAGES:], rng))
    for group, members in groups.items():
        for name, family in members.items():
            attacked = families.attacked(folder / "attacks" / f"{name}.npy", family, images, labels)
            own = labels[: len(attacked)]
            if group in ("usual", "averaged"):  # these come as floats, and attackers can send either form
                attacked, own = np.concatenate([attacked, to_8_bits(attacked)]), np.tile(own, 2)
            fooled = classifier.predict(attacked).argmax(1) != own
            sets[name], truths[name] = attacked[fooled], own[fooled]

    def by_guard(name: str) -> dict[str, object]:
        guard = fitted_guard(folder, name, classifier, train)
        found = {key: guard.inspect(each) for key, each in sets.items()}
        likely = np.concatenate([found[key]["likely_class"] == truths[key] for key in truths])
        flagged = np.concatenate([found[key]["is_adversarial"] for key in truths])
        note = (
            f"At its own threshold, {name} flags {metrics.Rate.of(found['clean']['is_adversarial'])} of clean images. "
            f"likely_class is right for {metrics.Rate.of(likely[flagged])} of the flagged attacks, "
            f"and {metrics.Rate.of(likely)} of all that worked."
        )
        parts = {key: out["detector_scores"].tolist() for key, out in found.items()}
        return {"note": note, "detectors": guard.card.detectors, "parts": parts}

    def by_art() -> dict[str, dict[str, list]]:
        return {
            name: {key: score(each).tolist() if len(each) else [] for key, each in sets.items()}
            for name, score in art_detectors(classifier, train, args.linf).items()
        }

    scores, ablation, notes = {}, {}, []
    for method in args.methods:
        if method == "ART":
            scores |= common.kept(folder / "art-scores.json", by_art)
            continue
        found = common.kept(folder / f"{method}-scores.json", functools.partial(by_guard, method))
        parts = {key: np.reshape(each, (-1, len(found["detectors"]))) for key, each in found["parts"].items()}
        scores[method] = {key: each.sum(1) for key, each in parts.items()}
        notes.append(found["note"])
        for index, name in enumerate(found["detectors"] if method == "default" else ()):
            ablation[f"without {name}"] = {key: np.delete(each, index, 1).sum(1) for key, each in parts.items()}
            ablation[f"{name} alone"] = {key: each[:, index] for key, each in parts.items()}
    tables = [comparison(each, groups) for each in (scores, ablation) if each]
    common.publish(folder / "table.md", "\n".join([*tables, *notes]))


def comparison(scores: Scores, groups: dict[str, dict[str, Family]]) -> str:
    """Percent flagged, with every method's threshold set on the same clean images."""

    def flagged(method: str, names: Sequence[str], fpr: float = 0.01) -> list[float]:
        threshold = calibration.threshold(np.array(scores[method]["clean"]), fpr)
        return [100 * np.mean(np.array(scores[method][name]) > threshold) for name in names if sizes[name]]

    def line(label: str, count: object, value: Callable[[str], float], form: str = ".1f") -> list[object]:
        return [label, count, *(format(value(method), form) for method in scores)]

    def mean(names: Sequence[str], fpr: float = 0.01) -> Callable[[str], float]:
        return lambda method: np.mean(flagged(method, names, fpr))

    def auroc(names: Sequence[str]) -> Callable[[str], float]:
        return lambda method: np.nanmean(
            [metrics.auroc(np.array(scores[method]["clean"]), np.array(scores[method][name])) for name in names]
        )

    sizes, rows = {key: len(each) for key, each in next(iter(scores.values())).items()}, []
    for group, members in groups.items():
        names = list(members)
        for name, family in members.items():
            marks = (" *" if family.like_fitting else "") + (" †" if family.held_out else "")
            rows.append(line(name + marks, sizes[name], mean([name]), ".0f"))
        rows += [
            line(f"**{group}: mean**", "", mean(names)),
            line(f"**{group}: worst**", "", lambda method, names=names: min(flagged(method, names))),
            line(f"{group}: mean at 0.1% false alarms", "", mean(names, 0.001)),
            line(f"{group}: mean AUROC", "", auroc(names), ".3f"),
        ]
    rows += [line(f"false alarms, {name}", sizes[name], mean([name])) for name in corruptions.CORRUPTIONS]
    return common.table(["% flagged", "n", *scores], rows)


if __name__ == "__main__":
    main()
