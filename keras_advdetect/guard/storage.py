"""Saves and loads guards."""

import zipfile
from pathlib import Path
from typing import Any

import keras

from keras_advdetect.classifier.copying import unloadable
from keras_advdetect.files import PathLike, replacing


class Storage(keras.Model):
    """The method of `GuardedModel` that writes it to a file."""

    def save(self, filepath: PathLike, overwrite: bool = True, **kwargs: Any) -> None:
        """Write one `.keras` file, whole or not at all."""
        if Path(filepath).suffix != ".keras":
            raise ValueError(f"A guard is saved as a .keras file. For TF Serving, use `export`. Received: {filepath}")
        if problems := unloadable(self):
            raise ValueError(f"This guard could not be loaded again: {'; '.join(problems)}. Mend that, and fit again.")
        if not overwrite and Path(filepath).exists():
            raise FileExistsError(f"{filepath} exists.")
        with replacing(filepath) as partial:
            super().save(partial, **kwargs)


def load(path: PathLike) -> keras.Model:
    """A classifier or a guard from a `.keras` or `.h5` file, in safe mode."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a file. Expected a model saved as .keras or .h5.")
    if Path(path).suffix == ".keras" and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a whole .keras file.")
    return keras.saving.load_model(path, compile=False)
