"""Saves guards, and loads guards and classifiers."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import keras

from keras_advdetect import files
from keras_advdetect.classifier.copying import unloadable
from keras_advdetect.files import PathLike


def save(guard: keras.Model, write: Callable[[Path], None], path: PathLike, overwrite: bool) -> None:
    """Have `write` make the guard's `.keras` file, and move it to `path` whole or not at all."""
    if Path(path).suffix != ".keras":
        raise ValueError(f"A guard is saved as a .keras file. For TF Serving, use `export`. Received: {path}")
    if problems := unloadable(guard):
        raise ValueError(f"This guard could not be loaded again: {'; '.join(problems)}. Fix that, and fit again.")
    if not overwrite and files.exists(path):
        raise FileExistsError(f"{path} exists.")
    with files.replacing(path) as partial:
        write(partial)


def load(path: PathLike) -> keras.Model:
    """Load a classifier or a guard, in Keras's safe mode.

    Args:
        path: A `.keras` or `.h5` file, as a local path or a URI that `tf.io.gfile` can read.

    Returns:
        The model, not compiled. A guard comes back as a `GuardedModel`.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, or was saved by a newer release.

    Example:
        >>> guard = kad.guard.load("gs://bucket/guard.keras")
    """
    with files.fetched(path) as local:
        if not local.is_file():
            raise FileNotFoundError(f"{path} is not a file. Expected a model saved as .keras or .h5.")
        version = _checked_version(local, path) if local.suffix == ".keras" else ""
        try:
            return keras.saving.load_model(local, compile=False)
        except (TypeError, ValueError) as error:
            if version.startswith("2."):
                raise ValueError(
                    f"{path} was saved by Keras 2 (tf_keras), and Keras 3 cannot read it. "
                    "Save it there as an .h5 file, and pass that."
                ) from error
            raise


def _checked_version(local: Path, name: PathLike) -> str:
    """The version of Keras that wrote the archive. Keras skips the weights' checksum, so it is checked here."""
    if not zipfile.is_zipfile(local):
        raise ValueError(f"{name} is not a whole .keras file.")
    with files.reading_archive(name), zipfile.ZipFile(local) as archive:
        if member := archive.testzip():
            raise zipfile.BadZipFile(f"its {member} fails the checksum")
        if missing := {"config.json", "metadata.json"} - set(archive.namelist()):
            raise zipfile.BadZipFile(f"it has no {min(missing)}")
        return json.loads(archive.read("metadata.json")).get("keras_version", "")
