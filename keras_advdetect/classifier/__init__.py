"""A user's model as logits, taps and bounds. Nothing above this package depends on how the model is built."""

from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.classifier.snapshot import Snapshot

__all__ = ["Classifier", "Snapshot"]
