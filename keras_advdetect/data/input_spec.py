"""The images that a model takes: their shape, type, range and channel order, and how files become such images."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.preprocessing import MAX_LEVEL, WHITE_LEVELS, Preprocessing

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
    """The narrowest usual range that the images fill a fair part of, or else each channel's own extremes."""
    low, high = float(images.min()), float(images.max())
    if not np.isfinite(high - low):
        return as_bounds((0, 1))  # any will do: `InputSpec.check` refuses such images
    reach = max(-low, high)
    for usual_low, usual_high, least_reach in ((0, 1, 0), (-1, 1, 0.6), (0, 255, 16)):
        slack = 1e-5 * usual_high
        if usual_low - slack <= low and high <= usual_high + slack and reach >= least_reach:
            return as_bounds((usual_low, usual_high))
    if low >= 0 and 255 < high <= MAX_LEVEL and np.array_equal(images[0], np.round(images[0])):
        return as_bounds((0, next(level for level in WHITE_LEVELS if level >= high)))
    return own_bounds(images)


def own_bounds(images: np.ndarray) -> Bounds:
    """Each channel's least and greatest value."""
    lows, highs = (extreme(images, axis=(0, 1, 2)) for extreme in (np.min, np.max))
    return as_bounds((lows, np.where(highs > lows, highs, lows + 1)))


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """The images that a model takes. The same images as float32 `(N, H, W, C)` in [0, 1] are called unit images.

    Attributes:
        shape: Of one image. Grey images may have no channel axis.
        dtype: The type of the model's input.
        bounds: The model's values for black and for white, once or for each channel.
        bgr: Whether the model takes blue first, as OpenCV gives it.
        preprocessing: How a picture file is brought to `shape`. A dict of its fields will do, as saved files have.
    """

    shape: tuple[int, ...]
    dtype: str
    bounds: Bounds
    bgr: bool = False
    preprocessing: Preprocessing = Preprocessing()

    # The share of the range by which a pixel may lie outside it. Resizing overshoots by less, a wrong scale by more.
    SLACK: ClassVar[float] = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "bounds", as_bounds(self.bounds))
        if isinstance(fields := self.preprocessing, dict):
            object.__setattr__(self, "preprocessing", Preprocessing(**fields))
        if len(self.low) not in (1, self.unit_shape[2]):
            raise ValueError(f"`bounds` has {len(self.low)} channels, and the images have {self.unit_shape[2]}.")

    def __str__(self) -> str:
        low, high = (", ".join(f"{value:.4g}" for value in side) for side in self.bounds)
        text = f"[{low}, {high}]" if len(self.low) == 1 else f"[({low}), ({high})]"
        return f"{text} as BGR" if self.bgr else text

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
        """The model's images as unit images. Arrays stay arrays, and tensors stay tensors."""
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
        """The model's input for RGB or grey pictures that have its size. Arrays stay arrays, and tensors tensors.

        White is 65,535 in uint16 pictures, and 255 in any other.
        """
        white = np.float32(MAX_LEVEL if pictures.dtype == np.uint16 else 255)
        if isinstance(pictures, np.ndarray):
            unit, rounded = (pictures.astype(np.float32) / white).reshape(-1, *self.unit_shape), np.round
        else:
            unit, rounded = tf.reshape(tf.cast(pictures, tf.float32) / white, (-1, *self.unit_shape)), tf.round
        images = self.from_unit(unit[..., ::-1] if self.bgr else unit)
        return images if "float" in self.dtype else rounded(images)

    def to_pictures(self, images: np.ndarray) -> np.ndarray:
        """The model's images as 8-bit RGB or grey pictures, `(N, H, W, C)`."""
        unit = np.clip(self.to_unit(images), 0, 1)
        return np.round(255 * (unit[..., ::-1] if self.bgr else unit)).astype(np.uint8)


def _affine(images: KerasTensor, scale: np.ndarray, offset: np.ndarray) -> KerasTensor:
    if np.all(scale == 1) and not offset.any():
        return images
    return layers.Rescaling(scale.squeeze().tolist(), offset.squeeze().tolist(), dtype="float32")(images)


def usual_scalings(shape: tuple[int, ...], dtype: str, white_level: int | None = None) -> list[InputSpec]:
    """The ways in which models commonly take pictures, the commonest first. 16-bit ones have a `white_level`."""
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
    if white_level and dtype != "uint8":
        # The files' own values, or those divided as if the files had more bits than they use.
        tops = [top * white_level / level for level in WHITE_LEVELS if level > white_level for top in (1, 255)]
        tops = [white_level, *tops] if "float" in dtype else [white_level]
        scalings += [InputSpec(shape, dtype, as_bounds((0, top))) for top in tops]
    if channels == 3:
        caffe = np.array([103.939, 116.779, 123.68])
        scalings += [InputSpec(shape, dtype, as_bounds(bounds), bgr=True) for bounds in ranges[:2]]
        if "float" in dtype:
            scalings.append(InputSpec(shape, dtype, as_bounds((-caffe, 255 - caffe)), bgr=True))
    return scalings
