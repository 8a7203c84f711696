"""Picture files inside a graph. Each gives the pixels of `data.pictures.decode`, or fails an assertion.

TensorFlow's decoders ignore orientation, and misread or crash on some forms. So the structure of a file is checked
first, and only the common forms are let through, on which the two libraries are known to agree.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_advdetect.backend.types import Tensor
from keras_advdetect.data import pictures
from keras_advdetect.data.preprocessing import MAX_LEVEL, Preprocessing
from keras_advdetect.serving.containers import File, exif_orientation, matches, require, select

Finish = Callable[[Tensor], Tensor]

XMP_ROTATION = r'\C*tiff:Orientation(="|>)[2-8]\C*'
# The frame headers of baseline and progressive JPEG, the Huffman, quantisation and restart tables, and comments.
JPEG_MARKERS = (0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))
JPEG_APP1, JPEG_SCAN = 0xE1, 0xDA
PNG_PALETTE, PNG_ALPHA = 3, 0x04  # a colour type, and a bit of one
WEBP_ANIMATED, WEBP_EXIF, WEBP_ALPHA = 0x02, 0x08, 0x10
GREY_PALETTE = b"".join(bytes([level, level, level, 0]) for level in range(256))


class Checked(NamedTuple):
    """What the check of a file's structure found.

    Attributes:
        contents: The bytes that are safe to decode.
        sides: The width and the height.
        exif: Its EXIF blocks, as a vector.
        xmp: A vector of the parts of the file that may hold XMP.
        transparent: Whether it is a PNG with an alpha channel.
    """

    contents: Tensor
    sides: Tensor
    exif: Tensor
    xmp: Tensor
    transparent: Tensor


def decode(contents: Tensor, preprocessing: Preprocessing, finish: Finish) -> Tensor:
    """`finish` of a file's upright, opaque RGB picture, which is uint16 for a 16-bit PNG and uint8 for any other."""
    file = File(contents)
    checks = {b"\xff\xd8\xff": _jpeg, b"\x89PNG": _png, b"RIFF": _webp, b"GIF8": _gif, b"BM": _bmp}
    jpeg, png, webp, *_ = kinds = [file.starts(magic) for magic in checks]
    with require(tf.reduce_any(kinds)):
        index = tf.argmax(tf.cast(kinds, tf.int32), output_type=tf.int32)
    found = tf.switch_case(index, [functools.partial(check, file) for check in checks.values()])
    orientation = tf.cond(tf.size(found.exif) > 0, lambda: exif_orientation(found.exif[0]), lambda: np.int64(0))
    with require(
        (found.sides > 0) & (found.sides <= pictures.MAX_SIDE),
        tf.reduce_prod(found.sides) <= pictures.MAX_PIXELS,
        tf.size(found.exif) <= 1,
        (orientation > 0) | ~matches(found.xmp, XMP_ROTATION),
    ):
        contents = tf.identity(found.contents)

    def decoded(dtype: tf.DType, transparent: Tensor) -> Tensor:
        # Asked for an alpha channel that a PNG lacks, TensorFlow makes pictures of under 8 bits transparent.
        with_channels = functools.partial(tf.io.decode_image, contents, dtype=dtype, expand_animations=False)
        return tf.cond(transparent, lambda: with_channels(4), lambda: with_channels(3))

    def finished(picture: Tensor, stretched: bool = False) -> Tensor:
        rgb = tf.cond(
            tf.reduce_min(picture[..., 3:]) < picture.dtype.max,  # the least of no values is the type's greatest
            lambda: preprocessing.opaque(picture, True),
            lambda: preprocessing.opaque(picture, False) if stretched else picture[..., :3],
        )
        return finish(tf.ensure_shape(pictures.upright(rgb, orientation), (None, None, 3)))

    def eight_bits() -> Tensor:
        decoders = [
            lambda: decoded(tf.uint8, found.transparent),
            lambda: tf.io.decode_jpeg(contents, 3, dct_method="INTEGER_ACCURATE"),  # Pillow's method
            lambda: tf.io.decode_image(contents, expand_animations=False),  # WebP's channels cannot be chosen
        ]
        return finished(tf.switch_case(tf.cast(jpeg, tf.int32) + 2 * tf.cast(webp, tf.int32), decoders))

    def sixteen_bits() -> Tensor:
        picture, white_level = decoded(tf.uint16, found.transparent), preprocessing.white_level or MAX_LEVEL
        with require(tf.reduce_max(picture[..., :3]) <= white_level):
            return finished(tf.identity(picture), stretched=white_level < MAX_LEVEL)

    return tf.cond(png & (file.number(24, 1) == 16), sixteen_bits, eight_bits)


