"""Finds a model's logits, whatever it ends in."""

import keras
import numpy as np
from keras import KerasTensor, activations, layers, ops

from keras_advdetect.backend import graph
from keras_advdetect.backend.types import Tensor

_SQUASHERS = (activations.softmax, activations.log_softmax, activations.sigmoid)
_SQUASHING_OPS = ("Softmax", "LogSoftmax", "Sigmoid")
_NEUTRAL = ("Reshape", "Flatten", "Identity", "Dropout", "Cast", "Squeeze")


def logits_of(images: KerasTensor, output: KerasTensor, probes: np.ndarray) -> KerasTensor:
    """The `(N, classes)` logits behind `output`. A final activation is taken off, so nothing saturates."""
    scores = _before_activation(output)
    if scores is None:
        scores = output
        values = np.asarray(keras.Function(images, output)(ops.convert_to_tensor(probes)), np.float32)
        if np.all((values >= 0) & (values <= 1)) and (
            values.shape[-1] == 1 or np.allclose(values.sum(-1), 1, atol=0.02)
        ):
            scores = ProbabilityLogits(dtype="float32")(output)
    if len(scores.shape) != 2:
        scores = layers.Flatten(dtype="float32")(scores)
    return ops.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores


def _before_activation(tensor: KerasTensor) -> KerasTensor | None:
    node = graph.producer(tensor)
    operation, kind = node.operation, type(node.operation).__name__
    activation = getattr(operation, "activation", None)
    if kind in _SQUASHING_OPS or (kind == "Activation" and activation in _SQUASHERS):
        return node.input_tensors[0]
    if isinstance(operation, layers.Dense | layers.Conv2D) and activation in _SQUASHERS:
        operation.activation = activations.linear  # the layer is the snapshot's own copy
        return tensor
    if kind in _NEUTRAL or (kind == "Activation" and activation is activations.linear):
        return _before_activation(node.input_tensors[0])
    return tensor if isinstance(operation, layers.Dense) and activation is activations.linear else None


@keras.saving.register_keras_serializable("keras_advdetect")
class ProbabilityLogits(keras.Layer):
    """Logits for probabilities whose activation is out of reach."""

    def call(self, probabilities: Tensor) -> Tensor:
        if hasattr(probabilities, "_keras_logits"):  # Keras's own activations leave their input here
            return ops.cast(probabilities._keras_logits, "float32")
        logs = ops.log(ops.maximum(probabilities, 1e-37))
        return logs - ops.log(ops.maximum(1 - probabilities, 1e-37)) if probabilities.shape[-1] == 1 else logs
