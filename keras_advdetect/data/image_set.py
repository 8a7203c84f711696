"""Clean images in memory, which is the form in which every job holds its data."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from keras_advdetect.backend.batching import in_chunks
from keras_advdetect.data import duplicates
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.progress import Advance


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """Clean images in random order, as the classifier takes them. Indexing it selects images.

    Attributes:
        labels: The data's own, or the classifier's answers where it has none.
        files: The path or the bytes of each image's picture file, if the images came from files.
        labelled: Whether the labels are the data's own.
        left_out: How many images `distinct` has removed.
    """

    images: np.ndarray
    labels: np.ndarray
    spec: InputSpec
    class_names: tuple[str, ...] | None = None
    files: np.ndarray | None = None
    labelled: bool = True
    left_out: duplicates.LeftOut = duplicates.LeftOut()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray) -> "ImageSet":
        files = None if self.files is None else self.files[rows]
        return dataclasses.replace(self, images=self.images[rows], labels=self.labels[rows], files=files)

    def distinct(self, fitted_on: Sequence[int | str] = (), calibrated_on: Sequence[int | str] = ()) -> "ImageSet":
        """One image of each group of near copies, without the groups of the images whose hashes are given."""
        rows, left_out = duplicates.new_rows(self.images, fitted_on, calibrated_on)
        return dataclasses.replace(self[rows] if len(rows) < len(self) else self, left_out=left_out)

    def parts(self, on_batch: Advance | None = None) -> Iterator["ImageSet"]:
        """A chunk at a time, for work that makes copies. `on_batch` is told the size of each finished chunk."""
        start = 0
        for chunk in in_chunks(self.images):
            yield (part := self[start : start + len(chunk)])
            start += len(chunk)
            if on_batch:
                on_batch(len(part))
