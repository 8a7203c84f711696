"""The functions that an export offers."""

import math
from collections.abc import Callable

import tensorflow as tf

from keras_advdetect.backend import frozen
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data import pictures
from keras_advdetect.data.records import PICTURE_KEYS, VALUES_KEY
from keras_advdetect.guard import OUTPUTS, GuardedModel
from keras_advdetect.serving.decoding import decode

Signature = tuple[Callable[[Tensor], dict[str, Tensor]], tf.TensorSpec]

MAX_VALUES = 1 << 26  # in the decoded images of one request, since a few bytes can stand for a whole image


def signatures(guard: GuardedModel, details: bool) -> dict[str, Signature]:
    """Each signature's function and input. All call one frozen graph, so the weights are stored once."""
    spec, size = guard.card.pixels, math.prod(guard.card.pixels.shape)
    names = [*OUTPUTS, *["score", "probabilities", "detector_scores"] * details]
    ends = {name: guard.all_outputs[name] for name in names}
    judge = tf.function(
        frozen.freeze(guard.input, ends, gradients=False), [tf.TensorSpec((None, *spec.shape))], autograph=False
    )

    def detailed(images: Tensor) -> dict[str, Tensor]:
        # A kernel that meets the wrong rank aborts the whole process.
        images = tf.cast(tf.ensure_shape(images, (None, *spec.shape)), tf.float32)
        count = tf.shape(images)[0]  # and some kernels fail on no rows at all
        filled = tf.pad(images, [(0, tf.cast(count == 0, tf.int32))] + [(0, 0)] * len(spec.shape))
        return {name: values[:count] for name, values in judge(tf.ensure_shape(filled, images.shape)).items()}

    def plain(images: Tensor) -> dict[str, Tensor]:
        return {name: values for name, values in detailed(images).items() if name in OUTPUTS}

    def from_file(file: Tensor) -> Tensor:
        return spec.from_pictures(pictures.resize(decode(file), spec.shape))[0]

    def from_example(example: Tensor) -> Tensor:
        features = {key: tf.io.FixedLenFeature((), tf.string, "") for key in PICTURE_KEYS}
        found = tf.io.parse_single_example(example, {**features, VALUES_KEY: tf.io.RaggedFeature(tf.float32)})
        file = tf.strings.join([found[key] for key in PICTURE_KEYS])
        if not spec.takes_pictures:
            return tf.reshape(found[VALUES_KEY], spec.shape)
        return tf.cond(file != "", lambda: from_file(file), lambda: tf.reshape(found[VALUES_KEY], spec.shape))

    def each(read: Callable[[Tensor], Tensor], name: str) -> Signature:
        def function(rows: Tensor) -> dict[str, Tensor]:
            rows, most = tf.ensure_shape(rows, [None]), max(MAX_VALUES // size, 1)
            with tf.control_dependencies([tf.Assert(tf.size(rows) <= most, [f"Send up to {most} {name} at once."])]):
                return plain(
                    tf.map_fn(read, rows, parallel_iterations=2, fn_output_signature=tf.TensorSpec(spec.shape))
                )

        return function, tf.TensorSpec([None], tf.string, name)

    images = tf.TensorSpec((None, *spec.shape), "float32" if "float" in spec.dtype else spec.dtype, "images")
    return {
        "serving_default": (plain, images),
        "examples": each(from_example, "examples"),
        **({"pictures": each(from_file, "pictures")} if spec.takes_pictures else {}),
        **({"details": (detailed, images)} if details else {}),
    }
