"""Picture files inside a graph, with the same limit and orientation as `data.pictures`."""

import tensorflow as tf

from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.pictures import MAX_PIXELS

HEADER_BYTES = 4096
MAX_GIF_BYTES = 512 << 10  # TensorFlow unpacks all frames of a GIF, and its header tells neither their number nor size


def decode(file: Tensor) -> Tensor:
    """An upright 8-bit RGB picture from a PNG, JPEG, BMP, WebP or GIF file. Its size is checked first."""
    header = tf.cast(tf.io.decode_raw(file, tf.uint8, fixed_length=HEADER_BYTES), tf.int64)
    jpeg = _starts(file, b"\xff\xd8\xff")
    sides = tf.cond(jpeg, lambda: tf.image.extract_jpeg_shape(file, tf.int64)[:2], lambda: _sides(file, header))
    small_gif = ~_starts(file, b"GIF8") | (tf.strings.length(file) <= MAX_GIF_BYTES)
    area = tf.reduce_prod(tf.cast(sides, tf.float64))
    checks = [
        tf.Assert(area > 0, ["The file is not a PNG, JPEG, BMP, WebP or GIF picture."]),
        tf.Assert(area <= MAX_PIXELS, [f"The picture has more than {MAX_PIXELS:,} pixels."]),
        tf.Assert(small_gif, [f"A GIF may have up to {MAX_GIF_BYTES:,} bytes."]),
    ]
    with tf.control_dependencies(checks):
        picture = tf.cond(
            jpeg,
            lambda: tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE"),  # as Pillow does
            lambda: tf.cond(
                _starts(file, b"RIFF"),  # the WebP decoder cannot drop transparency
                lambda: tf.io.decode_image(file, expand_animations=False)[..., :3],
                lambda: tf.io.decode_image(file, 3, expand_animations=False),
            ),
        )
    return _upright(tf.ensure_shape(picture, (None, None, 3)), header)


def _starts(file: Tensor, magic: bytes) -> Tensor:
    return tf.strings.substr(file, 0, len(magic)) == magic


def _sides(file: Tensor, header: Tensor) -> Tensor:
    """The width and height that a header declares, or zeros for an unknown format."""

    def number(*positions: int) -> Tensor:  # least significant byte first
        return tf.reduce_sum(tf.gather(header, positions) * [256**place for place in range(len(positions))])

    bmp_height, packed = number(22, 23, 24, 25), number(21, 22, 23, 24)
    webp = _starts(file, b"RIFF")
    formats = [
        (_starts(file, b"\x89PNG"), number(19, 18, 17, 16), number(23, 22, 21, 20)),
        (_starts(file, b"GIF8"), number(6, 7), number(8, 9)),
        (_starts(file, b"BM"), number(18, 19, 20, 21), tf.minimum(bmp_height, 2**32 - bmp_height)),
        (webp & (header[15] == ord(" ")), number(26, 27) % 2**14, number(28, 29) % 2**14),
        (webp & (header[15] == ord("L")), packed % 2**14 + 1, packed // 2**14 % 2**14 + 1),
        (webp & (header[15] == ord("X")), number(24, 25, 26) + 1, number(27, 28, 29) + 1),
    ]
    return tf.add_n([tf.cast(found, tf.int64) * tf.stack(sides) for found, *sides in formats])


def _upright(picture: Tensor, header: Tensor) -> Tensor:
    """Apply the EXIF orientation entry, in either byte order, if the header has one."""
    windows = tf.signal.frame(header, 10, 1)
    entries = [[1, 18, 0, 3, 0, 0, 0, 1], [18, 1, 3, 0, 1, 0, 0, 0]]
    found = tf.reduce_any(tf.reduce_all(windows[:, None, :8] == entries, 2), 1)
    first = tf.argmax(tf.cast(found, tf.int32))
    orientation = tf.where(found[first], windows[first, 8] + windows[first, 9], 1)
    turned = picture
    for values, turn in (
        ([5, 6, 7, 8], lambda x: tf.transpose(x, (1, 0, 2))),
        ([2, 3, 6, 7], lambda x: x[:, ::-1]),
        ([3, 4, 7, 8], lambda x: x[::-1]),
    ):
        turned = tf.cond(tf.reduce_any(orientation == values), lambda t=turn, x=turned: t(x), lambda x=turned: x)
    return turned
