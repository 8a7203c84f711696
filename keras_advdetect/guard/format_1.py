"""What guards of format 1 need to keep opening, with the answers that they gave when they were saved.

Such a guard is one flat graph. Its file names the layers below, and its weights are stored under their class names, so
neither those names nor what the layers compute may change. Nothing else uses them.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import KerasTensor, ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.fusion import ScoreFusion
from keras_advdetect.components.whitening import LogEnergy
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.detectors.margin import LogitMargins
from keras_advdetect.guard.decision import CERTAIN, likely_class, runner_up
from keras_advdetect.guard.wiring import L2Distance


def is_format_1(guard: keras.Model) -> bool:
    return any(isinstance(layer, Verdict) for layer in guard.layers)


def inner_outputs(guard: keras.Model) -> dict[str, KerasTensor]:
    """The symbolic outputs that `inspect` adds to those of `predict`."""
    logits, flagged = guard.get_layer("logits").output, guard.output["is_adversarial"]
    return {
        "logits": logits,
        "detector_scores": guard.get_layer("evidence").output,
        "likely_class": likely_class(guard.output["class_id"], runner_up(logits), flagged),
    }


@keras.saving.register_keras_serializable("keras_advdetect")
class Evidence(ScoreFusion):
    """Format 1's score fusion."""


@keras.saving.register_keras_serializable("keras_advdetect")
class Leads(LogitMargins):
    """Format 1's logit margins."""


@keras.saving.register_keras_serializable("keras_advdetect")
class Border(keras.Layer):
    """Repeats the edge, so that 4x4 patches at stride 2 cover the image."""

    def call(self, images: Tensor) -> Tensor:
        _, height, width, _ = images.shape
        images = ops.pad(images, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), "symmetric")
        return ops.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "symmetric")


@keras.saving.register_keras_serializable("keras_advdetect")
class Unblock(keras.Layer):
    """Spreads each position's channels over a 2x2 block of pixels."""

    def call(self, blocks: Tensor, like: Tensor) -> Tensor:
        return tf.nn.depth_to_space(blocks, 2)[:, : like.shape[1], : like.shape[2]]


@keras.saving.register_keras_serializable("keras_advdetect")
class Energy(LogEnergy):
    """Format 1's logarithm of each component's energy."""


@keras.saving.register_keras_serializable("keras_advdetect")
class StepBack(keras.Layer):
    """Takes the estimate out, and goes on by `step` in root mean square. Also gives the estimate's size."""

    def __init__(self, step: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.step = step

    def call(self, images: Tensor, estimate: Tensor) -> tuple[Tensor, Tensor]:
        size = ops.sqrt(ops.mean(estimate * estimate, (1, 2, 3), keepdims=True) + 1e-10)
        return ops.clip(images - estimate * (1 + self.step / size), 0, 1), ops.log(size)[:, 0, 0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "step": self.step}


@keras.saving.register_keras_serializable("keras_advdetect")
class Move(keras.Layer):
    """Mirrors the image, shifts it down and right, or crops its border and scales it back. Sizes are in pixels."""

    def __init__(self, shift: int = 0, mirror: bool = False, crop: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shift, self.mirror, self.crop = shift, mirror, crop

    def call(self, images: Tensor) -> Tensor:
        _, height, width, _ = images.shape
        if self.mirror:
            images = ops.flip(images, 2)
        if self.shift:
            images = ops.pad(images, ((0, 0), (self.shift, 0), (self.shift, 0), (0, 0)), "symmetric")
            images = images[:, :height, :width]
        if self.crop:
            images = ops.image.resize(images[:, self.crop : -self.crop, self.crop : -self.crop], (height, width))
        return images

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "shift": self.shift, "mirror": self.mirror, "crop": self.crop}


@keras.saving.register_keras_serializable("keras_advdetect")
class LogitChange(keras.Layer):
    """What the second view makes of the first view's leading classes."""

    def call(self, first: Tensor, second: Tensor) -> Tensor:
        top, order = ops.top_k(first, min(first.shape[1], 6))
        same, best = ops.take_along_axis(second, order, 1), ops.max(second, 1, keepdims=True)
        change = second - first
        spread = ops.sqrt(ops.var(change, 1, keepdims=True) + 1e-6)
        return ops.concatenate([same - top, best - same, best, ops.log(spread)], 1)


@keras.saving.register_keras_serializable("keras_advdetect")
class TapChange(keras.Layer):
    """How far a tap's channel means moved, and whether they grew, on a logarithmic scale."""

    def call(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = (ops.mean(tap, tuple(range(1, len(tap.shape) - 1))) for tap in (first, second))
        sizes = [ops.log(ops.mean(values * values, 1) + 1e-8) for values in (first, second, second - first)]
        return ops.stack([sizes[1] - sizes[0], sizes[2] - sizes[0]], 1)


@keras.saving.register_keras_serializable("keras_advdetect")
class Half(keras.Layer):
    """The first or the second half of a batch."""

    def __init__(self, part: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.part = part

    def call(self, both: Tensor) -> Tensor:
        return ops.split(both, 2)[self.part]  # the gradient of a slice is several times slower

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "part": self.part}


@keras.saving.register_keras_serializable("keras_advdetect")
class Distance(L2Distance):
    """Format 1's reconstruction error."""


@keras.saving.register_keras_serializable("keras_advdetect")
class Verdict(keras.Layer):
    """Applies the threshold. Until it is calibrated it flags everything, as it does any image that it cannot judge."""

    activation = "softmax"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = keras.initializers.Constant(-CERTAIN)
        self.threshold = self.add_weight((), start, trainable=False, name="threshold")

    def call(self, unit: Tensor, logits: Tensor, distance: Tensor, evidence: Tensor) -> dict[str, Tensor]:
        # Written so that NaN, which fails every comparison, fails this one.
        usable = ops.all(ops.abs(unit - 0.5) <= 0.5 + InputSpec.SLACK, (1, 2, 3))
        score = ops.sum(evidence, 1) - self.threshold
        usable &= ops.isfinite(score) & ops.all(ops.isfinite(logits), 1)
        score = ops.where(usable, score, CERTAIN)
        return {
            "class_id": ops.cast(ops.argmax(ops.where(ops.isnan(logits), 0.0, logits), 1), "int64"),
            "is_adversarial": score > 0,
            # A number that JSON can carry, since TF Serving's REST answers are JSON.
            "reconstruction_error": ops.where(ops.isfinite(distance), distance, CERTAIN),
            "score": score,
            "probabilities": ops.softmax(logits),
        }
