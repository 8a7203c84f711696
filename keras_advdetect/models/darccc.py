"""The three models of DARCCC (Frosst, Sabour and Hinton, 2018). All take pixels in [0, 1]."""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import KerasTensor, layers, ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.models.capsules import GroupSum, KeepClass, LengthLogit, Routing
from keras_advdetect.models.fourier import FourierConv2D

# As in Sabour, Frosst and Hinton (2017), like the layer sizes and the margin loss below.
POSE_SIZE = 16
RECONSTRUCTION_WEIGHT = 0.0005


def capsnet(input_shape: tuple[int, ...], num_classes: int) -> "ReconstructingClassifier":
    """Build a capsule network with a decoder, the main model of the DARCCC paper.

    Args:
        input_shape: The shape of one image, `(height, width, channels)`, with pixels in [0, 1].
        num_classes: The number of classes.

    Returns:
        An untrained Keras model whose class scores, each in [0, 1], are the lengths of its class capsules. Its
        `reconstruct(images, classes)` redraws each image from one class's capsule, and a guard uses that decoder.

    Example:
        model = kad.models.capsnet((28, 28, 1), 10)
        model.compile(optimizer="adam")  # the model brings its own loss
        model.fit(images, labels)

    Reference:
        Frosst, Sabour and Hinton, 2018. DARCCC: Detecting Adversaries by Reconstruction from Class Conditional
            Capsules.
        Sabour, Frosst and Hinton, 2017. Dynamic Routing Between Capsules.
    """
    return ReconstructingClassifier(input_shape, num_classes, capsules=True, masked=True, name="capsnet")


def cnn_r(input_shape: tuple[int, ...], num_classes: int, masked: bool = True) -> "ReconstructingClassifier":
    """Build the DARCCC paper's CNN with a decoder, which has as many parameters as `capsnet`.

    Args:
        input_shape: The shape of one image, `(height, width, channels)`, with pixels in [0, 1].
        num_classes: The number of classes.
        masked: Whether the decoder reads the features of one class alone (the paper's "Masked CNN+R"), or all of
            them ("CNN+R").

    Returns:
        An untrained Keras model that gives logits. Its `reconstruct(images, classes)` redraws each image, and a guard
        uses that decoder.

    Example:
        model = kad.models.cnn_r((28, 28, 1), 10, masked=True)
        model.compile(optimizer="adam")  # the model brings its own loss
        model.fit(images, labels)

    Reference:
        Frosst, Sabour and Hinton, 2018. DARCCC: Detecting Adversaries by Reconstruction from Class Conditional
            Capsules.
    """
    name = "masked_cnn_r" if masked else "cnn_r"
    return ReconstructingClassifier(input_shape, num_classes, capsules=False, masked=masked, name=name)


@keras.saving.register_keras_serializable("keras_advdetect")
class ReconstructingClassifier(keras.Model):
    """A classifier with a decoder. It brings its own loss, so `compile` needs only an optimizer."""

    def __init__(
        self, image_shape: tuple[int, ...], num_classes: int, capsules: bool, masked: bool, **kwargs: Any
    ) -> None:
        images = keras.Input(tuple(image_shape), name="images")
        poses = _encode(images, num_classes, capsules)
        if capsules:
            scores = layers.Activation("sigmoid", dtype="float32")(LengthLogit(dtype="float32")(poses))
        else:
            scores = GroupSum(dtype="float32")(poses)
        super().__init__(images, scores, **kwargs)
        self.encoder = keras.Model(images, [poses, scores], name="encoder")
        self.decoder = _decoder(images.shape[1:], num_classes, masked)
        self.capsules, self.masked = capsules, masked

    def reconstruct(self, images: Tensor, classes: Tensor) -> Tensor:
        """Redraw each image from the features of the given class."""
        poses, _ = self.encoder(images)
        return self.decoder([poses, classes if isinstance(classes, KerasTensor) else ops.cast(classes, "int32")])

    def train_step(self, data: Any) -> dict[str, Tensor]:
        # The stock step would run the encoder twice: once for the scores, and once for the decoder.
        images, labels, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss, scores = self._loss_and_scores(images, labels, sample_weight)
            scaled = self.optimizer.scale_loss(loss / tf.distribute.get_strategy().num_replicas_in_sync)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        next(metric for metric in self.metrics if metric.name == "loss").update_state(loss)
        return self.compute_metrics(images, labels, scores, sample_weight)

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        return self._loss_and_scores(x, y, sample_weight)[0]

    def _loss_and_scores(self, images: Tensor, labels: Tensor, sample_weight: Tensor) -> tuple[Tensor, Tensor]:
        poses, scores = self.encoder(images)
        one_hot = len(labels.shape) == 2 and labels.shape[1] != 1
        classes = ops.cast(ops.argmax(labels, 1) if one_hot else ops.reshape(labels, (-1,)), "int32")
        if self.capsules:
            present = ops.one_hot(classes, scores.shape[-1])
            margins = present * ops.relu(0.9 - scores) ** 2 + 0.5 * (1 - present) * ops.relu(scores - 0.1) ** 2
            loss = ops.sum(margins, 1)
        else:
            loss = ops.sparse_categorical_crossentropy(classes, scores, from_logits=True)
        redrawn = self.decoder([poses, classes])
        error = ops.square(redrawn - ops.reshape(ops.cast(images, "float32"), ops.shape(redrawn)))
        loss += RECONSTRUCTION_WEIGHT * ops.sum(error, tuple(range(1, len(error.shape))))
        return ops.mean(loss if sample_weight is None else loss * ops.cast(sample_weight, loss.dtype)), scores

    def get_config(self) -> dict[str, Any]:
        sizes = {"image_shape": self.input_shape[1:], "num_classes": self.output_shape[-1]}
        return {**sizes, "capsules": self.capsules, "masked": self.masked, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ReconstructingClassifier":
        return cls(**config)


def _encode(images: KerasTensor, num_classes: int, capsules: bool) -> KerasTensor:
    height, width = images.shape[1:3]
    side = min(height, width)
    # Two 9x9 convolutions need 17 pixels. A stride keeps the class layer's size in check on large images.
    padding, stride = "valid" if side >= 17 else "same", max(1, side // 28)
    x = layers.Reshape((height, width, -1))(images)
    x = layers.Conv2D(256, 9, stride, padding, activation="relu", name="features")(x)
    x = FourierConv2D(256, 9, 2, padding, activation=None if capsules else "relu", name="primary")(x)
    if capsules:
        return Routing(num_classes, POSE_SIZE, name="poses", dtype="float32")(layers.Reshape((-1, 8))(x))
    x = layers.Dense(num_classes * POSE_SIZE, use_bias=False, dtype="float32")(layers.Flatten()(x))
    return layers.Reshape((num_classes, POSE_SIZE), name="poses", dtype="float32")(x)


def _decoder(image_shape: tuple[int, ...], num_classes: int, masked: bool) -> keras.Model:
    poses, classes = keras.Input((num_classes, POSE_SIZE)), keras.Input((), dtype="int32")
    x = KeepClass(masked)(poses, classes)
    x = layers.Dense(1024, activation="relu")(layers.Dense(512, activation="relu")(x))
    x = layers.Dense(math.prod(image_shape), activation="sigmoid", dtype="float32")(x)
    return keras.Model([poses, classes], layers.Reshape(image_shape, dtype="float32")(x), name="decoder")