def _checked(
    contents: Tensor, conditions: list[Tensor], sides: Any, exif: Any = (), xmp: Any = (), transparent: Any = False
) -> Checked:
    exif, xmp = (tf.convert_to_tensor(each, tf.string) for each in (exif, xmp))
    with require(*conditions):
        return Checked(tf.identity(contents), tf.convert_to_tensor(sides), exif, xmp, tf.convert_to_tensor(transparent))


def _jpeg(file: File) -> Checked:
    """Grey or colour, but not CMYK, which the two libraries convert differently."""
    starts = file.walk(2, lambda at: at + 2 + file.number(at + 2, 2), lambda at: file.number(at + 1, 1) == JPEG_SCAN)
    segments, markers = starts[:-1], file.number(starts[:-1] + 1, 1)
    known = tf.reduce_any(markers[:, None] == tf.constant(JPEG_MARKERS, tf.int64), 1)
    is_exif = (markers == JPEG_APP1) & (file.text(segments + 4, 6) == b"Exif\0\0")
    exif = select(file.text(segments + 10, file.number(segments + 2, 2) - 8), is_exif)
    height, width, channels = tf.unstack(tf.image.extract_jpeg_shape(file.contents, tf.int64))
    conditions = [file.number(starts, 1) == 0xFF, known, channels <= 3]
    return _checked(file.contents, conditions, [width, height], exif, file.text(0, starts[-1])[None])


def _png(file: File) -> Checked:
    """Not animated, and transparent only through an alpha channel or a palette."""
    starts = file.walk(8, lambda at: at + 12 + file.number(at, 4), lambda at: file.text(at + 4, 4) == b"IEND")
    kinds, lengths = file.text(starts + 4, 4), file.number(starts, 4)

    def bodies(pattern: str) -> Tensor:
        return file.text(*tf.unstack(select(tf.stack([starts + 8, lengths], 1), matches(kinds, pattern)), axis=1))

    order = tf.strings.reduce_join(select(kinds, matches(kinds, "IHDR|PLTE|tRNS|IDAT|acTL|fcTL|fdAT")))
    colours, opacities = (tf.reduce_sum(select(lengths, kinds == kind)) for kind in (b"PLTE", b"tRNS"))
    texts = bodies("tEXt|zTXt|iTXt")
    # Pillow also finds an orientation in these texts, and in XMP that is compressed and so cannot be searched.
    hidden = matches(texts, r"(exif|xmp|Raw profile type exif|XML:com\.adobe\.xmp)\x00\C*")
    plain_xmp = matches(texts, r"XML:com\.adobe\.xmp\x00\x00\x00\C*")
    colour_type = file.number(25, 1)
    conditions = [
        kinds[0] == b"IHDR",
        matches(order, "IHDR(PLTE(tRNS)?)?(IDAT)+"),
        (opacities == 0) | ((colour_type == PNG_PALETTE) & (3 * opacities <= colours)),
        plain_xmp | ~hidden,
    ]
    transparent = (opacities > 0) | (colour_type & PNG_ALPHA != 0)
    return _checked(file.contents, conditions, file.number([16, 20], 4), bodies("eXIf"), texts, transparent)


