"""Attacks as they really arrive: constrained, often not additive, and saved as 8-bit pictures or JPEG files.

They share no code with `kad.attacks`, so a guard cannot have learned a quirk of their implementation. Each takes signed
gradient steps on parameters in [-1, 1], knows nothing of the guard, and stops at a logit margin of 3.
"""

import dataclasses
import io
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from PIL import Image

Render = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # from clean images and parameters to attacked images

STEPS = 40
MARGIN = 3.0


@dataclasses.dataclass(frozen=True)
class Realistic:
    """One family.

    Attributes:
        shape: Of one image's parameters.
        step: Of the parameters' range from 0 to 1.
        like_fitting: Whether the default guard is fitted on a close relative.
        quality: Of the JPEG file that the result is saved as, if it is.
    """

    render: Render
    shape: tuple[int, ...]
    step: float
    like_fitting: bool
    quality: int | None = None

    def run(self, logits: Callable[[tf.Tensor], tf.Tensor], images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        specs = [tf.TensorSpec((None, *shape)) for shape in (images.shape[1:], self.shape, images.shape[1:])]

        @tf.function(input_signature=specs[:2], autograph=False)
        def render(clean: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
            return tf.clip_by_value(self.render(clean, parameters), 0, 1)

        @tf.function(input_signature=[*specs, tf.TensorSpec([None], tf.int64)], autograph=False)
        def slope(clean: tf.Tensor, parameters: tf.Tensor, saved: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
            drawn = tf.clip_by_value(self.render(clean, parameters), 0, 1)
            found = logits(drawn + tf.stop_gradient(saved - drawn))  # the gradient passes straight through saving
            own = tf.one_hot(labels, found.shape[1])
            margins = tf.reduce_max(found - 1e4 * own, 1) - tf.reduce_sum(found * own, 1)
            return [tf.sign(tf.gradients(margins, parameters)[0]), margins]

        result, size = images.copy(), max(2**18 // images[0].size * 2, 4)
        for start in range(0, len(images), size):
            rows = np.arange(len(images))[start : start + size]
            parameters = np.zeros((len(rows), *self.shape), np.float32)
            for _ in range(STEPS):
                result[rows] = saved_as_pictures(render(images[rows], parameters).numpy(), self.quality)
                signs, margins = slope(images[rows], parameters, result[rows], labels[rows].astype(np.int64))
                left = margins.numpy() < MARGIN
                rows, parameters = rows[left], np.clip(parameters + self.step * signs.numpy(), -1, 1)[left]
                if not len(rows):
                    break
        return result


def saved_as_pictures(images: np.ndarray, quality: int | None = None) -> np.ndarray:
    """Images in [0, 1], after a trip through 8 bits and perhaps a JPEG file."""
    pictures = np.round(255 * images.clip(0, 1)).astype(np.uint8)
    for picture in pictures if quality else ():
        Image.fromarray(picture.squeeze()).save(file := io.BytesIO(), "JPEG", quality=quality)
        picture[:] = np.asarray(Image.open(file)).reshape(picture.shape)
    return pictures / np.float32(255)


def families(shape: tuple[int, ...], epsilon: float) -> dict[str, Realistic]:
    """Twelve families, around an L∞ budget `epsilon`. Those on colour alone are left out for grey images."""
    height, width, channels = shape

    def coarse(factor: int, depth: int = channels) -> tuple[int, ...]:
        return height // factor, width // factor, depth

    def enlarged(parameters: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(parameters, (height, width))

    def additive(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return images + epsilon * parameters

    def smooth(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return images + 1.5 * epsilon * enlarged(parameters)

    side = round((0.02 * height * width) ** 0.5 + 0.2)

    def patch(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        top, left = height // 3, width // 2
        return images + tf.pad(parameters, [(0, 0), (top, height - top - side), (left, width - left - side), (0, 0)])

    def warp(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        """Each pixel moves by up to half of its size, down and then across."""
        for axis, flow in zip((1, 2), tf.split(0.5 * enlarged(parameters), 2, 3), strict=True):
            before, after = (_neighbours(images, axis, offset) for offset in (-1, 1))
            images += flow * (after - before) / 2 + tf.abs(flow) * (after + before - 2 * images) / 2
        return images

    def tone_curves(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        """Each channel gets a curve through 32 points, the same for the whole image."""
        weights = tf.nn.relu(1 - tf.abs(31 * images[..., None] - tf.range(32.0)))
        return images + 2 * epsilon * tf.einsum("nhwck,nck->nhwc", weights, parameters)

    def chroma(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return images + epsilon * tf.image.yuv_to_rgb(tf.pad(parameters, [(0, 0)] * 3 + [(1, 0)]))

    def band(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        """Only the middle frequencies of the whole image's cosine transform."""
        rows, columns = (
            np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, size // 4 + np.arange(size // 4)), dtype=np.float32)
            for size in (height, width)
        )
        waves = tf.einsum("hi,nijc,wj->nhwc", rows, parameters, columns)
        return images + waves * (8 * epsilon / (height * width) ** 0.5)

    def sharpness(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        """Each pixel is blurred or sharpened, so flat regions stay as they are."""
        return images + parameters * (images - tf.nn.avg_pool2d(images, 3, 1, "SAME"))

    def shading(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return images * (1 + 6 * epsilon * enlarged(parameters))

    found = {
        "Luminance only": Realistic(additive, coarse(1, 1), 1 / 8, True),
        "Saved as JPEG 75": Realistic(additive, shape, 1 / 8, True, 75),
        "Saved as JPEG 90": Realistic(additive, shape, 1 / 8, True, 90),
        "Half resolution": Realistic(smooth, coarse(2), 1 / 12, True),
        "Quarter resolution": Realistic(smooth, coarse(4), 1 / 12, True),
        "Patch, 2% of the image": Realistic(patch, (side, side, channels), 1 / 16, True),
        "Warp": Realistic(warp, coarse(2, 2), 1 / 10, True),
        "Tone curves": Realistic(tone_curves, (channels, 32), 1 / 10, True),
        "Chroma only": Realistic(chroma, coarse(1, 2), 1 / 12, False),
        "Middle frequencies": Realistic(band, coarse(4), 1 / 8, True),
        "Local sharpness": Realistic(sharpness, coarse(1, 1), 1 / 10, True),
        "Shading": Realistic(shading, coarse(3, 1), 1 / 12, True),
    }
    return {name: family for name, family in found.items() if channels == 3 or name != "Chroma only"}


def held_out_families(shape: tuple[int, ...], epsilon: float) -> dict[str, Realistic]:
    """Four more, which are unlike anything in fitting and played no part in choosing the guard's design."""
    height, width, channels = shape
    border = max(height // 32, 1)
    frame = 1 - np.pad(
        np.ones((height - 2 * border, width - 2 * border, 1), np.float32), [(border,) * 2] * 2 + [(0, 0)]
    )
    dots = np.float32(np.random.default_rng(0).random((height, width, 1)) < 0.05)

    def stripes(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        return images + 1.5 * epsilon * (parameters[:, :height, None] + parameters[:, None, height:])

    def ghosting(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        """Each region is blended a little with the picture turned upside down."""
        return images + 8 * epsilon * tf.image.resize(parameters, (height, width)) * (images[:, ::-1] - images)

    return {
        "A thin frame": Realistic(lambda images, parameters: images + 0.5 * frame * parameters, shape, 1 / 16, False),
        "5% of the pixels": Realistic(
            lambda images, parameters: images + 0.4 * dots * parameters, shape, 1 / 16, False
        ),
        "Whole rows and columns": Realistic(stripes, (height + width, channels), 1 / 12, False),
        "Ghosting": Realistic(ghosting, (height // 2, width // 2, 1), 1 / 12, False),
    }


def _neighbours(images: tf.Tensor, axis: int, offset: int) -> tf.Tensor:
    return tf.gather(images, np.clip(np.arange(images.shape[axis]) + offset, 0, images.shape[axis] - 1), axis=axis)
