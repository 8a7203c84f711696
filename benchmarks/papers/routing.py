"""Time a CapsNet training step with our routing and with the usual tiled form, each in a process of its own."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import common
from keras_advdetect.models import capsnet, darccc
from keras_advdetect.models.capsules import Routing, squash

BATCH_SIZE = 128


class TiledRouting(Routing):
    """A copy of the weights for each image, and every vote stored."""

    def call(self, primary: Any) -> Any:
        _, count, depth = primary.shape
        weights = tf.transpose(tf.reshape(self.kernel, (self.capsules, depth, count, self.size)), (2, 0, 3, 1))
        weights = tf.tile(weights[None], (tf.shape(primary)[0], 1, 1, 1, 1))
        votes = (weights @ tf.tile(squash(primary)[:, :, None, :, None], (1, 1, self.capsules, 1, 1)))[..., 0]
        agreement = tf.zeros_like(votes[..., :1])
        for _ in range(self.iterations):
            poses = squash(tf.reduce_sum(tf.nn.softmax(agreement, 2) * votes, 1))
            agreement += tf.reduce_sum(votes * poses[:, None], -1, keepdims=True)
        return poses


def measure(tiled: bool, fourier: bool) -> float:
    darccc.Routing = TiledRouting if tiled else Routing
    darccc.FourierConv2D = darccc.FourierConv2D if fourier else keras.layers.Conv2D
    model, rng = capsnet((28, 28, 1), 10), np.random.default_rng(0)
    model.compile("adam")
    batch = rng.random((BATCH_SIZE, 28, 28, 1), np.float32), rng.integers(10, size=BATCH_SIZE)
    (step,) = common.side_by_side({"step": lambda: model.train_on_batch(*batch)}, 5).values()
    return step


def main() -> None:
    rows = []
    for name, options in (("tiled", (True, False)), ("untiled", (False, False)), ("untiled, Fourier", (False, True))):
        step, memory = common.apart(measure, *options)
        rows.append([name, f"{1000 * step:.0f} ms", f"{memory:.2f} GiB"])
    print(common.table(["form", f"step of {BATCH_SIZE} images", "peak memory"], rows))


if __name__ == "__main__":
    main()
