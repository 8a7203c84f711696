"""What all attacks share: checks, batching, compiling, and the way to the model."""

import abc
import copy
import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.loop import State
from keras_advdetect.attacks.victim import Target, Victim
from keras_advdetect.backend.batching import accelerated, batch_size
from keras_advdetect.backend.cache import cached
from keras_advdetect.backend.frozen import constants_pay
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import as_labels
from keras_advdetect.data.input_spec import InputSpec, to_8_bits
from keras_advdetect.progress import Advance

Amount = Any  # a number, or a sequence with one for each image


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attack(abc.ABC):
    """An immutable description of an attack. Call it with a model, images and labels.

    Attributes:
        targeted: Whether the labels are classes to reach, rather than classes to leave.
        quantize: Whether to attack with 8-bit images, so that results survive being saved as pictures.
        seed: Repeats the attack's random choices.
    """

    targeted: bool = False
    quantize: bool = False
    seed: int | None = None

    NORMS: ClassVar[tuple[float, ...]] = (math.inf, 2, 1)
    # These reach the graph as tensors, so new values need no new trace: amounts in the state, counts as arguments.
    AMOUNTS: ClassVar[tuple[str, ...]] = ("epsilon", "step_size", "confidence", "weight")
    COUNTS: ClassVar[tuple[str, ...]] = ("steps", "queries")
    IMAGES: ClassVar[
        tuple[str, ...]
    ] = ()  # fields with one more image for each, which reach the state as `origin` does

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in self.AMOUNTS and value is not None:
                amounts = np.asarray(value, np.float64)
                if amounts.ndim > 1 or not np.all(np.isfinite(amounts) & (amounts >= 0)):
                    raise ValueError(
                        f"`{name}` must be a finite number that is not negative, or one for each image. "
                        f"Received: {name}={value}"
                    )
                object.__setattr__(self, name, tuple(amounts.tolist()) if amounts.ndim else float(amounts))
            elif name in self.COUNTS and not (isinstance(value, numbers.Integral) and int(value) > 0):
                raise ValueError(f"`{name}` must be a whole number above zero. Received: {name}={value}")
            elif name == "norm":
                norm = {"inf": math.inf, "linf": math.inf, "l2": 2, "2": 2, "l1": 1, "1": 1}.get(
                    str(value).lower(), value
                )
                if norm not in self.NORMS:
                    raise ValueError(f"{type(self).__name__} takes a `norm` among {self.NORMS}. Received: norm={value}")
                object.__setattr__(self, name, norm)

    @abc.abstractmethod
    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        """The attacked unit images for one batch, as a graph. `state` has `origin`, `labels` and the amounts."""

    def amounts(self) -> dict[str, Amount]:
        """The amounts that `perturb` finds in its state. An attack fills in its defaults here."""
        return {name: value for name, value in vars(self).items() if name in self.AMOUNTS}

    def __call__(self, model: Any, images: Any, labels: Any = None, *, on_batch: Advance = int) -> Any:
        """Attack `images`, and return images of the same shape, type and range.

        `model` is a Keras classifier, a `Classifier` or a guard. Without `labels`, its own answers are used.
        `on_batch` is told the number of images in each finished batch.
        """
        target, given = Target.of(model), np.asarray(images)
        classifier = target.classifier
        self.check(target)
        inputs = classifier.conform(given)
        if not len(inputs):
            return images
        spec = classifier.spec_of(inputs)
        whole = np.issubdtype(given.dtype, np.integer)
        if whole and spec.bounds != ((0,), (255,)):
            if classifier.bounds:
                raise ValueError(f"Integer images need the bounds (0, 255). Received: bounds={classifier.bounds}")
            spec = dataclasses.replace(spec, bounds=((0,), (255,)))
        attack = dataclasses.replace(self, quantize=True) if whole or "int" in spec.dtype else self
        rows = {"origin": inputs, "labels": self._labels(classifier, inputs, labels)}
        rows |= {name: classifier.conform(getattr(self, name)) for name in self.IMAGES}
        for name, amount in self.amounts().items():
            if np.ndim(amount) and len(amount) != len(inputs):
                raise ValueError(f"`{name}` has {len(amount)} values, for {len(inputs)} images.")
            rows[name] = np.broadcast_to(np.float32(amount), len(inputs))

        run = attack._compiled(target if constants_pay() or accelerated() else target.with_shared_weights(), spec)
        size = batch_size(spec.shape) * tf.distribute.get_strategy().num_replicas_in_sync
        counts = {name: np.int32(value) for name, value in vars(self).items() if name in self.COUNTS}
        seed = np.random.default_rng(self.seed).integers(2**30)
        result = np.empty(inputs.shape, given.dtype)
        for start in range(0, len(inputs), size):
            batch = {name: values[start : start + size] for name, values in rows.items()}
            attacked = run(
                *tf.nest.map_structure(
                    tf.constant, (batch, counts, spec.low, spec.high, np.array([seed, start], np.int32))
                )
            ).numpy()
            result[start : start + size] = attacked.round() if whole else attacked
            on_batch(len(attacked))
        result = result.reshape(given.shape)
        return tf.constant(result) if tf.is_tensor(images) else result

    def _labels(self, classifier: Classifier, images: np.ndarray, labels: Any) -> np.ndarray:
        if labels is None and self.targeted:
            raise ValueError("A targeted attack needs the classes to reach as `labels`.")
        labels = classifier.predict(images).argmax(1) if labels is None else as_labels(labels, len(images))
        if labels.min() < 0 or labels.max() >= classifier.num_classes:
            raise ValueError(
                f"{'Targets' if self.targeted else 'Labels'} are out of range: the model has the classes 0 to "
                f"{classifier.num_classes - 1}. Received: values from {labels.min()} to {labels.max()}"
            )
        return labels.astype(np.int32)

    def check(self, target: Target) -> None:  # noqa: B027
        """Refuse a model that lacks something which this attack needs."""

    def traced(self, **changes: Any) -> Any:
        """A copy with fields changed and not checked, since inside a graph they may be tensors."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _compiled(self, target: Target, spec: InputSpec) -> Callable[..., Any]:
        strategy = tf.distribute.get_strategy()
        design = [
            item for item in vars(self).items() if item[0] not in (*self.AMOUNTS, *self.COUNTS, *self.IMAGES, "seed")
        ]
        key = (type(self), *design, spec.shape, len(spec.low), target.weights, strategy)
        return cached(target.owner, key, lambda: self._trace(target, spec, strategy))

    def _trace(self, target: Target, spec: InputSpec, strategy: tf.distribute.Strategy) -> Callable[..., Any]:
        grey, channels = len(spec.shape) == 2, len(spec.low)

        def attack_batch(state: State, counts: State, low: Tensor, high: Tensor, seed: Tensor) -> Tensor:
            def to_unit(images: Tensor) -> Tensor:
                return (tf.reshape(images, (-1, *spec.unit_shape)) - low) / (high - low)

            def from_unit(unit: Tensor) -> Tensor:
                images = unit * (high - low) + low
                return images[..., 0] if grey else images

            state = state | {name: norms.clip(to_unit(state[name])) for name in ("origin", *self.IMAGES)}
            if self.quantize:
                state = self._on_the_grid(state)
            attacked = self.traced(**counts).perturb(Victim(target, from_unit, to_unit), state, seed)
            return tf.clip_by_value(from_unit(attacked), low, high)

        on_device = tf.function(attack_batch, jit_compile=True, autograph=False) if accelerated() else attack_batch

        def shard(state: State, counts: State, low: Tensor, high: Tensor, seed: Tensor) -> Tensor:
            replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
            share = -(-tf.shape(state["labels"])[0] // strategy.num_replicas_in_sync)
            state = {name: values[replica * share : (replica + 1) * share] for name, values in state.items()}
            return on_device(state, counts, low, high, seed + [0, replica * share])

        def spread(*args: Any) -> Tensor:
            return strategy.gather(strategy.run(shard, args), axis=0)

        state = {name: tf.TensorSpec([None]) for name in self.amounts()}
        state |= {name: tf.TensorSpec((None, *spec.shape)) for name in ("origin", *self.IMAGES)}
        state["labels"] = tf.TensorSpec([None], tf.int32)
        counts = {name: tf.TensorSpec([], tf.int32) for name in vars(self) if name in self.COUNTS}
        signature = [state, counts, tf.TensorSpec([channels]), tf.TensorSpec([channels]), tf.TensorSpec([2], tf.int32)]
        return tf.function(spread, autograph=False).get_concrete_function(*signature)

    def _on_the_grid(self, state: State) -> State:
        """Start from the nearest 8-bit images, and charge the move to the budget."""
        origin = to_8_bits(state["origin"])
        if "epsilon" in state:
            move = tf.where(tf.abs(origin - state["origin"]) > 1e-6, origin - state["origin"], 0.0)
            state = {**state, "epsilon": tf.nn.relu(state["epsilon"] - norms.size(move, vars(self)["norm"]))}
        return {**state, "origin": origin}

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """How far the attack is past its goal, in logits. It has succeeded where this is above zero."""
        own = tf.one_hot(labels, logits.shape[1], True, False)
        lead = tf.reduce_sum(tf.where(own, logits, 0.0), 1) - tf.reduce_max(tf.where(own, -math.inf, logits), 1)
        return lead if self.targeted else -lead


def gradient_of(function: Callable[[Tensor], tuple[Tensor, Any]], images: Tensor) -> tuple[Tensor, Tensor, Any]:
    """For a function that gives `(gain, extra)`: the gain's gradient, the gain and the extra, from one pass."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(images)
        gain, extra = function(images)
    gradient = tape.gradient(gain, images, unconnected_gradients="zero")
    return tf.where(tf.math.is_finite(gradient), gradient, 0.0), gain, extra
