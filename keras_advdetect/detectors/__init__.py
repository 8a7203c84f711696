"""Detectors, one method a file. Pass a list of them as `fit_detectors(..., detectors=[...])`."""

from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.components.views import Denoised, Geometric, View
from keras_advdetect.detectors.base import Activations, Detector
from keras_advdetect.detectors.light_observers import LightObservers
from keras_advdetect.detectors.margin import Margin
from keras_advdetect.detectors.observers import Observers
from keras_advdetect.detectors.pixel_head import PixelHead
from keras_advdetect.detectors.reconstruction import Reconstruction
from keras_advdetect.detectors.robust_head import RobustHead
from keras_advdetect.detectors.second_view import GeometricView, SecondView

__all__ = [
    "Activations",
    "Denoised",
    "Detector",
    "Geometric",
    "GeometricView",
    "LightObservers",
    "Margin",
    "Observers",
    "PixelHead",
    "Reconstruction",
    "RobustHead",
    "SecondView",
    "TrainingSet",
    "View",
]
