"""What all attacks share: checks on their input, batching and compilation."""

import abc
import copy
import dataclasses
import functools
import inspect
import math
import numbers
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.attacks.loop import State
from keras_advdetect.attacks.victim import Target, Victim
from keras_advdetect.backend.batching import batch_size, padded
from keras_advdetect.backend.cache import cached
from keras_advdetect.backend.devices import accelerated
from keras_advdetect.backend.frozen import constants_pay
from keras_advdetect.backend.types import Tensor
from keras_advdetect.backend.xla import PreferXLA
from keras_advdetect.classifier import Classifier, pixel_range
from keras_advdetect.data import as_labels
from keras_advdetect.data.input_spec import InputSpec, to_8_bits
from keras_advdetect.progress import Advance

Amount = Any  # a number, or a sequence with one for each image

# A GPU multiplies in TF32, which has 10 bits of mantissa, so logits differ between devices by some 2**-11 of their
# size. A margin counts from four times that, so that an image made on one device fools the model on any other.
ROUNDING_ERROR = 2**-9
MIN_LEVELS = 15  # integer images in a narrower pixel range are a mistake, as uint8 is for a model of [0, 1]

_tracing = threading.RLock()  # two threads that trace at once would share the model's half-built gradient function
_NORM_NAMES = {"inf": math.inf, "linf": math.inf, "l2": 2, "2": 2, "l1": 1, "1": 1}
_COMMON_HELP = """
Usage:
    `attack(model, images, labels)` returns the attacked images, with the shape, type and range of `images`. A budget,
    step size or confidence may be one number, or one for each image. A setting that is not valid raises a ValueError.
    Every attack also takes these keywords:

    targeted: Whether the labels are classes to reach, and not classes to leave.
    quantize: Whether to attack with 8-bit images, so that the results survive being saved as pictures.
    seed: An integer that repeats the attack's random choices.
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attack(abc.ABC):
    """The base class of all attacks. An attack is an immutable value that holds its settings.

    To write one, make a frozen dataclass that derives from this and defines `perturb`. It gets batching, the pixel
    range, compilation and the checks on its input from here.

    Example:
        @dataclasses.dataclass(frozen=True)
        class Brighten(kad.attacks.Attack):
            def perturb(self, victim, state, seed):
                return state["origin"] + 0.1
    """

    targeted: bool = False
    quantize: bool = False
    seed: int | None = None

    NORMS: ClassVar[tuple[float, ...]] = (math.inf, 2, 1)
    # These fields reach the graph as tensors, so new values need no new trace. An amount may differ for each image.
    AMOUNTS: ClassVar[tuple[str, ...]] = ("epsilon", "step_size", "confidence", "weight")
    COUNTS: ClassVar[tuple[str, ...]] = ("steps", "queries")
    # Fields that hold a second image for each one. They reach the state as unit images, as `origin` does.
    IMAGES: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if cls.__doc__:  # so that `help` on any attack has all of its arguments
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n{_COMMON_HELP}"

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
                norm = _NORM_NAMES.get(str(value).lower(), value)
                if norm not in self.NORMS:
                    raise ValueError(f"{type(self).__name__} takes a `norm` among {self.NORMS}. Received: norm={value}")
                object.__setattr__(self, name, norm)

    @abc.abstractmethod
    def perturb(self, victim: Victim, state: State, seed: Tensor) -> Tensor:
        """Attack one batch, with TensorFlow operations that are traced once.

        Args:
            victim: The model as a function of unit images, which are `(N, H, W, C)` in [0, 1]: `victim.logits(images)`.
            state: The unit images as `"origin"`, their `"labels"`, and one value for each image of each of `AMOUNTS`.
            seed: A seed for TensorFlow's stateless random functions.

        Returns:
            The attacked unit images.
        """

    def amounts(self) -> dict[str, Amount]:
        """The amounts that `perturb` finds in its state. An attack fills in its defaults here."""
        return {name: value for name, value in vars(self).items() if name in self.AMOUNTS}

    def __call__(self, model: Any, images: Any, labels: Any = None, *, on_batch: Advance | None = None) -> Any:
        """Attack `images`.

        Args:
            model: A Keras classifier, a `Classifier` or a guard. It is not changed.
            images: Any number of images as the model takes them, as an array or a tensor of floats or integers.
            labels: The true classes or, if the attack is targeted, the classes to reach: integers or one-hot rows.
                By default, the model's own predictions.
            on_batch: Is called with the number of images in each finished batch.

        Returns:
            The attacked images, with the shape, type and pixel range of `images`.

        Raises:
            ValueError: If the images or labels do not suit the model, if the pixel range is ambiguous, or if the
                attack needs a gradient and the model has none.
        """
        target, given = Target.of(model), np.asarray(images)
        classifier = target.classifier
        self.check(target)
        inputs = classifier.conform(given)
        if not len(inputs):
            return images
        owner = model if isinstance(model, keras.Model) else classifier.network
        spec = pixel_range.settle(classifier, given.reshape(inputs.shape), owner)
        whole = np.issubdtype(given.dtype, np.integer) or "int" in spec.dtype
        eight_bits = whole and _levels(spec, given.dtype) == 255
        attack = dataclasses.replace(self, quantize=True) if eight_bits else self
        rows = {"origin": inputs, "labels": self._labels(classifier, inputs, labels)}
        rows |= {name: classifier.conform(getattr(self, name)) for name in self.IMAGES}
        for name, amount in self.amounts().items():
            rows[name] = np.asarray(amount if np.ndim(amount) else [amount] * len(inputs), np.float32)
        for name, values in rows.items():
            if len(values) != len(inputs):
                raise ValueError(f"`{name}` has {len(values)} values, for {len(inputs)} images.")

        result = np.empty(inputs.shape, given.dtype)
        for batch, attacked in attack._in_batches(target, spec, rows):
            result[batch] = attack._whole_numbers(attacked, inputs[batch]) if whole else attacked
            if on_batch:
                on_batch(len(attacked))
        result = result.reshape(given.shape)
        return tf.constant(result) if tf.is_tensor(images) else result

    def _in_batches(
        self, target: Target, spec: InputSpec, rows: dict[str, np.ndarray]
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield where each batch lies among `rows`, and its attacked images."""
        on_gpu = accelerated()
        run = self._compiled(target if constants_pay() or on_gpu else target.with_shared_weights(), spec)
        size = batch_size(spec.shape) * tf.distribute.get_strategy().num_replicas_in_sync
        counts = {name: np.int32(value) for name, value in vars(self).items() if name in self.COUNTS}
        seed, total = np.random.default_rng(self.seed).integers(2**30), len(rows["labels"])
        for start in range(0, total, size):
            batch = slice(start, min(start + size, total))
            state = {name: padded(values[batch], size) if on_gpu else values[batch] for name, values in rows.items()}
            attacked = run(*tf.nest.map_structure(tf.constant, (state, counts, np.array([seed, start], np.int32))))
            yield batch, attacked.numpy()[: batch.stop - start]

    def _whole_numbers(self, attacked: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Round images of any depth. With a budget, rounding goes towards the origin, so that it stays within it."""
        if self.quantize or "epsilon" not in vars(self):
            return attacked.round()
        change = attacked - origin
        return origin.round() + np.trunc(change + 0.02 * np.sign(change))  # float32 is 0.01 off at 65,535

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
        """A copy with some fields changed. They are not checked, since inside a graph they may be tensors."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _compiled(self, target: Target, spec: InputSpec) -> Callable[..., Any]:
        strategy = tf.distribute.get_strategy()
        design = [
            item for item in vars(self).items() if item[0] not in (*self.AMOUNTS, *self.COUNTS, *self.IMAGES, "seed")
        ]
        key = (type(self), *design, spec.shape, spec.bounds, target.weights, target.rough, strategy)
        trace = functools.partial(self._trace, target, spec, strategy)
        with _tracing:
            return cached(target.owner, key, lambda: PreferXLA(trace) if accelerated() else trace(False))

    def _trace(
        self, target: Target, spec: InputSpec, strategy: tf.distribute.Strategy, xla: bool
    ) -> Callable[..., Any]:
        victim = Victim(target, spec.from_unit, spec.to_unit)

        def attack_batch(state: State, counts: State, seed: Tensor) -> Tensor:
            state = state | {name: norms.clip(spec.to_unit(state[name])) for name in ("origin", *self.IMAGES)}
            if self.quantize:
                state = self._on_the_grid(state)
            attacked = self.traced(**counts).perturb(victim, state, seed)
            return tf.clip_by_value(spec.from_unit(attacked), spec.low, spec.high)

        on_device = tf.function(attack_batch, jit_compile=True, autograph=False) if xla else attack_batch

        def shard(state: State, counts: State, seed: Tensor) -> Tensor:
            replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
            share = -(-tf.shape(state["labels"])[0] // strategy.num_replicas_in_sync)
            state = {name: values[replica * share : (replica + 1) * share] for name, values in state.items()}
            return on_device(state, counts, seed + [0, replica * share])

        def spread(*args: Any) -> Tensor:
            return strategy.gather(strategy.run(shard, args), axis=0)

        state = {name: tf.TensorSpec([None]) for name in self.amounts()}
        state |= {name: tf.TensorSpec((None, *spec.shape)) for name in ("origin", *self.IMAGES)}
        state["labels"] = tf.TensorSpec([None], tf.int32)
        counts = {name: tf.TensorSpec([], tf.int32) for name in vars(self) if name in self.COUNTS}
        return tf.function(spread, autograph=False).get_concrete_function(state, counts, tf.TensorSpec([2], tf.int32))

    def _on_the_grid(self, state: State) -> State:
        """Start from the nearest 8-bit images, and charge the move to the budget."""
        origin = to_8_bits(state["origin"])
        if "epsilon" in state:
            move = tf.where(tf.abs(origin - state["origin"]) > 1e-6, origin - state["origin"], 0.0)
            state = {**state, "epsilon": tf.nn.relu(state["epsilon"] - norms.size(move, vars(self)["norm"]))}
        return {**state, "origin": origin}

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The logit margin towards the attack's goal, less rounding error. Above zero, the attack has succeeded."""
        return self.exact_margin(logits, labels) - rounding_error(logits)

    def exact_margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The best other logit less the label's. For a targeted attack, the label's less the best other."""
        own = tf.one_hot(labels, logits.shape[1], True, False)
        margin = tf.reduce_max(tf.where(own, -math.inf, logits), 1) - tf.reduce_sum(tf.where(own, logits, 0.0), 1)
        return -margin if self.targeted else margin


def rounding_error(logits: Tensor) -> Tensor:
    """For each image, how far a margin may differ on another device."""
    top = tf.reduce_max(logits, 1)
    return tf.stop_gradient(ROUNDING_ERROR * tf.maximum(tf.abs(top), top - tf.reduce_mean(logits, 1)))


def _levels(spec: InputSpec, dtype: np.dtype) -> float:
    """The number of steps from black to white, for images of whole numbers."""
    low, high = spec.low.min(), spec.high.max()
    limits = np.iinfo(dtype if np.issubdtype(dtype, np.integer) else spec.dtype)
    if high - low < MIN_LEVELS or low < limits.min or high > limits.max or np.any(np.mod(spec.bounds, 1)):
        raise ValueError(f"Images of type {limits.dtype} cannot cover the pixel range {spec}. Pass them as floats.")
    return (spec.high - spec.low).max()


def gradient_of(function: Callable[[Tensor], tuple[Tensor, Any]], images: Tensor) -> tuple[Tensor, Tensor, Any]:
    """For a function that gives `(gain, extra)`: the gain's gradient, the gain and the extra, from one pass."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(images)
        gain, extra = function(images)
    gradient = tape.gradient(gain, images, unconnected_gradients="zero")
    return tf.where(tf.math.is_finite(gradient), gradient, 0.0), gain, extra
