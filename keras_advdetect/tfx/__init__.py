"""TFX components, each a thin shell over the library. They need the `[tfx]` extra."""

from keras_advdetect.tfx.components import EvaluateGuard, FitGuard, GenerateAttacks, ImageExampleGen, ImportClassifier
from keras_advdetect.tfx.graph import Settings, classifier_components, guard_components

__all__ = [
    "EvaluateGuard",
    "FitGuard",
    "GenerateAttacks",
    "ImageExampleGen",
    "ImportClassifier",
    "Settings",
    "classifier_components",
    "guard_components",
]
