"""What a user's model takes and gives, with an error that names the cause where it is no image classifier."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor

from keras_advdetect.backend import frozen, graph, internals

Shape = tuple[int | None, ...]

PROBE_SIDE = 64  # for a model that takes any size
TOLERANCE = 0.05  # of the largest score: loose enough for a model in half precision


def input_of(model: Any) -> tuple[Shape, str]:
    """The shape and type of the images that `model.predict` takes."""
    if any(kind.__module__.startswith("tf_keras.") for kind in type(model).__mro__):
        raise TypeError(
            "This is a Keras 2 model, from `tf_keras` or from `tf.keras` under TF_USE_LEGACY_KERAS. It must be "
            'one of Keras 3: convert it with `model.save("model.h5")`, then `keras.saving.load_model("model.h5")`.'
        )
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras 3 image classifier (a `keras.Model`). Received: {type(model).__name__}")
    if ends := graph.ends(model):
        inputs = [(tensor.shape, tensor.dtype) for tensor in keras.tree.flatten(ends[0])]
    elif not (inputs := [(shape, "float32") for shape in internals.built_shapes(model)]):
        raise ValueError("The model is not built, so its input shape is unknown. Call it on a batch of images first.")
    if len(inputs) != 1:
        raise ValueError(
            f"Expected a classifier with one input, the images. Received: a model with {len(inputs)} inputs"
        )
    shape, dtype = tuple(inputs[0][0][1:]), inputs[0][1]
    if len(shape) not in (2, 3):
        raise ValueError(
            "Expected an image classifier, with an input of shape (height, width) or (height, width, channels). "
            f"Received: an input of shape {shape}. If these are flattened images, put a `Flatten` layer in front."
        )
    if len(shape) == 3 and shape[0] in (1, 3) and (shape[2] or 5) > 4:
        raise ValueError(
            f"Expected channels last. Received: an input of shape {shape}. Put a `Permute` layer in front."
        )
    if any(map(resized_to, preprocessing_of(model))):
        return (None, None, *shape[2:]), dtype
    return shape, dtype


def preprocessing_of(model: keras.Model) -> list[keras.Layer]:
    """The layers of a `preprocessor` that `predict` runs and a call does not, as in KerasHub's classifiers."""
    preprocessor = getattr(model, "preprocessor", None)
    if not callable(preprocessor) or type(model).predict is keras.Model.predict:
        return []
    if ends := graph.ends(model):
        called = any(node.operation is preprocessor for node in graph.nodes(*map(keras.tree.flatten, ends)))
    else:
        called = "preprocessor" in type(model).call.__code__.co_names
    if called:
        return []
    if isinstance(preprocessor, keras.Sequential):  # calling it as a whole would fix its input to the probes' size
        return preprocessor.layers
    return [preprocessor if isinstance(preprocessor, keras.Layer) else keras.layers.Lambda(preprocessor)]


def resized_to(layer: keras.Layer) -> tuple[int, int] | None:
    """The height and width of the first `Resizing` inside `layer`, if there is one."""
    resizings = (each for each in graph.sublayers(layer) if isinstance(each, keras.layers.Resizing))
    return next(((each.height, each.width) for each in resizings if each.height), None)


def predict_with(call: graph.Call, model: keras.Model, images: Any) -> Any:
    """Take the steps of `model.predict`, each as `call(layer, inputs)`, and return the one output."""
    for layer in preprocessing_of(model):
        images = call(layer, images)
    ends = graph.ends(model)
    outputs = keras.tree.flatten(call(model, keras.tree.pack_sequence_as(ends[0], [images]) if ends else images))
    shapes = [tuple(output.shape[1:]) for output in outputs]
    if len(shapes) != 1 or not shapes[0] or math.prod(side or 1 for side in shapes[0][:-1]) != 1:
        raise ValueError(
            "The model is not a classifier: expected one output, with a score for each class. "
            f"Received: {'outputs' if len(shapes) > 1 else 'an output'} of shape {', '.join(map(str, shapes))}"
        )
    return outputs[0]


def make_probes(shape: Shape, dtype: str) -> np.ndarray:
    """A blank, a faint and a bright image. Only probabilities stay within [0, 1] on all three."""
    noise = np.random.default_rng(0).random((3, *(side or PROBE_SIDE for side in shape)), np.float32)
    if "int" in dtype:
        return (noise.T * np.array([0, 100, 255])).T.astype(dtype)
    return (noise.T * np.array([0, 1, 255], np.float32)).T


class Reference(NamedTuple):
    """What the user's model gives for the probes."""

    scores: np.ndarray
    in_training_mode: bool  # whether some layer updated its statistics or drew random numbers
    half_precision: bool

    @classmethod
    def of(cls, model: keras.Model, probes: np.ndarray) -> "Reference":
        """The one place where the user's model runs. Whatever it assigns goes to the scope, and is dropped."""
        with keras.StatelessScope() as scope:
            scores = predict_with(lambda layer, x: layer(x, training=False), model, tf.constant(probes))
        assigned = any(scope.get_current_value(variable) is not None for variable in model.variables)
        half = any("16" in layer.compute_dtype for layer in graph.sublayers(model))
        return cls(np.asarray(tf.cast(scores, tf.float32)), assigned, half)

    def matches(self, scores: np.ndarray) -> bool:
        """Whether `scores` are the same. The bright probe may overflow half precision, so it is then left out."""
        rows = slice(-1 if self.half_precision else None)
        return agree(scores[rows], self.scores[rows])


def agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two sets of scores are the same but for rounding."""
    tolerance = TOLERANCE * np.abs(np.nan_to_num(expected)).max(-1, keepdims=True) + 1e-6
    return found.shape == expected.shape and not np.any(np.abs(found - expected) > tolerance)


def run(images: KerasTensor, output: KerasTensor, probes: np.ndarray) -> np.ndarray:
    """The `output` of a copied graph for the probes."""
    with keras.StatelessScope():
        return np.asarray(frozen.live(images, output)(tf.constant(probes.astype(np.float32))), np.float32)
