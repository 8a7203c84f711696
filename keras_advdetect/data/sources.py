"""Recognises each form of data set, and turns it into a stream of batches."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend.datasets import epoch_length
from keras_advdetect.data import npz, tables
from keras_advdetect.data.labels import as_labels
from keras_advdetect.data.picture_sources import Reader, Row, is_file
from keras_advdetect.data.preprocessing import Preprocessing
from keras_advdetect.data.source import Batch, Folder, Records, Source
from keras_advdetect.files import printable

BATCH_BYTES = 16 << 20
MAX_PATH_BYTES = 4096
# Hugging Face's names for the parts that fitting and testing read, in order of preference.
SPLITS = {"train": ("train",), "test": ("test", "validation")}


def open_source(
    ds: Any,
    shape: Sequence[int],
    *,
    split: str = "train",
    limit: int | None = None,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> Source:
    """Open `ds` for a model that takes images of `shape`. Picture files are brought to that size.

    Args:
        split: The part of an `.npz`, a TFDS or a Hugging Face data set to read, if it has parts and `ds` names none.
        limit: How many images will be kept, so that not all files need decoding.
        class_names: The classes in the model's order, if `ds` does not give it.
        preprocessing: How picture files are resized. None is the default `Preprocessing()`.
    """
    if isinstance(ds, Folder):
        if not Path(ds.path).is_dir():
            raise FileNotFoundError(f"{ds.path} is not a folder.")
        ds, class_names = Path(ds.path), ds.class_names or class_names
    names = None if class_names is None else tuple(printable(str(name)) for name in class_names) or None
    source = _open(ds, Reader(shape, preprocessing or Preprocessing(), limit, names), split)
    return dataclasses.replace(source, class_names=source.class_names or names)


def _open(ds: Any, reader: Reader, split: str) -> Source:
    if isinstance(ds, Source):
        return ds
    if isinstance(ds, str | os.PathLike):
        return _named(ds, reader, split)
    if isinstance(ds, Records):
        return reader.records(ds)
    if isinstance(ds, tf.data.Dataset):
        return _dataset(ds, reader)
    if isinstance(ds, keras.utils.PyDataset):
        count = ds.num_batches
        return Source(
            lambda: (_batch(ds[i]) for i in (itertools.count() if count is None else range(count))),
            finite=count is not None,
        )
    if hasattr(ds, "cast_column"):
        return _hugging_face(ds, reader, split)
    if isinstance(ds, Iterator):
        raise TypeError("An iterator can be read only once. Wrap its function with `tf.data.Dataset.from_generator`.")
    if hasattr(ds, "columns"):  # a DataFrame
        ds = {column: ds[column].to_list() for column in tables.pick(ds.columns) if column is not None}
    if isinstance(ds, tuple | list) and ds and is_file(ds[0]):  # files without labels
        return reader.files(ds, None)
    if isinstance(ds, tuple | list | Mapping) or hasattr(ds, "shape"):
        return _columns(*_parts(ds), reader)
    raise TypeError(
        "Expected a `tf.data.Dataset`, a pair (images or file names, labels), a `PyDataset`, a DataFrame, a Hugging "
        f"Face `Dataset`, a folder, an .npz or .csv file, TFRecords or a TFDS name. Received: {type(ds).__name__}"
    )


def _named(ds: str | os.PathLike[str], reader: Reader, split: str) -> Source:
    name, path = os.fspath(ds), Path(ds)
    if path.is_dir():
        return reader.folder(path)
    if ".tfrecord" in path.name:
        return reader.records(Records.in_files(name))
    if path.suffix.lower() == ".npz":
        return _npz(npz.Images(name, split))
    if path.suffix.lower() in (".csv", ".tsv"):
        return reader.files(*tables.read_csv(path))
    if isinstance(ds, os.PathLike) or path.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name} is not a folder of pictures, an .npz or .csv file, or TFRecords.")
    return _tfds(name, reader, split)


def _parts(element: Any) -> tuple[Any, Any]:
    """The images and the labels of a batch, in any structure that `model.fit` takes. The labels may be None."""
    if isinstance(element, Mapping):
        image, label = tables.pick(element)
        return element[image], None if label is None else element[label]
    if not isinstance(element, tuple | list):
        return element, None
    if not 1 <= len(element) <= 3:
        raise ValueError(f"Expected (images, labels), perhaps with weights. Received: a sequence of {len(element)}")
    images, labels = (*element, None)[:2]
    if isinstance(labels, Mapping):
        key = next(iter(labels)) if len(labels) == 1 else tables.find(labels, tables.LABEL_COLUMNS)
        if key is None:
            raise ValueError(f"Expected one entry in the labels, or one named 'label'. Received: {list(labels)}")
        labels = labels[key]
    return _parts(images)[0] if isinstance(images, Mapping) else images, labels


def _batch(element: Any) -> Batch:
    images, labels = _parts(element)
    return np.asarray(images), None if labels is None else as_labels(labels, len(images))


def _columns(images: Any, labels: Any, reader: Reader) -> Source:
    if hasattr(images, "to_list"):  # a pandas column, whose index need not count from zero
        images = images.to_list()
    if np.iterable(images) and is_file(next(iter(images), None)):
        return reader.files(list(images), labels)
    images = images if isinstance(images, np.ndarray) else np.asarray(images)  # a memory map stays on disk
    shape = images.shape or (0,)
    return _in_parts(lambda size: np.split(images, range(size, len(images), size)), shape, labels)


def _in_parts(parts: Callable[[int], Iterable[np.ndarray]], shape: tuple[int, ...], labels: Any) -> Source:
    """An array of this shape, which `parts` gives so many rows at a time."""
    if not shape[0]:
        return Source(lambda: iter(()), 0)
    labels, size = None if labels is None else as_labels(labels, shape[0]), _batch_size(shape[1:])

    def batches() -> Iterator[Batch]:
        for index, part in enumerate(parts(size)):
            yield part, None if labels is None else labels[index * size :][:size]

    return Source(batches, shape[0])


def _npz(images: npz.Images) -> Source:
    """An array of bytes holds pictures, and any other holds what the model takes."""
    source = _in_parts(images.parts, images.shape, images.labels)
    return dataclasses.replace(source, pictures=images.dtype == np.uint8)


def _dataset(ds: tf.data.Dataset, reader: Reader) -> Source:
    if length := epoch_length(ds):  # later epochs hold only copies, which augmentation can change beyond recognition
        ds = ds.take(length)
    finite = bool(ds.cardinality() >= 0)
    first = next(iter(ds), None)
    if first is None:
        return Source(lambda: iter(()), 0)
    images, labels = _parts(first)
    if images.dtype == tf.string:
        rows = ds.map(_images_and_labels)
        rows = rows.unbatch() if images.shape.rank else rows
        return dataclasses.replace(reader.stream(lambda: map(_file_row, rows.as_numpy_iterator())), finite=finite)
    found, grey = images.shape, len(reader.shape) == 2 or reader.shape[2] == 1
    # Three axes are one image, or a batch of grey ones without a channel axis.
    several_labels = labels is not None and labels.shape[:1] == found[:1]
    if found.rank < 3 or (found.rank == 3 and not (grey and found[2] != 1 and (found[2] > 4 or several_labels))):
        ds = ds.map(_images_and_labels).batch(_batch_size(found))

    def batches() -> Iterator[Batch]:
        try:
            yield from map(_batch, ds)
        except tf.errors.InvalidArgumentError as error:
            if "different shapes" not in error.message:
                raise
            raise ValueError("The images differ in shape. Resize them to the size that the model takes.") from None

    return Source(batches, finite=finite)


def _images_and_labels(*element: Any) -> tuple[Any, ...]:
    """An element without its other features, which may not batch."""
    return tuple(part for part in _parts(element[0] if len(element) == 1 else element) if part is not None)


def _file_row(element: tuple[Any, ...]) -> Row:
    """A string tensor holds a file's name or its bytes. Every picture format has a zero byte, and no name has one."""
    text, label = element[0], element[1] if len(element) > 1 else None
    return os.fsdecode(text) if len(text) < MAX_PATH_BYTES and b"\0" not in text else text, label


