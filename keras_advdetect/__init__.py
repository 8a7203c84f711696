"""Guard a Keras image classifier against adversarial inputs, measure the guard, and serve it."""

from keras_advdetect import attacks, detectors, models
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import Folder
from keras_advdetect.fitting import Examples, fit_detectors, fit_guard, generate_examples
from keras_advdetect.guard import GuardedModel
