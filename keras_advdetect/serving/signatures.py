"""The functions that an export offers."""

import dataclasses
import json
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_advdetect.backend import frozen
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.records import PICTURE_KEYS, PREPROCESSED_KEY, VALUES_KEY
from keras_advdetect.guard import OUTPUTS, GuardedModel
from keras_advdetect.guard.decision import CERTAIN
from keras_advdetect.serving.containers import File, require
from keras_advdetect.serving.decoding import decode

Signature = tuple[Callable[[Tensor], dict[str, Tensor]], tf.TensorSpec]

DETAILS = ("score", "probabilities", "detector_scores", "likely_class")
# The answer for a file that cannot be judged. Any other output is zero.
REFUSED = {
    "class_id": -1,
    "is_adversarial": True,
    "reconstruction_error": CERTAIN,
    "score": CERTAIN,
    "likely_class": -1,
}
MAX_ROWS = 64  # in one of TF Serving's batches, which must never be refused for its size
MAX_VALUES = 1 << 26  # in the decoded images of one request, since a few bytes can stand for a whole image


def signatures(guard: GuardedModel, details: bool) -> dict[str, Signature]:
    """Each signature's function and input. All call one frozen graph, so the weights are stored once."""
    spec, outputs = guard.card.pixels, guard.all_outputs
    ends = {name: outputs[name] for name in ((*OUTPUTS, *DETAILS) if details else OUTPUTS)}
    judge = tf.function(
        frozen.freeze(guard.input, ends, gradients=False), [tf.TensorSpec((None, *spec.shape))], autograph=False
    )

    def detailed(images: Tensor) -> dict[str, Tensor]:
        # A kernel that meets the wrong rank aborts the whole process, and some fail on an empty batch.
        images = tf.cast(tf.ensure_shape(images, (None, *spec.shape)), tf.float32)
        count = tf.shape(images)[0]
        filled = tf.pad(images, [(0, tf.cast(count == 0, tf.int32))] + [(0, 0)] * len(spec.shape))
        return {name: values[:count] for name, values in judge(tf.ensure_shape(filled, images.shape)).items()}

    def plain(images: Tensor) -> dict[str, Tensor]:
        return {name: values for name, values in detailed(images).items() if name in OUTPUTS}

    def of_rows(read: Callable[[Tensor], Tensor], name: str) -> Signature:
        def function(rows: Tensor) -> dict[str, Tensor]:
            rows, most = tf.ensure_shape(rows, [None]), max(MAX_VALUES // math.prod(spec.shape), MAX_ROWS)
            with tf.control_dependencies([tf.Assert(tf.size(rows) <= most, [f"Send up to {most} {name} at once."])]):
                numbers, images = read_each(read, tf.identity(rows), spec.shape)
            return {
                key: tf.tensor_scatter_nd_update(
                    tf.fill(tf.shape(rows), tf.constant(REFUSED[key], values.dtype)), numbers[:, None], values
                )
                for key, values in plain(images).items()
            }

        return function, tf.TensorSpec([None], tf.string, name)

    def input_spec(rows: Tensor) -> dict[str, Tensor]:
        # A client cannot read the card through TF Serving. With one answer for each row, the server may batch this.
        return {"input_spec": tf.fill(tf.shape(tf.ensure_shape(rows, [None])), json.dumps(dataclasses.asdict(spec)))}

    images = tf.TensorSpec((None, *spec.shape), "float32" if "float" in spec.dtype else spec.dtype, "images")
    from_file, from_example = readers(spec)
    offered = {"serving_default": (plain, images), "examples": of_rows(from_example, "examples")}
    if spec.takes_pictures:
        offered["pictures"] = of_rows(from_file, "pictures")
    if details:
        offered["details"] = detailed, images
    return {**offered, "input_spec": (input_spec, tf.TensorSpec([None], tf.string, "rows"))}


def readers(spec: InputSpec) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """The graph's versions of `pictures.model_input` and `records.model_input`. They fail where those raise."""
    preprocessing = spec.preprocessing.for_range(spec.bounds)

    def finish(picture: Tensor) -> Tensor:
        prepared, attacked = preprocessing.prepare(picture, spec.shape)
        with require(~attacked):
            return spec.from_pictures(prepared)[0]

    @tf.function(input_signature=[tf.TensorSpec((), tf.string)], autograph=False)
    def from_file(file: Tensor) -> Tensor:
        return decode(file, preprocessing, finish)

    def from_example(example: Tensor) -> Tensor:
        features = {key: tf.io.FixedLenFeature((), tf.string, "") for key in (*PICTURE_KEYS, PREPROCESSED_KEY)}
        found = tf.io.parse_single_example(example, {**features, VALUES_KEY: tf.io.RaggedFeature(tf.float32)})

        def values() -> Tensor:
            return tf.reshape(found[VALUES_KEY], spec.shape)

        if not spec.takes_pictures:
            return values()
        files = tf.stack([found[key] for key in PICTURE_KEYS])
        count, file = tf.math.count_nonzero(files), tf.strings.reduce_join(files)

        def picture() -> Tensor:
            with require(count == 1):
                return tf.cond(found[PREPROCESSED_KEY] == "", lambda: from_file(file), lambda: _as_stored(file, spec))

        return tf.cond(count > 0, picture, values)

    return from_file, from_example


def _as_stored(contents: Tensor, spec: InputSpec) -> Tensor:
    """The model's input for a PNG file that has been preprocessed already, as the pipeline's examples have."""
    file, (height, width, channels) = File(contents), spec.unit_shape

    def decoded(dtype: tf.DType) -> Tensor:
        return spec.from_pictures(tf.io.decode_png(contents, channels, dtype))[0]

    with require(file.starts(b"\x89PNG"), file.number(16, 4) == width, file.number(20, 4) == height):
        return tf.cond(file.number(24, 1) == 16, lambda: decoded(tf.uint16), lambda: decoded(tf.uint8))


def read_each(read: Callable[[Tensor], Tensor], rows: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The numbers of the rows on which `read` succeeds, and their images.

    `tf.data` is the one place where a graph can catch an error. Without it, a damaged file would fail its whole
    request, and under TF Serving's batching other callers' requests too.
    """
    good = tf.data.Dataset.from_tensor_slices((tf.range(tf.size(rows)), rows))
    good = good.map(lambda number, row: (number, tf.ensure_shape(read(row), shape))).ignore_errors()
    # One more element makes sure that there is a batch, even if no row is good.
    filler = tf.data.Dataset.from_tensors((-1, tf.zeros(shape)))
    numbers, images = good.concatenate(filler).batch(tf.size(rows, tf.int64) + 1).get_single_element()
    return numbers[:-1], images[:-1]


def with_refused_rows(outputs: dict[str, np.ndarray], usable: np.ndarray) -> dict[str, np.ndarray]:
    """The `outputs` of the `usable` rows, with the flagged answer `REFUSED` in the place of each other row."""
    usable, filled = np.asarray(usable, bool), {}
    for name, values in outputs.items():
        filled[name] = np.full((len(usable), *values.shape[1:]), REFUSED.get(name, 0), values.dtype)
        filled[name][usable] = values
    return filled
