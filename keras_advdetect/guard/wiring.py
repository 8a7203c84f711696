"""Joins the parts of a guard: from an image to the activations that detectors read, and from those to the outputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import KerasTensor, layers, ops

from keras_advdetect.backend import graph
from keras_advdetect.backend.part import Part
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier
from keras_advdetect.components.denoiser import Denoiser
from keras_advdetect.components.views import Transform, View
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.detectors.base import Activations, Score, ViewActivations


@dataclasses.dataclass(frozen=True)
class SharedParts:
    """The fitted parts that come before the detectors."""

    classifier: Classifier
    spec: InputSpec
    denoisers: Mapping[Denoiser, Part]
    views: Mapping[View, Transform]

    def activations(self, images: KerasTensor) -> Activations:
        """Run the denoisers, then the classifier on the images and their views in one batch, then its decoder."""
        network, decoder = self.classifier.network, self.classifier.decoder
        assert decoder is not None
        unit = _as_part("unit_scale", self.spec.to_unit_layers, images)
        denoised = {design: part(unit) for design, part in self.denoisers.items()}
        batches = [images]
        for view, transform in self.views.items():

            def changed(unit: KerasTensor, outputs: list[Any], view: View = view, run: Transform = transform) -> Any:
                return self.spec.from_unit_layers(run(unit, dict(zip(view.denoisers, outputs, strict=True))))

            batches.append(_as_part(view.name, changed, unit, [denoised[design] for design in view.denoisers]))
        batch = layers.Concatenate(0, name="stack_views")(batches) if self.views else images
        own, *others = SplitViews(len(batches), name="split_views")(network(batch))
        classes = TopClass(name="top_class")(own["logits"])
        distance = L2Distance(name="reconstruction_error")(images, decoder([own["code"], classes]))
        views = {
            view: ViewActivations(each["logits"], each.get("taps", []))
            for view, each in zip(self.views, others, strict=True)
        }
        return Activations(unit, own["logits"], own.get("taps", []), classes, distance, views, denoised)


def detect(seen: Activations, scorers: Mapping[str, Score]) -> KerasTensor:
    """Make each scorer a part with its name, and return their `(N, detectors)` scores."""
    scores = []
    for name, scorer in scorers.items():
        tensors: list[KerasTensor] = []
        seen.map(tensors.append)

        def outputs(values: Sequence[KerasTensor], scorer: Score = scorer) -> dict[str, KerasTensor]:
            fresh = iter(values)
            found = scorer(seen.map(lambda _: next(fresh)))
            found = found if isinstance(found, dict) else {"score": found}
            return {**found, "score": layers.Reshape((1,))(found["score"])}

        scores.append(_as_part(name, outputs, tensors)["score"])
    return layers.Concatenate(name="stack_scores")(scores) if len(scores) > 1 else scores[0]


def _as_part(name: str, function: Any, *args: Any) -> Any:
    """Call `function` on symbolic tensors as one named part, whose inputs are those of the tensors that it reads."""
    inputs = keras.tree.map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype), args)
    outputs, fresh = function(*inputs), keras.tree.flatten(inputs)
    read = {id(tensor) for node in graph.nodes(fresh, keras.tree.flatten(outputs)) for tensor in node.input_tensors}
    used = [(start, value) for start, value in zip(fresh, keras.tree.flatten(args), strict=True) if id(start) in read]
    starts, values = map(list, zip(*used, strict=True))
    return Part(starts, outputs, name=name)(values)


@keras.saving.register_keras_serializable("keras_advdetect")
class SplitViews(keras.Layer):
    """Cuts the classifier's outputs for a batch of `count` stacked views into those for each view."""

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count

    def call(self, outputs: dict[str, Any]) -> list[dict[str, Any]]:
        # A split, since the gradient of a slice is several times slower.
        pieces = [ops.split(tensor, self.count) for tensor in keras.tree.flatten(outputs)]
        return [keras.tree.pack_sequence_as(outputs, each) for each in zip(*pieces, strict=True)]

    def compute_output_spec(self, outputs: dict[str, Any]) -> list[dict[str, Any]]:
        return [keras.tree.map_structure(lambda x: KerasTensor(x.shape, x.dtype), outputs) for _ in range(self.count)]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "count": self.count}


@keras.saving.register_keras_serializable("keras_advdetect")
class TopClass(keras.Layer):
    """The class with the highest logit."""

    def call(self, logits: Tensor) -> Tensor:
        return ops.argmax(logits, 1)


@keras.saving.register_keras_serializable("keras_advdetect")
class L2Distance(keras.Layer):
    """The L2 distance between two batches of images, with a gradient at zero too."""

    def call(self, images: Tensor, redrawn: Tensor) -> Tensor:
        error = images - ops.reshape(redrawn, (-1, *images.shape[1:]))
        return ops.sqrt(ops.sum(error * error, tuple(range(1, len(images.shape)))) + 1e-12)
