"""The guarded model."""

import json
from typing import Any

import keras
import numpy as np
from keras import KerasTensor

from keras_advdetect.backend import batching
from keras_advdetect.backend.batching import batched
from keras_advdetect.backend.cache import cached, clear_cache
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier, Snapshot
from keras_advdetect.classifier.copying import COPY
from keras_advdetect.guard.calibrating import Calibration
from keras_advdetect.guard.card import FORMAT_VERSION, Card
from keras_advdetect.guard.storage import Storage
from keras_advdetect.progress import Advance

OUTPUTS = ("class_id", "is_adversarial", "reconstruction_error")  # what a service may tell anyone
MAX_COPIED_BYTES = 64 << 20


@keras.saving.register_keras_serializable("keras_advdetect")
class GuardedModel(Calibration, Storage):
    """A classifier with its detectors. `fit_detectors` makes one.

    Calling it, or `predict`, gives `class_id`, `is_adversarial`, `reconstruction_error`, `score` and
    `probabilities`, with one row for each image.
    """

    card: Card

    @property
    def snapshot(self) -> Snapshot:
        """The classifier inside, with its decoder."""
        network, spec = self.get_layer("classifier"), self.card.pixels
        outputs = {layer.name.partition(COPY)[0]: [layer.output] for layer in network.layers}
        return Snapshot(network, self.get_layer("decoder"), spec.dtype, spec.bounds, outputs)

    @property
    def classifier(self) -> Classifier:
        """The classifier inside, without the detectors."""
        return Classifier(self)

    @property
    def all_outputs(self) -> dict[str, KerasTensor]:
        """The symbolic outputs of `inspect`."""
        logits = self.get_layer("logits").output
        likely = keras.ops.cast(keras.ops.top_k(logits, 2)[1][:, 1], "int64")
        return {
            **self.output,
            "logits": logits,
            "detector_scores": self.get_layer("evidence").output,
            "likely_class": likely,
        }

    def set_threshold(self, threshold: float) -> None:
        """Flag the images whose `detector_scores` add up to more than `threshold`."""
        self.get_layer("verdict").threshold.assign(threshold)
        clear_cache(self)  # compiled attacks hold the old threshold

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """As Keras's, with a batch size that suits the images: 32 is too few digits, and too many photos."""
        batch_size = batch_size or batching.batch_size(self.card.pixels.shape)
        if isinstance(x, np.ndarray) and x.nbytes > MAX_COPIED_BYTES:
            x = _Slices(x, batch_size)
        return super().predict(x, batch_size, *args, **kwargs)

    def inspect(self, images: np.ndarray, on_batch: Advance = int) -> dict[str, np.ndarray]:
        """As `predict`, with `logits` and `detector_scores` too."""
        run = cached(self, "inspect", lambda: batched(self.input, self.all_outputs))
        return run(self.classifier.conform(images), on_batch=on_batch)

    def reconstruct(self, images: Tensor, classes: Tensor) -> Tensor:
        """Redraw each image from the features of the given class."""
        code = self.get_layer("classifier")(keras.ops.cast(images, "float32"))["code"]
        return self.get_layer("decoder")([code, keras.ops.cast(classes, "int32")])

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
