"""The guard: a classifier and its detectors as one Keras graph."""

from keras_advdetect.guard.card import FORMAT_VERSION, Card
from keras_advdetect.guard.explanation import Explanation
from keras_advdetect.guard.model import OUTPUTS, GuardedModel
from keras_advdetect.guard.storage import load

__all__ = ["FORMAT_VERSION", "OUTPUTS", "Card", "Explanation", "GuardedModel", "load"]