def _tfds(name: str, reader: Reader, split: str) -> Source:
    import tensorflow_datasets as tfds  # noqa: PLC0415 - it takes seconds to import

    name, _, chosen = name.partition("@")
    try:
        ds, info = tfds.load(name, split=chosen or split, with_info=True, try_gcs=False)
    except (tfds.core.registered.DatasetNotFoundError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"{name!r} is not a folder or a file, and TFDS cannot load it: {reason}") from error

    def as_picture(element: Any) -> tuple[Any, ...]:
        image, *label = _images_and_labels(element)
        dtype = tf.uint16 if image.dtype == tf.uint16 else tf.uint8
        return tf.image.convert_image_dtype(image, dtype, saturate=True), *label

    ds = ds.map(as_picture)
    image_shape = ds.element_spec[0].shape
    ds = ds.batch(_batch_size(image_shape) if image_shape.is_fully_defined() else 1)

    def rows() -> Iterator[Row]:
        for images, *labels in ds.as_numpy_iterator():
            yield from zip(images, labels[0] if labels else itertools.repeat(None), strict=False)

    names = getattr(_parts(dict(info.features))[1], "names", None)
    return dataclasses.replace(reader.stream(rows), class_names=tuple(names) if names else None)


def _hugging_face(ds: Any, reader: Reader, split: str) -> Source:
    """A `Dataset`, an `IterableDataset`, or a dict of either. Its pictures are decoded here, as any other file is."""
    if isinstance(ds, Mapping):
        parts = [name for name in SPLITS.get(split, (split,)) if name in ds]
        if not parts:
            raise ValueError(f"The data set has no split {split!r}. Give one of its splits: {list(ds)}")
        ds = ds[parts[0]]
    first = next(iter(ds), None)
    if first is None:
        return Source(lambda: iter(()), 0)
    # The columns of a row, since a transform may have renamed them.
    (image, label), features, sized = tables.pick(first), ds.features or {}, hasattr(ds, "__len__")
    if not is_file(first[image]):
        size = _batch_size(np.shape(first[image]))
        source = Source(lambda: map(_batch, ds.iter(size)), len(ds) if sized else None)
    elif not sized or ds.format["type"] == "custom":
        source = reader.stream(lambda: ((row[image], row.get(label)) for row in ds))
    else:
        if hasattr(features[image], "decode"):
            ds = ds.cast_column(image, dataclasses.replace(features[image], decode=False))
        source = reader.files(_Column(ds, image), None if label is None else ds[label][:])
    names = getattr(features.get(label), "names", None)
    return dataclasses.replace(source, finite=sized, class_names=tuple(names) if names else source.class_names)


@dataclasses.dataclass(frozen=True)
class _Column:
    """One column of a Hugging Face `Dataset`, which stays on disk until a row is asked for."""

    ds: Any
    name: str

    def __len__(self) -> int:
        return len(self.ds)

    def __getitem__(self, row: int) -> Any:
        return self.ds[row][self.name]


def _batch_size(image_shape: Sequence[int]) -> int:
    return max(1, BATCH_BYTES // (4 * max(int(np.prod(image_shape)), 1024)))
