"""A user's model as logits, taps and bounds. Nothing above this package knows what the model looks like."""

from keras_advdetect.classifier.batches import batch_size, batched, handful, in_handfuls
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.classifier.labelled import Labelled
from keras_advdetect.classifier.reading import read

__all__ = ["Classifier", "Labelled", "batch_size", "batched", "handful", "in_handfuls", "read"]
