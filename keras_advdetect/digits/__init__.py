"""6,000 MNIST digits and a small classifier for them, so that the demos need no network. See `CREDIT.md`."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

PATH = Path(__file__).with_name("digits.npz")


def load() -> tuple[np.ndarray, np.ndarray]:
    """Return 6,000 float32 images of shape `(28, 28, 1)` in [0, 1], and their labels from 0 to 9."""
    with np.load(PATH) as arrays:
        return arrays["images"] / np.float32(255), arrays["labels"].astype(np.int64)


def train_classifier(images: np.ndarray, labels: np.ndarray, epochs: int = 6) -> keras.Model:
    """Train a small convolutional network on digits, in seconds. It sets Keras's global seed, so the result repeats.

    Args:
        images: Images in [0, 1], as `load` returns them.
        labels: Their classes, from 0 to 9.
        epochs: The number of passes over them.

    Returns:
        A Keras model that ends in a softmax.
    """
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            layers.Conv2D(16, 5, 2, "same", activation="relu"),
            layers.Conv2D(32, 3, 2, "same", activation="relu"),
            layers.Conv2D(48, 3, 2, "same", activation="relu"),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(images, labels, batch_size=32, epochs=epochs, verbose=0)
    return model
