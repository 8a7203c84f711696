"""The guarded model."""

import dataclasses
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import KerasTensor

from keras_advdetect import calibration
from keras_advdetect.classifier import Classifier, Labelled, batched, batches, familiar, read
from keras_advdetect.classifier.snapshot import unloadable
from keras_advdetect.files import PathLike, replacing
from keras_advdetect.guard.card import FORMAT_VERSION, Card
from keras_advdetect.progress import Advance, Verbose, progress

Tensor = Any

OUTPUTS = ("class_id", "is_adversarial", "reconstruction_error")  # what a service may tell anyone
MAX_COPIED_BYTES = 64 << 20


@keras.saving.register_keras_serializable("keras_advdetect")
class GuardedModel(keras.Model):
    """A classifier with its detectors. `fit_detectors` makes one.

    Calling it, or `predict`, gives `class_id`, `is_adversarial`, `reconstruction_error`, `score` and
    `probabilities`, with one row for each image.
    """

    card: Card
    _classifier: Classifier | None = None

    @property
    def classifier(self) -> Classifier:
        """The classifier inside, with the decoder and the score, as attacks need it."""
        if self._classifier is None:
            network, decoder = self.get_layer("classifier"), self.get_layer("decoder")
            self._classifier = Classifier.from_parts(network, decoder, self.card.pixels)
            ends = self.get_layer("logits").output, self.output["score"], self.output["reconstruction_error"]
            self._classifier.judge = self.input, ends
        return self._classifier

    @property
    def detector_scores(self) -> KerasTensor:
        """The symbolic `(N, detectors)` parts that add up to the score, before the threshold is taken off."""
        return self.get_layer("evidence").output

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """As Keras's, with a batch size that suits the images: 32 is too few digits, and too many photos."""
        batch_size = batch_size or batches.batch_size(self.card.pixels.shape)
        if isinstance(x, np.ndarray) and x.nbytes > MAX_COPIED_BYTES:
            x = _Slices(x, batch_size)
        return super().predict(x, batch_size, *args, **kwargs)

    def inspect(self, images: np.ndarray, on_batch: Advance = int) -> dict[str, np.ndarray]:
        """As `predict`, with `logits` and `detector_scores` too."""
        compiled = self.classifier.compiled
        if "inspect" not in compiled:
            inner = {"logits": self.get_layer("logits").output, "detector_scores": self.detector_scores}
            compiled["inspect"] = batched(self.input, {**self.output, **inner})
        return compiled["inspect"](self.classifier.conform(images), on_batch=on_batch)

    def reconstruct(self, images: Tensor, classes: Tensor) -> Tensor:
        """Redraw each image from the features of the given class."""
        code = self.get_layer("classifier")(keras.ops.cast(images, "float32"))["code"]
        return self.get_layer("decoder")([code, keras.ops.cast(classes, "int32")])

    def read(self, ds: Any, limit: int, seed: int = 0, *, needed: int = 1, verbose: Verbose = False) -> Labelled:
        """Up to `limit` images of `ds`, read as they were in fitting, less any that the detectors learned from."""
        card = self.card
        clean = read(
            self.classifier,
            ds,
            limit + len(card.fitted_on),
            seed,
            needed=needed,
            split="test",
            pixels=card.pixels,
            class_names=card.class_names,
            verbose=verbose,
        ).without(card.fitted_on)
        if not len(clean):
            raise ValueError("The guard was fitted on every one of these images. Give it images that it has not seen.")
        return clean[:limit]

    def calibrate(self, ds: Any, fpr: float = 0.01, *, verbose: Verbose = "auto") -> "GuardedModel":
        """Move the threshold so that at most `fpr` of clean images like those of `ds` are flagged."""
        needed = calibration.images_needed(fpr)
        clean = self.read(ds, max(20_000, 20 * needed), needed=needed, verbose=verbose)
        return self.calibrate_by(lambda scores: calibration.threshold(scores, fpr), clean, fpr, verbose)

    def calibrate_by(
        self, rule: Callable[[np.ndarray], float], clean: Labelled, fpr: float | None, verbose: Verbose = False
    ) -> "GuardedModel":
        """Set the threshold to what `rule` makes of the clean scores."""
        rng = np.random.default_rng(0)
        with progress("Calibrating", len(clean), verbose) as advance:
            found = self.inspect(clean.images, advance)
        scores = [found["detector_scores"]]
        if memorised := fpr is not None and familiar.memorised(self.classifier, clean, found["logits"]):
            with progress("Calibrating on warped copies", len(clean), verbose) as advance:
                parts = [self.inspect(familiar.warped(part, rng))["detector_scores"] for part in clean.parts(advance)]
            scores.append(np.concatenate(parts))
        threshold = max(rule(each.sum(1)) for each in scores)
        if not np.isfinite(threshold):
            raise ValueError("The guard's scores on these images are not finite, so no threshold can be set.")
        # The last bits of a score differ between batches and exports. Keep the image at the threshold below it.
        self.get_layer("verdict").threshold.assign(threshold + 1e-5 * abs(threshold))
        self.card = dataclasses.replace(self.card, fpr=fpr, calibration_images=len(clean), memorised=memorised)
        self._classifier = None  # its compiled attacks hold the old threshold
        return self

    def save(self, filepath: PathLike, overwrite: bool = True, **kwargs: Any) -> None:
        """Write one `.keras` file, whole or not at all."""
        if Path(filepath).suffix != ".keras":
            raise ValueError(f"A guard is saved as a .keras file. For TF Serving, use `export`. Received: {filepath}")
        if problems := unloadable(self):
            raise ValueError(f"This guard could not be loaded again: {'; '.join(problems)}. Mend that, and fit again.")
        if not overwrite and Path(filepath).exists():
            raise FileExistsError(f"{filepath} exists.")
        with replacing(filepath) as partial:
            super().save(partial, **kwargs)

    def get_config(self) -> dict[str, Any]:
        # As text, which Keras neither walks nor rewrites.
        return {**super().get_config(), "format_version": FORMAT_VERSION, "card": json.dumps(self.card.to_dict())}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "GuardedModel":
        config = dict(config)
        if (version := config.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(
                f"This guard has format version {version}, and this keras-advdetect reads up to {FORMAT_VERSION}. "
                "It was saved by a newer release: upgrade keras-advdetect."
            )
        card = Card.from_dict(json.loads(config.pop("card")))
        guard = super().from_config(config, custom_objects)
        guard.card = card
        return guard


class _Slices(keras.utils.PyDataset):
    """A large array a batch at a time, since Keras would copy the whole of it twice."""

    def __init__(self, images: np.ndarray, size: int) -> None:
        super().__init__()
        self.images, self.size = images, size

    def __len__(self) -> int:
        return -(-len(self.images) // self.size)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.images[index * self.size :][: self.size].astype(np.float32)


def load(path: PathLike) -> keras.Model:
    """A classifier or a guard from a `.keras` or `.h5` file, in safe mode."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a file. Expected a model saved as .keras or .h5.")
    if Path(path).suffix == ".keras" and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a whole .keras file.")
    return keras.saving.load_model(path, compile=False)
