"""The report as one self-contained web page."""

import base64
import importlib.resources
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from keras_advdetect.data import ImageSet
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.evaluation import text
from keras_advdetect.evaluation.figures import THREATS
from keras_advdetect.evaluation.trials import Runner, Trial

PER_KIND = 6


class Exhibit(NamedTuple):
    caption: str
    truth: str
    answer: str
    score: float
    pictures: dict[str, str]  # data URLs, by what they show


def gallery(runner: Runner, clean: ImageSet, outputs: dict[str, np.ndarray]) -> dict[str, list[Exhibit]]:
    """A few images that were caught, missed and falsely flagged."""
    guard, spec, names = runner.guard, clean.spec, runner.guard.card.class_names

    def exhibit(caption: str, image: np.ndarray, source: ImageSet, found: dict[str, np.ndarray], row: int) -> Exhibit:
        answer, change = found["class_id"][row], spec.to_unit(image[None]) - spec.to_unit(source.images)
        shown = {
            "image": image[None],
            "reconstruction": np.reshape(guard.reconstruct(image[None], answer[None]), image[None].shape),
        }
        if reach := np.abs(change).max():
            shown[f"change ×{0.5 / reach:.0f}"] = spec.from_unit(0.5 + 0.5 * change / reach)
        truth, said = (str(names[label] if names else label) for label in (source.labels[0], answer))
        return Exhibit(
            caption, truth, said, float(found["score"][row]), {k: _picture(spec, v) for k, v in shown.items()}
        )

    found = {}
    for title, missed in (("Missed", True), ("Caught", False)):
        cases = [(trial, row) for trial in runner.trials for row in trial.pictures if trial.undetected()[row] == missed]
        found[title] = [
            exhibit(trial.name, trial.pictures[row], runner.clean[trial.rows[[row]]], trial.outputs, row)
            for trial, row in cases[:: max(len(cases) // PER_KIND, 1)][:PER_KIND]
        ]
    flagged = np.flatnonzero(outputs["is_adversarial"])[:PER_KIND]
    found["Falsely flagged"] = [
        exhibit("Clean", clean.images[row], clean[row : row + 1], outputs, row) for row in flagged
    ]
    return found


def render(
    figures: dict[str, Any], scores: np.ndarray, trials: Sequence[Trial], exhibits: dict[str, list[Exhibit]]
) -> str:
    from keras_advdetect.evaluation import charts  # noqa: PLC0415 - Matplotlib is slow to import

    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    drawn = {title: _url(data, "svg+xml") for title, data in charts.draw(figures, scores, trials).items()}
    return template.render(
        figures, verdict=text.verdict(figures), show=text.show, threats=THREATS, charts=drawn, gallery=exhibits
    )


def _picture(spec: InputSpec, images: np.ndarray) -> str:
    picture, file = spec.to_pictures(images)[0], io.BytesIO()
    image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
    image.thumbnail((128, 128))
    image.save(file, "PNG")
    return _url(file.getvalue(), "png")


def _url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
