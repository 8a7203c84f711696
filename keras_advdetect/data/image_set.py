"""Clean images in memory, which is the form in which every job holds its data."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.sampling import fingerprints
from keras_advdetect.progress import Advance


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """Distinct clean images in random order, as the classifier takes them.

    Attributes:
        labels: The data's own, or the classifier's answers where it has none.
    """

    images: np.ndarray
    labels: np.ndarray
    spec: InputSpec
    class_names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray) -> "ImageSet":
        return dataclasses.replace(self, images=self.images[rows], labels=self.labels[rows])

    def without(self, hashes: Any) -> "ImageSet":
        """These images, less those that have one of the hashes."""
        known = np.isin(fingerprints(self.images), np.asarray(hashes, np.uint64))
        return self[~known] if known.any() else self

    def parts(self, on_batch: Advance = int) -> Iterator["ImageSet"]:
        """A handful at a time, for work that makes copies. `on_batch` is told the size of each that is finished."""
        size = chunk_size(self.spec.shape)
        for start in range(0, len(self), size):
            yield (part := self[start : start + size])
            on_batch(len(part))
