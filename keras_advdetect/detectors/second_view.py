"""Shows the classifier the image again, with the likely attack turned around.

A step against the denoiser's estimate is a step in no particular direction for a clean or a noisy image. For an
attacked one it is a step back, and the winning class falls. That holds for attacks built to survive shifts too.
"""

from typing import Any

import keras
import numpy as np
from keras import KerasTensor, ops

from keras_advdetect import metrics
from keras_advdetect.backend.batching import batched, chunk_size, in_chunks
from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.denoiser import Denoiser
from keras_advdetect.detectors.base import Activations, Detector, TrainingSet, View
from keras_advdetect.detectors.margin import Leads
from keras_advdetect.progress import progress

CLEARLY_BETTER = 0.6  # a move blurs that signal, and an attacker can plan for it, so it must cut the misses to this


class SecondView(Detector):
    """A small network on how the logits and taps differ between the two views. Fitting may add a move."""

    name = "second_view"
    least_weight = 0.7

    def view(self, training: TrainingSet) -> View:
        def cleaned(images: KerasTensor) -> tuple[KerasTensor, KerasTensor]:
            return StepBack(training.budget / 5)(images, Denoiser.of(training)(images)[0])

        move = _best_move(training, cleaned)
        return lambda images: (move((both := cleaned(images))[0]), both[1])

    def features(self, seen: Activations) -> KerasTensor:
        assert seen.second is not None
        taps = [TapChange()(*pair) for pair in zip(seen.taps, seen.second.taps, strict=True)]
        change = LogitChange()(seen.logits, seen.second.logits)
        return ops.concatenate([Leads()(seen.logits), change, *taps, seen.second.notes], 1)


def _best_move(training: TrainingSet, cleaned: View) -> "Move":
    """Try each move on a few hundred rows, with a linear model in the network's place."""
    classifier, spec, images = training.classifier, training.spec, keras.Input(training.spec.unit_shape)
    count = max(2 * chunk_size(spec.shape), 64)
    sides = [training.rng.permutation(np.flatnonzero(training.attacked == side))[:count] for side in (False, True)]
    rows = np.concatenate(sides)

    def logits(unit: np.ndarray, move: Move) -> np.ndarray:
        return np.concatenate([classifier.predict(spec.from_unit(move(part))) for part in in_chunks(unit)])

    first = logits(training.images(rows), Move())
    used = ~training.attacked[rows] | (first.argmax(1) != training.labels[training.sources[rows]])
    first, rows = first[used], rows[used]
    attacked = training.attacked[rows]
    shown, size = batched(images, cleaned(images))(len(rows), lambda part: training.images(rows[part]))

    def misses(move: Move) -> float:
        second = logits(shown, move)
        table = np.concatenate([Leads()(first), LogitChange()(first, second), size, size**2], 1)
        table = np.tanh((table - table.mean(0)) / (2 * table.std(0) + 1e-6))
        ridge = table.T @ table + np.eye(table.shape[1])
        scores = table @ np.linalg.solve(ridge, table.T @ (attacked - attacked.mean()))
        worst = np.sort(scores[~attacked])[-max(len(sides[0]) // 8, 1) :]  # the flag works among these
        return 1.01 - metrics.auroc(worst, scores[attacked])

    moves = [Move(**options) for options in MOVES]
    with progress("Choosing the second view", None, training.verbose):
        return min(moves, key=lambda move: misses(move) * (CLEARLY_BETTER if move is moves[0] else 1))


MOVES: list[dict[str, Any]] = [{}, {"shift": 1}, {"shift": 1, "mirror": True}, {"crop": 1}]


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
