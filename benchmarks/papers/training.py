"""Train a classifier once, and keep it."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

BATCH_SIZE = 128


def trained(
    path: Path, build: Callable[[], keras.Model], train: tuple[np.ndarray, np.ndarray], epochs: int, full: bool
) -> keras.Model:
    """The model at `path`, trained first if it is not there. A stopped run resumes from its last epoch."""
    if path.exists():
        return keras.saving.load_model(path, compile=False)
    keras.utils.set_random_seed(0)
    steps = epochs * math.ceil(len(train[0]) / BATCH_SIZE)
    schedules = keras.optimizers.schedules
    if full:
        rate = schedules.ExponentialDecay(1e-3, 2000, 0.96)
    else:  # the paper's rate would hardly decay in so few steps
        rate = schedules.CosineDecay(1e-4, steps - steps // 20, warmup_target=1e-3, warmup_steps=steps // 20)
    model = build()
    model.compile(keras.optimizers.Adam(rate), loss=model.loss if model.compiled else None, metrics=["accuracy"])
    start = time.process_time()
    backup = keras.callbacks.BackupAndRestore(path.with_suffix(".backup"))
    model.fit(*train, batch_size=BATCH_SIZE, epochs=epochs, verbose=2, callbacks=[backup])
    budget = {"epochs": epochs, "images": len(train[0]), "cpu_seconds": round(time.process_time() - start)}
    path.with_suffix(".json").write_text(json.dumps(budget))
    partial = path.with_suffix(".partial.keras")
    model.save(partial)
    partial.rename(path)
    return model
