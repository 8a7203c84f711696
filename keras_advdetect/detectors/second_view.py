"""Detectors that compare the classifier's answer with its answers on changed copies of the image."""

from collections.abc import Sequence
from typing import ClassVar

import keras
import numpy as np
from keras import KerasTensor, ops

from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.crops import rms
from keras_advdetect.components.heads import candidate_head
from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.components.views import Denoised, Geometric, View
from keras_advdetect.detectors.base import Activations, Detector, Score

CANDIDATES = 4  # classes that are considered as an attacked image's true one
RISE = 0.5  # how much a class's rise in the views counts, beside its logit there, in making it a candidate


class GeometricView(Detector):
    """Flags images whose class does not hold when they are mirrored and shifted. It takes no arguments.

    It runs the classifier once more, and never looks at the perturbation, so it also catches kinds of attack that
    fitting has not met (after Tian, Yang and Cai, 2018). It misses attacks that were averaged over shifts and mirrors.
    It also gives the guard's `likely_class`.

    Example:
        >>> guard = kad.fit_detectors(model, ds, detectors=[GeometricView(), PixelHead()])
    """

    name = "geometric"
    views: ClassVar[tuple[View, ...]] = (Geometric(),)
    weight = 0.06

    def features(self, seen: Activations) -> list[KerasTensor]:
        denoised = [seen.denoised[denoiser] for view in self.views for denoiser in view.denoisers]
        return CandidateFeatures()(
            [seen.logits, *(seen.views[view].logits for view in self.views)],
            [outputs[key] for outputs in denoised for key in sorted(outputs)],
        )

    def fit(self, training: TrainingSet, features: Sequence[np.ndarray]) -> Score:
        head = candidate_head(training, *features)

        def score(seen: Activations) -> dict[str, KerasTensor]:
            values, candidates = self.features(seen)
            return BestCandidate()(head(values), candidates)

        return score


class SecondView(GeometricView):
    """The guard's main detector: weighs the geometric view, the denoised view and the pixels together.

    It takes no arguments, and runs the classifier twice more. For each likely class it asks how far that class rose in
    the two views, how far the winner fell, and how much the denoisers found. It also gives the guard's `likely_class`.

    Example:
        >>> guard = kad.fit_detectors(model, ds, detectors=[SecondView(), Margin()])
    """

    name = "second_view"
    views = (Geometric(), Denoised())
    weight = 1.0


@keras.saving.register_keras_serializable("keras_advdetect")
class CandidateFeatures(keras.Layer):
    """Picks K classes that the image may have had before an attack, and describes each: `(N, K, F)` and `(N, K)`."""

    def call(self, logits: list[Tensor], denoised: list[Tensor]) -> list[Tensor]:
        """`logits` has the image's own first, and then each view's. `denoised` holds estimates and scores."""
        own, *views = logits
        top, order = ops.top_k(own, 2)
        winner, mean = order[:, :1], sum(views) / len(views)
        others = ops.where(ops.arange(own.shape[1], dtype="int32") == winner, -np.inf, mean + RISE * (mean - own))
        _, candidates = ops.top_k(others, min(CANDIDATES, own.shape[1] - 1))

        def of(classes: Tensor, values: Tensor) -> Tensor:
            return ops.take_along_axis(values, classes, 1)

        margin, best = top[:, :1] - top[:, 1:], top[:, :1]
        features = [ops.log(margin + 0.005), margin, best - of(candidates, own), best - ops.mean(own, 1, keepdims=True)]
        for view in views:
            change = view - own - ops.mean(view - own, 1, keepdims=True)
            fall, rise = of(winner, change), of(candidates, change)
            # How far the other classes moved shows how much of this pair's move is the view's usual noise.
            rest = ops.sum(change * change, 1, keepdims=True) - fall * fall - rise * rise
            behind = ops.max(view, 1, keepdims=True) - of(candidates, view)
            features += [fall, rise, behind, 0.5 * ops.log(ops.maximum(rest, 1e-2))]
        features += [0.5 * ops.log(ops.var(view - views[0], 1, keepdims=True) + 1e-6) for view in views[1:]]
        features += [ops.log(rms(each))[:, 0, 0] if len(each.shape) == 4 else each for each in denoised]
        return [ops.stack([each + ops.zeros_like(candidates, "float32") for each in features], 2), candidates]


@keras.saving.register_keras_serializable("keras_advdetect")
class BestCandidate(keras.Layer):
    """From each candidate's log-odds, those of any attack at all, and the likeliest candidate."""

    def call(self, odds: Tensor, candidates: Tensor) -> dict[str, Tensor]:
        odds = odds[..., 0]
        best = ops.take_along_axis(candidates, ops.top_k(odds, 1)[1], 1)[:, 0]
        return {"score": ops.logsumexp(odds, 1), "likely_class": best}