def _webp(file: File) -> Checked:
    """Not animated: on TensorFlow 2.20 and 2.21, such a file corrupts the heap."""
    number = functools.partial(file.number, little=True)

    def following(at: Tensor) -> Tensor:
        return at + 8 + (number(at + 4, 4) + 1) // 2 * 2

    starts = file.walk(12, following, lambda at: following(at) >= 8 + number(4, 4))
    kinds = file.text(starts, 4)
    bodies = {kind: select(starts, kinds == kind) for kind in (b"EXIF", b"XMP ")}
    exif, xmp = (file.text(at + 8, number(at + 4, 4)) for at in bodies.values())
    extended, lossless = kinds[0] == b"VP8X", kinds[0] == b"VP8L"
    flags = tf.where(extended, number(20, 1), tf.constant(0, tf.int64))
    packed = tf.where(lossless, number(21, 4) // [1, 2**14] % 2**14 + 1, number([26, 28], 2) % 2**14)
    conditions = [
        file.text(8, 4) == b"WEBP",
        matches(tf.strings.reduce_join(kinds), "VP8[ L]|VP8X(ICCP)?((ALPH)?VP8 |VP8L)(EXIF|XMP )*"),
        flags & WEBP_ANIMATED == 0,
        (flags & WEBP_ALPHA != 0) | (kinds != b"ALPH"),
        (flags & WEBP_EXIF != 0) == (tf.size(exif) > 0),
    ]
    sides = tf.where(extended, number([24, 27], 3) + 1, packed)
    return _checked(file.contents, conditions, sides, tf.strings.regex_replace(exif, r"^Exif\x00\x00", ""), xmp)


def _gif(file: File) -> Checked:
    """The first frame, if it is opaque and fills the canvas. The rest are cut off, as TensorFlow would unpack all."""
    number = functools.partial(file.number, little=True)

    def palette_bytes(flags: Tensor) -> Tensor:
        return flags // 0x80 * 3 * 2 ** (flags % 8 + 1)

    def after_blocks(start: Tensor) -> Tensor:
        return file.walk(start, lambda at: at + 1 + number(at, 1), lambda at: number(at, 1) == 0)[-1] + 1

    first = 13 + palette_bytes(number(10, 1))
    starts = file.walk(first, lambda at: after_blocks(at + 2), lambda at: file.text(at, 1) != b"!", limit=8)
    extensions, frame = starts[:-1], starts[-1]
    transparent = (number(extensions + 1, 1) == 0xF9) & (number(extensions + 3, 1) % 2 == 1)
    conditions = [
        matches(file.text(0, 6), "GIF8[79]a"),
        file.text(frame, 9) == b",\0\0\0\0" + file.text(6, 4),
        number(extensions + 2, 1) > 0,
        ~transparent,
    ]
    end = after_blocks(frame + 11 + palette_bytes(number(frame + 9, 1)))
    return _checked(file.text(0, end) + b";", conditions, number([6, 8], 2))


def _bmp(file: File) -> Checked:
    """Uncompressed, in true colour or plain grey. TensorFlow would give any other palette's indices as pixels."""
    number = functools.partial(file.number, little=True)
    offset, header, width, height, compression, colours = tf.unstack(number([10, 14, 18, 22, 30, 46], 4), 6)
    bits = number(28, 2)
    grey = (bits == 8) & (file.text(14 + header, 1024) == GREY_PALETTE) & ((colours == 0) | (colours == 256))
    conditions = [
        tf.reduce_any(header == [40, 108, 124]),
        compression == 0,
        (bits == 24) | (bits == 32) | grey,
        offset >= 14 + header + 1024 * tf.cast(grey, tf.int64),
    ]
    # A negative height means that the top row comes first.
    return _checked(file.contents, conditions, [width, tf.minimum(height, 2**32 - height)])
