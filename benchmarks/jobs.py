"""Time each job through each interface, against its floor: the classifier's own passes that the job needs."""

import collections
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

import keras_advdetect as kad
from benchmarks import common
from keras_advdetect import changes
from keras_advdetect.classifier import batch_size, read
from keras_advdetect.fitting.steps import split
from keras_advdetect.metrics import Rate


def pass_times(model: Any, images: np.ndarray) -> tuple[float, float]:
    """Seconds for one image's forward pass, and for its input gradient, through the user's own compiled model."""
    batch = tf.constant(images[: batch_size(images.shape[1:])])
    forward = tf.function(lambda x: model(x))
    gradient = tf.function(lambda x: tf.gradients(tf.reduce_max(model(x), 1), x))
    times = common.side_by_side({"forward": lambda: forward(batch), "gradient": lambda: gradient(batch)}, 3)
    return times["forward"] / len(batch), times["gradient"] / len(batch)


def main() -> None:
    parser = common.parser(__doc__, "jobs")
    parser.add_argument("--fit", type=int, default=700, help="images to fit on")
    parser.add_argument("--test", type=int, default=300, help="images for the other jobs")
    parser.add_argument("--attacked", type=int, default=48)
    parser.add_argument("--report", type=int, default=0, help="images for a full report, which is slow on photos")
    args = parser.parse_args()
    model, folder = kad.guard.load(args.model), args.output / f"{args.model.stem}-{args.fit}"
    classifier = kad.Classifier(model)
    test = read(classifier, args.data, args.fit + args.test)
    train, test = test[: args.fit], test[np.arange(args.fit, len(test))]
    (forward, gradient), rows, made = pass_times(model, test.images), [], collections.defaultdict(list)

    def timed(job: str, run: Callable[[], Any], floor: float = 0) -> Any:
        took = common.seconds(lambda: made[job].append(run()))
        rows.append([job, f"{took:.3g} s", f"{took / floor:.2f}×" if floor else "", f"{common.peak_memory():.1f} GiB"])
        print(*rows[-1], file=sys.stderr)
        return made.pop(job)[0]

    # Fitting takes about nine gradients of each image, and both views of its four rows and of the calibration images.
    fitting, held_out = map(len, split(classifier, train, None, 0.01, 0))
    floor = 9 * fitting * gradient + 2 * (4 * fitting + held_out) * forward
    guard = timed(f"fit, {len(train)} images", lambda: kad.fit_detectors(model, train, seed=0), floor)
    timed("save", lambda: guard.save(folder / "guard.keras"))
    timed("load", lambda: kad.guard.load(folder / "guard.keras"))
    both_views = 2 * len(test) * forward
    flags = timed(f"predict, {len(test)} images", lambda: guard.predict(test.images, verbose=0), both_views)
    lines = [f"Flagged, of clean images: {Rate.of(flags['is_adversarial'])}"]

    few = test[flags["class_id"] == test.labels][: args.attacked]
    for kind, steps in ((kad.attacks.FGSM, 1), (kad.attacks.PGD, 5)):
        ladder = [kind(levels / 255, *[steps] * (steps > 1), seed=0) for levels in (1, 2, 4, 8)]
        floor = len(ladder) * steps * len(few) * gradient
        attacked = timed(
            f"{kind.__name__} at four budgets, {len(few)} images",
            lambda ladder=ladder: [attack(guard, few.images, few.labels) for attack in ladder],
            floor,
        )
        for attack, out in zip(ladder, map(guard.inspect, attacked), strict=True):
            caught = Rate.of(out["is_adversarial"][out["class_id"] != few.labels])
            lines.append(f"Flagged, of {kind.__name__} at {255 * attack.epsilon:.0f}/255: {caught}")
    unit, rng = test.pixels.to_unit(test.images[:100]), np.random.default_rng(0)
    for name, change in changes.ORDINARY.items():
        changed = test.pixels.from_unit(changes.to_8_bits(changes.apply(change, unit, rng)))
        lines.append(f"Flagged, under {name}: {Rate.of(guard.inspect(changed)['is_adversarial'])}")

    export = timed("export", lambda: kad.export(guard, folder / "models"))
    with kad.serving.Server(export, port=0) as server, kad.serving.Client(server.address) as client:
        timed(f"gRPC, {len(test)} images", lambda: client.predict(test.images), both_views)
    (folder / "pictures").mkdir(exist_ok=True)
    for index, picture in enumerate(test.pixels.to_pictures(test.images)):
        Image.fromarray(picture.squeeze()).save(folder / "pictures" / f"{index}.png", compress_level=1)
    scan = [sys.executable, "-m", "keras_advdetect_launcher", "scan", folder / "guard.keras", folder / "pictures"]
    timed(
        f"`scan` with start-up, {len(test)} files",
        lambda: subprocess.run([*scan, "-o", folder / "scan.csv"], check=True),
        both_views,
    )
    if args.report:
        report = timed(
            f"evaluate, {args.report} images", lambda: kad.evaluate(guard, test, max_images=args.report, seed=0)
        )
        report.save(folder / "report.html")
    timed(f"calibrate, {len(test)} images", lambda: guard.calibrate(test), both_views)
    table = common.table(["job", "time", "over its floor", "peak memory so far"], rows)
    common.publish(folder / "table.md", "\n".join([table, *lines]))


if __name__ == "__main__":
    main()
