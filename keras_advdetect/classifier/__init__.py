"""A user's model as logits, taps and bounds. Nothing above this package knows what the model looks like."""

from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.classifier.snapshot import Snapshot

__all__ = ["Classifier", "Snapshot"]
