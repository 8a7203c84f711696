"""What a guard knows about itself."""

import dataclasses
from typing import Any

from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.traffic import CleanTraffic

FORMAT_VERSION = 2
PER_IMAGE = ("fitted_on", "calibrated_on", "attack_scores")  # these are about single images, so they stay private


@dataclasses.dataclass(frozen=True)
class Card:
    """The facts that are saved with a guard, as `guard.card`.

    Attributes:
        pixels: The images that the guard takes, and how picture files become such images.
        detectors: The names of its detectors.
        attacks: The names of the attacks that it was fitted on.
        budget: An L∞ budget, as a fraction of the pixel range, at which the classifier is almost always fooled.
        class_names: The names of the classes in the model's order, if the data had names.
        fpr: The false-alarm rate asked for, or None under a paper's own rule.
        calibration_images: How many distinct clean images set the threshold.
        outliers: How many more were left out of calibration, because they scored like attacks or could not be judged.
        memorised: Whether the calibration images seemed to be the classifier's training images. The threshold was
            then also set on slightly rotated and scaled copies, which the classifier treats as new images.
        accuracy: The classifier's accuracy on the images held out in fitting, or None if they had no labels.
        held_out_detection: For each attack used in fitting, its name, and how many of its held-out examples were
            detected out of how many.
        attack_scores: For each of those attacks, its name and the scores of its held-out examples.
        traffic: Statistics of the calibration images, for a service's query history and drift alarm.
        fitted_on: A perceptual hash of each image that the detectors learned from, so that neither it nor a near
            copy is used to calibrate or evaluate. Format 1 has exact hashes instead.
        calibrated_on: The same for the images that set the threshold, so that none is used to evaluate.
    """

    pixels: InputSpec
    detectors: tuple[str, ...]
    attacks: tuple[str, ...]
    budget: float
    class_names: tuple[str, ...] | None = None
    fpr: float | None = None
    calibration_images: int = 0
    outliers: int = 0
    memorised: bool = False
    accuracy: float | None = None
    held_out_detection: tuple[tuple[str, int, int], ...] = ()
    attack_scores: tuple[tuple[str, tuple[float, ...]], ...] = dataclasses.field(default=(), repr=False)
    traffic: CleanTraffic | None = dataclasses.field(default=None, repr=False)
    fitted_on: tuple[int | str, ...] = dataclasses.field(default=(), repr=False)
    calibrated_on: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Every field, in types that JSON can hold."""
        return dataclasses.asdict(self)

    def public(self) -> dict[str, Any]:
        """The fields that say nothing about any one image, which are those that an export holds."""
        return {key: value for key, value in self.to_dict().items() if key not in PER_IMAGE}

    def printable(self) -> dict[str, Any]:
        """The public fields without `traffic`, whose key is a secret of the service."""
        return {key: value for key, value in self.public().items() if key != "traffic"}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Card":
        """The card that `to_dict` described. Fields that an older release did not write take their defaults."""
        fields = {key: _as_tuples(value) for key, value in fields.items()}
        traffic = CleanTraffic(**fields["traffic"]) if fields.get("traffic") else None
        return cls(**{**fields, "pixels": InputSpec(**fields["pixels"]), "traffic": traffic})


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
