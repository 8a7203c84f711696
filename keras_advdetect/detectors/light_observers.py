"""Observers (Sivamani, Sahay and El Gamal, 2020) that read a summary of each tap, at a hundredth of the cost."""

import keras
from keras import KerasTensor, layers, ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.detectors.base import Activations, Detector
from keras_advdetect.detectors.margin import LogitMargins


class LightObservers(Detector):
    """A small network on the mean and spread of each tap's channels, and on the top logits. It takes no arguments.

    It follows the idea of Observer networks (Sivamani, Sahay and El Gamal, 2020), which `Observers` has in full.

    Example:
        >>> guard = kad.fit_detectors(model, ds, detectors=[LightObservers(), Margin()])
    """

    name = "observers"
    weight = 0.05

    def features(self, seen: Activations) -> KerasTensor:
        return layers.Concatenate()([*(ChannelSummary()(tap) for tap in seen.taps), LogitMargins()(seen.logits)])


@keras.saving.register_keras_serializable("keras_advdetect")
class ChannelSummary(keras.Layer):
    """Each channel's mean and standard deviation over all positions."""

    def call(self, tap: Tensor) -> Tensor:
        if len(tap.shape) == 2:
            return tap
        axes = tuple(range(1, len(tap.shape) - 1))
        mean = ops.mean(tap, axes)
        return ops.concatenate([mean, ops.sqrt(ops.relu(ops.mean(tap * tap, axes) - mean * mean) + 1e-4)], 1)
