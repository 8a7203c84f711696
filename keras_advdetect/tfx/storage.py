"""Reads and writes the pipeline's artifacts. They may be in a bucket, and Keras and NumPy need local files."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
from tensorflow.io import gfile

from keras_advdetect.data import Records
from keras_advdetect.files import fetched, upload
from keras_advdetect.guard import load

CLASS_NAMES = "class_names.json"


@contextlib.contextmanager
def uploading(uri: str) -> Iterator[Path]:
    """A local folder, whose files are under `uri` once the block has succeeded."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
        upload(Path(folder), uri)


def keras_file(uri: str) -> str:
    """The Keras file in a `Model` artifact."""
    found = [f"{parent}/{name}" for parent, _, names in gfile.walk(uri) for name in names if name.endswith(".keras")]
    if len(found) != 1:
        raise ValueError(
            "Expected one .keras file in the Model artifact, since a SavedModel has no layers to tap. "
            f"Found {len(found)} in {uri}. "
            'Add this line to your run_fn: model.save(os.path.join(fn_args.serving_model_dir, "model.keras"))'
        )
    return found[0]


def load_model(uri: str) -> keras.Model:
    with fetched(keras_file(uri)) as file:
        return load(file)


def split_files(examples: Any, split: str) -> str:
    if split not in json.loads(examples.split_names):
        raise ValueError(f"The examples have no split {split!r}. They have: {examples.split_names}")
    return f"{examples.uri}/Split-{split}/*"


def read_split(examples: Any, split: str) -> Records:
    names = f"{examples.uri}/{CLASS_NAMES}"
    return Records.in_files(
        split_files(examples, split), json.loads(gfile.GFile(names).read()) if gfile.exists(names) else None
    )
