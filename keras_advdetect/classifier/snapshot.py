"""What is kept of a user's model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor

from keras_advdetect.backend.part import Part
from keras_advdetect.classifier import outputs, probing, taps
from keras_advdetect.classifier.copying import Copier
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
    activation: Literal["softmax", "sigmoid"] = "softmax"

    def with_taps(self, names: Sequence[str]) -> "Snapshot":
        tensors = taps.named([names] if isinstance(names, str) else names, self.layer_outputs)
        ends = self.network.output
        return dataclasses.replace(
            self, network=_network(self.network.input, ends["logits"], tensors, ends.get("code"))
        )


def take_snapshot(model: Any) -> tuple[Snapshot, Copier]:
    """Copy `model`. The copier tells which of its weights became which of the copy's."""
    shape, dtype = probing.input_of(model)
    # Blank, faint and bright images: only probabilities stay within [0, 1] on all of them.
    probes = np.random.default_rng(0).random((3, *(side or 64 for side in shape)), np.float32)
    probes = (probes.T * np.array([0, 1, 255])).T.astype(dtype if dtype == "uint8" else "float32")
    expected = probing.only_output(
        model(keras.tree.pack_sequence_as(probing.structure(model), [tf.constant(probes)]), training=False)
    )
    probes = probes.astype(np.float32)
    for trace in (True, False):  # a `call` can branch on what a symbolic tensor hides, so check the traced copy
        copier, images = Copier(trace), keras.Input(shape, dtype="float32", name="network_images")
        (output,) = keras.tree.flatten(copier(model, keras.tree.pack_sequence_as(probing.structure(model), [images])))
        if not trace or probing.reproduces(images, output, probes, expected):
            break
    code, decoder = probing.decoder_of(model, copier, images)
    logits = outputs.logits_of(images, output, probes)
    network = _network(images, logits, taps.find(images, logits), code)
    return Snapshot(network, decoder, dtype, as_bounds((0, 255)) if dtype == "uint8" else None, copier.named), copier


def _network(images: KerasTensor, logits: KerasTensor, tensors: list[KerasTensor], code: KerasTensor | None) -> Part:
    ends = {"logits": logits, "taps": tensors or None, "code": code}
    network = Part(images, {key: value for key, value in ends.items() if value is not None}, name="classifier")
    network.trainable = False
    return network
