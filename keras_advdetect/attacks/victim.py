"""The model under attack."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import keras
import tensorflow as tf

from keras_advdetect.attacks import norms
from keras_advdetect.backend import frozen, internals
from keras_advdetect.backend.cache import cached
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier, Snapshot
from keras_advdetect.classifier.following import follow

MIN_WEIGHTS_TO_SHARE = 2_000_000  # smaller models compile quickly with constants too


@dataclasses.dataclass(frozen=True)
class Target:
    """A classifier or a guard, and how an attack's graph holds its weights. Attacks take it as their `model`.

    Attributes:
        guard: The guard around the classifier, if there is one.
        weights: `"constant"` runs fastest. `"shared"` compiles in a fifth of the time and memory, which suits many
            short attacks. `"live"` reads the variables on every call, for a model that is still being trained.
        rough: Whether the model may run in bfloat16, for attacks that are only learned from.
    """

    classifier: Classifier
    guard: keras.Model | None = None
    weights: Literal["constant", "shared", "live"] = "constant"
    rough: bool = False

    @classmethod
    def of(cls, model: Any) -> "Target":
        """`model` as it is now. A bare model's copy is kept while the model lives, so nothing is traced twice."""
        if isinstance(model, Target):
            return model
        if isinstance(getattr(model, "snapshot", None), Snapshot):
            return cls(Classifier(model), model if isinstance(model, keras.Model) else None)
        classifier, in_training = follow(model)
        # Weights that changed once will change again, and constants would need a new trace each time.
        return cls(classifier, weights="live" if in_training else "constant")

    def with_shared_weights(self) -> "Target":
        """The same target, for many short attacks."""
        large = self.classifier.network.count_params() >= MIN_WEIGHTS_TO_SHARE
        return dataclasses.replace(self, weights="shared") if large and self.weights == "constant" else self

    @property
    def owner(self) -> keras.Model:
        """The model with which the traced attacks are cached."""
        return self.classifier.network if self.guard is None else self.guard

    def freeze(self, inputs: Any, outputs: Any) -> Callable[[Any], Any]:
        """A part of the model's graph as a function, which holds its weights as `weights` says."""
        if self.weights == "live":
            return frozen.never_alone(frozen.live(inputs, outputs))
        hold = frozen.shared if self.weights == "shared" else tf.constant
        function = frozen.freeze(inputs, outputs, hold=hold, rough=self.rough)
        # It is traced once, for all attacks.
        key = self.weights, self.rough, *map(id, keras.tree.flatten((inputs, outputs)))
        return cached(self.owner, key, lambda: tf.function(function, autograph=False))


@dataclasses.dataclass(frozen=True)
class Victim:
    """The target as an attack's graph sees it: a function of unit images, `(N, H, W, C)` in [0, 1]."""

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
        return self._run(ends, images, guard)

    def _run(self, outputs: Any, images: Tensor, model: keras.Model | None = None) -> Any:
        inputs = (self.target.classifier.network if model is None else model).input
        results = self.target.freeze(inputs, outputs)(self.from_unit(images))
        if self.target.classifier.has_gradient:
            return results
        return tf.nest.map_structure(lambda result: _no_gradient(result, images), results)


@internals.custom_gradient
def _no_gradient(result: Tensor, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """`result`, with an error for any attack that asks for its gradient. Zeros would make the model look robust."""

    def refuse(gradient: Tensor) -> Any:
        raise ValueError(
            "The model has no gradient for its input: some step is not differentiable, and gradients cannot be passed "
            "straight through it. Put that step in a layer of its own that maps images to images, or use attacks that "
            "need no gradient: `Square` and `RayS`, which `fit_detectors` takes as `attacks=`."
        )

    return tf.identity(result), refuse
