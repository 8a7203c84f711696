"""Turns each form of data set into a stream of batches."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.data import npz, pictures, records
from keras_advdetect.data.labels import as_labels
from keras_advdetect.data.npz import IMAGE_KEYS, LABEL_KEYS
from keras_advdetect.files import PathLike

Batch = tuple[np.ndarray, np.ndarray | None]

BATCH_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Folder:
    """A folder of pictures, with one sub-folder for each class.

    Attributes:
        class_names: The sub-folders' names in the model's order. By default, names that are all numbers are the
            classes themselves, and other names count in alphabetical order, as in Keras.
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
class Source:
    """A data set that can be read.

    Attributes:
        batches: Yields `(images, labels)`, with None for labels where there are none.
        count: The number of images, if it is known.
        finite: Whether the stream is known to end.
        pictures: Whether the images are 8-bit pictures from storage, and so not yet scaled for any model.
    """

    batches: Callable[[], Iterator[Batch]]
    count: int | None = None
    finite: bool = True
    pictures: bool = False
    class_names: tuple[str, ...] | None = None


def open_source(
    ds: Any,
    shape: Sequence[int],
    *,
    split: str = "train",
    limit: int | None = None,
    class_names: Sequence[str] | None = None,
) -> Source:
    """Open `ds` for a model that takes images of `shape`. Stored pictures are brought to that size.

    Args:
        split: The part of an `.npz` or a TFDS data set to read, if it has parts and `ds` names none.
        limit: How many images will be kept, so that a folder need not decode them all.
        class_names: The order of a folder's classes, if `ds` does not give it.
    """
    if isinstance(ds, Source):
        return ds
    if isinstance(ds, str | os.PathLike) and Path(ds).is_dir():
        ds = Folder(ds)
    if isinstance(ds, str | os.PathLike) and ".tfrecord" in Path(ds).name:
        ds = Records.in_files(os.fspath(ds))
    if isinstance(ds, Records):
        return _records(ds, shape)
    if isinstance(ds, Folder):
        return _folder(Path(ds.path), ds.class_names or class_names, shape, limit)
    if isinstance(ds, str | os.PathLike):
        name = os.fspath(ds)
        if name.lower().endswith(".npz"):
            return _npz(npz.Images(name, split))
        if isinstance(ds, os.PathLike) or Path(name).exists() or name.startswith((".", "/", "~")):
            raise FileNotFoundError(f"{name} is not a folder of pictures or an .npz file.")
        return _tfds(name, split, shape)
    if isinstance(ds, tf.data.Dataset):
        return _dataset(ds, shape)
    if isinstance(ds, keras.utils.PyDataset):
        count = ds.num_batches
        return Source(
            lambda: (_batch(ds[i]) for i in (itertools.count() if count is None else range(count))),
            finite=count is not None,
        )
    if isinstance(ds, Iterator):
        raise TypeError("An iterator can be read only once. Wrap its function with `tf.data.Dataset.from_generator`.")
    if isinstance(ds, tuple | list | Mapping) or hasattr(ds, "shape"):
        return _arrays(*_parts(ds))
    raise TypeError(
        "Expected a `tf.data.Dataset`, an (images, labels) pair, a `PyDataset`, a folder, an .npz file or a TFDS name. "
        f"Received: {type(ds).__name__}"
    )


def _parts(element: Any) -> tuple[Any, Any]:
    if isinstance(element, Mapping):
        image, label = (next((key for key in keys if key in element), None) for keys in (IMAGE_KEYS, LABEL_KEYS))
        if image is None and len(element) != 1:
            raise ValueError(
                f"Expected the images under one of the keys {IMAGE_KEYS}. Received: the keys {list(element)}"
            )
        return element[image or next(iter(element))], element.get(label)
    if not isinstance(element, tuple | list):
        return element, None
    if not 1 <= len(element) <= 3:
        raise ValueError(f"Expected (images, labels), perhaps with weights. Received: a sequence of {len(element)}")
    images, labels = (*element, None)[:2]
    return _parts(images)[0] if isinstance(images, Mapping) else images, labels


def _batch(element: Any) -> Batch:
    images, labels = _parts(element)
    return np.asarray(images), None if labels is None else as_labels(labels, len(images))


def _arrays(images: Any, labels: Any) -> Source:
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


