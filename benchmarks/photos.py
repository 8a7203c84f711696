"""Fit default guards on several draws of photos, and measure each on the realistic families and on corruptions.

The classifier takes [0, 255] images. The first photos are attacked, and no draw includes them.
"""

import functools

import numpy as np

import keras_advdetect as kad
from benchmarks import common, families
from keras_advdetect.backend import frozen
from keras_advdetect.data import corruptions
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.metrics import Rate

CORRUPTIONS = ("strong_noise", "sharpen", "posterize", "darkness", "strong_jpeg", "screenshot", "sticker")


def fit(model: str, data: str, rows: np.ndarray, seed: int, path: str) -> float:
    """Fit and save a guard, and return the seconds that fitting took."""
    classifier = kad.guard.load(model)
    images, labels = (part[rows] for part in common.load(data, "train", classifier.input_shape[1:]))
    images *= 255
    guards = []
    took = common.seconds(lambda: guards.append(kad.fit_detectors(classifier, (images, labels), seed=seed)))
    guards[0].save(path)
    return took


def main() -> None:
    parser = common.parser(__doc__, "photos")
    parser.add_argument("--fit", type=int, default=700, help="photos in each draw")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument(
        "--images", type=int, default=50, help="to attack where the classifier is right, and to corrupt"
    )
    args = parser.parse_args()
    classifier, folder = kad.Classifier(kad.guard.load(args.model), bounds=(0, 255)), args.output / args.model.stem
    photos, truth = common.load(args.data, "train", classifier.input_shape)
    first = photos[: args.images]
    right = classifier.predict(255 * first).argmax(1) == truth[: args.images]
    images, labels = first[right], truth[: args.images][right]

    network = frozen.freeze(classifier.network.input, classifier.network.output["logits"], hold=frozen.shared)
    twelve, held_out = families.realistic_families(lambda unit: network(255 * unit), images.shape[1:], 8 / 255)
    textbook = {
        name: families.Family(lambda x, y, attack=attack: attack(classifier, 255 * x, y) / 255, True)
        for name, attack in {
            "FGSM, 1/255": kad.attacks.FGSM(1 / 255),
            "PGD, 2/255": kad.attacks.PGD(2 / 255, 5),
        }.items()
    }
    attacked = {
        name: to_8_bits(families.attacked(folder / "attacks" / f"{name}.npy", family, images, labels))
        for name, family in (twelve | held_out | textbook).items()
    }

    def measure(draw: int) -> dict[str, object]:
        rng, path = np.random.default_rng(draw), folder / f"guard-{draw}.keras"
        used, unused = np.split(args.images + rng.permutation(len(photos) - args.images), [args.fit])
        job = functools.partial(common.apart, fit, args.model, args.data, used, draw, path)
        seconds, memory = common.kept(folder / f"fit-{draw}.json", job)
        guard, rates, likely = kad.guard.load(path), {}, []
        for name, each in attacked.items():
            out = guard.inspect(255 * each)
            fooled = out["class_id"] != labels
            rates[name] = Rate.of(out["is_adversarial"][fooled])
            likely += list((out["likely_class"] == labels)[fooled & out["is_adversarial"]])
        rates["likely_class right, of flagged attacks"] = Rate.of(np.array(likely))
        rates["false alarms"] = Rate.of(guard.inspect(255 * np.concatenate([first, photos[unused]]))["is_adversarial"])
        for name in CORRUPTIONS:
            changed = to_8_bits(corruptions.apply(corruptions.CORRUPTIONS[name], first, rng))
            rates[f"false alarms, {name}"] = Rate.of(guard.inspect(255 * changed)["is_adversarial"])
        passes = seconds / common.one_pass(args.model, folder)
        return {"rates": rates, "fitting": f"{seconds:.0f} s, or {passes:,.0f} passes; {memory:.1f} GiB"}

    draws = [common.kept(folder / f"draw-{draw}.json", functools.partial(measure, draw)) for draw in range(args.draws)]
    if not draws:
        return
    percent = {name: [100 * Rate(*draw["rates"][name]).value for draw in draws] for name in draws[0]["rates"]}
    rows = [[name, draws[0]["rates"][name][1], *(f"{x:.0f}" for x in values)] for name, values in percent.items()]
    for label, summary in (("mean", np.mean), ("worst", np.min)):
        rows.append([f"**{label} of the twelve**", "", *(f"{x:.1f}" for x in summary([percent[n] for n in twelve], 0))])
    rows.append(["fitting", "", *(draw["fitting"] for draw in draws)])
    common.publish(folder / "table.md", common.table(["%", "n", *(f"draw {n + 1}" for n in range(len(draws)))], rows))


if __name__ == "__main__":
    main()
