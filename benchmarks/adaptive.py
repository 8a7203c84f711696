"""Fit a guard on the last 5,000 training images, and run the full report on the test split."""

import keras_advdetect as kad
from benchmarks import common


def main() -> None:
    parser = common.parser(__doc__, "adaptive")
    parser.add_argument("--detectors", default="default")
    parser.add_argument("--epsilon", type=float, nargs="+", help="budgets, in place of the standard suite")
    parser.add_argument("--images", type=int, default=200)
    args = parser.parse_args()
    model = kad.guard.load(args.model)
    train, test = (common.load(args.data, split, model.input_shape[1:]) for split in ("train", "test"))
    path = args.output / args.model.stem / f"{args.detectors}.keras"
    if not path.exists():
        ds = tuple(part[-5000:] for part in train)
        took = common.seconds(lambda: kad.fit_detectors(model, ds, detectors=args.detectors, seed=0).save(path))
        print(f"Fitted in {took:.0f} s")

    def report() -> None:
        attacks = args.epsilon and [kad.attacks.PGD(epsilon) for epsilon in args.epsilon]
        second_half = tuple(part[len(part) // 2 :] for part in test)
        found = kad.evaluate(kad.guard.load(path), second_half, attacks=attacks, max_images=args.images, seed=0)
        for suffix in (".html", ".json"):
            found.save(path.with_suffix(suffix))
        common.publish(path.with_suffix(".txt"), str(found))

    print(f"Evaluated in {common.seconds(report):.0f} s")


if __name__ == "__main__":
    main()
