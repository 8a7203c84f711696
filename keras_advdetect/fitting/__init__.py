"""From a classifier and clean images to a guard: generate examples, fit detectors on them, calibrate."""

from keras_advdetect.fitting.assembly import fit_guard
from keras_advdetect.fitting.examples import Examples, generate_examples
from keras_advdetect.fitting.recipe import Recipe
from keras_advdetect.fitting.steps import fit_detectors

__all__ = ["Examples", "Recipe", "fit_detectors", "fit_guard", "generate_examples"]
