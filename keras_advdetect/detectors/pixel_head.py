"""Looks for an attack in the pixels themselves, whatever it does to the classifier."""

import numpy as np

from keras_advdetect.components.denoiser import Denoiser
from keras_advdetect.detectors.base import Detector, Score, TrainingSet


class PixelHead(Detector):
    """The denoiser's verdict on whether what it takes out is an attack or plain noise."""

    name = "pixels"
    least_weight = 0.5

    def fit(self, training: TrainingSet, features: np.ndarray) -> Score:
        denoiser = Denoiser.of(training)
        return lambda seen: denoiser(seen.images)[1]
