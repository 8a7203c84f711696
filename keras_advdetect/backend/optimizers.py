"""Optimizers on TensorFlow's own kernels.

Keras's take some twenty operations for each weight, which cost a small network as much as its gradient does, and take
seconds to trace. Under a `tf.distribute` strategy, each replica updates its own copies of the weights.
"""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect.backend.types import Tensor

BETAS, EPSILON = (0.9, 0.999), 1e-7  # as in Keras
MOMENTUM = 0.8  # Muon's. It is low because the runs are short
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of Jordan et al.


class Adam:
    """Adam with decoupled weight decay."""

    def __init__(self, weights: Sequence[keras.Variable], weight_decay: float) -> None:
        self.variables, self._weight_decay = [weight.value for weight in weights], weight_decay
        self._moments = [[tf.Variable(tf.zeros(each.shape), False) for _ in BETAS] for each in self.variables]

    def apply(self, gradients: Sequence[Tensor], step: Tensor, learning_rate: Tensor) -> None:
        """Update the weights. `step` counts from zero."""
        first_power, second_power = (beta ** tf.cast(step + 1, tf.float32) for beta in BETAS)
        (beta1, beta2), epsilon = map(tf.constant, BETAS), tf.constant(EPSILON)
        for variable, (first, second), gradient in zip(self.variables, self._moments, gradients, strict=True):
            if self._weight_decay:
                decay = learning_rate * self._weight_decay
                tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=decay, delta=variable)
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=first.handle,
                v=second.handle,
                beta1_power=first_power,
                beta2_power=second_power,
                lr=learning_rate,
                beta1=beta1,
                beta2=beta2,
                epsilon=epsilon,
                grad=gradient,
            )


class Muon:
    """Muon (Jordan et al., 2024): a kernel steps equally far in every direction of its momentum. The rest use Adam.

    On the denoisers, it reaches Adam's loss in a third to a half of the steps. Only the rest decay.
    """

    def __init__(self, weights: Sequence[keras.Variable], weight_decay: float) -> None:
        kernels = [weight for weight in weights if weight.ndim > 1 and weight.shape[-1] > 1]
        self._adam = Adam([weight for weight in weights if all(weight is not each for each in kernels)], weight_decay)
        self._momenta = [tf.Variable(tf.zeros(kernel.shape), False) for kernel in kernels]
        self.variables = [*(kernel.value for kernel in kernels), *self._adam.variables]

    def apply(self, gradients: Sequence[Tensor], step: Tensor, learning_rate: Tensor) -> None:
        """Update the weights. For a kernel, `learning_rate` is the step's spectral norm."""
        self._adam.apply(gradients[len(self._momenta) :], step, learning_rate)
        for variable, momentum, gradient in zip(self.variables, self._momenta, gradients, strict=False):
            updated = MOMENTUM * momentum + gradient
            tf.raw_ops.AssignVariableOp(resource=momentum.handle, value=updated)
            direction = _orthogonalized(gradient + MOMENTUM * updated)
            tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=learning_rate, delta=direction)


def _orthogonalized(kernel: Tensor) -> Tensor:
    """The kernel with all its singular values near one, by Newton-Schulz iteration."""
    x = tf.nn.l2_normalize(tf.reshape(kernel, (-1, kernel.shape[-1])))
    tall, (a, b, c) = x.shape[0] > x.shape[1], NEWTON_SCHULZ
    for _ in range(5):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)  # the smaller of the two
        factor = (c * gram + b * np.eye(gram.shape[0])) @ gram + a * np.eye(gram.shape[0])
        x = x @ factor if tall else factor @ x
    return tf.reshape(x, kernel.shape)
