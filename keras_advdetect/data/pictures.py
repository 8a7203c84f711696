"""From a picture file to a model's input. Pillow decodes it, and its pixels are the reference for every other route."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image

from keras_advdetect.data import formats
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.preprocessing import MAX_LEVEL, Preprocessing, with_channels
from keras_advdetect.files import PathLike

File = PathLike | bytes | BinaryIO | Image.Image

MAX_PIXELS = 64_000_000
MAX_SIDE = 32_768  # resizing holds a strip as long as the picture, however thin that is
MAX_BYTES = 512 << 20
# For each EXIF orientation: whether to transpose, and then whether to reverse the rows and the columns.
TURNS = ((0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0))
TOO_LARGE = f"the picture has more than {MAX_PIXELS:,} pixels, or a side of more than {MAX_SIDE:,}"


class ScalingAttack(ValueError):
    """The few pixels that the resize reads show another picture than the file does."""


def model_input(file: File, spec: InputSpec) -> np.ndarray:
    """The float32 image that a model with this `spec` gets for a path, a file's bytes or an open file.

    Raises:
        ValueError: With the reason, if the file cannot be judged. For an image-scaling attack it is a `ScalingAttack`.
    """
    return spec.from_pictures(load(file, spec.shape, spec.preprocessing.for_range(spec.bounds)))[0]


def full_size(file: File, spec: InputSpec) -> np.ndarray:
    """The picture before it is resized: float32 `(H, W, C)` in [0, 1], with the model's channels in its order."""
    picture = _opaque(decode(file), spec.preprocessing.for_range(spec.bounds))
    unit = picture / np.float32(np.iinfo(picture.dtype).max)
    unit = np.clip(with_channels(tf.constant(unit), spec.unit_shape[2]), 0, 1)
    return np.array(unit[..., ::-1] if spec.bgr else unit)


def load(file: File | np.ndarray, shape: Sequence[int], preprocessing: Preprocessing) -> np.ndarray:
    """A file, or what `decode` made of it, at a model's `shape`. It is uint8, or uint16 with white at 65,535."""
    height, width, channels = (*shape, 1)[:3]
    if channels not in (1, 3):
        raise ValueError(f"Picture files suit models with 1 or 3 channels. This one takes {tuple(shape)}.")
    picture = _opaque(file if isinstance(file, np.ndarray) else decode(file), preprocessing)
    if picture.shape == (height, width, channels) and preprocessing.keeps_pixels:
        return picture  # a call to TensorFlow costs more than a small classifier does
    prepare = _compiled(preprocessing, (height, width, channels), picture.dtype.name, picture.shape[2])
    prepared, attacked = prepare(tf.constant(picture))
    if attacked:
        raise ScalingAttack("the pixels that the resize reads are unlike the rest, as in an image-scaling attack")
    return prepared.numpy()


def decode(file: File) -> np.ndarray:
    """The upright pixels `(H, W, C)` of a file: grey, RGB or RGBA, as uint8 or uint16. Its size is checked first."""
    try:
        if isinstance(file, Image.Image):
            return _turned(_pixels(file), file)
        with _opened(file) as stream:
            return _decode(stream)
    except Image.DecompressionBombError:
        raise ValueError(TOO_LARGE) from None
    except _Refusal as refusal:
        raise ValueError(str(refusal)) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"the picture cannot be read: {getattr(error, 'strerror', None) or error}") from error


def has_16_bits(file: File | np.ndarray) -> bool:
    """Whether a picture has more than 8 bits in a channel. Only the header of a file is read."""
    if isinstance(file, np.ndarray):
        return file.dtype == np.uint16
    if isinstance(file, Image.Image):
        return file.mode.startswith("I")
    with contextlib.suppress(Exception), _opened(file) as stream:  # `decode` will say what is wrong with it
        png = formats.is_16_bit_png(stream.read(formats.HEADER_BYTES))
        return png or Image.open(stream, formats=formats.READABLE).mode.startswith("I")
    return False


def contents(file: Any) -> bytes:
    """The bytes of an open file from its start, as Pillow reads it, and no more than shows that it is too large."""
    if isinstance(file, io.TextIOBase):
        raise TypeError('A picture file must be open for binary reading, with the mode "rb".')
    with contextlib.suppress(AttributeError, OSError):  # a network stream cannot seek
        file.seek(0)
    return file.read(MAX_BYTES + 1)


