"""How a decoded picture is brought to a model's size. Python and the exported graph both run this code."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from PIL import ImageColor

from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.resampling import AVERAGING, INTERPOLATIONS, Grid, resample

RESIZES = ("stretch", "crop", "pad")
LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow and libjpeg
MAX_LEVEL = 65_535
WHITE_LEVELS = (255, 1023, 4095, 16_383, MAX_LEVEL)  # the depths that cameras and scanners store in 16-bit files

# The check for scaling attacks, as `Preprocessing.outliers` describes it. The margin and the limit were chosen to lie
# between clean photos, text and noise, and attacks on photos and digits. `benchmarks/scaling.py` measures them.
OUTLIER_WINDOW = 3  # pixels of the resized picture
OUTLIER_MARGIN = 4 / 255
MAX_OUTLIERS = 0.07


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a picture file becomes the model's input. Declare what your own pipeline does.

    Give it to `fit_detectors`. The guard stores it, and uses it wherever it is given a file: in calibration,
    evaluation, `scan`, `attack`, the client and the exported signatures. Arrays are never resized.

    With `antialias=True` the pixels are Pillow's, and so those of `keras.utils.load_img` and torchvision. With
    `antialias=False` they are those of `tf.image.resize` and `keras.utils.image_dataset_from_directory`.

    A resize without antialiasing, and any with `"nearest"`, reads only a few pixels of a large picture. Changing
    those shows the model another picture (Xiao et al., 2019, "Seeing is Not Believing: Camouflage Attacks on Image
    Scaling Algorithms"). Under such a resize each file is checked for this attack, and flagged if it has it.

    Args:
        resize: `"stretch"` ignores the aspect ratio, `"crop"` keeps the centre, and `"pad"` adds black bars.
        interpolation: `"bilinear"`, `"nearest"`, `"bicubic"`, `"area"`, `"lanczos3"` (or `"lanczos"`), `"lanczos5"`,
            `"gaussian"`, `"mitchellcubic"`, `"box"` or `"hamming"`.
        antialias: Whether the kernel widens to cover every pixel when a picture shrinks.
        background: The colour behind transparent parts: a name such as `"black"`, a grey level from 0 to 255, or
            `(red, green, blue)`.
        resize_to: A side in pixels to resize to first, before the model's size is cut from the centre. With `"crop"`
            it is the shorter side, as in "resize to 256, crop to 224". With `"stretch"` it is both sides.
        white_level: The value of white in 16-bit files, such as 4095 for 12-bit data. By default it is the top of
            the model's range if that is above 255, and otherwise fitting finds it from the files.

    Raises:
        ValueError: If an argument has none of these values.

    Example:
        >>> preprocessing = kad.Preprocessing("crop", resize_to=256)
        >>> guard = kad.fit_detectors(model, "pictures/", preprocessing=preprocessing)
    """

    resize: str = "stretch"
    interpolation: str = "bilinear"
    antialias: bool = True
    background: Any = (255, 255, 255)
    resize_to: int | None = None
    white_level: int | None = None

    def __post_init__(self) -> None:
        choices: dict[str, tuple[Any, ...]] = {
            "resize": RESIZES,
            "interpolation": INTERPOLATIONS,
            "antialias": (True, False),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"`{name}` must be one of {allowed}. Received: {name}={getattr(self, name)!r}")
        for name in ("resize_to", "white_level"):
            if (value := getattr(self, name)) is not None:
                if not _is_whole(value, 1, MAX_LEVEL):
                    raise ValueError(f"`{name}` must be a whole number from 1 to {MAX_LEVEL}. Received: {value!r}")
                object.__setattr__(self, name, int(value))
        if self.resize_to and self.resize == "pad":
            raise ValueError('`resize_to` goes with resize="crop" or "stretch", and not with "pad".')
        object.__setattr__(self, "antialias", bool(self.antialias))
        object.__setattr__(self, "background", _as_colour(self.background))

    def __str__(self) -> str:
        words = [self.resize, self.interpolation, "not antialiased" if self.skips_pixels else "antialiased"]
        if self.resize_to:
            words[0] = f"{'shorter side' if self.resize == 'crop' else 'stretch'} to {self.resize_to}, centre crop"
        words.append("background #{:02x}{:02x}{:02x}".format(*self.background))
        if self.white_level:
            words.append(f"white level {self.white_level}")
        return ", ".join(words)

    @property
    def skips_pixels(self) -> bool:
        """Whether shrinking ignores most of a large picture's pixels, which opens the image-scaling attack."""
        return self.interpolation == "nearest" or not (self.antialias or self.interpolation in AVERAGING)

    @property
    def keeps_pixels(self) -> bool:
        """Whether a picture that already has the model's size comes out as it went in."""
        return not self.resize_to and self.interpolation not in ("gaussian", "mitchellcubic")

    def for_range(self, bounds: Any) -> "Preprocessing":
        """With the white level that a range such as [0, 4095] implies: such a model takes a file's own values."""
        if self.white_level or not bounds or any(bounds[0]) or not 255 < max(bounds[1]) <= MAX_LEVEL:
            return self
        return dataclasses.replace(self, white_level=round(max(bounds[1])))

    def apply(self, images: Tensor, size: Sequence[int]) -> Tensor:
        """Resize a batch `(N, H, W, C)` to `size`, which is `(height, width)`.

        The result is a float32 tensor on the scale of `images`. It is differentiable, and is neither rounded nor
        clipped, so a bicubic or Lanczos kernel can overshoot the range a little.
        """
        images, grid = self._locate(tf.convert_to_tensor(images), size)
        return self._frame(resample(images, grid, self.interpolation, self.antialias), images, size)

    def opaque(self, picture: Tensor, transparent: bool) -> Tensor:
        """A picture `(H, W, C)` of unsigned integers on its background, and with white at the top of its type.

        It is grey or RGB, or RGBA if it is `transparent`.
        """
        top, dtype = picture.dtype.max, picture.dtype
        gain = top / self.white_level if self.white_level and dtype == tf.uint16 else 1
        opacity = tf.cast(picture[..., 3], tf.float32) / top if transparent else None
        colour = tf.constant(self.background, tf.float32) * (top / 255)

        def finished(channel: Tensor) -> Tensor:
            values = tf.cast(picture[..., channel], tf.float32) * gain
            if transparent:
                values = colour[channel] + opacity * (values - colour[channel])
            return tf.saturate_cast(tf.round(values), dtype)

        # One channel at a time, since a large picture takes four times the memory as floats.
        channels = tf.range(tf.minimum(tf.shape(picture)[2], 3))
        return tf.transpose(tf.map_fn(finished, channels, parallel_iterations=1, fn_output_signature=dtype), (1, 2, 0))

    def prepare(self, picture: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A picture `(H, W, 1 or 3)` of unsigned integers at a model's `shape`, and whether it is a scaling attack."""
        height, width, channels = (*shape, 1)[:3]
        resized = self.apply(picture[None], (height, width))[0]
        resized = with_channels(resized, channels)
        attacked = self.outliers(picture, (height, width)) > MAX_OUTLIERS if self.skips_pixels else tf.constant(False)
        return tf.saturate_cast(tf.round(resized), picture.dtype), attacked

    def outliers(self, picture: Tensor, size: Sequence[int]) -> Tensor:
        """The share of the resized picture in which the pixels that were read are unlike those that were skipped.

        In each small window, the mean of the pixels read is compared with the mean of all source pixels. Aliasing
        largely cancels within a window, and a hidden picture does not. The two may differ by the source's standard
        deviation there, so that sharp texture raises no alarm.
        """
        images, grid = self._locate(picture[None], size)

        def unlike(channel: Tensor) -> Tensor:
            unit = tf.cast(images[..., channel, None], tf.float32) / picture.dtype.max
            sampled = tf.clip_by_value(resample(unit, grid, self.interpolation, self.antialias), 0, 1)
            mean, square = (resample(each, grid, "bilinear", True) for each in (unit, tf.square(unit)))
            gap, variance = (
                tf.nn.avg_pool2d(each, OUTLIER_WINDOW, 1, "SAME") for each in (sampled - mean, square - tf.square(mean))
            )
            return tf.abs(gap) > tf.sqrt(tf.nn.relu(variance)) + OUTLIER_MARGIN

        found = tf.map_fn(unlike, tf.range(picture.shape[2]), parallel_iterations=1, fn_output_signature=tf.bool)
        share = tf.reduce_mean(tf.cast(tf.reduce_any(found, 0), tf.float32))
        return tf.where(tf.reduce_max(grid.step) > 1, share, 0.0)

    def check_size(self, size: Sequence[int]) -> None:
        """Refuse a model's `(height, width)` that cannot be cut from the resized picture."""
        if self.resize_to and self.resize_to < max(size):
            raise ValueError(f"resize_to={self.resize_to} is less than the model's size, {size[0]} by {size[1]}.")

    def _locate(self, images: Tensor, size: Sequence[int]) -> tuple[Tensor, Grid]:
        """The part of the images that the kernel may read, and where the output's pixels lie in it."""
        self.check_size(size)
        source, target = tf.cast(tf.shape(images)[1:3], tf.float64), tf.constant(size, tf.float64)
        zero = tf.zeros(2, tf.float64)
        if self.resize_to:
            side = tf.reduce_min(source) if self.resize == "crop" else source
            resized = tf.floor(source * self.resize_to / side)
            return images, Grid(zero, source / resized, tf.round((resized - target) / 2), target)
        if self.resize == "pad":
            inner = tf.maximum(tf.floor(tf.cast(_inside(source, target), tf.float64)), 1)
            return images, Grid(zero, source / inner, zero, inner)
        if self.resize == "stretch":
            return images, Grid(zero, source / target, zero, target)
        box = tf.clip_by_value(tf.floor(source[::-1] * target / target[::-1]), 1, source)
        origin = tf.floor((source - box) / 2)
        if self.antialias and self.interpolation != "area":  # Pillow's kernel reaches past the edges of the crop
            return images, Grid(origin, box / target, zero, target)
        start, end = tf.cast(origin, tf.int32), tf.cast(origin + box, tf.int32)
        return images[:, start[0] : end[0], start[1] : end[1]], Grid(zero, box / target, zero, target)

    def _frame(self, resized: Tensor, images: Tensor, size: Sequence[int]) -> Tensor:
        """Add the bars of `"pad"`, and settle the static shape."""
        if self.resize == "pad":
            spare = tf.constant(size, tf.float32) - _inside(tf.shape(images)[1:3], size)
            before = tf.maximum(tf.cast(spare / 2, tf.int32), 0)
            after = size - tf.shape(resized)[1:3] - before
            resized = tf.pad(resized, [(0, 0), (before[0], after[0]), (before[1], after[1]), (0, 0)])
        return tf.ensure_shape(resized, (images.shape[0], *size, images.shape[3]))


def with_channels(picture: Tensor, channels: int) -> Tensor:
    """A grey or RGB picture of floats with 1 or 3 channels. Grey comes out the same whether it was stored as RGB."""
    if picture.shape[2] == channels:
        return picture
    if channels == 3:
        return tf.image.grayscale_to_rgb(picture)
    green = picture[..., 1:2]
    return green + tf.reduce_sum((picture - green) * LUMA, 2, keepdims=True)


def _inside(source: Any, target: Any) -> Tensor:
    """The source's sides once it fits inside the target. In float32, to round as `tf.image.resize_with_pad` does."""
    source = tf.cast(source, tf.float32)
    return source / tf.reduce_max(source / tf.cast(target, tf.float32))


def _is_whole(value: Any, least: int, most: int) -> bool:
    return isinstance(value, numbers.Real) and least <= float(value) <= most and float(value).is_integer()


def _as_colour(colour: Any) -> tuple[int, ...]:
    try:
        levels = ImageColor.getrgb(colour) if isinstance(colour, str) else colour
        levels = (levels,) * 3 if isinstance(levels, numbers.Real) else tuple(levels)
    except (TypeError, ValueError):
        levels = ()
    if len(levels) != 3 or not all(_is_whole(level, 0, 255) for level in levels):
        raise ValueError(
            "`background` must be a colour's name, a grey level from 0 to 255, or three such levels. "
            f"Received: background={colour!r}"
        )
    return tuple(map(int, levels))
