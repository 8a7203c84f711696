"""An attacker fits a guard of their own on 2,000 other images, attacks it, and sends the results to ours.

`guard` is the one under test, such as the `default.keras` of `benchmarks.detection`.
"""

from pathlib import Path

import numpy as np

import keras_advdetect as kad
from benchmarks import common
from keras_advdetect.metrics import Rate


def main() -> None:
    parser = common.parser(__doc__, "own-guard")
    parser.add_argument("guard", type=Path)
    parser.add_argument("--epsilon", type=float, default=8 / 255)
    parser.add_argument("--images", type=int, default=80)
    args = parser.parse_args()
    guard, model, folder = kad.guard.load(args.guard), kad.guard.load(args.model), args.output / args.model.stem
    images, labels = common.load(args.data, "test", model.input_shape[1:])
    if not (path := folder / "own.keras").exists():
        kad.fit_detectors(model, (images[:2000], labels[:2000]), seed=1).save(path)
    own = kad.guard.load(path)
    images, labels = images[-2 * args.images :], labels[-2 * args.images :]
    clean = own.inspect(images)
    images, labels = (part[clean["class_id"] == labels][: args.images] for part in (images, labels))

    rates, typical = {}, -np.median(clean["score"])
    for share in (0.5, 0.9):  # of the way from the threshold down to a typical clean image's score
        attack = kad.attacks.WeightedPGD(args.epsilon, 40, slack=share * typical, quantize=True)
        out = guard.inspect(attack(own, images, labels))
        rates[f"aiming {share:.0%} of the way to a clean score"] = (out["class_id"] != labels) & ~out["is_adversarial"]
    rates["the better of the two"] = np.any(list(rates.values()), 0)
    out = guard.inspect(kad.attacks.WeightedPGD(args.epsilon, quantize=True)(guard, images, labels))
    rates["with our guard's own gradients, for comparison"] = (out["class_id"] != labels) & ~out["is_adversarial"]
    rows = [(name, Rate.of(passed)) for name, passed in rates.items()]
    common.publish(folder / "table.md", common.table(["attack", "past the guard"], rows))


if __name__ == "__main__":
    main()
