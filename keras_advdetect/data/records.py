"""Images as `tf.Example`s in TFRecord files."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_advdetect.data import pictures
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.preprocessing import Preprocessing

PICTURE_KEYS = ("image", "image/encoded", "image_raw")  # the bytes of a picture file
VALUES_KEY = "images"  # floats, as the model takes them
LABEL_KEYS = ("label", "image/class/label")
# The `Preprocessing` that a picture has been through, as JSON. A second crop would show the model another picture.
PREPROCESSED_KEY = "preprocessed"


class Record(NamedTuple):
    """One example. It has either the bytes of a picture `file`, or the `values` that the model takes."""

    file: bytes | None
    values: np.ndarray | None
    label: int | None
    preprocessed: Preprocessing | None


def write(image: np.ndarray, label: int | None, preprocessed: Preprocessing | None = None) -> bytes:
    """A serialized example. It has a PNG file if the image is 8-bit or was `preprocessed` from one, and else floats."""
    example = tf.train.Example()
    features = example.features.feature
    if image.dtype == np.uint8 or preprocessed:
        features["image"].bytes_list.value.append(tf.io.encode_png(np.atleast_3d(image)).numpy())
    else:
        features[VALUES_KEY].float_list.value.extend(image.ravel())
    if preprocessed:
        features[PREPROCESSED_KEY].bytes_list.value.append(json.dumps(dataclasses.asdict(preprocessed)).encode())
    if label is not None:
        features["label"].int64_list.value.append(label)
    return example.SerializeToString(deterministic=True)


def parse(record: bytes, shape: Sequence[int]) -> Record:
    """The parts of a serialized example, for a model that takes images of `shape`."""
    try:
        features = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        raise ValueError("A record is not a serialized tf.Example.") from None
    labels = [label for key in LABEL_KEYS if key in features for label in features[key].int64_list.value]
    files = [file for key in PICTURE_KEYS if key in features for file in features[key].bytes_list.value if file]
    values = np.array(features[VALUES_KEY].float_list.value if VALUES_KEY in features else (), np.float32)
    label = labels[0] if labels else None
    if not labels and (keys := [key for key in LABEL_KEYS if key in features]):
        raise ValueError(f"Expected a class number as int64 under {keys[0]!r}.")
    if not files and values.size == math.prod(shape):
        return Record(None, values.reshape(shape), label, None)
    if len(files) != 1:
        raise ValueError(
            f"Expected one picture under one of {PICTURE_KEYS}, or {math.prod(shape)} floats under {VALUES_KEY!r}. "
            f"Received: {len(files)} pictures and {values.size} floats, among the features {sorted(features)}"
        )
    notes = features[PREPROCESSED_KEY].bytes_list.value if PREPROCESSED_KEY in features else ()
    try:
        return Record(files[0], None, label, Preprocessing(**json.loads(notes[0])) if notes else None)
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"The feature {PREPROCESSED_KEY!r} does not describe a `Preprocessing`.") from None


def model_input(record: bytes, spec: InputSpec) -> np.ndarray:
    """The float32 image that a model with this `spec` gets for a serialized example, as `pictures.model_input`."""
    file, values, _, preprocessed = parse(record, spec.shape)
    if file is None:
        assert values is not None
        return values
    return spec.from_pictures(as_stored(file, spec.shape))[0] if preprocessed else pictures.model_input(file, spec)


def as_stored(file: bytes, shape: Sequence[int]) -> np.ndarray:
    """The pixels of a picture that has been preprocessed already."""
    if (picture := pictures.decode(file)).shape != (*shape, 1)[:3]:
        raise ValueError(f"the picture was preprocessed to {picture.shape}, and the model takes {tuple(shape)}")
    return picture


def stream(files: Iterable[str]) -> Iterator[bytes]:
    """The records of TFRecord files, which are compressed if their names end in `.gz`."""
    for file in files:
        try:
            yield from tf.data.TFRecordDataset(file, "GZIP" if file.endswith(".gz") else "").as_numpy_iterator()
        except tf.errors.DataLossError:
            raise ValueError(
                f"{file} is cut short, damaged, or not a TFRecord file. A compressed one needs the suffix .gz."
            ) from None
        except tf.errors.OpError as error:
            raise OSError(f"{file} cannot be read: {error.message}") from None
