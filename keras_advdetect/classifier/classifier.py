"""The frozen snapshot of a user's model."""

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor

from keras_advdetect import frozen
from keras_advdetect.classifier import outputs, probing
from keras_advdetect.classifier import taps as tapping
from keras_advdetect.classifier.batches import batched
from keras_advdetect.classifier.snapshot import COPY, Snapshot
from keras_advdetect.pixels import Bounds, Pixels, as_bounds, guess_bounds

Tensor = Any

MAX_BRIEFLY_FROZEN = 2_000_000  # weights


class Classifier:
    """A flat, float32 copy of a Keras image classifier. Training the model later does not touch it.

    Args:
        model: Any Keras model that maps a batch of images to class scores.
        bounds: The pixel range `(low, high)`, as numbers or one for each channel. By default the images tell.
        taps: Names of the layers whose outputs detectors watch. By default, the ends of the last four stages.

    Attributes:
        network: Maps images to `{"logits": ..., "taps": [...]}`, and `"code"` if there is a decoder.
        decoder: The model's own decoder, from `[code, classes]` to images, or None.
        judge: For the classifier inside a guard, the guard's input, and its logits, score and error.
    """

    judge: tuple[KerasTensor, Any] | None = None
    _freeze: Callable[..., Callable[[Any], Any]]

    def __init__(self, model: Any, *, bounds: Any = None, taps: Sequence[str] | None = None) -> None:
        if isinstance(source := getattr(model, "classifier", None), Classifier) or isinstance(model, Classifier):
            source = source if isinstance(source, Classifier) else model
            vars(self).update(vars(source))
            if taps is not None:
                self._assemble(self.network.output["logits"], self.network.output.get("code"), taps)
        else:
            self._copy(model, taps)
        if bounds is not None:
            self.bounds: Bounds | None = as_bounds(bounds)

    @classmethod
    def of(cls, model: Any) -> "Classifier":
        """`model` as it is now. A bare model's snapshot is kept while the model lives, so nothing is traced twice."""
        if isinstance(model, Classifier):
            return model
        if isinstance(getattr(model, "classifier", None), Classifier):
            return model.classifier
        if not isinstance(model, keras.Model) or model not in _followers or not _followers[model].catch_up(model):
            follower = _Follower(model)
            _followers[model] = follower
        return _followers[model].classifier

    @classmethod
    def from_parts(cls, network: keras.Model, decoder: keras.Model | None, pixels: Pixels) -> "Classifier":
        """The classifier inside a guard."""
        self = cls.__new__(cls)
        self.network, self.decoder, self.dtype, self.bounds = network, decoder, pixels.dtype, pixels.bounds
        self._images, self.compiled, self._freeze = network.inputs[0], {}, frozen.freeze
        self._named = {layer.name.partition(COPY)[0]: [layer.output] for layer in network.layers}
        return self

    def within(self, pixels: Pixels) -> "Classifier":
        """The same classifier with its bounds settled, so that they do not depend on the batch at hand."""
        return Classifier(self, bounds=pixels.bounds)

    def briefly(self) -> "Classifier":
        """The same classifier, for many short attacks. With constants, each would cost seconds and a gigabyte."""
        if self._freeze is not frozen.freeze or self.network.count_params() < MAX_BRIEFLY_FROZEN:
            return self
        twin = Classifier(self)
        twin._freeze = functools.partial(frozen.freeze, hold=frozen.shared)
        twin.compiled = self.compiled.setdefault("briefly", {})
        return twin

    def forget(self) -> None:
        """Free the compiled attacks, which hold several copies of the weights."""
        self.compiled.pop("briefly", None)
        gc.collect()

    @property
    def num_classes(self) -> int:
        return self.network.output["logits"].shape[1]

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        return self._images.shape[1:]

    def logits(self, images: Tensor) -> Tensor:
        """The logits of float32 images, for use inside `tf.function`."""
        return self._freeze(self._images, self.network.output["logits"])(images)

    def judged(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `logits`, with the score and the reconstruction error of the guard around this classifier."""
        assert self.judge is not None
        return self._freeze(*self.judge)(images)

    def features(self, images: Tensor) -> list[Tensor]:
        """As `logits`, with the taps before them."""
        return self._freeze(self._images, [*self.network.output.get("taps", ()), self.network.output["logits"]])(images)

    def logits_and_reconstruction(self, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """As `logits`, with each image redrawn from the given class in the same pass."""
        assert self.decoder is not None
        logits, code = self._freeze(self._images, [self.network.output[key] for key in ("logits", "code")])(images)
        return logits, self._freeze(self.decoder.inputs, self.decoder.outputs[0])([code, classes])

    def predict(self, images: np.ndarray) -> np.ndarray:
        """The logits of any number of images."""
        images = self.conform(images)
        if images.shape[1:] not in self.compiled:
            self.compiled[images.shape[1:]] = batched(self._images, self.network.output["logits"], images.shape[1:])
        return self.compiled[images.shape[1:]](images)

    def conform(self, images: Any) -> np.ndarray:
        """`images` as float32 of the model's shape. Grey images may come with or without a channel axis."""
        images = np.asarray(images)
        expected, found = (*self.input_shape, 1)[:3], (*images.shape[1:], 1)[:3]
        if images.ndim not in (3, 4) or any(want not in (None, got) for want, got in zip(expected, found, strict=True)):
            raise ValueError(
                f"The model takes images of shape {self.input_shape}. Received: a batch of shape {images.shape}"
            )
        return images.astype(np.float32, copy=False).reshape(len(images), *found[: len(self.input_shape)])

    def pixels(self, images: np.ndarray) -> Pixels:
        """The contract that conforming `images` imply. They must be finite, and within the bounds if there are any."""
        pixels = Pixels(images.shape[1:], self.dtype, self.bounds or guess_bounds(images))
        pixels.check(images)
        return pixels

    def _copy(self, model: Any, taps: Sequence[str] | None) -> Snapshot:
        shape, self.dtype = probing.input_of(model)
        self.bounds = as_bounds((0, 255)) if self.dtype == "uint8" else None
        self._freeze = frozen.freeze
        # Blank, faint and bright images: only probabilities stay within [0, 1] on all of them.
        probes = np.random.default_rng(0).random((3, *(side or 64 for side in shape)), np.float32)
        probes = (probes.T * np.array([0, 1, 255])).T.astype(self.dtype if self.dtype == "uint8" else "float32")
        expected = probing.only_output(
            model(keras.tree.pack_sequence_as(probing.structure(model), [tf.constant(probes)]), training=False)
        )
        probes = probes.astype(np.float32)
        for trace in (True, False):  # a `call` can branch on what a symbolic tensor hides, so check the traced copy
            snapshot, self._images = Snapshot(trace), keras.Input(shape, dtype="float32", name="network_images")
            (output,) = keras.tree.flatten(
                snapshot(model, keras.tree.pack_sequence_as(probing.structure(model), [self._images]))
            )
            if not trace or probing.reproduces(self._images, output, probes, expected):
                break
        code, self.decoder = probing.decoder_of(model, snapshot, self._images)
        self._named = snapshot.named
        self._assemble(outputs.logits_of(self._images, output, probes), code, taps)
        return snapshot

    def _assemble(self, logits: KerasTensor, code: KerasTensor | None, taps: Sequence[str] | None) -> None:
        names = [taps] if isinstance(taps, str) else taps
        tensors = tapping.find(self._images, logits) if names is None else tapping.named(names, self._named)
        ends = {"logits": logits, "taps": tensors, "code": code}
        ends = {key: value for key, value in ends.items() if keras.tree.flatten(value) and value is not None}
        self.network = keras.Model(self._images, ends, name="classifier")
        self.network.trainable = False
        self.compiled: dict[Any, Any] = {}  # traced functions, which live as long as their weights


class _Follower:
    """Keeps a snapshot level with a model that may be in training."""

    def __init__(self, model: Any) -> None:
        self.classifier = Classifier.__new__(Classifier)
        snapshot = self.classifier._copy(model, None)
        self.baked, self.structure = snapshot.baked, _fingerprint(model)
        pairs = [(original.value, copy.value) for original, copy in snapshot.weight_pairs]
        self.changed = tf.function(lambda: _copy_if_changed(pairs), autograph=False).get_concrete_function()

    def catch_up(self, model: keras.Model) -> bool:
        if self.baked or self.structure != _fingerprint(model):
            return False
        if self.changed() and self.classifier._freeze is frozen.freeze:
            # Weights that changed once will change again: stop making constants of them.
            self.classifier._freeze, self.classifier.compiled = frozen.live, {}
        return True


_followers: weakref.WeakKeyDictionary[keras.Model, _Follower] = weakref.WeakKeyDictionary()


def _fingerprint(model: keras.Model) -> list[int]:
    return [id(part) for part in (*model.layers, *model.weights)]


def _copy_if_changed(pairs: list[tuple[tf.Variable, tf.Variable]]) -> Tensor:
    changed = [tf.reduce_any(tf.cast(original, copy.dtype) != copy) for original, copy in pairs]
    with tf.control_dependencies(changed):
        for original, copy in pairs:
            copy.assign(tf.cast(original, copy.dtype))
    return tf.reduce_any([False, *changed])
