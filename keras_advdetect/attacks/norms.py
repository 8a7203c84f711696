"""Steps, projections and random starts for each norm. Budgets have one value for each image."""

import math

import tensorflow as tf
from cleverhans.tf2.utils import clip_eta, optimize_linear

from keras_advdetect.attacks.loop import per_image
from keras_advdetect.backend.batching import select
from keras_advdetect.backend.types import Tensor
from keras_advdetect.data.input_spec import to_8_bits

AXES = (1, 2, 3)
L1_STEP_SHARE = 0.02  # the share of the pixels that one L1 step moves
BISECTIONS = 14  # they find the L1 projection's cut to a sixtieth of an 8-bit level


def size(change: Tensor, norm: float) -> Tensor:
    if norm == 2:
        return tf.sqrt(dot(change, change))
    return (tf.reduce_sum if norm == 1 else tf.reduce_max)(tf.abs(change), AXES)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return tf.reduce_sum(a * b, AXES)


def rescaled(gradient: Tensor) -> Tensor:
    """The gradient with its largest entry at 1. A confident model's is so small that its square underflows."""
    return tf.math.divide_no_nan(gradient, per_image(size(gradient, math.inf)))


def free(gradient: Tensor, images: Tensor) -> Tensor:
    """The gradient without the pixels that it would push out of range."""
    return tf.where(tf.where(gradient > 0, images < 1, images > 0), gradient, 0.0)


def steepest(gradient: Tensor, length: Tensor, norm: float) -> Tensor:
    """The step of the given length that gains most."""
    return optimize_linear(gradient if norm == math.inf else rescaled(gradient), per_image(length), norm)


def ascend(images: Tensor, gradient: Tensor, length: Tensor, norm: float) -> Tensor:
    """One step of an iterative attack."""
    if norm != 1:
        return images + steepest(gradient, length, norm)
    # The steepest L1 step moves one pixel, so move the strongest few (Tramèr and Boneh, 2019).
    gradient = free(gradient, images)
    count = math.ceil(L1_STEP_SHARE * math.prod(images.shape[1:]))
    weakest = tf.math.top_k(tf.reshape(tf.abs(gradient), (-1, math.prod(images.shape[1:]))), count).values[:, -1]
    direction = tf.where(tf.abs(gradient) >= per_image(weakest), tf.sign(gradient), 0.0)
    return images + direction * per_image(tf.math.divide_no_nan(length, size(direction, 1)))


def project(images: Tensor, origin: Tensor, epsilon: Tensor, norm: float) -> Tensor:
    """Bring `images` within the budget around `origin`, and within [0, 1]."""
    if norm == 1:
        return origin + _shrink(images - origin, origin, epsilon)
    return clip(origin + clip_eta(images - origin, norm, per_image(epsilon)))


def clip(images: Tensor) -> Tensor:
    return tf.clip_by_value(images, 0.0, 1.0)


def _shrink(change: Tensor, origin: Tensor, epsilon: Tensor) -> Tensor:
    """The nearest change within both the L1 ball and the pixel range (Croce and Hein, 2021), by bisection."""
    magnitude, headroom = tf.abs(change), tf.where(change > 0, 1 - origin, origin)

    def kept(cut: Tensor) -> Tensor:
        return tf.minimum(tf.nn.relu(magnitude - per_image(cut)), headroom)

    low = tf.zeros_like(epsilon)
    high = tf.where(tf.reduce_sum(kept(low), AXES) > epsilon, size(change, math.inf), low)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        over = tf.reduce_sum(kept(middle), AXES) > epsilon
        low, high = tf.where(over, middle, low), tf.where(over, high, middle)
    return tf.sign(change) * kept(high)


def random_start(origin: Tensor, epsilon: Tensor, norm: float, seed: Tensor) -> Tensor:
    if norm == math.inf:
        return clip(origin + per_image(epsilon) * tf.random.stateless_uniform(tf.shape(origin), seed, -1.0, 1.0))
    noise = tf.random.stateless_normal(tf.shape(origin), seed)
    radius = epsilon * tf.random.stateless_uniform(tf.shape(epsilon), seed + 1)
    return clip(origin + noise * per_image(radius / size(noise, norm)))


def to_8_bits_within(images: Tensor, origin: Tensor, epsilon: Tensor, norm: float) -> Tensor:
    """Round to 8 bits without leaving the budget around `origin`, which has 8 bits itself."""
    levels = (images - origin) * 255
    if norm == math.inf:
        limit = per_image(tf.floor(epsilon * 255 + 1e-3))
        return to_8_bits(origin + tf.clip_by_value(tf.round(levels), -limit, limit) / 255)
    change = tf.zeros_like(levels)
    for lift in (1e-3, 0.125, 0.25, 0.375, 0.5):  # from rounding towards the origin to rounding to the nearest
        rounded = tf.sign(levels) * tf.floor(tf.abs(levels) + lift) / 255
        change = select(size(rounded, norm) <= epsilon * (1 + 1e-5), rounded, change)
    return to_8_bits(origin + change)
