"""The report as one self-contained web page."""

import base64
import importlib.resources
import io
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from keras_advdetect.data import ImageSet
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.evaluation import text
from keras_advdetect.evaluation.figures import THREATS, Figures, class_name
from keras_advdetect.evaluation.trials import Outputs, Runner

PER_KIND = 6  # exhibits of each kind
MAX_CLASSES = 20  # rows in the table of false alarms by class


class Exhibit(NamedTuple):
    caption: str
    truth: str
    answer: str
    score: float
    pictures: dict[str, str]  # data URLs, by what they show


class Evidence(NamedTuple):
    """What the page shows beyond the figures.

    Attributes:
        scores: Those of the clean images, and of each attacker's successful attacks.
        gallery: A few images that were missed, caught and falsely flagged.
    """

    scores: dict[str, np.ndarray]
    gallery: dict[str, list[Exhibit]]

    @classmethod
    def of(cls, runner: Runner, clean: ImageSet, outputs: Outputs) -> "Evidence":
        scores = {"clean": outputs["score"]}
        for threat in THREATS:
            if trials := [trial for trial in runner.trials if trial.threat == threat and trial.fooled().any()]:
                scores[threat] = np.concatenate([trial.outputs["score"][trial.fooled()] for trial in trials])
        return cls(scores, _gallery(runner, clean, outputs))


def render(figures: Figures, evidence: Evidence) -> str:
    from keras_advdetect.evaluation import charts  # noqa: PLC0415 - Matplotlib is slow to import

    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    classes = sorted(figures["clean"]["classes"].items(), key=lambda item: -item[1]["false_alarm_rate_interval"][0])
    return template.render(
        figures,
        figures=figures,
        text=text,
        threats=THREATS,
        classes=classes[:MAX_CLASSES],
        charts=[(chart, _url(chart.svg, "svg+xml")) for chart in charts.draw(figures, evidence.scores)],
        gallery=evidence.gallery,
    )


def _gallery(runner: Runner, clean: ImageSet, outputs: Outputs) -> dict[str, list[Exhibit]]:
    guard, spec = runner.guard, clean.spec

    def exhibit(caption: str, image: np.ndarray, source: ImageSet, found: Outputs, row: int) -> Exhibit:
        images, answer = np.nan_to_num(image[None]), found["class_id"][row]
        shown = {"image": images, "reconstruction": np.reshape(guard.reconstruct(images, answer[None]), images.shape)}
        change = spec.to_unit(images) - spec.to_unit(source.images)
        if largest := np.abs(change).max():
            shown[f"change ×{0.5 / largest:.1f}"] = spec.from_unit(0.5 + 0.5 * change / largest)
        truth, said = (class_name(guard.card, label) for label in (source.labels[0], answer))
        pictures = {name: _picture(spec, each) for name, each in shown.items()}
        return Exhibit(caption, truth, said, float(found["score"][row]), pictures)

    gallery = {}
    for title, missed in (("Missed", True), ("Caught", False)):
        cases = [(trial, row) for trial in runner.trials for row in trial.pictures if trial.undetected()[row] == missed]
        gallery[title] = [
            exhibit(trial.name, trial.pictures[row], runner.clean[trial.rows[[row]]], trial.outputs, row)
            for trial, row in cases[:: max(len(cases) // PER_KIND, 1)][:PER_KIND]
        ]
    flagged = np.flatnonzero(outputs["is_adversarial"])[:PER_KIND]
    gallery["Falsely flagged"] = [
        exhibit("Clean", clean.images[row], clean[row : row + 1], outputs, row) for row in flagged
    ]
    return gallery


def _picture(spec: InputSpec, images: np.ndarray) -> str:
    picture, file = spec.to_pictures(images)[0], io.BytesIO()
    image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
    image.thumbnail((128, 128))
    image.save(file, "PNG")
    return _url(file.getvalue(), "png")


def _url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
