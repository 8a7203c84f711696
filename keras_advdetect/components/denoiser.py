"""A small U-Net that estimates the perturbation in an image.

At each resolution it looks at the whitened components of every patch, and decides how much of each to attribute to an
attack. It starts out as Wiener's filter, so it learns in a minute what a plain network would need hours for.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from keras_advdetect.backend import convolution, graph
from keras_advdetect.backend.optimizers import Muon
from keras_advdetect.backend.part import Part
from keras_advdetect.backend.types import Tensor
from keras_advdetect.components.crops import Crops, rms
from keras_advdetect.components.optimization import StatelessRandom, initializer, logistic_loss, minimize
from keras_advdetect.components.training_set import TrainingSet
from keras_advdetect.components.whitening import GREY_LEVEL, DepthToSpace, LogEnergy, PadEdges, PatchBasis, UnitLength

LARGE = 64 * 64  # pixels. A larger image gives more evidence, and leaves less time for each pixel
MIN_STEPS = 100
TUNING = 0.25  # of the steps and of the learning rate, for a network that starts from an earlier one
SPARSE = 0.2  # a perturbation of a smaller share of the pixels shows as specks, in whichever components it lies


@dataclasses.dataclass(frozen=True)
class Denoiser:
    """The design of a denoiser. Its numbers were chosen on CIFAR-10 and ImageNet attacks that it was not trained on.

    Fitted, it maps images in [0, 1] to an `estimate` of the perturbation, and to a `score` if it has one.

    Attributes:
        name: Of the part in the guard.
        widths: The number of channels at full resolution, at a half, and so on. Zero skips a resolution.
        large_widths: The same, for images of more than 64x64 pixels.
        attack_share: The share of the attacks that it learns from, starting with those most visible in the pixels.
            Sparse ones come on top of that.
        scored: Whether it also learns a score, which tells attacks from noise and other corruptions.
        products: Whether it multiplies components, and so can use that colour and brightness share their edges.
        batch_size: Attacked crops in each step.
        epochs: Passes over the attacked crops, up to `max_steps` steps.
    """

    name: str
    widths: tuple[int, ...]
    large_widths: tuple[int, ...]
    attack_share: float = 1.0
    scored: bool = False
    products: bool = False
    batch_size: int = 32
    epochs: float = 8
    max_steps: int = 1000
    learning_rate: float = 0.02

    def fit(self, training: TrainingSet, start: Part | None = None) -> Part:
        """Train the network: from the beginning, or briefly from the weights of an earlier `start`."""
        shape, rng = training.spec.unit_shape, training.rng
        large = math.prod(shape[:2]) > LARGE
        widths = self.large_widths if large else self.widths
        if shape[2] == 1:  # a third of the components need fewer channels
            widths = tuple(width // 2 for width in widths)
        crops = Crops.of(training, side=32 if widths[0] else 64)
        bases = _bases(crops.clean, len(widths), rng)
        if self.attack_share < 1:
            visibility = bases[0].visibility(crops.perturbations)
            sparse = np.mean(np.abs(crops.perturbations) > GREY_LEVEL / 4, (1, 2, 3)) < SPARSE
            crops = crops.with_attacks(sparse | (visibility >= np.quantile(visibility, 1 - self.attack_share)))
        # The network is convolutional, so it learns on crops, and its weights then serve the whole image.
        learner, whole = (
            self._network(each, widths, bases, 1 if large else 3, rng) for each in (crops.clean.shape[1:], shape)
        )
        if start is not None:
            learner.set_weights(start.get_weights())
        self._train(learner, crops.on_device(), training, 1 if start is None else TUNING)
        whole.set_weights(learner.get_weights())
        return whole

    def _train(self, network: Part, crops: Crops, training: TrainingSet, effort: float) -> None:
        count = self.batch_size

        def loss(random: StatelessRandom) -> Tensor:
            attacked = crops.draw_attacked(count, random)
            harmless = [crops.draw_harmless(count * 2 // 3, random)] if self.scored else []
            images = tf.concat([attacked.images, *harmless], 0)
            outputs = graph.replay(network.input, network.output, images, convolution.training_step)
            # Only attacked crops teach the estimate. It must say what the attack would be if there were one, since a
            # network that has learned to answer "nothing" is of no use on the faint attacks that it cannot be sure of.
            size = rms(attacked.perturbations)
            estimate, _ = tf.split(outputs["estimate"], [count, -1])  # the gradient of a slice is slower
            error = rms(estimate - attacked.perturbations) ** 2 / (size**2 + GREY_LEVEL**2 / 4)
            total = 4 * tf.reduce_mean(tf.math.log1p(error))
            if not self.scored:
                return total
            # The faintest attacks look like rounding. Insisting on them would flag pictures that were only edited.
            visible = tf.minimum(size[:, 0, 0, 0] / (1.5 * GREY_LEVEL), 1) ** 2
            weights = tf.concat([visible, tf.fill(harmless[0].shape[:1], 2.0)], 0)
            return total + tf.reduce_mean(weights * logistic_loss(outputs["score"], tf.range(weights.shape[0]) < count))

        steps = max(int(effort * min(self.epochs * len(crops.perturbations) / count, self.max_steps)), MIN_STEPS)
        label = f"Fitting the {self.name.replace('_', ' ')}"
        minimize(
            loss,
            network.trainable_weights,
            steps,
            training.rng,
            effort * self.learning_rate,
            method=Muon,
            label=label,
            verbose=training.verbose,
        )

    def _network(
        self,
        shape: Sequence[int],
        widths: Sequence[int],
        bases: Sequence[PatchBasis],
        first_kernel: int,
        rng: np.random.Generator,
    ) -> Part:
        images, build = keras.Input(shape), _Builder(rng, self.products)
        padding = [(0, -side % 2 ** len(widths)) for side in shape[:2]]  # so that every resolution has even sides
        scaled, levels = PadEdges(padding)(images), list[_Level]()
        for depth, (width, basis) in enumerate(zip(widths, bases, strict=True)):
            scaled = layers.AveragePooling2D(2)(scaled) if depth else scaled
            if width:
                levels.append(build.encode(scaled, basis, width, 3 if levels else first_kernel, levels))

        # The kind and strength of an attack show in the image as a whole, and decide what to take out at each place.
        overview = build.dense(96, "silu")(layers.Concatenate()([part for level in levels for part in level.pooled]))
        estimate = features = None
        for level in reversed(levels):
            features, found = build.decode(level, overview, features, finest=level is levels[0])
            estimate = found if estimate is None else layers.Add()([found, _doubled(estimate)])
        estimate = estimate if widths[0] else _doubled(estimate)
        outputs = {"estimate": layers.Cropping2D(padding)(estimate)}
        if self.scored:
            outputs["score"] = build.dense(1)(build.dense(48, "silu", 2.0)(overview))
        return Part(images, outputs, name=self.name)


# Attacks that fill the empty components can be seen in the pixels, if the network learns from those alone. The others
# hide among the image's own detail: they can only be guessed at, and the classifier must confirm the guess.
FINE = Denoiser(
    "fine_denoiser",
    (48,),
    (24,),
    attack_share=0.45,
    scored=True,
    batch_size=24,
    epochs=15,
    max_steps=1800,
    learning_rate=0.025,
)
BROAD = Denoiser("broad_denoiser", (40, 56, 64), (0, 24, 32), products=True)


class _Level(NamedTuple):
    """One resolution of the U-Net, on the way down."""

    basis: PatchBasis
    components: KerasTensor
    features: KerasTensor
    pooled: list[KerasTensor]


@dataclasses.dataclass(frozen=True)
class _Builder:
    """Makes the U-Net's blocks, with seeded weights."""

    rng: np.random.Generator
    products: bool

    def dense(self, units: int, activation: str | None = None, scale: float = 1.0) -> layers.Dense:
        return layers.Dense(units, activation, kernel_initializer=initializer(self.rng, scale))

    def conv(
        self, filters: int, scale: float, activation: str | None = None, size: int = 1, **options: Any
    ) -> layers.Conv2D:
        start = initializer(self.rng, scale)
        return layers.Conv2D(filters, size, padding="same", activation=activation, kernel_initializer=start, **options)

    def encode(self, images: KerasTensor, basis: PatchBasis, width: int, kernel: int, finer: list[_Level]) -> _Level:
        components = basis.whiten(images)
        correction = self.conv(basis.size, 1e-3)(layers.Rescaling(0.3)(components))  # the factor slows its learning
        energy = LogEnergy()(layers.Add()([components, correction]))
        terms = [self.conv(width, 2.0, "relu")(energy)]
        if self.products:
            unit = UnitLength()(components)
            terms.append(layers.Multiply()([self.conv(width, 0.25)(unit) for _ in range(2)]))
        if finer:
            terms.append(self.conv(width, 0.5, size=2, strides=2)(finer[-1].features))
        local = layers.Add()(terms) if len(terms) > 1 else terms[0]
        features = layers.Add()([local, self.conv(width, 1.0, "relu", kernel)(local)])
        means = [layers.GlobalAveragePooling2D()(each) for each in (energy, features)]
        return _Level(
            basis, components, features, [*means, layers.Rescaling(0.2)(layers.GlobalMaxPooling2D()(features))]
        )

    def decode(
        self, level: _Level, overview: KerasTensor, coarser: KerasTensor | None, finest: bool
    ) -> tuple[KerasTensor, KerasTensor]:
        """This level's features on the way up, and its part of the estimate."""
        basis, components, width = level.basis, level.components, level.features.shape[3]
        terms = [level.features, layers.Reshape((1, 1, width))(self.dense(width, scale=0.1)(overview))]
        if coarser is not None:
            terms.append(DepthToSpace()(self.conv(4 * width, 0.3)(coarser)))
        features = layers.ReLU()(layers.Add()(terms))
        gate = self.conv(basis.size, 0.1, "sigmoid")
        shares = gate(features)
        wiener = np.clip(2 * np.log(2 * GREY_LEVEL / basis.deviations), -5, 2)  # for noise of two grey levels
        gate.bias.assign(wiener if finest else wiener - 2)
        if self.products:
            mixed = layers.Multiply()([self.conv(width, 1.0)(components), self.conv(width, 1.0, "tanh")(features)])
            components = layers.Add()([components, self.conv(basis.size, 0.01, use_bias=False)(mixed)])
        return features, basis.unwhiten(layers.Multiply()([shares, components]))


def _doubled(images: KerasTensor) -> KerasTensor:
    return layers.UpSampling2D(2, interpolation="bilinear")(images)


def _bases(crops: np.ndarray, count: int, rng: np.random.Generator) -> list[PatchBasis]:
    """The basis at each resolution."""
    sample, bases = crops[rng.permutation(len(crops))[:1000]], []
    for _ in range(count):
        bases.append(PatchBasis.of(sample, rng))
        sample = tf.nn.avg_pool2d(sample, 2, 2, "SAME").numpy()
    return bases
