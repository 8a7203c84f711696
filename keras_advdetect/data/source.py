"""What every form of data set becomes, and the wrappers that say more about one."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advdetect.data import records
from keras_advdetect.data.preprocessing import Preprocessing
from keras_advdetect.files import PathLike

Batch = tuple[np.ndarray, np.ndarray | None]
BatchWithFiles = tuple[np.ndarray, np.ndarray | None, Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set that can be read any number of times.

    Attributes:
        batches: Yields `(images, labels)`, with None for labels where there are none.
        count: The number of images, if it is known.
        finite: Whether the stream is known to end.
        pictures: Whether the images are stored pictures, in uint8 or uint16, and so not yet scaled for any model.
        preprocessing: What brought those pictures to the model's size, with the white level found in them.
        with_files: As `batches`, with each image's file too. None where the images have no files to go back to.
        own_size: The `(height, width)` of the first pictures before resizing, if they all have the same.
    """

    batches: Callable[[], Iterator[Batch]]
    count: int | None = None
    finite: bool = True
    pictures: bool = False
    class_names: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    with_files: Callable[[], Iterator[BatchWithFiles]] | None = None
    own_size: Callable[[], tuple[int, int] | None] | None = None


@dataclasses.dataclass(frozen=True)
class Folder:
    """A folder of pictures with one sub-folder for each class, and the order of those classes.

    A plain path is enough where the model's classes are in alphabetical order, as `image_dataset_from_directory` has
    them, or where the sub-folders are named by their class numbers.

    Args:
        path: The folder. Pictures may lie at any depth inside their class's sub-folder.
        class_names: The sub-folders' names, in the order of the model's outputs.

    Example:
        >>> guard = kad.fit_detectors(model, kad.Folder("pets/", ["dog", "cat"]))
    """

    path: PathLike
    class_names: Sequence[str] | None = None


@dataclasses.dataclass(frozen=True)
class Records:
    """Serialized `tf.Example`s, from a function that can give them again and again."""

    read: Callable[[], Iterable[bytes]]
    class_names: Sequence[str] | None = None

    @classmethod
    def in_files(cls, pattern: str, class_names: Sequence[str] | None = None) -> "Records":
        if not (files := sorted(tf.io.gfile.glob(pattern))):
            raise FileNotFoundError(f"No file matches {pattern}.")
        return cls(lambda: records.stream(files), class_names)


@dataclasses.dataclass(frozen=True)
class Described:
    """A data set of any form, with what its user has said about how to read it."""

    ds: Any
    preprocessing: Preprocessing | None = None
    class_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.preprocessing, Preprocessing | None):
            raise TypeError(f"`preprocessing` must be a `kad.Preprocessing`. Received: {self.preprocessing!r}")
        if isinstance(self.class_names, str):
            raise TypeError(f"`class_names` must be a list of names. Received: {self.class_names!r}")
