"""How much work a report spends on each image."""

import dataclasses
from collections.abc import Sequence

from keras_advdetect.backend.batching import chunk_size


@dataclasses.dataclass(frozen=True)
class Effort:
    """The sizes of a report's samples and searches.

    Attributes:
        images: How many images are attacked, unless the caller says.
        corrupted_images: How many clean images meet each ordinary change.
        label_queries: Queries for each image in RayS, which sees only the class and the flag.
        score_queries: Queries for each image in the searches that see the classifier's logits.
        steps: Gradient steps for each image in an attack on a guard.
        targets: How many wrong classes are aimed at in turn, the likeliest first.
        own_guard_images: The most images on which the attacker fits a guard.
        check_images: How many images a check on the attacks starts with.
    """

    images: int
    corrupted_images: int
    label_queries: int
    score_queries: int
    steps: int
    targets: int
    own_guard_images: int
    check_images: int


SMALL_IMAGES = Effort(200, 512, 600, 150, steps=50, targets=9, own_guard_images=2000, check_images=32)
# Chosen so that a report on 224 px photos takes at most three times the classifier passes of fitting on 700.
PHOTOS = Effort(32, 64, 200, 30, steps=20, targets=2, own_guard_images=100, check_images=3)
MIN_SMALL_CHUNK = 128  # images of up to about 90 pixels a side


def effort_for(shape: Sequence[int]) -> Effort:
    return SMALL_IMAGES if chunk_size(shape) >= MIN_SMALL_CHUNK else PHOTOS
