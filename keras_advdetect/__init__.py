"""Guard a Keras image classifier against adversarial inputs, measure the guard, and serve it."""

import importlib.metadata

from keras_advdetect import attacks, detectors, models, serving
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import Folder
from keras_advdetect.evaluation import Report, evaluate
from keras_advdetect.fitting import Examples, fit_detectors, fit_guard, generate_examples
from keras_advdetect.guard import GuardedModel
from keras_advdetect.serving import export

__version__ = importlib.metadata.version("keras-advdetect")

__all__ = [
    "Classifier",
    "Examples",
    "Folder",
    "GuardedModel",
    "Report",
    "attacks",
    "detectors",
    "evaluate",
    "export",
    "fit_detectors",
    "fit_guard",
    "generate_examples",
    "models",
    "serving",
]
