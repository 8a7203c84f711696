"""The principal components of small patches, as fixed convolutions.

Natural images leave most of these components nearly empty. Once each is divided by its usual size, a change of one grey
level stands out.
"""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers, ops

from keras_advdetect.backend.types import Tensor

GREY_LEVEL = 1 / 255
PATCH = 4  # pixels on a side. Patches lie two pixels apart, so four of them cover each pixel
SAMPLES = 50_000


@dataclasses.dataclass(frozen=True)
class PatchBasis:
    """The principal directions of patches as columns, the deviation along each, and the mean patch."""

    directions: np.ndarray
    deviations: np.ndarray
    mean: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray, rng: np.random.Generator) -> "PatchBasis":
        padded = np.pad(images, [(0, 0), (1, 2), (1, 2), (0, 0)], "symmetric")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (PATCH, PATCH), (1, 2))
        patches = windows[tuple(rng.integers(windows.shape[:3], size=(SAMPLES, 3)).T)]
        patches = patches.transpose(0, 2, 3, 1).reshape(SAMPLES, -1)
        variances, directions = np.linalg.eigh(np.cov(patches.T))
        # Rounding to 8 bits fills every component a little, so none counts as emptier than that.
        return cls(directions, np.sqrt(variances.clip(0) + GREY_LEVEL**2 / 4), patches.mean(0))

    @property
    def size(self) -> int:
        return len(self.deviations)

    def whiten(self, images: KerasTensor) -> KerasTensor:
        """The components of each patch of images with even sides, at half their resolution."""
        convolution = layers.Conv2D(self.size, PATCH, 2, trainable=False)
        components = convolution(PadEdges(((1, 1), (1, 1)))(images))
        kernel = self.directions / self.deviations
        convolution.set_weights([kernel.reshape(PATCH, PATCH, -1, self.size), -self.mean @ kernel])
        return components

    def unwhiten(self, components: KerasTensor) -> KerasTensor:
        """The image that a change to the components amounts to. Overlapping patches are averaged."""
        patterns = (self.directions * self.deviations).reshape(PATCH, PATCH, -1, self.size)
        # Each 2x2 block of pixels is covered by a part of each of the 3x3 patches around it.
        padded = np.pad(patterns, [(1, 1), (1, 1), (0, 0), (0, 0)]) / 4
        blocks = padded.reshape(3, 2, 3, 2, *patterns.shape[2:])[::-1, :, ::-1]
        kernel = blocks.transpose(0, 2, 5, 1, 3, 4).reshape(3, 3, self.size, -1)
        convolution = layers.Conv2D(kernel.shape[3], 3, padding="same", use_bias=False, trainable=False)
        images = DepthToSpace()(convolution(components))
        convolution.set_weights([kernel])
        return images

    def visibility(self, perturbations: np.ndarray) -> np.ndarray:
        """For each perturbation, how much of it lies in the components that clean images leave empty."""
        kernel = np.float32(self.directions / self.deviations).reshape(PATCH, PATCH, -1, self.size)
        whitened = tf.reduce_mean(tf.nn.conv2d(perturbations, kernel, PATCH, "SAME") ** 2, (1, 2, 3)).numpy()
        return whitened / (np.mean(perturbations**2, (1, 2, 3)) + 1e-12)


@keras.saving.register_keras_serializable("keras_advdetect")
class PadEdges(keras.Layer):
    """Pads images by repeating their edges: `((top, bottom), (left, right))` pixels."""

    def __init__(self, padding: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding = [list(sides) for sides in padding]

    def call(self, images: Tensor) -> Tensor:
        left = np.array(self.padding)
        while left.any():  # TensorFlow mirrors at most the image's own size at a time
            now = np.minimum(left, np.array(images.shape[1:3])[:, None])
            images, left = tf.pad(images, [(0, 0), *now.tolist(), (0, 0)], "SYMMETRIC"), left - now
        return images

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "padding": self.padding}


@keras.saving.register_keras_serializable("keras_advdetect")
class DepthToSpace(keras.Layer):
    """Spreads each position's channels over a 2x2 block of positions."""

    def call(self, blocks: Tensor) -> Tensor:
        return tf.nn.depth_to_space(blocks, 2)


@keras.saving.register_keras_serializable("keras_advdetect")
class LogEnergy(keras.Layer):
    """The logarithm of each whitened component's energy, so that edges do not drown faint changes."""

    def call(self, components: Tensor) -> Tensor:
        return ops.log1p(4 * components * components) - 1


@keras.saving.register_keras_serializable("keras_advdetect")
class UnitLength(keras.Layer):
    """Scales each position's components to a mean square of about one. Flat patches stay small."""

    def call(self, components: Tensor) -> Tensor:
        return components * ops.rsqrt(0.1 + ops.mean(components * components, 3, keepdims=True))
