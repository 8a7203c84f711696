"""What a guard, given as `model`, flags of our attacks at small budgets and of ordinary changes. It suits photos."""

import keras_advdetect as kad
from benchmarks import common

LEVELS = (1, 2, 4, 8)


def main() -> None:
    parser = common.parser(__doc__, "budgets")
    parser.add_argument("--images", type=int, default=64)
    args = parser.parse_args()
    attacks = [kad.attacks.FGSM(levels / 255) for levels in LEVELS]
    attacks += [kad.attacks.PGD(levels / 255, 5) for levels in LEVELS]
    guard = kad.guard.load(args.model)
    report = kad.evaluate(guard, args.data, attacks=attacks, adaptive=False, max_images=args.images, seed=0)
    common.publish(args.output / f"{args.model.stem}.txt", str(report))


if __name__ == "__main__":
    main()
