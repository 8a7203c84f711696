"""Looks for an attack in the pixels themselves, whatever it does to the classifier."""

import numpy as np

from keras_advdetect.detectors.base import Detector, Score, Training
from keras_advdetect.detectors.denoiser import Denoiser


class PixelHead(Detector):
    """The denoiser's verdict on whether what it takes out is an attack or plain noise."""

    name = "pixels"
    least_weight = 0.5

    def fit(self, training: Training, features: np.ndarray) -> Score:
        denoiser = Denoiser.of(training)
        return lambda seen: denoiser(seen.images)[1]
