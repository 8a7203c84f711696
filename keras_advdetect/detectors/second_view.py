"""Shows the classifier the image again, denoised and moved. An attack rarely survives that, and a clean image does."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, ops

from keras_advdetect import metrics
from keras_advdetect.classifier import batch_size, batched
from keras_advdetect.detectors.base import Detector, Seen, Training, View
from keras_advdetect.detectors.denoiser import Denoiser
from keras_advdetect.detectors.margin import Leads

Tensor = Any


@dataclasses.dataclass(frozen=True)
class SecondView(Detector):
    """A small network on how the logits and taps differ between the two views. Fitting chooses the move.

    Attributes:
        denoise: How many times the denoiser's estimate is taken out. More than once turns an attack around.
    """

    denoise: float = 1.5

    name = "second_view"
    least_weight = 0.5

    def view(self, training: Training) -> View:
        def cleaned(images: KerasTensor) -> KerasTensor:
            if not self.denoise:
                return images
            return ops.clip(images - self.denoise * Denoiser.of(training)(images)[0], 0, 1)

        count, images = 2 * batch_size(training.pixels.shape), keras.Input(training.pixels.unit_shape)
        sides = [training.rng.permutation(np.flatnonzero(training.attacked == side))[:count] for side in (False, True)]
        shown, attacked = training.images(np.concatenate(sides)), training.attacked[np.concatenate(sides)]
        first = training.classifier.predict(training.pixels.from_unit(shown))
        winner = np.eye(first.shape[1], dtype=bool)[first.argmax(1)]
        fooled = attacked & (first.argmax(1) != training.labels[training.sources[np.concatenate(sides)]])
        shown = batched(images, cleaned(images))(shown)

        def worth(move: Move) -> float:
            second = training.classifier.predict(training.pixels.from_unit(np.asarray(move(shown))))
            loss = np.where(winner, -np.inf, second).max(1) - second[winner]
            worst = np.sort(loss[~attacked])[-max(len(sides[0]) // 8, 1) :]  # the flag works among these
            return metrics.auroc(worst, loss[fooled]) + 0.1 * metrics.auroc(loss[~attacked], loss[fooled])

        move = max((Move(**options) for options in MOVES), key=worth)
        return lambda images: move(cleaned(images))

    def features(self, seen: Seen) -> KerasTensor:
        assert seen.second_taps is not None
        taps = [TapChange()(*pair) for pair in zip(seen.taps, seen.second_taps, strict=True)]
        return ops.concatenate([Leads()(seen.logits), LogitChange()(seen.logits, seen.second_logits), *taps], 1)


MOVES: list[dict[str, Any]] = [{}, {"shift": 1}, {"shift": 1, "mirror": True}, {"crop": 1}]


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
