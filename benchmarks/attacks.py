"""Time each attack beside CleverHans, Foolbox and ART, on the same images and a compiled model."""

import functools
from typing import Any

import foolbox
import keras
import numpy as np
import tensorflow as tf
from art.attacks import evasion
from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method
from cleverhans.tf2.attacks.momentum_iterative_method import momentum_iterative_method
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

import keras_advdetect as kad
from benchmarks import common
from benchmarks.families import Peers, Run
from keras_advdetect import attacks as a
from keras_advdetect.loading import read


def contests(peers: Peers, ours: Any, eps: float, count: int, steps: int, queries: int) -> dict[str, dict[str, Run]]:
    """CleverHans has no DeepFool, Square or AutoPGD, and its Carlini-Wagner fails on Keras 3. ART has no MIM here."""
    fb, f, size = peers.by_foolbox, foolbox.attacks, 2.5 * eps / steps
    art = functools.partial(peers.by_art, batch_size=count, verbose=False)
    stepped, ranged = {"eps": eps, "eps_step": size, "max_iter": steps}, {"norm": np.inf, "clip_min": 0, "clip_max": 1}

    def hans(attack: Any, *args: Any, **options: Any) -> Run:
        return lambda x, y: attack(peers.logits, tf.constant(x), eps, *args, y=y, **ranged, **options).numpy()

    def we(attack: a.Attack) -> dict[str, Run]:
        return {"ours": lambda images, labels: attack(ours, images, labels)}

    def pgd(random: bool) -> dict[str, Run]:
        start = {"rand_init": True, "rand_minmax": eps} if random else {}
        return {
            "CleverHans": hans(projected_gradient_descent, size, steps, **start),
            "Foolbox": fb(f.LinfPGD(abs_stepsize=size, steps=steps, random_start=random), eps),
            "ART": art(evasion.ProjectedGradientDescent, num_random_init=int(random), **stepped),
        }

    return {
        "FGSM": we(a.FGSM(eps))
        | {
            "CleverHans": hans(fast_gradient_method),
            "Foolbox": fb(f.FGSM(), eps),
            "ART": peers.by_art(evasion.FastGradientMethod, eps=eps, batch_size=count),
        },
        "BIM": we(a.BIM(eps, steps)) | pgd(False),
        "PGD": we(a.PGD(eps, steps)) | pgd(True),
        "MIM": we(a.MIM(eps, steps))
        | {
            "CleverHans": hans(momentum_iterative_method, size, steps, sanity_checks=False),
            "Foolbox": fb(f.LinfMomentumIterativeFastGradientMethod(abs_stepsize=size, steps=steps), eps),
        },
        "PGD, early stop": we(a.PGD(eps, steps, early_stop=True)) | pgd(True),
        "AutoPGD, early stop": we(a.AutoPGD(eps, 2 * steps, early_stop=True))
        | {
            "ART": art(
                evasion.AutoProjectedGradientDescent, eps=eps, eps_step=2 * eps, max_iter=2 * steps, nb_random_init=1
            ),
        },
        # ART's DeepFool takes the gradient of every class that any image of the batch ranks high, so it is left out.
        "DeepFool": we(a.DeepFool()) | {"Foolbox": fb(f.L2DeepFoolAttack(steps=30, candidates=3))},
        "Carlini-Wagner": we(a.CarliniWagner()) | {"Foolbox": fb(f.L2CarliniWagnerAttack(3, 40, eps / 2, 0, 30 * eps))},
        # ART's drops images that are finished, so ours does too.
        "Square": we(a.Square(eps, queries, early_stop=True))
        | {"ART": art(evasion.SquareAttack, eps=eps, max_iter=queries)},
    }


def main() -> None:
    parser = common.parser(__doc__, "attacks")
    parser.add_argument("--epsilon", type=float, default=8 / 255)
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--queries", type=int, default=100)
    args = parser.parse_args()
    classifier = kad.Classifier(kad.guard.load(args.model))
    clean = read(classifier, args.data, 64 + 2 * args.images, split="test")
    clean = clean[classifier.predict(clean.images).argmax(1) == clean.labels][: args.images]
    # Every library gets logits of [0, 1] images.
    unit = keras.Input(clean.spec.unit_shape)
    model = keras.Model(unit, classifier.network(clean.spec.from_unit_layers(unit))["logits"])
    peers, ours, images = Peers(model), kad.Classifier(model, bounds=(0, 1)), clean.spec.to_unit(clean.images)

    def compete(runs: dict[str, Run]) -> dict[str, dict[str, float]]:
        results: dict[str, np.ndarray] = {}
        calls = {name: lambda name=name: results.update({name: runs[name](images, clean.labels)}) for name in runs}
        # The first call compiles. A peer that takes many seconds loses little by that, and is not run twice.
        times = {name: common.seconds(call) for name, call in calls.items()}
        quick = {name: call for name, call in calls.items() if name == "ours" or times[name] < 5}
        for _ in range(2):
            times |= {name: min(times[name], common.seconds(call)) for name, call in quick.items()}
        fooled = {name: ours.predict(result).argmax(1) != clean.labels for name, result in results.items()}
        sizes = {
            name: np.linalg.norm((result - images).reshape(len(images), -1), axis=1) for name, result in results.items()
        }
        return {
            name: {"seconds": times[name], "success": fooled[name].mean(), "l2": np.median(sizes[name][fooled[name]])}
            for name in runs
        }

    peers.by_foolbox(foolbox.attacks.FGSM(), args.epsilon)(images, clean.labels)
    rows, folder = [], args.output / args.model.stem
    for name, runs in contests(peers, ours, args.epsilon, len(images), args.steps, args.queries).items():
        found = common.kept(folder / f"{name}.json", functools.partial(compete, runs))
        own = found.pop("ours")
        peer, best = min(found.items(), key=lambda item: item[1]["seconds"])
        pairs = [
            f"{own[key]:{form}} / {best[key]:{form}}"
            for key, form in (("seconds", ".3g"), ("success", ".0%"), ("l2", ".3g"))
        ]
        rows.append([name, peer, f"{best['seconds'] / own['seconds']:.2f}×", *pairs])
    header = ["attack", "fastest peer", "speed-up", "seconds, ours / peer", "success", "median L2"]
    common.publish(folder / "table.md", common.table(header, rows))


if __name__ == "__main__":
    main()
