"""DARCCC (Frosst, Sabour and Hinton, 2018)."""

import numpy as np

from keras_advdetect.detectors.base import Detector, Score, TrainingSet


class Reconstruction(Detector):
    """The distance from an image to its reconstruction from the predicted class.

    It uses the model's own decoder where there is one, and otherwise a masked decoder on its frozen features.
    With `fpr=None`, the threshold is the 95th percentile of the clean distances. It takes no arguments.
    The method is DARCCC (Frosst, Sabour and Hinton, 2018).

    Example:
        >>> guard = kad.fit_detectors(model, ds, detectors=[Reconstruction()], fpr=None)
    """

    name = "reconstruction"
    needs_attacks = False
    weight = 0.015

    def fit(self, training: TrainingSet, features: np.ndarray) -> Score:
        return lambda seen: seen.distance

    def own_threshold(self, clean_scores: np.ndarray) -> float:
        return float(np.percentile(clean_scores, 95))
