"""Picture files inside a graph. Each gives the pixels of `data.pictures.decode`, or fails an assertion.

TensorFlow's decoders ignore orientation, and misread or crash on some forms. So the structure of a file is checked
first, and only the common forms are let through, on which the two libraries are known to agree.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_advdetect.backend.types import Tensor
from keras_advdetect.data import pictures
from keras_advdetect.data.preprocessing import MAX_LEVEL, Preprocessing
from keras_advdetect.serving.containers import File, exif_orientation, matches, require

Finish = Callable[[Tensor], Tensor]

XMP_ROTATION = r'\C*tiff:Orientation(="|>)[2-8]\C*'
# The frame headers of baseline and progressive JPEG, the Huffman, quantisation and restart tables, and comments.
JPEG_MARKERS = (0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))
JPEG_APP1, JPEG_SCAN = 0xE1, 0xDA
PNG_PALETTE, PNG_ALPHA = 3, 0x04  # a colour type, and a bit of one
WEBP_ANIMATED, WEBP_EXIF = 0x02, 0x08
GREY_PALETTE = b"".join(bytes([level, level, level, 0]) for level in range(256))


def decode(contents: Tensor, preprocessing: Preprocessing, finish: Finish) -> Tensor:
    """`finish` of a file's upright, opaque RGB picture, which is uint16 for a 16-bit PNG and uint8 for any other."""
    file = File(contents)
    deep = file.starts(b"\x89PNG") & (file.number(24, 1) == 16)
    readers = [
        (file.starts(b"\xff\xd8\xff"), _jpeg),
        (file.starts(b"\x89PNG"), _png),
        (file.starts(b"RIFF"), _webp),
        (file.starts(b"GIF8"), _gif),
        (file.starts(b"BM"), _bmp),
    ]

    def opaque(picture: Tensor, orientation: Tensor) -> Tensor:
        white = picture.dtype.max
        rgb = tf.cond(
            tf.reduce_min(picture[..., 3:]) < white,  # the least of no values is the type's greatest
            lambda: preprocessing.on_background(tf.ensure_shape(picture, (None, None, 4))),
            lambda: picture[..., :3],
        )
        return finish(tf.ensure_shape(pictures.upright(rgb, orientation), (None, None, 3)))

    def eight_bits() -> Tensor:
        found = tf.stack([test for test, _ in readers])
        with require(tf.reduce_any(found)):
            index = tf.argmax(tf.cast(found, tf.int32), output_type=tf.int32)
        return opaque(*tf.switch_case(index, [functools.partial(read, file) for _, read in readers]))

    def sixteen_bits() -> Tensor:
        picture, orientation = _png(file, tf.uint16)
        white_level = preprocessing.white_level or MAX_LEVEL
        if white_level < MAX_LEVEL:
            with require(tf.reduce_max(picture[..., :3]) <= white_level):
                picture = pictures.to_full_scale(picture, white_level)
        return opaque(picture, orientation)

    return tf.cond(deep, sixteen_bits, eight_bits)


def _fits(width: Tensor, height: Tensor) -> Tensor:
    sides = tf.stack([width, height])
    return tf.reduce_all((sides > 0) & (sides <= pictures.MAX_SIDE)) & (width * height <= pictures.MAX_PIXELS)


def _jpeg(file: File) -> tuple[Tensor, Tensor]:
    """Grey or colour, but not CMYK, which the two libraries convert differently."""
    starts = file.walk(2, lambda at: at + 2 + file.number(at + 2, 2), lambda at: file.number(at + 1, 1) == JPEG_SCAN)
    segments, markers = starts[:-1], file.number(starts[:-1] + 1, 1)
    known = tf.reduce_any(markers[:, None] == tf.constant(JPEG_MARKERS, tf.int64), 1)
    is_exif = (markers == JPEG_APP1) & (file.text(segments + 4, 6) == b"Exif\0\0")
    exif = tf.boolean_mask(file.text(segments + 10, file.number(segments + 2, 2) - 8), is_exif)
    height, width, channels = tf.unstack(tf.image.extract_jpeg_shape(file.contents, tf.int64))
    with require(file.number(starts, 1) == 0xFF, known, _fits(width, height), channels <= 3):
        picture = tf.io.decode_jpeg(file.contents, 3, dct_method="INTEGER_ACCURATE")  # Pillow's method
    return picture, _orientation(exif, file.text(0, starts[-1]))


