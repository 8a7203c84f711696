"""Keeps a snapshot of a bare model up to date, so that attacking it again needs no new copy and no new trace."""

from typing import Any

import keras
import tensorflow as tf

from keras_advdetect.backend import cache, graph
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.classifier.snapshot import take_snapshot


def follow(model: Any) -> tuple[Classifier, bool]:
    """A classifier with the present weights of `model`, and whether those have changed since an earlier call.

    Unlike any other `Classifier` it gets the new weights at the next call, so use it at once, and do not keep it.
    """
    kept = cache.entries(model) if isinstance(model, keras.Model) else {}  # a snapshot of anything else is refused
    if "follower" not in kept or not kept["follower"].catch_up(model):
        kept["follower"] = _Follower(model)
    return kept["follower"].classifier, kept["follower"].in_training


class _Follower:
    def __init__(self, model: Any) -> None:
        snapshot, copier = take_snapshot(model)
        self.classifier, self.in_training = Classifier(snapshot), False
        self._baked, self._parts = copier.baked, _parts(model)
        pairs = [(original.value, copy.value) for original, copy in copier.weight_pairs]
        self._update = tf.function(lambda: _copy_weights(pairs), autograph=False).get_concrete_function()

    def catch_up(self, model: keras.Model) -> bool:
        """Take over the model's weights. It returns false if that is not enough, and a new snapshot is needed."""
        if self._baked or list(map(id, self._parts)) != list(map(id, _parts(model))):
            return False
        if self._update() and not self.in_training:
            self.in_training = True
            cache.clear_cache(self.classifier.network)  # the traced attacks hold the old weights as constants
        return True


def _parts(model: keras.Model) -> list[Any]:
    """The objects whose replacement changes what the model computes. `adapt` replaces a Normalization's mean."""
    layers = graph.sublayers(model)
    means = [getattr(layer, "mean", None) for layer in layers if isinstance(layer, keras.layers.Normalization)]
    return [*layers, *model.weights, *means, getattr(model, "preprocessor", None)]


def _copy_weights(pairs: list[tuple[tf.Variable, tf.Variable]]) -> Tensor:
    """Assign each original to its copy, and return whether any differed."""
    changed = [tf.reduce_any(tf.cast(original, copy.dtype) != copy) for original, copy in pairs]
    with tf.control_dependencies(changed):
        for original, copy in pairs:
            copy.assign(tf.cast(original, copy.dtype))
    return tf.reduce_any([False, *changed])
