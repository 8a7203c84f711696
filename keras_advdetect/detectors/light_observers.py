"""Observers (Sivamani, Sahay and El Gamal, 2020) that read a summary of each tap, at a hundredth of the cost."""

import keras
from keras import KerasTensor, ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.detectors.base import Activations, Detector
from keras_advdetect.detectors.margin import Leads


class LightObservers(Detector):
    """One hidden layer on the mean and spread of each tap's channels, and on the leading logits."""

    name = "observers"

    def features(self, seen: Activations) -> KerasTensor:
        return ops.concatenate([*(ChannelSummary()(tap) for tap in seen.taps), Leads()(seen.logits)], 1)


@keras.saving.register_keras_serializable("keras_advdetect")
class ChannelSummary(keras.Layer):
    """Each channel's mean and standard deviation over all positions."""

    def call(self, tap: Tensor) -> Tensor:
        if len(tap.shape) == 2:
            return tap
        axes = tuple(range(1, len(tap.shape) - 1))
        mean = ops.mean(tap, axes)
        return ops.concatenate([mean, ops.sqrt(ops.relu(ops.mean(tap * tap, axes) - mean * mean) + 1e-4)], 1)
