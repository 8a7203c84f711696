"""A masked decoder on a classifier's frozen features, for a model that has no decoder of its own."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_advdetect.backend import frozen
from keras_advdetect.backend.batching import batched, in_chunks
from keras_advdetect.backend.part import Part
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier import Classifier
from keras_advdetect.components.heads import standardizer
from keras_advdetect.components.optimization import StatelessRandom, initializer, minimize
from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.data import corruptions
from keras_advdetect.models.capsules import KeepClass
from keras_advdetect.progress import Verbose

MAX_SIDE = 32  # larger images are drawn at this size and scaled up: their detail cannot be redrawn cheaply
MAX_CODE = 1024  # values taken from each tap
MAX_GROUPS = 16  # with more classes, several share a group
GROUP_SIZE = 24


def with_decoder(training: TrainingSet) -> Classifier:
    """The classifier, with a decoder fitted on the originals if it has none."""
    classifier, spec, rng = training.classifier, training.spec, training.rng
    if classifier.decoder is not None:
        return classifier
    images = keras.Input(spec.shape, name="network_images")
    ends = frozen.live(classifier.network.input, classifier.network.output)(images)
    code = PooledFeatures(name="decoder_features")([*ends.get("taps", [])[-2:], ends["logits"]])

    height, width, channels = spec.unit_shape
    small = min(height, MAX_SIDE), min(width, MAX_SIDE)
    encode, codes, targets = batched(images, [code, ends["logits"]], weights="rough"), [], []
    for part in in_chunks(training.originals):
        for unit in (
            [part, corruptions.warped(part, rng)] if small == (height, width) else [part]
        ):  # more, where it is cheap
            codes.append(encode(spec.from_unit(unit)))
            targets.append(np.reshape(ops.image.resize(unit, small, antialias=True), (len(unit), -1)))
    features, logits = map(np.concatenate, zip(*codes, strict=True))

    groups = min(classifier.num_classes, MAX_GROUPS)
    inputs = [keras.Input(code.shape[1:], name="decoder_code"), keras.Input((), dtype="int32", name="decoder_classes")]
    x = layers.Dense(groups * GROUP_SIZE, kernel_initializer=initializer(rng, 0.3))(standardizer(features)(inputs[0]))
    x = KeepClass()(layers.Reshape((groups, GROUP_SIZE))(x), ClassGroup(groups)(inputs[1]))
    x = layers.Dense(256, "relu", kernel_initializer=initializer(rng))(x)
    drawn = layers.Dense(math.prod(small) * channels, "sigmoid", kernel_initializer=initializer(rng, 0.3))(x)
    _fit(keras.Model(inputs, drawn), features, logits.argmax(1), np.concatenate(targets), rng, training.verbose)

    x = layers.Reshape((*small, channels))(drawn)
    x = x if small == (height, width) else layers.Resizing(height, width)(x)
    decoder = Part(inputs, spec.from_unit_layers(x), name="decoder")
    network = Part(images, {**ends, "code": code}, name="classifier")
    return Classifier(dataclasses.replace(classifier.snapshot, network=network, decoder=decoder), bounds=spec.bounds)


def _fit(
    model: keras.Model,
    features: np.ndarray,
    classes: np.ndarray,
    targets: np.ndarray,
    rng: np.random.Generator,
    verbose: Verbose,
) -> None:
    tables = [tf.constant(table) for table in (features, classes.astype(np.int32), targets)]

    def loss(random: StatelessRandom) -> Tensor:
        rows = random.below(len(features), [64])
        code, chosen, target = (tf.gather(table, rows) for table in tables)
        return tf.reduce_mean(tf.reduce_sum(tf.square(model([code, chosen]) - target), 1))

    steps = int(np.clip(len(features) // 4, 100, 800))
    minimize(
        loss,
        model.trainable_weights,
        steps,
        rng,
        learning_rate=2e-3,
        weight_decay=0.1,
        label="Fitting the decoder",
        verbose=verbose,
    )


@keras.saving.register_keras_serializable("keras_advdetect")
class PooledFeatures(keras.Layer):
    """Several tensors as one vector, each averaged over blocks until it is short."""

    def call(self, tensors: list[Tensor]) -> Tensor:
        return ops.concatenate([_pooled(tensor) for tensor in tensors], 1)


def _pooled(tap: Tensor) -> Tensor:
    if len(tap.shape) == 4:
        cells = max(1, math.isqrt(MAX_CODE // tap.shape[3]))
        block = tuple(-(-side // cells) for side in tap.shape[1:3])
        tap = ops.average_pool(tap, block, block, "same") if max(block) > 1 else tap
    elif math.prod(tap.shape[1:]) > MAX_CODE and len(tap.shape) > 2:
        tap = ops.mean(tap, tuple(range(1, len(tap.shape) - 1)))
    return ops.reshape(tap, (-1, math.prod(tap.shape[1:])))


@keras.saving.register_keras_serializable("keras_advdetect")
class ClassGroup(keras.Layer):
    """The group of features that each class is drawn from."""

    def __init__(self, groups: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = groups

    def call(self, classes: Tensor) -> Tensor:
        return ops.mod(classes, self.groups)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "groups": self.groups}
