"""What is kept of a user's model."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor

from keras_advdetect.backend import graph
from keras_advdetect.backend.part import Part
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import gradients, outputs, probing, taps
from keras_advdetect.classifier.copying import Copier, Method
from keras_advdetect.classifier.probing import Reference
from keras_advdetect.classifier.reconstruct import decoder_of
from keras_advdetect.data.input_spec import Bounds, as_bounds


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """A flat, float32 copy of a classifier, which shares nothing with the original.

    Attributes:
        network: Maps images to `{"logits": ..., "taps": [...]}`, and `"code"` if there is a decoder.
        decoder: Maps `[code, classes]` to images, or is None.
        dtype: The type of the original's input.
        bounds: The pixel range, if it is known.
        layer_outputs: The tensors that can be tapped, by the name of the original's layer.
        activation: What turns the logits into the original's probabilities.
    """

    network: keras.Model
    decoder: keras.Model | None
    dtype: str
    bounds: Bounds | None
    layer_outputs: Mapping[str, list[KerasTensor]]
    activation: outputs.Activation = "softmax"

    def with_taps(self, names: Sequence[str]) -> "Snapshot":
        """The same snapshot, with the outputs of the named layers as its taps."""
        tensors = taps.named([names] if isinstance(names, str) else names, self.layer_outputs)
        ends = self.network.output
        return dataclasses.replace(
            self, network=_network(self.network.input, ends["logits"], tensors, ends.get("code"))
        )


def take_snapshot(model: Any) -> tuple[Snapshot, Copier]:
    """Copy `model`. The copier tells which of its weights became which of the copy's."""
    shape, dtype = probing.input_of(model)
    probes = probing.make_probes(shape, dtype)
    copy = _faithful_copy(model, shape, probes)
    if blocked := copy.is_blocked():
        copy = _Copy.of(model, shape, copy.copier.method._replace(last_resort=True))
        blocked = copy.is_blocked()
    copier, images, output = copy
    code, decoder = decoder_of(model, copier, images)
    logits, activation = outputs.logits_of(images, output, probes.astype(np.float32))
    tensors = taps.find(images, logits)
    network = _network(images, gradients.NoGradient(dtype="float32")(logits) if blocked else logits, tensors, code)
    bounds = as_bounds((0, 255)) if dtype == "uint8" else None
    return Snapshot(network, decoder, dtype, bounds, copier.named, activation), copier


class _Copy(NamedTuple):
    """One attempt at copying a model."""

    copier: Copier
    images: KerasTensor
    output: KerasTensor

    @classmethod
    def of(cls, model: keras.Model, shape: probing.Shape, method: Method) -> "_Copy":
        copier, images = Copier(method), keras.Input(shape, dtype="float32", name="network_images")
        start = copier(ToIntegers(method.cast, dtype="float32"), images) if method.cast else images
        return cls(copier, images, probing.predict_with(copier, model, start))

    def is_blocked(self) -> bool:
        return self.copier.repair.is_blocked(self.images, self.output)

    def scores(self, probes: np.ndarray) -> np.ndarray:
        return probing.run(self.images, self.output, probes)


def _faithful_copy(model: keras.Model, shape: probing.Shape, probes: np.ndarray) -> _Copy:
    """The flattest copy that gives the model's scores."""
    parts = graph.sublayers(model)
    # A SavedModel writes to its variables directly, past any scope, so the original of one is never run.
    reference = None if any(isinstance(part, keras.layers.TFSMLayer) for part in parts) else Reference.of(model, probes)
    if reference is None or reference.in_training_mode:  # the copy is in inference mode, so its scores may differ
        return _check_inference_mode(_Copy.of(model, shape, Method()), probes)
    casts = [None] if probes.dtype.kind == "f" else [None, probes.dtype.name]
    for borrow, trace, cast in itertools.product((False, True), (True, False), casts):
        with contextlib.suppress(Exception):  # the model's own code may fail in any way on floats or symbols
            copy = _Copy.of(model, shape, Method(trace, borrow, cast))
            if reference.matches(copy.scores(probes)):
                return copy
    copy = _Copy.of(model, shape, Method(trace=False))  # if this fails, its own error is the most telling
    is_random = not reference.matches(Reference.of(model, probes).scores)
    if reference.half_precision or is_random:  # such a model may differ from any copy
        return copy
    raise ValueError(
        "No copy of the model gives the model's own scores. Check that its layers keep all of their state in weights "
        "made with `add_weight`, and that a call does not change them."
    )


def _check_inference_mode(copy: _Copy, probes: np.ndarray) -> _Copy:
    if not probing.agree(copy.scores(probes[:2]), copy.scores(probes)[:2]):
        raise ValueError(
            "The model's scores for an image depend on the rest of the batch, so some layer is in training mode and "
            "cannot be taken out of it. Remove `training=True` from its call."
        )
    return copy


@keras.saving.register_keras_serializable("keras_advdetect")
class ToIntegers(keras.Layer):
    """Gives a model that takes integers its own type, where floats with the same values will not do."""

    def __init__(self, kind: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind = kind

    def call(self, images: Tensor) -> Tensor:
        return tf.saturate_cast(tf.round(images), self.kind)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kind": self.kind}


def _network(images: KerasTensor, logits: KerasTensor, tensors: list[KerasTensor], code: KerasTensor | None) -> Part:
    ends = {"logits": logits, "taps": tensors or None, "code": code}
    network = Part(images, {key: value for key, value in ends.items() if value is not None}, name="classifier")
    network.trainable = False
    return network
