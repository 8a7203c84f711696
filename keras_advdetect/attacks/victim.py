"""The model under attack."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, Literal

import keras
import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.backend import frozen
from keras_advdetect.backend.cache import clear_cache
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier, Snapshot
from keras_advdetect.classifier.snapshot import take_snapshot

MIN_WEIGHTS_TO_SHARE = 2_000_000  # smaller models compile quickly with constants too


@dataclasses.dataclass(frozen=True)
class Target:
    """A classifier or a guard, and how an attack's graph holds its weights. Attacks take it as their `model`.

    Attributes:
        guard: The guard around the classifier, if there is one.
        weights: `"constant"` runs fastest. `"shared"` compiles in a fifth of the time and memory, which suits many
            short attacks. `"live"` reads the variables on every call, for a model that is still being trained.
    """

    classifier: Classifier
    guard: keras.Model | None = None
    weights: Literal["constant", "shared", "live"] = "constant"

    @classmethod
    def of(cls, model: Any) -> "Target":
        """`model` as it is now. A bare model's copy is kept while the model lives, so nothing is traced twice."""
        if isinstance(model, Target):
            return model
        if isinstance(getattr(model, "snapshot", None), Snapshot):
            return cls(Classifier(model), model if isinstance(model, keras.Model) else None)
        if not isinstance(model, keras.Model) or model not in _followers or not _followers[model].catch_up(model):
            follower = _Follower(model)
            _followers[model] = follower
        return _followers[model].target

    def with_shared_weights(self) -> "Target":
        large = self.classifier.network.count_params() >= MIN_WEIGHTS_TO_SHARE
        return dataclasses.replace(self, weights="shared") if large and self.weights == "constant" else self

    @property
    def owner(self) -> keras.Model:
        """The model with which the traced attacks are cached."""
        return self.classifier.network if self.guard is None else self.guard

    def freeze(self, inputs: Any, outputs: Any) -> Callable[[Any], Any]:
        modes = {"constant": frozen.freeze, "shared": functools.partial(frozen.freeze, hold=frozen.shared)}
        return modes.get(self.weights, frozen.live)(inputs, outputs)  # type: ignore[operator]


@dataclasses.dataclass(frozen=True)
class Victim:
    """The target as an attack's graph sees it: a function of unit images."""

    target: Target
    from_unit: Callable[[Tensor], Tensor]
    to_unit: Callable[[Tensor], Tensor]

    def logits(self, images: Tensor) -> Tensor:
        return self._run(self.target.classifier.network.output["logits"], images)

    def features(self, images: Tensor) -> list[Tensor]:
        """The taps, and then the logits."""
        ends = self.target.classifier.network.output
        return self._run([*ends.get("taps", ()), ends["logits"]], images)

    def logits_and_distance(self, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and each image's squared distance to its reconstruction from the given class."""
        ends, decoder = self.target.classifier.network.output, self.target.classifier.decoder
        assert decoder is not None
        logits, code = self._run([ends["logits"], ends["code"]], images)
        redrawn = self.target.freeze(decoder.inputs, decoder.outputs[0])([code, classes])
        return logits, tf.reduce_sum(tf.square(self.to_unit(redrawn) - images), norms.AXES)

    def guard_outputs(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the guard's score, which is above zero where it flags, and its reconstruction error."""
        guard = self.target.guard
        assert guard is not None
        ends = tuple(guard.all_outputs[name] for name in ("logits", "score", "reconstruction_error"))
        return self.target.freeze(guard.input, ends)(self.from_unit(images))

    def _run(self, outputs: Any, images: Tensor) -> Any:
        return self.target.freeze(self.target.classifier.network.input, outputs)(self.from_unit(images))


class _Follower:
    """Keeps a snapshot level with a model that may be in training."""

    def __init__(self, model: Any) -> None:
        snapshot, copier = take_snapshot(model)
        self.target = Target(Classifier(snapshot))
        self.baked, self.structure = copier.baked, _fingerprint(model)
        pairs = [(original.value, copy.value) for original, copy in copier.weight_pairs]
        self.changed = tf.function(lambda: _copy_if_changed(pairs), autograph=False).get_concrete_function()

    def catch_up(self, model: keras.Model) -> bool:
        if self.baked or self.structure != _fingerprint(model):
            return False
        if self.changed() and self.target.weights != "live":
            # Weights that changed once will change again: stop making constants of them.
            self.target = dataclasses.replace(self.target, weights="live")
            clear_cache(self.target.owner)
        return True


_followers: weakref.WeakKeyDictionary[keras.Model, _Follower] = weakref.WeakKeyDictionary()


def _fingerprint(model: keras.Model) -> list[int]:
    return [id(part) for part in (*model.layers, *model.weights)]


def _copy_if_changed(pairs: list[tuple[tf.Variable, tf.Variable]]) -> Tensor:
    changed = [tf.reduce_any(tf.cast(original, copy.dtype) != copy) for original, copy in pairs]
    with tf.control_dependencies(changed):
        for original, copy in pairs:
            copy.assign(tf.cast(original, copy.dtype))
    return tf.reduce_any([False, *changed])
