"""Tells pictures from other files by their content, and finds those in a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from keras_advdetect.files import PathLike

READABLE = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")  # by Pillow's names
HEADER_BYTES = 32

_HEIC = rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)"
# Formats that cannot be read are here too: such a picture must get a flag, and not be passed over.
_SIGNATURES = (
    rb"\xff\xd8\xff",
    rb"\x89PNG",
    rb"RIFF....WEBP",
    rb"....ftypavi[fs]",
    rb"GIF8[79]a",
    rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    rb"II[*+]\0|MM\0[*+]",
    rb"P[1-6]\s+[#\d]",
    _HEIC,
    rb"\0\0\0\x0c(jP  |JXL )|\xff\x0a|\xff\x4f\xff\x51",  # JPEG 2000 and JPEG XL
    rb"8BPS\0|qoif|\0\0\x01\0[^\0]\0",  # Photoshop, QOI and icons
)
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".jp2", ".jxl", ".tga"),
)


def is_16_bit_png(header: bytes) -> bool:
    return header.startswith(b"\x89PNG") and header[24:25] == b"\x10"


def why_unreadable(header: bytes) -> str:
    if re.match(_HEIC, header, re.DOTALL):
        return "HEIC cannot be read: convert the file to JPEG or PNG first, with `heif-convert` or pillow-heif"
    return f"the file is not a picture in one of the formats {', '.join(READABLE)}"


def is_picture(file: Path) -> bool:
    """Whether a file starts as a picture does. One that is named as a picture counts too, since it may be damaged."""
    if is_hidden(file.name) or (file.exists() and not file.is_file()):  # to open a pipe would wait for ever
        return False
    if file.name.lower().endswith(SUFFIXES):
        return True
    try:
        with file.open("rb") as stream:
            return bool(re.match(b"|".join(_SIGNATURES), stream.read(HEADER_BYTES), re.DOTALL))
    except OSError:
        return file.exists()  # nothing shows that it is not one


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that an operating system or a tool keeps for itself."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def walk(folder: PathLike) -> Iterator[tuple[Path, bool]]:
    """Each file and hidden folder below `folder`, in order of name, and whether it is a picture."""
    if Path(folder).is_file():  # the user named it, so it is meant as one
        yield Path(folder), True
        return
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        visited.add(os.path.realpath(parent))
        for name in sorted([*names, *filter(is_hidden, folders)]):
            yield Path(parent, name), is_picture(Path(parent, name))
        folders[:] = sorted(
            name for name in folders if not is_hidden(name) and os.path.realpath(Path(parent, name)) not in visited
        )


def find(folder: PathLike) -> Iterator[Path]:
    """The pictures below `folder`, in order of name."""
    return (file for file, picture in walk(folder) if picture)


def _raise(error: OSError) -> None:
    raise error
