"""The guarded model."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor

from keras_advdetect.backend import batching, frozen, graph
from keras_advdetect.backend.cache import cached, clear_cache
from keras_advdetect.backend.devices import without_tf32
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier, Snapshot
from keras_advdetect.classifier.copying import COPY
from keras_advdetect.data import ImageSet
from keras_advdetect.files import PathLike
from keras_advdetect.guard import calibrating, format_1, storage, wrapper
from keras_advdetect.guard.card import FORMAT_VERSION, Card
from keras_advdetect.guard.decision import likely_class, runner_up
from keras_advdetect.guard.explanation import Explanation, explain
from keras_advdetect.progress import Advance, Verbose

OUTPUTS = ("class_id", "is_adversarial", "reconstruction_error")  # what a service may tell anyone
MAX_COPIED_BYTES = 64 << 20


@keras.saving.register_keras_serializable("keras_advdetect")
class GuardedModel(keras.Model):
    """A classifier with its detectors, as one Keras model. `fit_detectors` makes one, and `load_model` opens one.

    Calling it, or `predict`, gives a dict with one row for each image:

    - `class_id`: the classifier's own answer;
    - `is_adversarial`: whether the image is flagged, which it is where `score` is above zero;
    - `reconstruction_error`: the L2 distance to the image redrawn from that class, in the classifier's own units;
    - `score`: how suspicious the image is. It is differentiable, and 10⁶ for an image that cannot be judged;
    - `probabilities`: the classifier's.

    Attributes:
        card: What the guard knows of itself: its input, its detectors, and how it was fitted and calibrated.

    Example:
        >>> out = guard.predict(images)
        >>> trusted = out["class_id"][~out["is_adversarial"]]
    """

    card: Card

    @property
    def classifier(self) -> Classifier:
        """The classifier inside, without the detectors."""
        return Classifier(self)

    @property
    def snapshot(self) -> Snapshot:
        """The classifier inside and its decoder, as `Classifier` takes them."""
        network, spec = self.get_layer("classifier"), self.card.pixels
        outputs = {layer.name.partition(COPY)[0]: [layer.output] for layer in network.layers}
        return Snapshot(network, self.get_layer("decoder"), spec.dtype, spec.bounds, outputs, self._decision.activation)

    @property
    def all_outputs(self) -> dict[str, KerasTensor]:
        """The symbolic outputs of `inspect`."""
        if format_1.is_format_1(self):
            return {**self.output, **format_1.inner_outputs(self)}
        _, logits, _, detector_scores = graph.producer(self.output["score"]).input_tensors
        added: dict[str, KerasTensor] = {}
        for node in graph.nodes([self.input], [detector_scores]):
            if node.operation.name in self.card.detectors:  # where two detectors give an output, the first counts
                added = keras.tree.pack_sequence_as(node.operation.output, node.outputs) | added
        candidate = added["likely_class"] if "likely_class" in added else runner_up(logits)
        likely = likely_class(self.output["class_id"], candidate, self.output["is_adversarial"])
        return {**added, **self.output, "logits": logits, "detector_scores": detector_scores, "likely_class": likely}

    @property
    def threshold(self) -> float:
        """An image is flagged when its `detector_scores` add up to more than this."""
        return float(self._decision.threshold.numpy())

    def set_threshold(self, threshold: float) -> None:
        """Move the threshold. `calibrate` finds the one for a false-alarm rate."""
        self._decision.threshold.assign(threshold)
        self._forget_compiled()
        detection = [
            (name, sum(x > threshold for x in scores), len(scores)) for name, scores in self.card.attack_scores
        ]
        self.card = dataclasses.replace(self.card, held_out_detection=tuple(detection))

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        clear_cache(self.get_layer("classifier"))
        self._forget_compiled()

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        super().load_weights(*args, **kwargs)
        clear_cache(self.get_layer("classifier"))
        self._forget_compiled()

    def predict_step(self, data: Any) -> dict[str, Tensor]:
        images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        if not tf.is_tensor(images) or images.shape[1:] != self.input.shape[1:]:
            return super().predict_step(data)  # Keras adapts such an input, or says what is wrong with it
        return frozen.freeze(self.input, self.output, hold=frozen.shared)(tf.cast(images, tf.float32))

    def _forget_compiled(self) -> None:
        """Compiled graphs hold the weights as they were."""
        self.predict_function = None
        clear_cache(self)

    @property
    def _decision(self) -> keras.Layer:
        return graph.producer(self.output["score"]).operation

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """Judge images, and return the outputs that the class's help lists.

        Args:
            x: Any number of images as the classifier takes them, in any form that Keras's `predict` takes. Grey images
                may come with or without a channel axis.
            batch_size: By default one that suits the images, since Keras's 32 is too few digits and too many photos.
            *args, **kwargs: As for Keras's `predict`.

        Raises:
            ValueError: If the images do not have the guard's shape.
        """
        batch_size = batch_size or batching.batch_size(self.card.pixels.shape)
        self.jit_compile = False  # on a GPU Keras would choose XLA, which cannot compile every classifier
        if isinstance(x, np.ndarray) or tf.is_tensor(x):
            if not len(x):
                return {name: values for name, values in self.inspect(x).items() if name in self.output}
            conform, x = self.classifier.conform, np.asarray(x)
            x = _Slices(x, batch_size, conform) if x.nbytes > MAX_COPIED_BYTES else conform(x)
        with without_tf32():
            return super().predict(x, batch_size, *args, **kwargs)

    def inspect(self, images: Any, on_batch: Advance | None = None) -> dict[str, np.ndarray]:
        """Judge an array of images as `predict` does, and return more about each.

        Args:
            images: Any number of images, as the classifier takes them.
            on_batch: Is called with the number of images in each finished batch.

        Returns:
            The outputs of `predict`, any that a detector adds, and these:

            - `logits`: the classifier's;
            - `detector_scores`: each detector's part of the score, in the order of `card.detectors`;
            - `likely_class`: the class that a flagged image most likely had before the attack, and `class_id` for
              any other image.

        Example:
            >>> guard.inspect(attacked)["likely_class"]
        """
        run = cached(self, "inspect", lambda: batching.batched(self.input, self.all_outputs, weights="frozen"))
        with without_tf32():
            return run(self.classifier.conform(images), on_batch=on_batch)

    def explain(self, image: Any) -> Explanation:
        """Say why one image was flagged: which detectors fired, where in the picture, and what it probably was.

        Args:
            image: One image as the classifier takes it, or a picture file's path or bytes.

        Returns:
            An `Explanation`, which prints, shows in a notebook, and has `save("why.png")`.

        Raises:
            ValueError: If this is not one image of the guard's shape, or the file cannot be read.

        Example:
            >>> print(guard.explain("upload.jpg"))
        """
        return explain(self, image)

    def reconstruct(self, images: Tensor, classes: Tensor) -> Tensor:
        """Redraw each image from the features of the given class (Frosst, Sabour and Hinton, 2018).

        Args:
            images: A batch of images, as the classifier takes them.
            classes: A class number for each.

        Returns:
            A tensor of images in the same shape and range.
        """
        code = self.get_layer("classifier")(keras.ops.cast(images, "float32"))["code"]
        return self.get_layer("decoder")([code, keras.ops.cast(classes, "int32")])

    def summary(self, *_: Any, print_fn: Callable[[str], object] | None = None, **__: Any) -> None:
        """Print the guard's parts in the order in which they run, with the parts that each reads.

        Args:
            print_fn: Is called with each line, in place of `print`. `get_layer(name).summary()` shows a part's insides.
        """
        rows = [("part", "weights", "reads")]
        for node in graph.nodes([self.input], keras.tree.flatten(self.output)):
            reads = dict.fromkeys(graph.producer(tensor).operation.name for tensor in node.input_tensors)
            count = node.operation.count_params() if isinstance(node.operation, keras.Layer) else 0
            rows.append((node.operation.name, f"{count:,}" if count else "", ", ".join(reads)))
        width = max(len(name) for name, *_ in rows)
        title = f"A guard for images of shape {self.card.pixels.shape} in {self.card.pixels}"
        for line in [title, *(f"{name:{width}} {count:>11}  {reads}" for name, count, reads in rows)]:
            (print_fn or print)(line)

    def read(self, ds: Any, limit: int, seed: int = 0, *, verbose: Verbose = False) -> ImageSet:
        """Up to `limit` distinct images of `ds`, read as in fitting, without those used to fit or calibrate."""
        return calibrating.read_unseen(self, ds, limit, seed, verbose=verbose)

    def calibrate(
        self, ds: Any, fpr: float | None = None, *, keep_outliers: bool = False, verbose: Verbose = "auto"
    ) -> Self:
        """Move the threshold, so that on average at most `fpr` of new clean images are flagged.

        The threshold is the conformal rank of the images' scores (Vovk, Gammerman and Shafer, 2005). Near copies count
        once, and images that the detectors learned from are left out. So are images that score like attacks, with a
        warning, if there are enough of them to move the threshold.

        Args:
            ds: Clean images, in any form that `fit_detectors` takes. It needs `1 / fpr - 1` distinct ones.
            fpr: The share of clean images that may be flagged. By default the guard's own, or 0.01 if it has none.
            keep_outliers: Whether to count the images that score like attacks as clean too.
            verbose: Whether to show progress.

        Returns:
            The guard itself.

        Raises:
            ValueError: If there are too few distinct images, or more than a fifth of them score like attacks.

        Example:
            >>> guard.calibrate("recent_uploads/", fpr=0.001)
        """
        calibrating.calibrate(self, ds, fpr, keep_outliers, verbose)
        return self

    def save(self, filepath: PathLike, overwrite: bool = True, **kwargs: Any) -> None:
        """Write the guard as one `.keras` file, whole or not at all. A replaced file keeps its mode and its links.

        Args:
            filepath: A local path, or a URI that `tf.io.gfile` can write. `kad.guard.load` reads both.
            overwrite: Whether to replace a file that exists, instead of raising `FileExistsError`.

        Raises:
            ValueError: If the classifier has a layer that could not be loaded again.
        """
        storage.save(self, lambda partial: keras.Model.save(self, partial, **kwargs), filepath, overwrite)

    def as_classifier(self) -> keras.Model:
        """The guard as a Keras model with K+1 logits, which Foolbox and ART take as it is.

        The first K are the classifier's. The last leads them by the guard's `score`, so class K wins exactly where
        the guard flags. An attack has passed the guard when it reaches a wrong class below K, so use a targeted one.

        Example:
            >>> model = foolbox.TensorFlowModel(guard.as_classifier(), bounds=(0, 1))
        """
        return wrapper.as_classifier(self)

    def get_config(self) -> dict[str, Any]:
        # The card is text, which Keras neither walks nor rewrites.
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

    def __init__(self, images: np.ndarray, size: int, conform: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__()
        self.images, self.size, self.conform = images, size, conform

    def __len__(self) -> int:
        return -(-len(self.images) // self.size)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.conform(self.images[index * self.size :][: self.size])
