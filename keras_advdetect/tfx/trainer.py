"""A `run_fn` for the stock `Trainer`, which trains one of `kad.models`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_advdetect import data, models
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.tfx import storage

ARCHITECTURES = tuple(models.__all__)
MAX_VALUES = 1 << 31  # it trains from memory, on up to 2 GiB of pictures


def run_fn(fn_args: Any) -> None:
    """`custom_config` has `architecture`, `shape`, `epochs` and `seed`."""
    config = fn_args.custom_config
    spec = InputSpec(config["shape"], "float32", ((0,), (1,)))
    source = data.open_source(data.Records.in_files(fn_args.train_files[0]), spec.shape)
    sample = data.sample(source, MAX_VALUES, config["seed"], MAX_VALUES)
    if sample.labels is None:
        raise ValueError("Training a classifier needs labels, and the examples have none.")
    ds = tf.data.Dataset.from_tensor_slices((sample.images, sample.labels)).shuffle(10_000, config["seed"]).batch(64)
    if source.pictures:
        ds = ds.map(lambda pictures, labels: (spec.from_pictures(pictures), labels))
    keras.utils.set_random_seed(config["seed"])
    model = getattr(models, config["architecture"])(spec.shape, int(np.max(sample.labels)) + 1)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, config["epochs"] * len(ds))))
    model.fit(ds, epochs=config["epochs"], verbose=2, shuffle=False)
    with storage.uploading(fn_args.serving_model_dir) as folder:
        model.save(folder / "model.keras")
