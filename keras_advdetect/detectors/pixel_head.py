"""Looks for an attack in the pixels themselves, whatever it does to the classifier."""

from typing import Any

from keras_advdetect.components.denoiser import FINE
from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.detectors.base import Detector, Score


class PixelHead(Detector):
    """Flags fine patterns that natural images lack. It takes no arguments, and does not read the classifier.

    Its score is the fine denoiser's, which learns to tell the patterns of attacks from noise, sharpening and other
    corruptions. It catches attacks that were built to survive the guard's views, and misses smooth ones.

    Example:
        >>> guard = kad.fit_detectors(model, ds, detectors=[PixelHead(), Margin()])
    """

    name = "pixels"
    denoisers = (FINE,)
    weight = 0.2

    def fit(self, training: TrainingSet, features: Any) -> Score:
        return lambda seen: seen.denoised[FINE]["score"]
