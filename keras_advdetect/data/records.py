"""Images as `tf.Example`s in TFRecord files."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advdetect.data import pictures

PICTURE_KEYS = ("image", "image/encoded", "image_raw")  # the bytes of a picture file
VALUES_KEY = "images"  # floats, as the model takes them
LABEL_KEYS = ("label", "image/class/label")


def write(image: np.ndarray, label: int | None) -> bytes:
    """An 8-bit picture as a PNG file, or floats as they are."""
    example = tf.train.Example()
    if image.dtype == np.uint8:
        example.features.feature["image"].bytes_list.value.append(tf.io.encode_png(np.atleast_3d(image)).numpy())
    else:
        example.features.feature[VALUES_KEY].float_list.value.extend(image.ravel())
    if label is not None:
        example.features.feature["label"].int64_list.value.append(label)
    return example.SerializeToString()


def parse(record: bytes, shape: Sequence[Any]) -> tuple[np.ndarray, int | None]:
    features = tf.train.Example.FromString(record).features.feature
    label = next((features[key].int64_list.value[0] for key in LABEL_KEYS if key in features), None)
    if VALUES_KEY in features:
        return np.array(features[VALUES_KEY].float_list.value, np.float32).reshape(shape), label
    file = next((features[key].bytes_list.value[0] for key in PICTURE_KEYS if key in features), None)
    if file is None:
        raise ValueError(
            f"Expected a picture under one of {PICTURE_KEYS}, or floats under {VALUES_KEY!r}. "
            f"Received: {list(features)}"
        )
    return np.asarray(pictures.resize(pictures.read(io.BytesIO(file)), shape)), label


def stream(files: Iterable[str]) -> Iterator[bytes]:
    for file in files:
        yield from tf.data.TFRecordDataset(file, "GZIP" if file.endswith(".gz") else "").as_numpy_iterator()
