"""What a guard knows about itself."""

import dataclasses
from typing import Any

from keras_advdetect.data.input_spec import InputSpec

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Card:
    """The facts that are saved with a guard.

    Attributes:
        pixels: The images that it takes, and how picture files become such images.
        detectors: The names of its detectors.
        attacks: The names of the attacks that it was fitted on.
        budget: An L∞ budget at which the classifier is all but always fooled.
        fpr: The false-alarm rate asked for, or None under a paper's own rule.
        calibration_images: How many clean images set the threshold.
        memorised: Whether those seemed to be the classifier's training images, so that warped copies stood in.
        fitted_on: A hash of each image that the detectors learned from, so that none is used to calibrate.
    """

    pixels: InputSpec
    detectors: tuple[str, ...]
    attacks: tuple[str, ...]
    budget: float
    class_names: tuple[str, ...] | None = None
    fpr: float | None = None
    calibration_images: int = 0
    memorised: bool = False
    fitted_on: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def public(self) -> dict[str, Any]:
        """Without the hashes, which would tell whether a given image was used."""
        return {key: value for key, value in self.to_dict().items() if key != "fitted_on"}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Card":
        fields = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
        return cls(**{**fields, "pixels": InputSpec(**fields["pixels"])})
