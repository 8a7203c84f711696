"""Attack families from Foolbox and ART, made once and kept on disk."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import foolbox
import keras
import numpy as np
import tensorflow as tf
from art.attacks import evasion
from art.estimators.classification import TensorFlowV2Classifier

from benchmarks import realistic
from keras_advdetect.files import replacing

Run = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Family:
    run: Run
    like_fitting: bool  # whether the default guard is fitted on a close relative
    held_out: bool = False  # whether it was kept out of all tuning
    share: float = 1.0  # of the images, for attacks that take thousands of passes


class Peers:
    """One compiled model of [0, 1] images, wrapped for Foolbox and ART. `run` is a faster way to compute it."""

    def __init__(self, model: keras.Model, run: Callable[[tf.Tensor], tf.Tensor] | None = None) -> None:
        self.shape, self.classes = model.input_shape[1:], model.output_shape[-1]
        self.logits = tf.function(lambda x: (run or model)(x), input_signature=[tf.TensorSpec((None, *self.shape))])
        self.foolbox = foolbox.TensorFlowModel(self.logits, bounds=(0, 1))
        self.art = TensorFlowV2Classifier(
            lambda x, training=False: self.logits(tf.cast(x, tf.float32)),
            self.classes,
            self.shape,
            loss_object=keras.losses.CategoricalCrossentropy(from_logits=True),
            clip_values=(0, 1),
        )

    def by_foolbox(self, attack: Any, epsilon: float | None = None, targeted: bool = False, model: Any = None) -> Run:
        def run(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
            goal = tf.constant(labels, tf.int64)
            if targeted:
                goal = foolbox.TargetedMisclassification(
                    (goal + 1 + tf.range(len(labels), dtype=tf.int64) % (self.classes - 1)) % self.classes
                )
            return attack(model or self.foolbox, tf.constant(images), goal, epsilons=epsilon)[1].numpy()

        return run

    def by_art(self, attack: Any, **options: Any) -> Run:
        return lambda images, labels: attack(self.art, **options).generate(images, np.eye(self.classes)[labels])

    def moved(self, mirror: bool) -> Any:
        """The model behind a new random shift, and perhaps mirror, on every call."""

        def logits(images: tf.Tensor) -> tf.Tensor:
            top, left = np.random.randint(0, 5, 2)
            padded = tf.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)], "REFLECT")
            images = padded[:, top : top + self.shape[0], left : left + self.shape[1]]
            return self.logits(images[:, :, ::-1] if mirror and np.random.rand() < 0.5 else images)

        return foolbox.TensorFlowModel(logits, bounds=(0, 1))


def families(peers: Peers, linf: float, l2: float) -> dict[str, Family]:
    """Sixteen families, around the usual L∞ and L2 budgets for the data."""
    fb, art, a = peers.by_foolbox, peers.by_art, foolbox.attacks
    quiet = {"verbose": False, "batch_size": 128}
    return {
        "FGSM": Family(fb(a.FGSM(), linf), True),
        "PGD": Family(fb(a.LinfPGD(steps=20, rel_stepsize=0.125), linf), True),
        "PGD, small budget": Family(fb(a.LinfPGD(steps=10, rel_stepsize=0.25), linf / (2 if linf > 0.1 else 4)), True),
        "PGD L2": Family(fb(a.L2PGD(steps=15, rel_stepsize=0.15), l2), True),
        "DeepFool": Family(fb(a.L2DeepFoolAttack(steps=50 if linf > 0.1 else 12, candidates=3)), True),
        "Sparse L1 descent": Family(
            fb(a.SparseL1DescentAttack(steps=15, rel_stepsize=0.3, quantile=0.99), 12 + 4 * l2), True
        ),
        "Carlini-Wagner, confidence 5": Family(fb(a.L2CarliniWagnerAttack(2, 30, 0.5 * linf, 5, 2 * l2)), True),
        "DDN": Family(fb(a.DDNAttack(init_epsilon=l2, steps=30, gamma=0.1)), False),
        "Square": Family(art(evasion.SquareAttack, eps=linf, max_iter=200, **quiet), True, share=0.6),
        "Salt and pepper": Family(fb(a.SaltAndPepperNoiseAttack(steps=40)), True, share=0.6),
        "Targeted Adam PGD": Family(
            fb(a.LinfAdamPGD(steps=20, rel_stepsize=0.125), 0.75 * linf, targeted=True), True, True
        ),
        "Auto conjugate gradient": Family(
            # ART steps along the raw gradient here, not its sign, so only a long step gets anywhere.
            art(evasion.AutoConjugateGradient, eps=0.6 * linf, eps_step=100.0, max_iter=10, nb_random_init=1, **quiet),
            False,
            True,
            0.6,
        ),
        "Elastic net": Family(fb(a.EADAttack(2, 40, 0.02, 1, 4 * l2, 0.01)), False, True),
        "FMN L0": Family(fb(a.L0FMNAttack(steps=40)), False, True),
        "FMN L∞": Family(fb(a.LInfFMNAttack(steps=40)), False, True),
        "HopSkipJump": Family(
            art(evasion.HopSkipJump, max_iter=8, max_eval=200, init_eval=50, **quiet), False, True, 0.2
        ),
    }


def realistic_families(
    logits: Callable[[tf.Tensor], tf.Tensor], shape: tuple[int, ...], linf: float
) -> tuple[dict[str, Family], dict[str, Family]]:
    """The twelve realistic families, and the four that were held out of the guard's design."""
    twelve, held_out = (
        {name: Family(functools.partial(each.run, logits), each.like_fitting, held) for name, each in found.items()}
        for held, found in ((False, realistic.families(shape, linf)), (True, realistic.held_out_families(shape, linf)))
    )
    return twelve, held_out


def averaged(peers: Peers, epsilon: float, mirror: bool) -> Family:
    """PGD that knows a second view may be taken."""
    attack = foolbox.attacks.LinfPGD(steps=30, rel_stepsize=0.125)
    return Family(peers.by_foolbox(attack, epsilon, model=peers.moved(mirror)), True, share=0.6)


def attacked(path: Path, family: Family, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The family's attacks on the first of `images`, from `path` if they were made before."""
    if not path.exists():
        keras.utils.set_random_seed(0)
        count, start = round(family.share * len(images)), time.perf_counter()
        result = family.run(images[:count], labels[:count]).astype(np.float32)
        with replacing(path) as partial:
            np.save(partial, result)
        print(f"{path.stem}: {time.perf_counter() - start:.0f} s", flush=True)
    result = np.load(path)
    # Where Carlini-Wagner and the elastic net fail, Foolbox gives a black image, which is no attack.
    return np.where(result.any((1, 2, 3), keepdims=True), result, images[: len(result)])
