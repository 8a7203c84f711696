"""The ResNet-18 of Sivamani, Sahay and El Gamal (2020): a 7x7 stem and no max-pool."""

from typing import Any

import keras
from keras import KerasTensor, layers


@keras.saving.register_keras_serializable("keras_advdetect")
class ResNet(keras.Model):
    """A functional model that gives logits, and trains on cross-entropy unless given another loss."""

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, **kwargs: Any) -> None:
        super().compile(optimizer, loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True), **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)


def resnet18(input_shape: tuple[int, ...], num_classes: int, *, width: int = 64) -> keras.Model:
    """Build the ResNet-18 of the Observer paper, which has a 7x7 stem and no max-pool.

    Args:
        input_shape: The shape of one image, `(height, width, channels)`.
        num_classes: The number of classes.
        width: The number of filters in the stem and the first stage. Each later stage doubles it.

    Returns:
        An untrained Keras model that gives logits. Its stages end in the layers `res1` to `res4`.

    Example:
        model = kad.models.resnet18((32, 32, 3), 10)
        model.compile(optimizer="adam")  # the model brings its own loss
        model.fit(images, labels)

    Reference:
        Sivamani, Sahay and El Gamal, 2020. Non-Intrusive Detection of Adversarial Deep Learning Attacks via Observer
            Networks.
    """
    images = keras.Input(input_shape, name="images")
    x = layers.ReLU(name="stem")(_convolve(images, width, size=7, stride=2))
    for stage in range(4):
        x = _block(x, width << stage, stride=2 if stage else 1)
        x = _block(x, width << stage, stride=1, name=f"res{stage + 1}")
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    return ResNet(images, layers.Dense(num_classes, name="logits")(x), name="resnet18")


def _block(x: KerasTensor, filters: int, stride: int, name: str | None = None) -> KerasTensor:
    residual = _convolve(layers.ReLU()(_convolve(x, filters, 3, stride)), filters, 3, 1)
    shortcut = x if stride == 1 else _convolve(x, filters, 1, stride)
    return layers.ReLU(name=name)(layers.Add()([shortcut, residual]))


def _convolve(x: KerasTensor, filters: int, size: int, stride: int) -> KerasTensor:
    x = layers.Conv2D(filters, size, stride, "same", use_bias=False, kernel_initializer="he_normal")(x)
    # Keras's momentum of 0.99 leaves the statistics far behind after a short training.
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
