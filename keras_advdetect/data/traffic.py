"""What a service needs to know about clean traffic: how near its images come to each other, and how they score."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.sketches import Sketcher

# The share of clean images that the history aims to flag. The promise is ten times as much, because the radius is
# extrapolated from few images, and an error of 15% in it changes the rate fivefold.
FALSE_ALARMS = 0.0002
MIN_RADIUS, MAX_RADIUS = 0.05, 0.6  # the rounding error of a stored outline, and the reach of the history's index
MAX_IMAGES = 4000  # their pairs take a fraction of a second
TAIL = 400  # the closest pairs, to which the power law is fitted

DRIFT_OUTPUTS = ("score", "reconstruction_error")
LEVELS = np.arange(1, 50) / 50  # of the quantiles that are kept


@dataclasses.dataclass(frozen=True)
class CleanTraffic:
    """Statistics of a guard's calibration images, for the query history and the drift alarm.

    The share of all pairs of clean images that get different classes and lie within a small distance `r` is modelled
    as a power law, `share * (r / distance) ** dimension`.

    Attributes:
        key: The secret from which sketches are made, in hexadecimal digits.
        images: How many clean images were measured.
        quantiles: For each of `DRIFT_OUTPUTS`, its quantiles at `LEVELS`.
    """

    key: str = dataclasses.field(repr=False)
    distance: float
    share: float
    dimension: float
    images: int
    quantiles: Mapping[str, list[float]] = dataclasses.field(repr=False, hash=False)

    @classmethod
    def measure(cls, spec: InputSpec, images: np.ndarray, outputs: Mapping[str, Any]) -> "CleanTraffic":
        """Measure distinct clean `images`, given the calibrated guard's `outputs` for them."""
        # The images are private, so their hash is a secret that a seeded fit can repeat.
        key = hashlib.sha256(images[:64].tobytes()).hexdigest()
        outlines = Sketcher(spec, key)(images[:MAX_IMAGES]).outlines
        tail = _closest_pairs(outlines, np.asarray(outputs["class_id"])[:MAX_IMAGES])
        # Two quantiles, and not a likelihood, so that a few near copies among the images do not bend the fit.
        inner = (len(tail) - 1) // 10
        dimension = math.log(len(tail) / (inner + 1)) / max(math.log(tail[-1] / tail[inner]), 1e-3)
        quantiles = {name: np.quantile(outputs[name], LEVELS).tolist() for name in DRIFT_OUTPUTS}
        return cls(key, float(tail[-1]), len(tail) / len(outlines) ** 2, max(dimension, 1), len(images), quantiles)

    def radius(self, held: int) -> float:
        """The distance within which `FALSE_ALARMS` of clean images have one of another class, among `held`."""
        radius = self.distance * (FALSE_ALARMS / held / self.share) ** (1 / self.dimension)
        return min(max(radius, MIN_RADIUS), MAX_RADIUS)


def _closest_pairs(outlines: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The smallest distances between images of different classes, in rising order."""
    plain = outlines[:, 0]
    cosines = np.maximum(plain @ plain.T, outlines[:, 1] @ plain.T)
    pairs = classes[:, None] != classes
    if not pairs.any():  # with one class, all pairs give a radius that errs on the small side
        pairs = ~np.eye(len(classes), dtype=bool)
    cosines = cosines[pairs] if pairs.any() else np.ones(1)
    count = min(TAIL, len(cosines))
    nearest = np.sort(np.partition(cosines, -count)[-count:])[::-1].astype(np.float64)
    return np.sqrt(np.maximum(2 - 2 * nearest, 1e-12))
