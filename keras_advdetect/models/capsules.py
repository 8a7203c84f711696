"""Capsule layers (Sabour, Frosst and Hinton, 2017)."""

from typing import Any

import keras
from keras import ops

from keras_advdetect.backend.types import Tensor


def squash(vectors: Tensor, axis: int = -1) -> Tensor:
    """Shrink vectors to a length below one, keeping their direction."""
    squared = ops.sum(ops.square(vectors), axis, keepdims=True)
    return vectors * (ops.sqrt(squared + 1e-12) / (1 + squared))


@keras.saving.register_keras_serializable("keras_advdetect")
class Routing(keras.layers.Layer):
    """Dynamic routing from primary capsules `(N, I, D)` to class capsules `(N, J, E)`.

    The usual form tiles the weights over the batch to get every vote `W[i, j] @ u[i]`. Only sums of
    votes are ever needed, so each sum is one matrix product here, and no vote is stored.
    """

    def __init__(self, capsules: int, size: int, iterations: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.capsules, self.size, self.iterations = capsules, size, iterations

    def build(self, input_shape: tuple[int, int, int]) -> None:
        _, count, depth = input_shape
        shape = (self.capsules, depth * count, self.size)
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer=keras.initializers.RandomNormal(0, 0.1))

    def call(self, primary: Tensor) -> Tensor:
        _, count, depth = primary.shape
        # The long axis goes last, where elementwise work is vectorised.
        primary = squash(ops.transpose(primary, (0, 2, 1)), axis=1)
        flat = ops.reshape(primary, (-1, depth * count))
        poses = squash(ops.einsum("nk,jke->jne", flat, self.kernel) / self.capsules)
        all_poses = poses  # agreement is linear in the pose, so summing poses sums the agreements
        for _ in range(self.iterations - 1):
            expected = ops.einsum("jne,jke->jnk", all_poses, self.kernel)
            agreement = ops.sum(ops.reshape(expected, (self.capsules, -1, depth, count)) * primary, 2, keepdims=True)
            weights = ops.exp(agreement - ops.stop_gradient(ops.max(agreement, 0)))  # `softmax` would transpose twice
            routed = ops.reshape(weights * (primary / ops.sum(weights, 0)), (self.capsules, -1, depth * count))
            poses = squash(ops.matmul(routed, self.kernel))
            all_poses = all_poses + poses
        return ops.transpose(poses, (1, 0, 2))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "capsules": self.capsules, "size": self.size, "iterations": self.iterations}


@keras.saving.register_keras_serializable("keras_advdetect")
class LengthLogit(keras.layers.Layer):
    """The logit of each capsule's length, so that attacks get a gradient where the length saturates."""

    def call(self, poses: Tensor) -> Tensor:
        length = ops.sqrt(ops.sum(ops.square(poses), -1) + 1e-20)
        return ops.log(length) - ops.log(ops.maximum(1 - length, 1e-7))


@keras.saving.register_keras_serializable("keras_advdetect")
class GroupSum(keras.layers.Layer):
    """Sums `(N, J, E)` features to one logit for each class, in a CNN that stands in for a capsule network."""

    def call(self, groups: Tensor) -> Tensor:
        return ops.sum(groups, -1)


@keras.saving.register_keras_serializable("keras_advdetect")
class KeepClass(keras.layers.Layer):
    """Flatten `(N, J, E)` features. When `masked`, every group but the given class's becomes zero."""

    def __init__(self, masked: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.masked = masked

    def call(self, groups: Tensor, classes: Tensor) -> Tensor:
        _, count, size = groups.shape
        if self.masked:
            groups = groups * ops.one_hot(classes, count, dtype=groups.dtype)[..., None]
        return ops.reshape(groups, (-1, count * size))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "masked": self.masked}
