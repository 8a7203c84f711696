"""The report's attacker with the guard's gradients, alone. `model` is a guard, as `benchmarks.detection` saves."""

import math

import numpy as np

import keras_advdetect as kad
from benchmarks import common
from keras_advdetect.evaluation.trials import Runner
from keras_advdetect.evaluation.white_box import run_white_box
from keras_advdetect.metrics import Rate


def main() -> None:
    parser = common.parser(__doc__, "white-box")
    parser.add_argument("--epsilon", type=float, default=0.2)
    parser.add_argument("--images", type=int, default=60)
    args = parser.parse_args()
    guard = kad.guard.load(args.model)
    clean = guard.read(args.data, args.images + 500)
    out = guard.inspect(clean.images)
    rows, guides = np.split(np.flatnonzero(out["class_id"] == clean.labels), [args.images])
    runner = Runner(guard, clean[rows], out["logits"][rows], np.random.default_rng(0), verbose=True)
    run_white_box(runner, [(math.inf, args.epsilon)], clean[guides[np.argsort(out["score"][guides])]])
    common.publish(args.output / f"{args.model.stem}.txt", f"Past the guard: {Rate.of(runner.evaded('guard'))}")


if __name__ == "__main__":
    main()
