"""Finds a model's logits, whatever it ends in. Attacks on probabilities would stall where those saturate."""

from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, activations, layers, ops

from keras_advdetect.backend import frozen, graph, internals
from keras_advdetect.backend.types import Tensor

Activation = Literal["softmax", "sigmoid"]

_FUNCTIONS = {activations.softmax: "softmax", activations.log_softmax: "log_softmax", activations.sigmoid: "sigmoid"}
_OPERATIONS = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}
_NEUTRAL = ("Reshape", "Flatten", "Identity", "Dropout", "Cast", "Squeeze")
TINY = 1e-37  # about the smallest normal float32
# In an average's gradient, a member counts as giving each class at least this log-probability: 0.7%.
LEAST_LOG_PROBABILITY = -5.0


def logits_of(images: KerasTensor, output: KerasTensor, probes: np.ndarray) -> tuple[KerasTensor, Activation]:
    """The `(N, classes)` logits behind `output`, and the activation that turns them into its probabilities."""
    last = _last_step(output)
    if kind := _activation_of(last):
        scores = _before_activation(last)
    elif isinstance(graph.producer(last).operation, layers.Dense):
        scores, kind = last, "softmax"
    elif mixture := _as_mixture(last):
        members, weights, kind = mixture
        layer = MixtureLogits(weights, kind == "sigmoid", dtype="float32")
        scores = layer([_flat(_before_activation(member)) for member in members])
    elif kind := _kind_of_probabilities(np.asarray(frozen.live(images, output)(tf.constant(probes)), np.float32)):
        scores = ProbabilityLogits(kind == "sigmoid", dtype="float32")(output)
    else:
        scores = output
    scores = _flat(scores)
    if scores.shape[1] == 1:
        return BinaryLogits(dtype="float32")(scores), "softmax"
    return scores, "sigmoid" if kind == "sigmoid" else "softmax"


def _flat(scores: KerasTensor) -> KerasTensor:
    return scores if len(scores.shape) == 2 else layers.Flatten(dtype="float32")(scores)


def _last_step(tensor: KerasTensor) -> KerasTensor:
    """`tensor`, from before any final steps that leave its values as they are."""
    node = graph.producer(tensor)
    linear = isinstance(node.operation, layers.Activation) and node.operation.activation is activations.linear
    return _last_step(node.input_tensors[0]) if linear or type(node.operation).__name__ in _NEUTRAL else tensor


def _activation_of(tensor: KerasTensor) -> str | None:
    """The name of the softmax or sigmoid that made `tensor`, if one did and it can be taken off."""
    operation = graph.producer(tensor).operation
    if isinstance(operation, layers.Activation | layers.Dense | layers.Conv2D):
        return _FUNCTIONS.get(operation.activation)
    return _OPERATIONS.get(type(operation).__name__)


def _before_activation(tensor: KerasTensor) -> KerasTensor:
    node = graph.producer(tensor)
    if not isinstance(node.operation, layers.Dense | layers.Conv2D):
        return node.input_tensors[0]
    node.operation.activation = activations.linear  # the layer is the snapshot's own copy
    return tensor


def _kind_of_probabilities(values: np.ndarray) -> Activation | None:
    if not np.all((values >= 0) & (values <= 1 + 1e-6)):
        return None
    return "softmax" if values.shape[-1] > 1 and np.allclose(values.sum(-1), 1, atol=0.02) else "sigmoid"


def _as_mixture(output: KerasTensor) -> tuple[list[KerasTensor], list[float], str] | None:
    """If `output` is a weighted average of softmaxes, or of sigmoids: those, their weights, and which they are."""
    found: dict[int, KerasTensor] = {}
    pending, seen = [output], set()
    while pending:
        if id(tensor := pending.pop()) in seen:
            continue
        seen.add(id(tensor))
        node = graph.producer(tensor)
        if _activation_of(tensor):
            found[id(tensor)] = tensor
        elif getattr(node.operation, "weights", ()) or not node.input_tensors:
            return None
        else:
            pending += reversed(node.input_tensors)
    members, kinds = list(found.values()), {_activation_of(member) for member in found.values()}
    if kinds not in ({"softmax"}, {"sigmoid"}) or {member.shape for member in members} != {output.shape}:
        return None
    # An average can be written in many ways, so fit its weights on random probabilities, and see if they are exact.
    samples = np.random.default_rng(0).random((len(members), 4 * len(members), *output.shape[1:]), np.float32)
    mixed = np.ravel(frozen.live(members, output)([tf.constant(sample) for sample in samples]))
    columns = samples.reshape(len(members), -1).T
    weights = np.linalg.lstsq(columns, mixed, rcond=None)[0]
    is_average = kinds == {"softmax"} or np.isclose(weights.sum(), 1)  # a sum of softmaxes ranks as their average
    if not (np.allclose(columns @ weights, mixed, atol=1e-5) and weights.min() > 0 and is_average):
        return None
    return members, (weights / weights.sum()).tolist(), str(kinds.pop())


@keras.saving.register_keras_serializable("keras_advdetect")
class BinaryLogits(keras.Layer):
    """The two logits `(0, x)` of a single sigmoid unit."""

    def call(self, logit: Tensor) -> Tensor:
        return ops.pad(logit, ((0, 0), (1, 0)))


@keras.saving.register_keras_serializable("keras_advdetect")
class MixtureLogits(keras.Layer):
    """The logits of a weighted average of probabilities, computed from the members' logits without underflow."""

    def __init__(self, shares: Sequence[float], sigmoid: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shares, self.sigmoid = tuple(shares), sigmoid

    def call(self, members: list[Tensor]) -> Tensor:
        logits = ops.stack(members, 1)
        if self.sigmoid:
            return self._log_average(ops.log_sigmoid(logits)) - self._log_average(ops.log_sigmoid(-logits))
        return self._log_average(ops.log_softmax(logits))

    def _log_average(self, logs: Tensor) -> Tensor:
        log_shares = np.log(np.array(self.shares, np.float32))[:, None]
        # The true gradient ignores a member that is sure against a class. An attack that has fooled one member would
        # stop at a tie, so the others keep a small part in it. Where no member is that sure, the gradient is exact.
        parts = ops.softmax(ops.maximum(logs, LEAST_LOG_PROBABILITY) + log_shares, 1)
        line = ops.sum(ops.stop_gradient(parts) * logs, 1)
        return ops.stop_gradient(ops.logsumexp(logs + log_shares, 1)) + (line - ops.stop_gradient(line))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "shares": list(self.shares), "sigmoid": self.sigmoid}


@keras.saving.register_keras_serializable("keras_advdetect")
class ProbabilityLogits(keras.Layer):
    """Logits for probabilities whose activation is inside a layer that cannot be opened."""

    def __init__(self, sigmoid: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sigmoid = sigmoid

    def call(self, probabilities: Tensor) -> Tensor:
        if (logits := internals.logits_behind(probabilities)) is not None:
            return ops.cast(logits, "float32")
        logs = ops.log(ops.maximum(probabilities, TINY))
        if not self.sigmoid and probabilities.shape[-1] > 1:
            return logs
        # Scores that only looked like probabilities on the probes keep their order outside [0, 1].
        beyond = probabilities - ops.clip(probabilities, 0, 1)
        return logs - ops.log(ops.maximum(1 - probabilities, TINY)) + beyond

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sigmoid": self.sigmoid}
