"""Reads the structure of a binary file inside a graph: numbers, chains of chunks, and the EXIF orientation."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advdetect.backend.types import Tensor

MAX_CHUNKS = 16_384  # a PNG of 128 MiB in the usual 8 KiB chunks, or a GIF frame of 4 MB
ORIENTATION_TAG, SHORT = 0x0112, 3
TIFF_TYPE_BYTES = (0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8)  # by the number of the type


def require(*conditions: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A block that runs only if all values of all conditions are true. Otherwise the graph fails."""
    holds = tf.reduce_all([each if each.shape.rank == 0 else tf.reduce_all(each) for each in conditions])
    return tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=["The file has a form that is refused."])])


def matches(text: Tensor, pattern: str) -> Tensor:
    """Whether the whole of `text` matches. In the pattern, `\\C` stands for any byte."""
    return tf.strings.regex_full_match(text, pattern)


def select(values: Tensor, wanted: Tensor) -> Tensor:
    """As `tf.boolean_mask`, in a fifth of the operations. Their number sets the time that an export takes."""
    return tf.gather_nd(values, tf.where(wanted))


class File:
    """The bytes of a scalar string. A position is int64, or a vector of them, and past the end it gives zeros."""

    def __init__(self, contents: Tensor) -> None:
        self.contents, self.size = contents, tf.cast(tf.strings.length(contents), tf.int64)

    def starts(self, magic: bytes) -> Tensor:
        return tf.strings.substr(self.contents, 0, len(magic)) == magic

    def text(self, at: Any, length: Any) -> Tensor:
        at, length = tf.minimum(self.size, at), tf.convert_to_tensor(length, tf.int64)
        return tf.strings.substr(self.contents, at, length if length.shape.rank == at.shape.rank else length + 0 * at)

    def number(self, at: Any, length: int, little: Any = False) -> Tensor:
        """An unsigned integer of `length` bytes, whose least significant comes first if it is `little`."""
        digits = tf.cast(tf.io.decode_raw(self.text(at, length), tf.uint8, fixed_length=length), tf.int64)
        places = 256 ** np.arange(length, dtype=np.int64)
        choose = tf.where if tf.is_tensor(little) else np.where
        return tf.reduce_sum(digits * choose(little, places, places[::-1]), -1)

    def walk(
        self,
        start: Any,
        following: Callable[[Tensor], Tensor],
        last: Callable[[Tensor], Tensor],
        limit: int = MAX_CHUNKS,
    ) -> Tensor:
        """The positions of a chain of chunks, up to and including the `last`. It must end within the file."""

        def step(at: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
            at = tf.ensure_shape(following(at), ())
            return at, tf.concat([seen, [at]], 0)

        start = tf.cast(start, tf.int64)
        end, seen = tf.while_loop(
            lambda at, _: (at < self.size) & ~last(at),
            step,
            (start, start[None]),
            shape_invariants=(tf.TensorShape(()), tf.TensorShape([None])),
            maximum_iterations=limit,
        )
        with require(end < self.size, last(end)):
            return tf.identity(seen)


def exif_orientation(block: Tensor) -> Tensor:
    """The main picture's orientation in an EXIF block, or 0 if it has none. A malformed block fails the graph."""
    exif = File(block)
    little = exif.starts(b"II*\0")

    def number(at: Any, length: int) -> Tensor:
        return exif.number(at, length, little)

    directory = number(4, 4)
    entries = directory + 2 + 12 * tf.range(number(directory, 2))
    wanted = number(entries, 2) == ORIENTATION_TAG
    found = select(entries, wanted)
    # Pillow stops at the first entry whose data lies outside the block, and would not see an orientation after it.
    earlier = select(entries, tf.cumsum(tf.cast(wanted, tf.int32), reverse=True) > 0)
    sizes = tf.gather(tf.constant(TIFF_TYPE_BYTES, tf.int64), number(earlier + 2, 2)) * number(earlier + 4, 4)
    with require(
        little | exif.starts(b"MM\0*"),
        tf.size(found) <= 1,
        found + 12 <= exif.size,
        (number(found + 2, 2) == SHORT) & (number(found + 4, 4) == 1),
        (sizes <= 4) | (number(earlier + 8, 4) + sizes <= exif.size),
    ):
        return tf.reduce_sum(number(found + 8, 2))
