"""Data sets of stored pictures, which are decoded and resized as they are read."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_advdetect.backend.threads import prefetched
from keras_advdetect.data import formats, pictures, records
from keras_advdetect.data.labels import as_labels, by_name
from keras_advdetect.data.preprocessing import WHITE_LEVELS, Preprocessing
from keras_advdetect.data.source import Batch, BatchWithFiles, Records, Source
from keras_advdetect.files import printable

Row = tuple[Any, int | None]  # a file, or its decoded pixels, and its label

BATCH_ROWS = 64
PROBE_ROWS = 256  # the pictures whose depth is looked at before reading starts
SIZE_PROBE_STEP = 16  # one in so many of those is decoded for its size, where a model takes any
SPARE = 1.25  # times the images wanted are decoded, since some will be dropped as copies


@dataclasses.dataclass(frozen=True)
class Reader:
    """Opens stored pictures for a model that takes images of `shape`.

    Attributes:
        limit: How many images will be kept, so that not all files need decoding.
        class_names: The order of the classes, where labels are names.
    """

    shape: Sequence[int]
    preprocessing: Preprocessing
    limit: int | None = None
    class_names: Sequence[str] | None = None

    def folder(self, path: Path) -> Source:
        files = list(formats.find(path))
        classed = [file for file in files if file.parent != path]
        if not classed:
            return self.files(files, None)
        # An empty sub-folder is a class too, and pictures beside the sub-folders belong to none.
        present = [entry.name for entry in path.iterdir() if entry.is_dir() and not formats.is_hidden(entry.name)]
        owners = [file.parts[len(path.parts)] for file in classed]
        labels, names = by_name(owners, self.class_names, present, f"{path} has sub-folders")
        return dataclasses.replace(self.files(classed, labels), class_names=names)

    def files(self, files: Any, labels: Any) -> Source:
        """From anything with a length that gives a file for a row number. Labels are numbers, one-hot rows or names."""
        names = None
        if labels is not None and len(labels) and all(isinstance(label, str) for label in labels):
            labels, names = by_name(labels, self.class_names, labels, "The data has labels")
        labels = None if labels is None else as_labels(labels, len(files))
        order = np.arange(len(files)) if labels is None else np.argsort(labels, kind="stable")
        # In order of class, even steps cover all classes in their own proportions.
        chosen = _spread(order, int(SPARE * self.limit) + BATCH_ROWS if self.limit else len(order))

        def rows(numbers: np.ndarray) -> Iterator[Row]:
            return ((files[row], None if labels is None else labels[row]) for row in numbers.tolist())

        source = self.stream(lambda: rows(chosen), rows(_spread(chosen, PROBE_ROWS)), keep_files=True)
        return dataclasses.replace(source, count=len(chosen), class_names=names)

    def records(self, ds: Records) -> Source:
        def parsed() -> Iterator[records.Record]:
            return (records.parse(record, self.shape) for record in ds.read())

        def rows() -> Iterator[Row]:
            for record in parsed():
                if first and (record.file is None, record.preprocessed) != (first.file is None, first.preprocessed):
                    raise ValueError("The records mix floats and pictures, or pictures preprocessed in different ways.")
                yield record.values if record.file is None else record.file, record.label

        def finished() -> Iterator[Batch]:
            for batch in _in_batches(rows()):
                images = [each if not stored else records.as_stored(each, self.shape) for each, _ in batch]
                yield np.stack(images), _labels(batch)

        first = next(parsed(), None)
        stored = first is not None and first.file is not None
        if first and stored and not first.preprocessed:
            source = self.stream(rows)
        else:
            source = Source(finished, pictures=stored, preprocessing=first.preprocessed if first else None)
        return dataclasses.replace(source, class_names=tuple(ds.class_names) if ds.class_names else None)

    def stream(
        self, rows: Callable[[], Iterable[Row]], probe: Iterable[Row] | None = None, keep_files: bool = False
    ) -> Source:
        """From a function that gives the rows again and again. `probe` is a sample of them, by default the first."""
        brightest, few, preprocessing = [], [], self.preprocessing
        for row, (file, _) in enumerate(itertools.islice(rows() if probe is None else probe, PROBE_ROWS)):
            if pictures.has_16_bits(file := _content(file)):
                brightest.append(preprocessing.white_level or _named(_decoded, file)[..., :3].max())
            if row % SIZE_PROBE_STEP == 0:
                few.append(file)
        if brightest and not preprocessing.white_level:
            level = next(level for level in WHITE_LEVELS if level >= max(brightest))
            preprocessing = dataclasses.replace(preprocessing, white_level=level)

        def load(batch: list[Row]) -> tuple[list[np.ndarray], list[Row], int]:
            """The images, their rows, and the number of scaling attacks that were left out."""
            images, kept = [], []
            for file, label in batch:
                with contextlib.suppress(pictures.ScalingAttack):
                    picture = _named(pictures.load, file := _content(file), self.shape, preprocessing)
                    images.append(_as_type(picture, np.uint16 if brightest else np.uint8))
                    kept.append((file, label))
            return images, kept, len(batch) - len(kept)

        def with_files() -> Iterator[BatchWithFiles]:
            attacked = 0
            for images, kept, left_out in prefetched(load, _in_batches(rows())):
                attacked += left_out
                if kept:
                    yield np.stack(images), _labels(kept), [file for file, _ in kept]
            if attacked:
                logging.getLogger(__name__).warning("Left out %d pictures flagged as image-scaling attacks.", attacked)

        def own_size() -> Any:
            sizes = {_named(_decoded, file).shape[:2] for file in few}
            return sizes.pop() if len(sizes) == 1 else None

        return Source(
            lambda: (batch[:2] for batch in with_files()),
            pictures=True,
            preprocessing=preprocessing,
            with_files=with_files if keep_files else None,
            own_size=own_size,
        )


def is_file(value: Any) -> bool:
    """Whether a cell of a table is a picture file or stands for one, and is not an array of the model's values."""
    return isinstance(_content(value), str | bytes | os.PathLike | Image.Image)


def _content(file: Any) -> Any:
    if isinstance(file, Mapping):  # how Hugging Face stores a picture
        return file.get("bytes") or file.get("path")
    return file


def _decoded(file: Any) -> np.ndarray:
    return file if isinstance(file, np.ndarray) else pictures.decode(file)


def _named(function: Callable[..., np.ndarray], file: Any, *args: Any) -> np.ndarray:
    """The result of `function` for a file, with the file's name in any error."""
    try:
        return function(file, *args)
    except ValueError as error:
        name = printable(os.fspath(file)) if isinstance(file, str | os.PathLike) else "A picture in the data"
        raise type(error)(f"{name}: {error}") from None


def _as_type(picture: np.ndarray, dtype: type[np.unsignedinteger]) -> np.ndarray:
    if picture.dtype == dtype:
        return picture
    return np.round(picture * (np.iinfo(dtype).max / np.iinfo(picture.dtype).max)).astype(dtype)


def _spread(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)]


def _in_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    rows = iter(rows)
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        yield batch


def _labels(batch: Sequence[Row]) -> np.ndarray | None:
    labels = [label for _, label in batch]
    return None if any(label is None for label in labels) else as_labels(labels, len(labels))