def _dataset(ds: tf.data.Dataset, shape: Sequence[int | None]) -> Source:
    finite = bool(ds.cardinality() >= 0)
    first = next(iter(ds), None)
    if first is None:
        return Source(lambda: iter(()), 0)
    images, labels = _parts(first)
    found, grey = images.shape, len(shape) == 2 or shape[2] == 1
    # Three axes are one image, or a batch of grey ones without a channel axis.
    several_labels = labels is not None and labels.shape[:1] == found[:1]
    if found.rank < 3 or (found.rank == 3 and not (grey and found[2] != 1 and (found[2] > 4 or several_labels))):
        ds = ds.map(lambda *element: _drop_missing(element)).batch(_batch_size(found))

    def batches() -> Iterator[Batch]:
        try:
            yield from map(_batch, ds)
        except tf.errors.InvalidArgumentError as error:
            if "different shapes" not in error.message:
                raise
            raise ValueError("The images differ in shape. Resize them to the size that the model takes.") from None

    return Source(batches, finite=finite)


def _drop_missing(element: tuple[Any, ...]) -> tuple[Any, ...]:
    """Images and labels alone, since a TFDS record's other features may not batch."""
    return tuple(part for part in _parts(element[0] if len(element) == 1 else element) if part is not None)


def _npz(images: npz.Images) -> Source:
    """Bytes in a file are pictures, and floats are ready for the model."""
    source = _in_parts(images.parts, images.shape, images.labels)
    return dataclasses.replace(source, pictures=images.dtype == np.uint8)


def _tfds(name: str, split: str, shape: Sequence[int]) -> Source:
    import tensorflow_datasets as tfds  # noqa: PLC0415 - it takes seconds to import

    name, _, chosen = name.partition("@")
    try:
        ds, info = tfds.load(name, split=chosen or split, with_info=True, try_gcs=False)
    except (tfds.core.registered.DatasetNotFoundError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"{name!r} is not a folder or an .npz file, and TFDS cannot load it: {reason}") from error

    def fitted(element: Any) -> tuple[Any, ...]:
        image, *label = _drop_missing((element,))
        image = tf.image.convert_image_dtype(image, tf.uint8, saturate=True)
        return pictures.resize(tf.image.grayscale_to_rgb(image) if image.shape[-1] == 1 else image, shape), *label

    names = getattr(_parts(dict(info.features))[1], "names", None)
    source = _dataset(ds.map(fitted).batch(256), (None, None, None))
    return dataclasses.replace(source, pictures=True, class_names=tuple(names) if names else None)


def _records(ds: Records, shape: Sequence[int]) -> Source:
    def batches() -> Iterator[Batch]:
        rows = (records.parse(record, shape) for record in ds.read())
        while batch := list(itertools.islice(rows, 64)):
            images, labels = zip(*batch, strict=True)
            yield np.stack(images), None if None in labels else np.array(labels)

    stored = next((images.dtype == np.uint8 for images, _ in batches()), False)
    return Source(batches, pictures=stored, class_names=tuple(ds.class_names) if ds.class_names else None)


def _folder(path: Path, class_names: Sequence[str] | None, shape: Sequence[int], limit: int | None) -> Source:
    files = list(pictures.find(path))
    owners = [file.relative_to(path).parts[0] for file in files if file.parent != path]
    if owners:  # pictures beside the class folders belong to no class
        files = [file for file in files if file.parent != path]
    present = sorted(entry.name for entry in path.iterdir() if entry.is_dir() and not pictures.is_stray(entry.name))
    numbered = all(name.isdecimal() for name in present) and not class_names
    names = tuple(class_names or present)
    if unknown := sorted(set(owners) - set(names)):
        raise ValueError(f"{path} has sub-folders that are not among the classes {list(names)}: {unknown}")
    index = {name: int(name) if numbered else position for position, name in enumerate(names)}
    labels = np.array([index[owner] for owner in owners]) if owners else None
    # Files are in order of class, so even steps cover the classes. The spare ones make up for copies.
    count = min(len(files), int(1.25 * limit) + 64) if limit else len(files)
    chosen = np.unique(np.linspace(0, len(files) - 1, count).astype(int))

    def batches() -> Iterator[Batch]:
        for start in range(0, len(chosen), 64):
            rows = chosen[start : start + 64]
            yield (
                np.stack([pictures.load(files[row], shape) for row in rows]),
                None if labels is None else labels[rows],
            )

    return Source(batches, len(chosen), pictures=True, class_names=None if numbered or not owners else names)


def _batch_size(image_shape: Sequence[int]) -> int:
    return max(1, BATCH_BYTES // (4 * max(int(np.prod(image_shape)), 1024)))
