"""Copies the decoder of a model that has `reconstruct(images, classes)`."""

from typing import Any

import keras
from keras import KerasTensor

from keras_advdetect.backend import frozen, graph
from keras_advdetect.backend.part import Part
from keras_advdetect.classifier.copying import Copier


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
    # Find the tensors that come from the image alone and are read by a step that also depends on the class.
    reached, read = {id(classes)}, {}
    for node in graph.nodes([images, classes], [redrawn]):
        if any(id(tensor) in reached for tensor in node.input_tensors):
            read.update({id(tensor): tensor for tensor in node.input_tensors if id(tensor) not in reached})
            reached.update(map(id, node.outputs))
    # If there is just one, it is the code. Otherwise the decoder starts from the image itself.
    start = next(iter(read.values())) if len(read) == 1 else images
    code = keras.layers.Identity(dtype="float32")(images) if start is images else start
    inputs = [keras.Input(code.shape[1:], name="decoder_code"), classes]
    decoder = Part(inputs, frozen.live([start, classes], redrawn)(inputs), name="decoder")
    decoder.trainable = False
    return code, decoder
