"""Why one image was flagged."""

import base64
import dataclasses
import html
import io
import os
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advdetect.backend import frozen
from keras_advdetect.backend.cache import cached
from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.denoiser import BROAD
from keras_advdetect.data import pictures
from keras_advdetect.files import PathLike, replacing
from keras_advdetect.guard.decision import CERTAIN

REGIONS = (
    *("top left", "top", "top right"),
    *("left", "centre", "right"),
    *("bottom left", "bottom", "bottom right"),
)
CONCENTRATED = 0.3  # a ninth of the picture that holds this share of the evidence is named
SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Why a guard flagged an image, or did not. Print it, show it in a notebook, or `save` it as a picture.

    Attributes:
        is_adversarial: Whether the image is flagged.
        score: The guard's score, which is above zero for a flagged image.
        class_id: The classifier's answer.
        likely_class: The class that the image most likely had before the attack.
        detector_scores: Each detector's part of the score, by its name. The image is flagged when they add up to more
            than `threshold`.
        picture: The image in 8 bits, `(H, W, C)`.
        heatmap: `(H, W)` in [0, 1]: how much the suspected perturbation at each place does for the classifier's
            answer. It shows a patch well. Other attacks are spread over the picture.
    """

    is_adversarial: bool
    score: float
    class_id: int
    likely_class: int
    detector_scores: dict[str, float]
    threshold: float
    picture: np.ndarray
    heatmap: np.ndarray
    class_names: tuple[str, ...] | None = None

    def __str__(self) -> str:
        if self.score == CERTAIN:
            return "Flagged, because the guard cannot judge it: its values are not finite, or not in the guard's range."
        width = max(map(len, self.detector_scores))
        parts = sorted(self.detector_scores.items(), key=lambda item: -item[1])
        return "\n".join(
            [
                self._headline,
                f"The detectors add up to {sum(self.detector_scores.values()):.2f}, and the threshold is "
                f"{self.threshold:.2f}:",
                *(f"  {name:{width}} {value:7.2f}" for name, value in parts),
                self._where,
            ]
        )

    __repr__ = __str__

    def save(self, path: PathLike) -> None:
        """Draw the image, its heatmap and the detectors' scores in a `.png`, `.jpg`, `.svg` or `.pdf` file."""
        if Path(path).suffix.lower() not in SUFFIXES:
            raise ValueError(f"An explanation is saved as one of {', '.join(SUFFIXES)}. Received: {path}")
        with replacing(path) as partial:
            self._figure().savefig(partial)

    def _repr_html_(self) -> str:
        self._figure().savefig(file := io.BytesIO(), format="png")
        source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return f'<img alt="{html.escape(self._headline)}" src="{source}"><pre>{html.escape(str(self))}</pre>'

    @property
    def _headline(self) -> str:
        said, likely = (
            repr(self.class_names[index]) if self.class_names else f"class {index}"
            for index in (self.class_id, self.likely_class)
        )
        if self.is_adversarial:
            return f"Flagged. The classifier says {said}. If this is an attack, it was most likely {likely}."
        return f"Not flagged. The classifier says {said}."

    @property
    def _where(self) -> str:
        ninths = [cell.sum() for band in np.array_split(self.heatmap, 3) for cell in np.array_split(band, 3, 1)]
        if (share := max(ninths) / max(sum(ninths), 1e-12)) < CONCENTRATED:
            return "The suspected perturbation is spread over the picture."
        return f"{share:.0%} of the suspected perturbation's effect is at the {REGIONS[np.argmax(ninths)]}."

    def _figure(self) -> Any:
        from matplotlib.figure import Figure  # noqa: PLC0415 - Matplotlib is slow to import

        figure = Figure((10, 3.6), layout="constrained")
        figure.suptitle(textwrap.fill(str(self).splitlines()[0], 110), parse_math=False)
        image, where, detectors = figure.subplots(1, 3)
        image.imshow(self.picture if self.picture.shape[2] == 3 else self.picture[..., 0], "gray", vmin=0, vmax=255)
        where.imshow(self.picture.mean(2), "gray", vmin=0, vmax=255)
        where.imshow(self.heatmap, "inferno", alpha=0.7, vmin=0, vmax=1)
        for axes, title in ((image, "The image"), (where, "Suspected perturbation")):
            axes.set_title(title)
            axes.axis("off")
        values = np.nan_to_num([*self.detector_scores.values(), sum(self.detector_scores.values())])
        detectors.barh(range(len(values)), values, color=["tab:blue"] * (len(values) - 1) + ["tab:grey"])
        detectors.set_yticks(range(len(values)), [*self.detector_scores, "total"], parse_math=False)
        detectors.axvline(max(self.threshold, 0), color="black", linestyle=":", label="threshold")
        detectors.set_title("Detectors")
        detectors.invert_yaxis()
        detectors.legend(loc="center right")
        return figure


def explain(guard: Any, image: Any) -> Explanation:
    spec = guard.card.pixels
    image = pictures.model_input(image, spec) if isinstance(image, str | bytes | os.PathLike) else np.asarray(image)
    if image.squeeze().shape != np.empty(spec.shape).squeeze().shape:
        raise ValueError(f"Expected one image of shape {spec.shape}. Received: an array of shape {image.shape}")
    images = np.float32(image).reshape(1, *spec.shape)
    out = {name: values[0] for name, values in guard.inspect(images).items()}
    rival = out["likely_class"] if out["is_adversarial"] else np.argsort(out["logits"])[-2]
    direction = np.float32(np.arange(len(out["logits"])) == out["class_id"]) - (np.arange(len(out["logits"])) == rival)
    heatmap = np.nan_to_num(cached(guard, "heatmap", lambda: _heatmap_function(guard))(images, direction[None]))
    return Explanation(
        is_adversarial=bool(out["is_adversarial"]),
        score=float(out["score"]),
        class_id=int(out["class_id"]),
        likely_class=int(out["likely_class"]),
        detector_scores=dict(zip(guard.card.detectors, out["detector_scores"].tolist(), strict=True)),
        threshold=guard.threshold,
        picture=spec.to_pictures(np.nan_to_num(images))[0],
        heatmap=heatmap / max(heatmap.max(), 1e-12),
        class_names=guard.card.class_names,
    )


def _heatmap_function(guard: Any) -> Any:
    """Gradient times perturbation: to first order, how much the logit margin would move if it were taken out."""
    network, spec = guard.classifier.network, guard.card.pixels
    logits_of = frozen.freeze(network.input, network.output["logits"], hold=frozen.shared)
    window = max(min(spec.shape[:2]) // 32 * 2 + 1, 3)

    def perturbation(unit: Tensor) -> Tensor:
        if any(part.name == BROAD.name for part in guard.layers):
            return frozen.never_alone(guard.get_layer(BROAD.name))(unit)["estimate"]
        return unit - tf.nn.avg_pool2d(unit, 3, 1, "SAME")  # with no denoiser, all fine detail is suspect

    def heatmap(images: Tensor, direction: Tensor) -> Tensor:
        unit = spec.to_unit(images)
        (gradient,) = tf.gradients(logits_of(spec.from_unit(unit)), unit, direction, unconnected_gradients="zero")
        effect = tf.reduce_sum(tf.abs(gradient * perturbation(unit)), 3, keepdims=True)
        return tf.nn.avg_pool2d(effect, window, 1, "SAME")[0, ..., 0]

    return tf.function(heatmap, autograph=False)
