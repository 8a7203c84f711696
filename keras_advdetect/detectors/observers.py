"""Observer networks (Sivamani, Sahay and El Gamal, 2020)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers, ops

from keras_advdetect.backend import convolution, frozen, graph
from keras_advdetect.backend.part import Part
from keras_advdetect.backend.types import Tensor
from keras_advdetect.classifier.copying import rebuild
from keras_advdetect.components.optimization import StatelessRandom, initializer, logistic_loss, minimize
from keras_advdetect.detectors.base import Activations, Detector, Score, TrainingSet


@dataclasses.dataclass(frozen=True)
class Observers(Detector):
    """For each tap, a fresh copy of the rest of the classifier learns to tell clean from attacked. They vote.

    The score is the `quorum`-th highest of their logits, so it is above zero just where the vote passes.

    This is the method of Sivamani, Sahay and El Gamal (2020).

    Args:
        members: Which taps get an observer, counting from 1. By default all.
        quorum: The votes that flag an image. By default two, or one for a lone observer.
        epochs: Passes over the clean and attacked images.
        batch_size: Images in each step, half of them attacked.
        learning_rate: The peak of a cosine schedule. The paper's 0.01, at batch 256, needs a long run.

    Raises:
        ValueError: When it is fitted, if the model lacks these taps, or some path through the model bypasses one.

    Example:
        >>> guard = kad.fit_detectors(model, ds, detectors=[Observers()], attacks=[FGSM(0.2)], fpr=None)
    """

    members: Sequence[int] | None = None
    quorum: int | None = None
    epochs: float = 2
    batch_size: int = 64
    learning_rate: float = 2e-3

    name = "observer_vote"

    def fit(self, training: TrainingSet, features: np.ndarray) -> Score:
        network = training.classifier.network
        taps = network.output.get("taps", [])
        members = list(self.members or range(1, len(taps) + 1))
        quorum = min(2, len(members)) if self.quorum is None else self.quorum
        if not (1 <= quorum <= len(members) and set(members) <= set(range(1, len(taps) + 1))):
            raise ValueError(f"The model has {len(taps)} taps, which cannot give the vote of {self}.")
        watched = [taps[member - 1] for member in members]
        observers = [
            _observer(network, tap, f"observer_{member}", training.rng)
            for member, tap in zip(members, watched, strict=True)
        ]
        self._train(observers, frozen.freeze(network.input, watched), training)

        def vote(seen: Activations) -> KerasTensor:
            logits = [each(seen.taps[member - 1]) for member, each in zip(members, observers, strict=True)]
            return Quorum(quorum)(logits)

        return vote

    def own_threshold(self, clean_scores: np.ndarray) -> float:
        return 0.0

    def _train(self, observers: list[keras.Model], taps_of: Any, training: TrainingSet) -> None:
        originals, sources, perturbations = map(
            tf.constant, (training.originals, np.int32(training.sources), training.perturbations)
        )
        half, count = self.batch_size // 2, len(training.originals)
        harmless = int(np.sum(~training.attacked))

        def loss(random: StatelessRandom) -> Tensor:
            # Each attacked image comes with a harmless copy of itself. What they show then cancels in the gradient,
            # and would otherwise drown a faint attack.
            attacked = harmless + random.below(len(sources) - harmless, [half])
            partners = tf.gather(sources, attacked) + count * random.below(harmless // count, [half])
            rows = tf.concat([partners, attacked], 0)
            images = tf.gather(originals, tf.gather(sources, rows)) + tf.cast(
                tf.gather(perturbations, rows), tf.float32
            )
            taps, truth = taps_of(training.spec.from_unit(images)), tf.range(2 * half) >= half
            # The observers share no weight, so one pass of the classifier trains each on its own.
            losses = [
                logistic_loss(graph.replay(each.input, each.output, tap, convolution.training_step), truth)
                for each, tap in zip(observers, taps, strict=True)
            ]
            return tf.reduce_mean(tf.add_n(losses))

        weights = [weight for observer in observers for weight in observer.trainable_weights]
        steps = max(50, math.ceil(self.epochs * len(training.originals) / half))
        label, verbose = "Fitting the observers", training.verbose
        minimize(
            loss, weights, steps, training.rng, self.learning_rate, weight_decay=1e-5, label=label, verbose=verbose
        )


@keras.saving.register_keras_serializable("keras_advdetect")
class Quorum(keras.Layer):
    """The `votes`-th highest of several `(N, 1)` logits."""

    def __init__(self, votes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.votes = votes

    def call(self, logits: list[Tensor]) -> Tensor:
        return ops.min(ops.top_k(ops.concatenate(logits, 1), self.votes)[0], 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "votes": self.votes}


def _observer(network: keras.Model, tap: KerasTensor, name: str, rng: np.random.Generator) -> keras.Model:
    """The network after `tap` with fresh weights, and then the paper's layer from classes to two."""
    logits, copies = network.output["logits"], {}
    if not any(cut is tap for cut in graph.cuts(network.input, logits)):
        raise ValueError(
            f"Observers need taps that all paths pass through. One bypasses {graph.producer(tap).operation.name}."
        )

    def fresh(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if id(operation) not in copies:
            copy = copies[id(operation)] = rebuild(operation)
            for layer in graph.sublayers(copy) if isinstance(copy, keras.Layer) else ():
                layer.trainable = True
                for key in [key for key in vars(layer) if key.endswith(("kernel_initializer", "wise_initializer"))]:
                    setattr(layer, key, initializer(rng))
                if isinstance(layer, layers.BatchNormalization):
                    layer.momentum = 0.9  # the usual 0.99 lags far behind in a short run
        kwargs.pop("training", None)
        return copies[id(operation)](*args, **kwargs)

    source = keras.Input(tap.shape[1:])
    pair = layers.Dense(2, kernel_initializer=initializer(rng, 0.1))(graph.replay(tap, logits, source, fresh))
    difference = layers.Dense(1, use_bias=False, trainable=False)
    logit = difference(pair)
    difference.set_weights([np.array([[-1.0], [1.0]])])
    return Part(source, logit, name=name)
