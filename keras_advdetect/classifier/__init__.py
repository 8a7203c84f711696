"""A user's model as logits, taps and bounds. Nothing above this package knows what the model looks like."""

from keras_advdetect.classifier.classifier import Classifier

__all__ = ["Classifier"]
