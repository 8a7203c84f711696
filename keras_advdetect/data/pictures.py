"""Picture files, as people have them."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from keras_advdetect.files import PathLike

MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF")
SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".tif", ".tiff", ".gif")


def find(folder: PathLike) -> Iterator[Path]:
    """The pictures below `folder`, in order of name. Hidden files and other strays are passed over."""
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


def load(file: PathLike, resize: Callable[[np.ndarray], Any]) -> np.ndarray:
    """A picture at a model's size. An error names the file."""
    try:
        return np.asarray(resize(read(file)))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _raise(error: OSError) -> None:
    raise error