class _Refusal(Exception):
    """A reason that needs no further words."""


@contextlib.contextmanager
def _opened(file: Any) -> Iterator[BinaryIO]:
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            yield stream
    else:
        yield io.BytesIO(file if isinstance(file, bytes | bytearray | memoryview) else contents(file))


def _decode(stream: BinaryIO) -> np.ndarray:
    header = stream.read(formats.HEADER_BYTES)
    if stream.seek(0, os.SEEK_END) > MAX_BYTES:
        raise _Refusal(f"the file has more than {MAX_BYTES >> 20} MiB")
    try:
        image = Image.open(stream, formats=formats.READABLE)
    except Image.UnidentifiedImageError:
        raise _Refusal(formats.why_unreadable(header)) from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise _Refusal(TOO_LARGE)
    if formats.is_16_bit_png(header) and not image.mode.startswith("I"):
        # Pillow keeps only the high byte of 16-bit colour, which for 12-bit data leaves 16 levels.
        image.load()
        stream.seek(0)
        channels = 4 if image.has_transparency_data else 3
        return _turned(tf.io.decode_png(stream.read(), channels, tf.uint16).numpy(), image)
    wide_tiff = image.format == "TIFF" and np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8
    pixels = _pixels(image)
    if wide_tiff and pixels.dtype == np.uint8 and pixels[..., :3].max() < 64:
        raise _Refusal("only the top 8 bits of a 16-bit colour TIFF can be read, and this one needs more: use PNG")
    return _turned(pixels, image)


def _turned(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    """As `ImageOps.exif_transpose`, which would also write the EXIF block again, and fail on an odd one."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return upright(pixels, int(orientation)).numpy() if orientation in range(2, 9) else pixels


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise _Refusal("the pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow's own conversions would clip these to 255
        values = np.asarray(image)[..., None]
        if values.min() < 0 or values.max() > MAX_LEVEL:
            raise _Refusal("the pixels do not fit in 16 bits")
        grey = values.astype(np.uint16)
        if "transparency" not in image.info:
            return grey
        return np.dstack([grey, grey, grey, (grey != image.info["transparency"]) * np.uint16(MAX_LEVEL)])
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def upright(picture: Any, orientation: Any) -> Any:
    """A tensor `(H, W, C)` turned as its EXIF orientation, from 1 to 8, asks."""
    row = tf.where((orientation >= 1) & (orientation <= 8), orientation - 1, tf.zeros_like(orientation))
    transposed, *flipped = tf.unstack(tf.gather(np.array(TURNS, bool), row))
    picture = tf.transpose(picture, tf.where(transposed, [1, 0, 2], [0, 1, 2]))
    return tf.raw_ops.ReverseV2(tensor=picture, axis=tf.where(flipped)[:, 0])


def _opaque(picture: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Grey or RGB, with white at the top of its type."""
    white_level = preprocessing.white_level or MAX_LEVEL
    stretched = picture.dtype == np.uint16 and white_level < MAX_LEVEL
    if stretched and (brightest := picture[..., :3].max()) > white_level:
        raise ValueError(f"the picture has values up to {brightest}, above the `white_level` of {white_level}")
    transparent = picture.shape[2] == 4 and bool(picture[..., 3].min() < np.iinfo(picture.dtype).max)
    if not (stretched or transparent):
        return picture[..., :3]
    return _compiled_opaque(preprocessing, picture.dtype.name, transparent)(tf.constant(picture)).numpy()


# Each is one graph, since for a small picture the calls to its steps would cost more than their work.
@functools.lru_cache(64)
def _compiled(preprocessing: Preprocessing, shape: tuple[int, ...], dtype: str, channels: int) -> Callable[..., Any]:
    function = tf.function(lambda picture: preprocessing.prepare(picture, shape), autograph=False)
    return function.get_concrete_function(tf.TensorSpec((None, None, channels), dtype))


@functools.lru_cache(64)
def _compiled_opaque(preprocessing: Preprocessing, dtype: str, transparent: bool) -> Callable[..., Any]:
    function = tf.function(lambda picture: preprocessing.opaque(picture, transparent), autograph=False)
    return function.get_concrete_function(tf.TensorSpec((None, None, None), dtype))
