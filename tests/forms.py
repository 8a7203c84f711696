"""One trained network in each form that users bring. A form gives a model, and maps unit images to its input."""

import tempfile

import keras
import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from keras import layers

SHAPE = (28, 28, 1)


def body(model):
    """Fresh layers with the trained weights, ending in logits."""
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    copy.layers[-1].activation = keras.activations.linear
    return copy


def stack(*parts, shape=SHAPE, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *parts])


def functional(function):
    images = keras.Input(SHAPE)
    return keras.Model(images, function(images))


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.steps = list(inner.layers)

    def call(self, x, training=False):
        for step in self.steps:
            x = step(x)
        return x


class RawTensorFlow(Subclassed):
    def call(self, x):
        return tf.nn.softmax(super().call(tf.identity(x)))


def built(model):
    model(np.zeros((1, *SHAPE), np.float32))
    return model


def mixed_precision(model):
    copy = body(model)
    for layer in copy.layers:
        layer.dtype_policy = "mixed_bfloat16"
    return stack(copy, layers.Activation("softmax", dtype="float32"))


@keras.saving.register_keras_serializable("tests")
def to_bytes(images):
    return tf.cast(tf.round(images * 255), tf.uint8)


def quantised_ensemble(model):
    """An average of the model and its int8 copy, behind a cast to uint8."""
    small = body(model)
    small.layers[-1].quantize("int8")
    members = model, stack(small, layers.Softmax())
    average = functional(lambda x: layers.Average()([member(x) for member in members]))
    return stack(layers.Lambda(to_bytes), layers.Rescaling(1 / 255), average)


def saved_model(model):
    folder = tempfile.TemporaryDirectory()
    model.export(folder.name, verbose=False)
    loaded = stack(layers.TFSMLayer(folder.name))
    loaded.folder = folder  # it is deleted with the model
    return loaded


def same(images):
    return images


def pictures(images):
    return np.uint8(np.round(255 * images))


def store_in_tfds(name, splits, folder):
    shape = splits["train"][0].shape[1:]
    features = {"image": tfds.features.Image(shape=shape), "label": tfds.features.ClassLabel(num_classes=10)}
    sets = {key: tf.data.Dataset.from_tensor_slices({"image": x, "label": y}) for key, (x, y) in splits.items()}
    tfds.dataset_builders.store_as_tfds_dataset(
        name, "1.0.0", tfds.features.FeaturesDict(features), sets, data_dir=folder
    )
    return name


FORMS = {
    "nested, augmented, log-softmax": (
        lambda m: stack(layers.RandomRotation(0.3), stack(body(m)), layers.Activation("log_softmax")),
        same,
    ),
    "subclassed": (lambda m: built(Subclassed(body(m))), same),
    "uint8, no channel axis": (
        lambda m: stack(layers.Reshape(SHAPE), layers.Rescaling(1 / 255), m, shape=(28, 28), dtype="uint8"),
        lambda x: pictures(x)[..., 0],
    ),
    "standardised, any size": (
        lambda m: stack(layers.Resizing(28, 28), layers.Rescaling(0.3, 0.13), m, shape=(None, None, 1)),
        lambda x: (x - np.float32(0.13)) / np.float32(0.3),
    ),
    "mixed precision": (mixed_precision, same),
    "uint8 inside, int8, ensemble": (quantised_ensemble, same),
    "SavedModel": (saved_model, same),
    "untraceable": (lambda m: built(RawTensorFlow(body(m))), same),
    "python lambda, -1 to 1": (lambda m: stack(layers.Lambda(lambda x: x / 2 + 0.5), m), lambda x: 2 * x - 1),
}
UNSAVABLE = {
    "SavedModel": "TFSMLayer, which Keras does not load in safe mode",
    "untraceable": "RawTensorFlow needs",
    "python lambda, -1 to 1": "Python lambda",
}
