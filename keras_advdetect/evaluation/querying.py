"""The attacker who has no weights, and only sees a service's class and flag: black-box query."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from keras_advdetect.attacks.loop import State
from keras_advdetect.attacks.rays import RayS
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data import fingerprints
from keras_advdetect.evaluation.trials import Runner, describe
from keras_advdetect.guard import GuardedModel
from keras_advdetect.progress import progress
from keras_advdetect.serving import History


class Service:
    """A guard with a query history, as `serve --history` runs it."""

    def __init__(self, guard: GuardedModel, capacity: int) -> None:
        self.guard, self.history = guard, History(guard, capacity=capacity)
        self.passed: set[int] = set()  # the hashes of the queries that were not flagged

    def answer(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The class and the flag of each image."""
        outputs = self.guard.inspect(images)
        flags = self.history.check(images, outputs["class_id"], outputs["is_adversarial"])
        self.passed.update(fingerprints(images[~flags]).tolist())
        return outputs["class_id"], flags

    def ever_passed(self, images: np.ndarray) -> np.ndarray:
        """Send each image once more, and tell whether it passed now or before."""
        self.answer(images)
        return np.array([key in self.passed for key in fingerprints(images).tolist()])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RaySOnService(RayS):
    """RayS with a `Service` answering. The history is Python, so its loop runs eagerly and not as a graph."""

    service: Service

    def query(self, victim: object, images: Tensor, state: State) -> tuple[Tensor, Tensor]:
        classes, flags = self.service.answer(self.service.guard.card.pixels.from_unit(images.numpy()))
        return tf.constant(classes != state["labels"].numpy()), tf.constant(~flags)


def run_queries(runner: Runner, radius: float) -> None:
    """Run RayS against the guard alone, and where it got through, again with the history."""
    attack = RayS(radius, runner.effort.label_queries)
    runner.run("queries", attack, runner.all_rows, f"in {attack.queries} queries")
    if runner.guard.card.traffic is None:
        runner.notes.append("The query history was not tried, because this guard has no radius for it. Calibrate it.")
        return
    runner.attackers.add("history")
    if not len(rows := runner.trials[-1].evaded):  # the history only adds flags
        return
    spec, name = runner.clean.spec, describe(attack, "with the history")
    service = Service(runner.guard, 2 * len(rows) * attack.queries)
    search = _RaySOnService(radius, attack.queries, service=service, quantize="int" in spec.dtype)
    state = {
        "origin": tf.constant(spec.to_unit(runner.images(rows))),
        "labels": tf.constant(runner.clean.labels[rows], tf.int32),
        "epsilon": tf.fill([len(rows)], np.float32(radius)),
    }
    with progress(name, None, runner.verbose):
        images = spec.from_unit(search.perturb(None, state, tf.constant([runner.seed(), 0])).numpy())  # type: ignore[arg-type]
    runner.record(name, "RayS", "history", (math.inf, radius), rows, images, flags=~service.ever_passed(images))
