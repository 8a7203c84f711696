"""Picture files, as people have them."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

from keras_advdetect.files import PathLike

MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF")
SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".tif", ".tiff", ".gif")


def find(folder: PathLike) -> Iterator[Path]:
    """The pictures below `folder`, in order of name. Hidden files and other strays are passed over."""
    if Path(folder).is_file():  # it was named, so its suffix does not matter
        yield Path(folder)
        return
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name for name in folders if not is_stray(name) and os.path.realpath(Path(parent, name)) not in visited
        )
        yield from (
            Path(parent, name) for name in sorted(names) if not is_stray(name) and name.lower().endswith(SUFFIXES)
        )


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def read(file: PathLike | BinaryIO) -> np.ndarray:
    """An upright 8-bit RGB array. Transparency is dropped, as TensorFlow and Keras drop it."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            upright = ImageOps.exif_transpose(image)
            if upright.mode == "F":
                raise ValueError("its pixels are floats, whose range is unknown")
            if upright.mode.startswith("I"):  # Pillow's own conversion clips 16 bits instead of scaling them
                upright = Image.fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGBA" if upright.mode == "P" else "RGB"))[..., :3]
    except Image.DecompressionBombError:
        raise ValueError(f"the picture has more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"the file is not a picture in one of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"the picture cannot be read: {error}") from error


def resize(picture: Any, shape: Sequence[int]) -> Any:
    """An 8-bit RGB picture at the size of a model that takes `shape`, and grey if the model is."""
    height, width, channels = (*shape, 1)[:3]
    if channels not in (1, 3):
        raise ValueError(f"Picture files suit models with 1 or 3 channels. This one takes {tuple(shape)}.")
    fits = isinstance(picture, np.ndarray) and picture.shape[:2] == (height, width)
    if fits and (channels == 3 or np.all(picture == picture[..., :1])):
        return picture[..., :channels]  # a call to TensorFlow costs more than a small classifier does
    return _resizer(height, width, channels)(tf.convert_to_tensor(picture))


def load(file: PathLike, shape: Sequence[int]) -> np.ndarray:
    """A picture at a model's size. An error names the file."""
    try:
        return np.asarray(resize(read(file), shape))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


@functools.cache
def _resizer(height: int, width: int, channels: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """As one graph, since for a small picture the calls to its steps cost more than their work."""

    def resized(picture: tf.Tensor) -> tf.Tensor:
        picture = tf.image.resize(picture, (height, width), antialias=True)
        return tf.saturate_cast(tf.round(picture if channels == 3 else tf.image.rgb_to_grayscale(picture)), tf.uint8)

    return tf.function(resized, autograph=False).get_concrete_function(tf.TensorSpec((None, None, 3), tf.uint8))


def _raise(error: OSError) -> None:
    raise error