def _png(file: File, dtype: tf.DType = tf.uint8) -> tuple[Tensor, Tensor]:
    """Not animated, and transparent only through an alpha channel or a palette."""
    starts = file.walk(8, lambda at: at + 12 + file.number(at, 4), lambda at: file.text(at + 4, 4) == b"IEND")
    kinds, lengths = file.text(starts + 4, 4), file.number(starts, 4)

    def bodies(pattern: str) -> Tensor:
        wanted = matches(kinds, pattern)
        return file.text(tf.boolean_mask(starts, wanted) + 8, tf.boolean_mask(lengths, wanted))

    order = tf.strings.reduce_join(tf.boolean_mask(kinds, matches(kinds, "IHDR|PLTE|tRNS|IDAT|acTL|fcTL|fdAT")))
    colours, opacities = (tf.reduce_sum(tf.strings.length(bodies(kind))) for kind in ("PLTE", "tRNS"))
    texts = bodies("tEXt|zTXt|iTXt")
    # Pillow also finds an orientation in these, some of which are compressed.
    hidden = r"(exif|xmp|Raw profile type exif)\x00\C*|XML:com\.adobe\.xmp\x00[^\x00]\C*"
    with require(
        kinds[0] == b"IHDR",
        matches(order, "IHDR(PLTE(tRNS)?)?(IDAT)+"),
        (opacities == 0) | ((file.number(25, 1) == PNG_PALETTE) & (3 * opacities <= colours)),
        ~matches(texts, hidden),
        ~matches(bodies("zTXt"), r"XML:com\.adobe\.xmp\x00\C*"),
        _fits(file.number(16, 4), file.number(20, 4)),
    ):
        # Asked for an alpha channel that the file lacks, TensorFlow makes pictures of under 8 bits transparent.
        transparent = (opacities > 0) | (file.number(25, 1) & PNG_ALPHA != 0)
        picture = tf.cond(transparent, *(functools.partial(tf.io.decode_png, file.contents, n, dtype) for n in (4, 3)))
    return picture, _orientation(bodies("eXIf"), texts)


def _webp(file: File) -> tuple[Tensor, Tensor]:
    """Not animated: on TensorFlow 2.20 and 2.21, such a file corrupts the heap."""
    number = functools.partial(file.number, little=True)

    def following(at: Tensor) -> Tensor:
        return at + 8 + (number(at + 4, 4) + 1) // 2 * 2

    starts = file.walk(12, following, lambda at: following(at) >= 8 + number(4, 4))
    kinds = file.text(starts, 4)
    bodies = {kind: tf.boolean_mask(starts, kinds == kind) for kind in (b"EXIF", b"XMP ")}
    exif, xmp = (file.text(at + 8, number(at + 4, 4)) for at in bodies.values())
    extended, lossless = kinds[0] == b"VP8X", kinds[0] == b"VP8L"
    flags = tf.where(extended, number(20, 1), tf.constant(0, tf.int64))
    width, height = tf.unstack(
        tf.where(
            extended,
            [number(24, 3) + 1, number(27, 3) + 1],
            tf.where(
                lossless,
                [number(21, 4) % 2**14 + 1, number(21, 4) // 2**14 % 2**14 + 1],
                [number(26, 2) % 2**14, number(28, 2) % 2**14],
            ),
        )
    )
    with require(
        file.text(8, 4) == b"WEBP",
        matches(tf.strings.reduce_join(kinds), "VP8[ L]|VP8X(ICCP)?((ALPH)?VP8 |VP8L)(EXIF|XMP )*"),
        flags & WEBP_ANIMATED == 0,
        (flags & WEBP_EXIF != 0) == (tf.size(exif) > 0),
        _fits(width, height),
    ):
        picture = tf.io.decode_image(file.contents, expand_animations=False)
    return picture, _orientation(tf.strings.regex_replace(exif, r"^Exif\x00\x00", ""), xmp)


def _gif(file: File) -> tuple[Tensor, Tensor]:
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
    with require(
        file.text(frame, 5) == b",\0\0\0\0",
        file.text(frame + 5, 4) == file.text(6, 4),
        number(extensions + 2, 1) > 0,
        ~transparent,
        _fits(number(6, 2), number(8, 2)),
    ):
        end = after_blocks(frame + 11 + palette_bytes(number(frame + 9, 1)))
        return tf.io.decode_gif(file.text(0, end) + b";")[0], tf.constant(1, tf.int64)


def _bmp(file: File) -> tuple[Tensor, Tensor]:
    """Uncompressed, in true colour or plain grey. TensorFlow would give any other palette's indices as pixels."""
    number = functools.partial(file.number, little=True)
    header, bits, height = number(14, 4), number(28, 2), number(22, 4)
    grey = (bits == 8) & (file.text(14 + header, 1024) == GREY_PALETTE) & (number(46, 4) % 256 == 0)
    with require(
        tf.reduce_any(header == [40, 108, 124]),
        number(30, 4) == 0,
        (bits == 24) | (bits == 32) | grey,
        number(10, 4) >= 14 + header + 1024 * tf.cast(grey, tf.int64),
        _fits(number(18, 4), tf.minimum(height, 2**32 - height)),  # a negative height means top row first
    ):
        return tf.io.decode_bmp(file.contents, 3), tf.constant(1, tf.int64)


def _orientation(exif: Tensor, xmp: Tensor) -> Tensor:
    """From a file's EXIF blocks, of which there may be one. An orientation in XMP alone is refused."""
    orientation = tf.cond(tf.size(exif) > 0, lambda: exif_orientation(exif[0]), lambda: tf.constant(0, tf.int64))
    with require(tf.size(exif) <= 1, (orientation > 0) | ~matches(xmp, XMP_ROTATION)):
        return tf.identity(orientation)
