"""What a user's model takes and gives, with an error that names the cause where it is no image classifier."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor

from keras_advdetect.backend import frozen, graph
from keras_advdetect.backend.part import Part
from keras_advdetect.classifier.copying import Copier


def structure(model: keras.Model) -> Any:
    return ends[0] if (ends := graph.ends(model)) else 0


def input_of(model: Any) -> tuple[tuple[int | None, ...], str]:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras 3 image classifier (a `keras.Model`). Received: {type(model).__name__}")
    if ends := graph.ends(model):
        inputs = [(tensor.shape, tensor.dtype) for tensor in keras.tree.flatten(ends[0])]
    elif built := getattr(model, "_build_shapes_dict", None):
        inputs = []
        keras.tree.map_shape_structure(lambda shape: inputs.append((shape, "float32")), next(iter(built.values())))
    else:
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
    return shape, dtype


def only_output(outputs: Any) -> np.ndarray:
    shapes = [tuple(output.shape[1:]) for output in keras.tree.flatten(outputs)]
    if len(shapes) != 1 or not shapes[0] or math.prod(shapes[0][:-1]) != 1:
        raise ValueError(
            "The model is not a classifier: expected one output, with a score for each class. "
            f"Received: {'outputs' if len(shapes) > 1 else 'an output'} of shape {', '.join(map(str, shapes))}"
        )
    return np.asarray(tf.cast(keras.tree.flatten(outputs)[0], tf.float32))


def reproduces(images: KerasTensor, output: KerasTensor, probes: np.ndarray, expected: np.ndarray) -> bool:
    try:
        found = np.asarray(frozen.live(images, output)(tf.constant(probes)), np.float32)[:2]
    except Exception:
        return False
    # Loose enough for a model in half precision, which the bright probe may overflow.
    return found.shape == expected[:2].shape and np.allclose(
        found, expected[:2], atol=0.05 * np.abs(expected[:2]).max()
    )


def decoder_of(model: Any, copier: Copier, images: KerasTensor) -> tuple[KerasTensor | None, keras.Model | None]:
    """The features that the model's `reconstruct` reads, and the rest of it as a model."""
    if not callable(getattr(model, "reconstruct", None)):
        return None, None
    classes = keras.Input((), dtype="int32", name="decoder_classes")
    try:
        redrawn = copier.through(model.reconstruct, images, classes)
    except Exception as error:
        raise ValueError(
            "The model's `reconstruct(images, classes)` must use Keras layers and `keras.ops` alone."
        ) from error
    # The code is the last tensor that carries all that the decoder knows of the image.
    reached, read = {id(classes)}, {}
    for node in graph.nodes([images, classes], [redrawn]):
        if any(id(tensor) in reached for tensor in node.input_tensors):
            read.update({id(tensor): tensor for tensor in node.input_tensors if id(tensor) not in reached})
            reached.update(map(id, node.outputs))
    code = next(iter(read.values())) if len(read) == 1 else keras.ops.copy(images)
    inputs = [keras.Input(code.shape[1:], name="decoder_code"), classes]
    start = [code if len(read) == 1 else images, classes]
    decoder = Part(inputs, frozen.live(start, redrawn)(inputs), name="decoder")
    decoder.trainable = False
    return code, decoder
