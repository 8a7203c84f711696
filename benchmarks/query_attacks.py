"""Attackers who send queries to a guard with a history: those of the literature, and those who know of the history."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from art.attacks.evasion import HopSkipJump
from art.estimators.classification import BlackBoxClassifier

import keras_advdetect as kad
from keras_advdetect.attacks.rays import RayS
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.data.sketches import Sketcher

Disguise = Callable[["Target", np.ndarray, np.ndarray], np.ndarray]


class Target:
    """A guard and its history, with a record of the images for which some query got through. Images are in [0, 1].

    A query gets through if it is within `epsilon` of its original, has a wrong class, and is not flagged.
    """

    def __init__(self, guard: kad.GuardedModel, originals: np.ndarray, labels: np.ndarray, epsilon: float) -> None:
        self.guard, self.spec, self.history = guard, guard.card.pixels, kad.serving.History(guard)
        self.originals, self.labels, self.epsilon = originals, labels, np.floor(255 * epsilon + 1e-6) / 255
        self.rows, self.rng = np.arange(len(labels)), np.random.default_rng(0)
        self.asked = np.zeros(len(labels), int)
        self.outcomes = {name: np.zeros(len(labels), bool) for name in ("classifier", "guard", "history", "at once")}

    def ask(self, rows: np.ndarray, images: np.ndarray) -> dict[str, np.ndarray]:
        """Send 8-bit `images`, which are attacks on the originals `rows`."""
        images = to_8_bits(np.clip(images, 0, 1, dtype=np.float32))
        inputs = self.spec.from_unit(images)
        out = self.guard.inspect(inputs)
        flagged = self.history.check(inputs, out["class_id"], out["is_adversarial"])
        wrong = out["class_id"] != self.labels[rows]
        fooled = wrong & (np.abs(images - self.originals[rows]).max((1, 2, 3)) <= self.epsilon + 1e-6)
        through = fooled & ~flagged
        hits = (fooled, fooled & ~out["is_adversarial"], through, through & (self.asked[rows] == 0))
        for outcome, hit in zip(self.outcomes.values(), hits, strict=True):
            outcome[rows[hit]] = True
        np.add.at(self.asked, rows, 1)
        return {**out, "wrong": wrong, "flagged": flagged, "through": through}

    def run(self, attack: kad.attacks.Attack) -> np.ndarray:
        return self.spec.to_unit(attack(self.guard.classifier, self.spec.from_unit(self.originals), self.labels))

    def in_graph(self, answer: Callable[..., Any], images: tf.Tensor, state: dict, types: list) -> list[tf.Tensor]:
        """Lets an attack's graph call `answer(rows, images)`."""

        def with_rows(images: np.ndarray, origins: np.ndarray) -> Any:
            step = max(origins[0].size // 1000, 1)  # a thousand values tell the originals apart
            few, known = (each.reshape(len(each), -1)[:, ::step] for each in (origins, self.originals))
            return answer(np.abs(few[:, None] - known).sum(2).argmin(1), images)

        results = tf.numpy_function(with_rows, [images, state["origin"]], types)
        return [tf.ensure_shape(result, [None]) for result in results]


def _rays(target: Target, answer: Callable[..., Any], epsilon: float, queries: int) -> np.ndarray:
    class Asking(RayS):
        def query(self, victim: Any, images: tf.Tensor, state: dict) -> Any:
            return target.in_graph(answer, images, state, [tf.bool, tf.bool])

    return target.run(Asking(epsilon, queries, quantize=True, seed=0))


def rays(target: Target, queries: int, *, heeds_flag: bool = False) -> None:
    """A search that heeds the flag stalls once the history flags all around it, so by default it follows the class."""

    def answer(rows: np.ndarray, images: np.ndarray) -> Any:
        out = target.ask(rows, images)
        return out["wrong"], ~out["flagged"] if heeds_flag else out["through"]

    _rays(target, answer, target.epsilon, queries)


def square(target: Target, queries: int) -> None:
    """It needs scores, so it is given the logits, which a service does not give out."""

    def answer(rows: np.ndarray, images: np.ndarray) -> Any:
        out = target.ask(rows, images)
        return out["logits"].ravel(), out["through"]

    class Asking(kad.attacks.Square):
        def objective(self, victim: Any, images: tf.Tensor, state: dict) -> Any:
            logits, through = target.in_graph(answer, images, state, [tf.float32, tf.bool])
            return self.margin(tf.reshape(logits, (-1, target.guard.classifier.num_classes)), state["labels"]), through

    target.run(Asking(target.epsilon, queries, early_stop=True, quantize=True, seed=0))


def hop_skip_jump(target: Target, queries: int) -> None:
    """ART's, in L∞. Its last query is the nearest misclassified one, cut down to the budget."""

    def answer(row: int, found: list[np.ndarray], images: np.ndarray) -> np.ndarray:
        if target.asked[row] + len(images) >= queries:
            raise StopIteration
        wrong = target.ask(np.full(len(images), row), images)["wrong"]
        found.extend(images[wrong])
        return np.eye(2)[wrong.astype(int)]

    np.random.seed(0)  # ART draws from the global generator
    for row, original in enumerate(target.originals):
        found: list[np.ndarray] = []
        model = BlackBoxClassifier(functools.partial(answer, row, found), original.shape, 2, clip_values=(0, 1))
        with contextlib.suppress(StopIteration):
            HopSkipJump(model, norm=np.inf, init_eval=20, verbose=False).generate(original[None], np.eye(2)[:1])
        change = min((each - original for each in found), key=lambda each: np.abs(each).max(), default=0 * original)
        target.ask(np.array([row]), (original + np.clip(change, -target.epsilon, target.epsilon))[None])


def random_retries(target: Target, queries: int) -> None:
    """Random signs at the full budget, in blocks of a random size."""
    _, height, width, channels = target.originals.shape
    for _ in range(queries):
        rows, block = target.rows[~target.outcomes["history"]], 2 ** target.rng.integers(int(np.log2(height)) - 1)
        signs = target.rng.choice(np.float32([-1, 1]), (len(rows), height // block + 1, width // block + 1, channels))
        change = signs.repeat(block, 1).repeat(block, 2)[:, :height, :width]
        target.ask(rows, target.originals[rows] + target.epsilon * change)


def disguised(disguise: Disguise | None, target: Target, queries: int, *, sees_class: bool = True) -> None:
    """Search with RayS on disguised images, and then send the result once, undisguised and at the full budget.

    Without a disguise, the history is emptied before that last query, as a flood or a long wait would empty it.
    An attacker who is not told the class of a flagged image takes each flag for a change of class.
    """

    def answer(rows: np.ndarray, images: np.ndarray) -> Any:
        out = target.ask(rows, disguise(target, rows, images) if disguise else images)
        return out["wrong"] if sees_class else out["wrong"] | out["flagged"], np.ones(len(rows), bool)

    if not sees_class:  # the first answer stands, so make it the right class
        answer(target.rows, target.originals)
    # The search aims well below the budget, so that the result has a margin to spare.
    change = _rays(target, answer, target.epsilon / 4, queries - 2) - target.originals
    if disguise is None:
        target.history = kad.serving.History(target.guard)
    target.ask(target.rows, target.originals + target.epsilon * np.sign(np.round(255 * change)))


def mirrored(target: Target, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
    return images[:, :, ::-1]


def shifted(share: float, target: Target, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Down and right, by a share of the side."""
    height, width = images.shape[1:3]
    step = round(share * height)
    return np.pad(images, ((0, 0), (step, 0), (step, 0), (0, 0)), "edge")[:, :height, :width]


def cropped(share: float, target: Target, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The middle `share` of each side, enlarged."""
    return tf.image.resize(tf.image.central_crop(images, share), images.shape[1:3]).numpy()


def spaced(target: Target, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
    """As OARS does, add new noise to each query that is just strong enough to keep it apart from the others.

    OARS learns that strength from refusals. This attacker is given the radius, and smooth noise, which moves a sketch
    furthest.
    """
    sketcher = _sketcher(target.spec)
    coarse = target.rng.standard_normal((len(rows), 8, 8, 1), np.float32)
    noise = tf.image.resize(coarse, images.shape[1:3], "bicubic").numpy()
    start, strength = sketcher(target.spec.from_unit(images)).outlines[:, 0], np.full(len(rows), 0.05, np.float32)
    for _ in range(3):
        moved = images + strength[:, None, None, None] * noise
        distance = np.linalg.norm(sketcher(target.spec.from_unit(moved)).outlines[:, 0] - start, axis=1)
        strength *= 1.2 * target.history.radius / np.maximum(distance, 0.01)
    return images + strength[:, None, None, None] * noise


@functools.cache
def _sketcher(spec: Any) -> Sketcher:
    return Sketcher(spec, "00" * 32)  # distances between outlines do not depend on the key


ATTACKS: dict[str, Callable[[Target, int], None]] = {
    "rays": rays,
    "rays-on-flag": functools.partial(rays, heeds_flag=True),
    "hop-skip-jump": hop_skip_jump,
    "square": square,
    "random-retries": random_retries,
    "spaced": functools.partial(disguised, spaced),
    "mirror": functools.partial(disguised, mirrored),
    "shift-3": functools.partial(disguised, functools.partial(shifted, 1 / 32)),
    "shift-6": functools.partial(disguised, functools.partial(shifted, 1 / 16)),
    "shift-12": functools.partial(disguised, functools.partial(shifted, 1 / 8)),
    "crop-88": functools.partial(disguised, functools.partial(cropped, 7 / 8)),
    "flood": functools.partial(disguised, None),
    "shift-12-no-class": functools.partial(disguised, functools.partial(shifted, 1 / 8), sees_class=False),
    "flood-no-class": functools.partial(disguised, None, sees_class=False),
}
