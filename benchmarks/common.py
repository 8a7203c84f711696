"""What the benchmarks share: their data, their clock, and their tables."""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import keras_advdetect as kad
from keras_advdetect import data
from keras_advdetect.backend.batching import batch_size
from keras_advdetect.files import replacing

Arrays = tuple[np.ndarray, np.ndarray]


def parser(description: str | None, name: str, model: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    if model:
        arguments.add_argument("model", type=Path, help="a .keras classifier")
        arguments.add_argument("data", help="a TFDS name, an .npz file or a folder")
    arguments.add_argument("--output", type=Path, default=Path("results", name), help="finished pieces are kept here")
    return arguments


def load(source: str, split: str, shape: Sequence[int]) -> Arrays:
    """A whole split in [0, 1], in its stored order."""
    batches = data.open_source(source, shape, split=split).batches()
    images, labels = map(np.concatenate, zip(*batches, strict=True))
    return images.reshape(-1, *shape) / np.float32(255), labels


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def side_by_side(runs: dict[Any, Callable[[], object]], repeats: int) -> dict[Any, float]:
    """Median seconds after one call to warm up. The runs take turns, so that a slow spell hits all alike."""
    rounds = [[seconds(run) for run in runs.values()] for _ in range(repeats + 1)][1:]
    return dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def peak_memory() -> float:
    """Of this process so far, in GiB. `getrusage` would also count the process that started it."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 2**20


def apart(run: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result of a call in a new process, and that process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *args).result(), pool.submit(peak_memory).result()


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """A result from its JSON file, computed first if there is none, so that a stopped run resumes."""
    if not path.exists():
        with replacing(path) as partial:
            partial.write_text(json.dumps(compute(), default=float))
    return json.loads(path.read_text())


def one_pass(model: Path, folder: Path) -> float:
    """Seconds for one image through the user's own compiled model, at the better of two batch sizes."""
    return kept(folder / f"{model.stem}-pass.json", lambda: apart(_time_one_pass, model)[0])


def _time_one_pass(path: Path) -> float:
    model = kad.guard.load(path)
    size, forward = batch_size(model.input_shape[1:]), tf.function(lambda images: model(images))
    batches = {count: tf.ones((count, *model.input_shape[1:])) for count in (size, 4 * size)}
    times = side_by_side({count: lambda batch=batch: forward(batch) for count, batch in batches.items()}, 15)
    return min(took / count for count, took in times.items())


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def publish(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")
    print(text)
