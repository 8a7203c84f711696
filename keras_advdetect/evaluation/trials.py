"""Runs attacks on the images under test, and keeps what the guard made of each."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from keras_advdetect.attacks import Attack, JpegPGD
from keras_advdetect.attacks.victim import Target
from keras_advdetect.data import ImageSet
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.evaluation.effort import SMALL_IMAGES, Effort
from keras_advdetect.guard import GuardedModel
from keras_advdetect.progress import Verbose, progress

# What the attacker has. "history" is "queries" against a service that keeps a query history, and "external" stands
# for pictures that were attacked elsewhere, which are not among the images under test.
Threat = Literal["queries", "history", "classifier", "service", "guard", "external"]
Budget = tuple[float, float]  # a norm and a radius
Outputs = dict[str, np.ndarray]
AttackFunction = Callable[[np.ndarray, np.ndarray], Any]

# The attacks that each attacker can run: their own, and those of every attacker who has less.
CAN_RUN: dict[Threat, tuple[Threat, ...]] = {
    "history": ("history",),
    "queries": ("history", "queries"),
    "classifier": ("classifier",),
    "service": ("history", "queries", "classifier", "service"),
    "guard": ("history", "queries", "classifier", "service", "guard"),
}


@dataclasses.dataclass
class Trial:
    """One attack's results.

    Attributes:
        family: The name of the attack's class, or None for an attack from outside this package.
        budget: The ball that the attacked images are known to lie in, if there is one.
        rows: The images under test that it ran on.
        outputs: What the guard made of the attacked images.
        rounded: The same, for those images as 8-bit pictures.
        pictures: A few of the attacked images, by their place in `rows`.
    """

    name: str
    family: str | None
    threat: Threat
    budget: Budget | None
    rows: np.ndarray
    labels: np.ndarray
    outputs: Outputs
    rounded: Outputs
    pictures: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def fooled(self, rounded: bool = False) -> np.ndarray:
        return (self.rounded if rounded else self.outputs)["class_id"] != self.labels

    def undetected(self, rounded: bool = False) -> np.ndarray:
        return self.fooled(rounded) & ~(self.rounded if rounded else self.outputs)["is_adversarial"]

    @property
    def evaded(self) -> np.ndarray:
        """The images under test that got past the guard, as floats or as pictures."""
        return self.rows[self.undetected() | self.undetected(rounded=True)]

    def within(self, budget: Budget | None) -> bool:
        return budget is None or bool(self.budget and self.budget[0] == budget[0] and self.budget[1] <= budget[1])


@dataclasses.dataclass
class Runner:
    """A guard, clean images that its classifier has right, and the trials so far.

    Attributes:
        attackers: The threat models that were tried, even if weaker attackers left them nothing to do.
        notes: Sentences on what was left out.
    """

    guard: GuardedModel
    clean: ImageSet
    logits: np.ndarray
    rng: np.random.Generator
    verbose: Verbose
    effort: Effort = SMALL_IMAGES
    trials: list[Trial] = dataclasses.field(default_factory=list)
    attackers: set[Threat] = dataclasses.field(default_factory=set)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def all_rows(self) -> np.ndarray:
        return np.arange(len(self.clean))

    @property
    def wrong_classes(self) -> np.ndarray:
        """Each image's wrong classes, the likeliest first."""
        return np.argsort(-self.logits, 1, kind="stable")[:, 1:]

    def seed(self) -> int:
        return int(self.rng.integers(2**30))

    def images(self, rows: np.ndarray) -> np.ndarray:
        """A copy of some of the images under test, within the pixel range."""
        return np.clip(self.clean.images[rows], self.clean.spec.low, self.clean.spec.high)

    def attack(
        self, attack: Attack, rows: np.ndarray, note: str = "", targets: Any = None, model: Any = None
    ) -> np.ndarray:
        """The attacked copies of some images. `model` stands in for the guard under test."""
        if not len(rows):
            return self.images(rows)
        if attack.seed is None:
            attack = dataclasses.replace(attack, seed=self.seed())
        if attack.targeted and targets is None:
            targets = self.wrong_classes[rows, self.rng.integers(self.logits.shape[1] - 1, size=len(rows))]
        labels = self.clean.labels[rows] if targets is None else targets
        target = Target.of(model or self.guard).with_shared_weights()
        with progress(describe(attack, note), len(rows), self.verbose) as advance:
            return attack(target, self.images(rows), labels, on_batch=advance)

    def run(self, threat: Threat, attack: Attack, rows: np.ndarray, note: str = "", model: Any = None) -> None:
        """Attack some of the images and record the results."""
        images = self.attack(attack, rows, note, model=model)
        budget = None if isinstance(attack, JpegPGD) else budget_of(attack)  # the codec's error comes on top
        self.record(describe(attack, note), type(attack).__name__, threat, budget, rows, images)

    def run_function(self, function: AttackFunction) -> None:
        """Record what a user's function makes of the images. Its attribute `threat_model` may name its attacker."""
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        threat: Any = getattr(function, "threat_model", "classifier")
        if threat not in ("queries", "classifier", "service", "guard"):
            raise ValueError(f"`threat_model` must be queries, classifier, service or guard. Received: {threat!r}")
        given = self.images(self.all_rows)
        with progress(name, None, self.verbose):
            found = function(given, self.clean.labels.astype(np.int64))
        if isinstance(found, tuple) or np.shape(found) != given.shape:
            raise ValueError(
                f"The attack {name} must return the attacked images alone, of shape {given.shape}. "
                f"Received: {'a tuple' if isinstance(found, tuple) else np.shape(found)}"
            )
        self.record(name, None, threat, None, self.all_rows, np.asarray(found, np.float32))

    def record(
        self,
        name: str,
        family: str | None,
        threat: Threat,
        budget: Budget | None,
        rows: np.ndarray,
        images: np.ndarray,
        flags: np.ndarray | None = None,
    ) -> None:
        """Keep the guard's answers to attacked images. `flags` also has those of a history or of the resize."""
        self.attackers.add(threat)
        if not len(rows):
            return
        spec = self.clean.spec
        outputs = rounded = self.guard.inspect(images)
        if flags is not None:
            outputs["is_adversarial"] = flags
        elif not np.array_equal(pictures := spec.from_unit(to_8_bits(spec.to_unit(images))), images):
            rounded = self.guard.inspect(pictures)
        if same_name := sum(trial.name.partition(" #")[0] == name for trial in self.trials):
            name += f" #{same_name + 1}"
        trial = Trial(name, family, threat, budget, rows, self.clean.labels[rows], outputs, rounded)
        for kind in (trial.undetected(), trial.fooled() & ~trial.undetected()):
            if kind.any():  # trials take turns, so that the page does not show one image many times
                row = np.flatnonzero(kind)[len(self.trials) % kind.sum()]
                trial.pictures[int(row)] = images[row].copy()
        self.trials.append(trial)

    def evaded(self, threat: Threat, within: Budget | None = None) -> np.ndarray:
        """For each image, whether some attack that this attacker can run, within that budget, got it past the guard."""
        evaded = np.zeros(len(self.clean), bool)
        for trial in self.trials:
            if trial.threat in CAN_RUN[threat] and trial.within(within):
                evaded[trial.evaded] = True
        return evaded

    def remaining(self, threat: Threat, within: Budget | None = None) -> np.ndarray:
        """The rows that this attacker has not yet got past the guard. Only these can still change the verdict."""
        return np.flatnonzero(~self.evaded(threat, within))

    def submit(self, rows: np.ndarray, images: np.ndarray, best: np.ndarray) -> np.ndarray:
        """Try `images` for `rows`. Keep those that fool the classifier in `best`, and return the rows that failed."""
        if not len(rows):
            return rows
        answers = self.guard.inspect(images)
        fooled = answers["class_id"] != self.clean.labels[rows]
        best[rows[fooled]] = images[fooled]
        return rows[~fooled | answers["is_adversarial"]]


def budget_of(attack: Any) -> Budget | None:
    if not isinstance(attack, Attack) or "epsilon" not in (fields := vars(attack)):
        return None
    return fields.get("norm", math.inf), float(np.max(fields["epsilon"]))


def show_budget(budget: Budget) -> str:
    norm, radius = budget
    if norm != math.inf:
        return f"L{norm:g} {radius:.3g}"
    levels = 255 * radius
    in_levels = levels < 18 and abs(levels * 4 - round(levels * 4)) < 0.01  # as small budgets are usually written
    return f"Linf {levels:.3g}/255" if in_levels else f"Linf {radius:.3g}"


def describe(attack: Attack, note: str = "") -> str:
    parts, confidence = [type(attack).__name__], float(np.max(vars(attack).get("confidence", 0)))
    if budget := budget_of(attack):
        parts.append(show_budget(budget))
    elif confidence != getattr(type(attack), "confidence", 0):
        parts.append(f"margin {confidence:.2g}")
    return " ".join([*parts, note]).strip()
