"""Runs attacks on the images under test, and keeps what the guard made of each."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

from keras_advdetect.attacks import Attack
from keras_advdetect.attacks.victim import Target
from keras_advdetect.data import ImageSet
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.guard import GuardedModel
from keras_advdetect.progress import Verbose, progress

Threat = Literal["classifier", "service", "guard"]  # what the attacker has
Budget = tuple[float, float]  # a norm and a radius

FLOOR = 16  # images that a costly attack gets even when fewer still stand


@dataclasses.dataclass
class Trial:
    """One attack's results.

    Attributes:
        rows: The images under test that it ran on.
        outputs: What the guard made of the attacked images.
        rounded: The same, for those images as 8-bit pictures.
        pictures: A few of the attacked images, by their place in `rows`.
    """

    name: str
    family: str
    threat: Threat
    budget: Budget | None
    rows: np.ndarray
    labels: np.ndarray
    outputs: dict[str, np.ndarray]
    rounded: dict[str, np.ndarray]
    pictures: dict[int, np.ndarray]

    def fooled(self, rounded: bool = False) -> np.ndarray:
        return (self.rounded if rounded else self.outputs)["class_id"] != self.labels

    def undetected(self, rounded: bool = False) -> np.ndarray:
        return self.fooled(rounded) & ~(self.rounded if rounded else self.outputs)["is_adversarial"]

    @property
    def evaded(self) -> np.ndarray:
        """The images under test that got past the guard, as floats or as pictures."""
        return self.rows[self.undetected() | self.undetected(rounded=True)]


@dataclasses.dataclass
class Runner:
    """A guard, clean images that its classifier has right, and the trials so far."""

    guard: GuardedModel
    clean: ImageSet
    logits: np.ndarray
    rng: np.random.Generator
    verbose: Verbose
    trials: list[Trial] = dataclasses.field(default_factory=list)

    @property
    def everything(self) -> np.ndarray:
        return np.arange(len(self.clean))

    @property
    def rivals(self) -> np.ndarray:
        """Each image's wrong classes, the likeliest first."""
        return np.argsort(-self.logits, 1, kind="stable")[:, 1:]

    def attack(
        self, attack: Attack, rows: np.ndarray, note: str = "", targets: Any = None, model: Any = None
    ) -> np.ndarray:
        if attack.seed is None:
            attack = dataclasses.replace(attack, seed=int(self.rng.integers(2**30)))
        if attack.targeted and targets is None:
            targets = self.rivals[rows, self.rng.integers(self.rivals.shape[1], size=len(rows))]
        images = np.clip(self.clean.images[rows], self.clean.spec.low, self.clean.spec.high)
        labels = self.clean.labels[rows] if targets is None else targets
        with progress(describe(attack, note), len(rows), self.verbose if len(rows) else False) as advance:
            return attack(Target.of(model or self.guard).with_shared_weights(), images, labels, on_batch=advance)

    def run(self, threat: Threat, attack: Attack, rows: np.ndarray, note: str = "", model: Any = None) -> None:
        """Attack some of the images and record the results."""
        images = self.attack(attack, rows, note, model=model)
        self.record(describe(attack, note), type(attack).__name__, threat, budget_of(attack), rows, images)

    def record(
        self, name: str, family: str, threat: Threat, budget: Budget | None, rows: np.ndarray, images: np.ndarray
    ) -> None:
        twins = sum(trial.name.partition(" #")[0] == name for trial in self.trials)
        spec = self.clean.spec
        outputs = self.guard.inspect(images)
        rounded = self.guard.inspect(spec.from_unit(to_8_bits(spec.to_unit(images))))
        name += f" #{twins + 1}" * (twins > 0)
        trial = Trial(name, family, threat, budget, rows, self.clean.labels[rows], outputs, rounded, {})
        for kind in (trial.undetected(), trial.fooled() & ~trial.undetected()):
            trial.pictures |= {int(row): images[row].copy() for row in np.flatnonzero(kind)[len(self.trials) % 3 :][:1]}
        self.trials.append(trial)

    def evaded(self, threat: Threat, within: Budget | None = None) -> np.ndarray:
        """For each image, whether some attack of that threat model, and in that budget, got it past the guard."""
        fell = np.zeros(len(self.clean), bool)
        for trial in self.trials:
            fits = within is None or (trial.budget and trial.budget[0] == within[0] and trial.budget[1] <= within[1])
            if threat == trial.threat and fits:
                fell[trial.evaded] = True
        return fell

    def remaining(self, threat: Threat, within: Budget | None = None, most: int | None = None) -> np.ndarray:
        """The rows for a costly attack: those that still stand, and others up to `FLOOR`."""
        fell = self.evaded(threat, within)
        return np.argsort(fell, kind="stable")[: max(np.sum(~fell), FLOOR)][:most]


def budget_of(attack: Attack) -> Budget | None:
    fields = vars(attack)
    return (fields["norm"], float(np.max(fields["epsilon"]))) if "epsilon" in fields else None


def show_budget(budget: Budget) -> str:
    norm, radius = budget
    levels = 255 * radius
    if norm == math.inf:
        return (
            f"Linf {levels:.3g}/255"
            if radius < 0.07 and abs(levels * 4 - round(levels * 4)) < 0.01
            else f"Linf {radius:.3g}"
        )
    return f"L{norm:g} {radius:.3g}"


def describe(attack: Attack, note: str) -> str:
    budget, confidence = budget_of(attack), float(np.max(vars(attack).get("confidence", 0)))
    parts = [
        type(attack).__name__,
        budget and show_budget(budget),
        not budget and confidence and f"lead {confidence:.2g}",
        note,
    ]
    return " ".join(part for part in parts if part and isinstance(part, str))
