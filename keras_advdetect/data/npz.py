"""Images in an `.npz` file, read a part at a time, since the file may be larger than memory."""

import contextlib
import itertools
import math
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from keras_advdetect.files import reading_archive

IMAGE_KEYS = ("image", "images", "img", "x")
LABEL_KEYS = ("label", "labels", "y")


class Images:
    """The array of images for a split.

    Attributes:
        labels: The labels that are stored beside it, or None.
    """

    def __init__(self, path: str, split: str) -> None:
        if Path(path).exists() and not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is not a whole .npz file.")
        with reading_archive(path), zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                archive.open(name).close()  # this checks the name, or damaged labels would pass for no labels
        with reading_archive(path), np.load(path) as arrays:
            self._path, (self._key, label_key) = path, _keys(arrays.files, split, path)
            self.labels = arrays.get(label_key)
        with self._opened() as (_, header):
            self.shape, self._fortran_order, self.dtype = header
        if self.dtype.kind not in "biuf" or len(self.shape) < 2:
            raise ValueError(f"Expected an array of images in {path}. Received: {self.dtype} of shape {self.shape}")

    def parts(self, size: int) -> Iterator[np.ndarray]:
        """The images, `size` at a time."""
        if self._fortran_order:  # each image is spread over the whole file
            with reading_archive(self._path), np.load(self._path) as arrays:
                yield from np.split(arrays[self._key], range(size, self.shape[0], size))
            return
        image_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self._opened() as (file, _):
            for start in range(0, self.shape[0], size):
                count = min(size, self.shape[0] - start)
                if len(part := file.read(count * image_bytes)) < count * image_bytes:
                    raise EOFError(f"it ends before the last of its {self.shape[0]} images")
                yield np.frombuffer(part, self.dtype).reshape(count, *self.shape[1:])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], Any]]:
        """The array's file, past its header, and that header."""
        name = f"{self._key}.npy"
        with reading_archive(self._path), zipfile.ZipFile(self._path) as archive, archive.open(name) as file:
            try:
                np.lib.format.read_magic(file)
                header = np.lib.format.read_array_header_1_0(file)
            except (ValueError, tokenize.TokenError) as error:
                raise zipfile.BadZipFile(f"the header of {name} cannot be read") from error
            yield file, header


def _keys(names: list[str], split: str, path: str) -> tuple[str, str]:
    for keys in (
        (f"x_{split}", f"y_{split}"),
        (f"X_{split}", f"y_{split}"),
        (f"{split}_images", f"{split}_labels"),
        *itertools.product((*IMAGE_KEYS, "X"), [next((key for key in LABEL_KEYS if key in names), "")]),
        ("arr_0", "arr_1"),
    ):
        if keys[0] in names:
            return keys
    raise ValueError(f"Expected `images` and `labels`, or `x_{split}` and `y_{split}`, in {path}. Received: {names}")
