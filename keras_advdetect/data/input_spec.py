"""How a model's input relates to a picture."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from keras_advdetect.backend.types import Tensor

Bounds = tuple[tuple[float, ...], tuple[float, ...]]  # lows and highs: one of each, or one for each channel


def as_bounds(bounds: Any) -> Bounds:
    """Check a user's `(low, high)`, where each is a number or has one value for each channel."""
    try:
        low, high = np.broadcast_arrays(*(np.asarray(side, np.float32).ravel() for side in bounds))
    except (TypeError, ValueError):
        raise ValueError(f"`bounds` must be a pair (low, high). Received: bounds={bounds}") from None
    if not np.all((low < high) & np.isfinite(high - low)):
        raise ValueError(f"`bounds` must be finite, with low below high. Received: bounds={bounds}")
    return tuple(low.tolist()), tuple(high.tolist())


def to_8_bits(unit: Tensor) -> Tensor:
    """Round images in [0, 1] to the 256 levels of a picture file. Arrays stay arrays, and tensors stay tensors."""
    return (np.round if isinstance(unit, np.ndarray) else tf.round)(unit * 255) / np.float32(255)


def guess_bounds(images: np.ndarray) -> Bounds:
    """The narrowest usual range that fits the images well, else each channel's own."""
    low, high = float(images.min()), float(images.max())
    if not np.isfinite(high - low):
        return as_bounds((0, 1))  # any will do: `InputSpec.check` refuses such images
    reach = max(-low, high)
    for usual_low, usual_high, least_reach in ((0, 1, 0), (-1, 1, 0.6), (0, 255, 16)):
        slack = 1e-5 * usual_high
        if usual_low - slack <= low and high <= usual_high + slack and reach >= least_reach:
            return as_bounds((usual_low, usual_high))
    return own_bounds(images)


def own_bounds(images: np.ndarray) -> Bounds:
    """Each channel's least and greatest value."""
    lows, highs = (extreme(images, axis=(0, 1, 2)) for extreme in (np.min, np.max))
    return as_bounds((lows, np.where(highs > lows, highs, lows + 1)))


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """The images that a model takes. *Unit* images are the same as float32 `(N, H, W, C)` in [0, 1]."""

    shape: tuple[int, ...]
    dtype: str
    bounds: Bounds
    bgr: bool = False

    SLACK: ClassVar[float] = 0.1  # of the range: resizing and noise overshoot it a little, and a wrong scale by far

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "bounds", as_bounds(self.bounds))
        if len(self.low) not in (1, self.unit_shape[2]):
            raise ValueError(f"`bounds` has {len(self.low)} channels, and the images have {self.unit_shape[2]}.")

    def __str__(self) -> str:
        low, high = (", ".join(f"{value:.4g}" for value in side) for side in self.bounds)
        return (f"[{low}, {high}]" if len(self.low) == 1 else f"[({low}), ({high})]") + " as BGR" * self.bgr

    def check(self, images: np.ndarray, slack: float = 1e-4) -> None:
        """Refuse images that are not finite, or are outside the bounds by more than a share of the range."""
        lows, highs = (self.to_unit(extreme(images, axis=0, keepdims=True)) for extreme in (np.min, np.max))
        if not np.isfinite([lows, highs]).all():
            raise ValueError("The images hold NaN or infinity.")
        if lows.min() < -slack or highs.max() > 1 + slack:
            raise ValueError(
                f"The images are outside the bounds {self}. "
                f"Received: values from {images.min():.4g} to {images.max():.4g}"
            )

    @property
    def unit_shape(self) -> tuple[int, ...]:
        return (*self.shape, 1)[:3]

    @property
    def takes_pictures(self) -> bool:
        return self.unit_shape[2] in (1, 3)

    @property
    def low(self) -> np.ndarray:
        return np.array(self.bounds[0], np.float32)

    @property
    def high(self) -> np.ndarray:
        return np.array(self.bounds[1], np.float32)

    def to_unit(self, images: Tensor) -> Tensor:
        """Arrays stay arrays, and tensors stay tensors."""
        images = images[..., None] if len(self.shape) == 2 else images
        return (images - self.low) / (self.high - self.low)

    def from_unit(self, unit: Tensor) -> Tensor:
        images = unit * (self.high - self.low) + self.low
        return images[..., 0] if len(self.shape) == 2 else images

    def to_unit_layers(self, images: KerasTensor) -> KerasTensor:
        """`to_unit` as layers, which a model can save."""
        scale = 1 / (self.high - self.low)
        return _affine(layers.Reshape(self.unit_shape)(images), scale, -self.low * scale)

    def from_unit_layers(self, unit: KerasTensor) -> KerasTensor:
        return layers.Reshape(self.shape)(_affine(unit, self.high - self.low, self.low))

    def from_pictures(self, pictures: Tensor) -> Tensor:
        """The model's input for a batch of 8-bit pictures that have its size."""
        unit = tf.reshape(tf.cast(pictures, tf.float32) / 255, (-1, *self.unit_shape))
        images = self.from_unit(unit[..., ::-1] if self.bgr else unit)
        return images if "float" in self.dtype else tf.round(images)

    def to_pictures(self, images: np.ndarray) -> np.ndarray:
        unit = np.clip(self.to_unit(images), 0, 1)
        return np.round(255 * (unit[..., ::-1] if self.bgr else unit)).astype(np.uint8)


def _affine(images: KerasTensor, scale: np.ndarray, offset: np.ndarray) -> KerasTensor:
    if np.all(scale == 1) and not offset.any():
        return images
    return layers.Rescaling(scale.squeeze().tolist(), offset.squeeze().tolist(), dtype="float32")(images)


def usual_scalings(shape: tuple[int, ...], dtype: str) -> list[InputSpec]:
    """The ways in which models commonly take 8-bit pictures."""
    ranges: list[Any] = [(0, 1), (0, 255), (-1, 1)] if "float" in dtype else [(0, 255)]
    channels = (*shape, 1)[2]
    # Means and deviations of ImageNet and CIFAR-10, or of MNIST.
    standards: dict[int, Any] = {
        3: [((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), ((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261))],
        1: [((0.1307,), (0.3081,))],
    }
    if "float" in dtype:
        ranges += [(-np.divide(mean, std), (1 - np.array(mean)) / std) for mean, std in standards.get(channels, [])]
    scalings = [InputSpec(shape, dtype, bounds) for bounds in ranges]
    if channels == 3:
        caffe = np.array([103.939, 116.779, 123.68])
        scalings += [InputSpec(shape, dtype, as_bounds(bounds), bgr=True) for bounds in ranges[:2]]
        scalings += [InputSpec(shape, dtype, as_bounds((-caffe, 255 - caffe)), bgr=True)] * ("float" in dtype)
    return scalings
