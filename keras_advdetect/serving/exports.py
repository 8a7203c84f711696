"""Finds an exported guard, and reads its card."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

from keras_advdetect.files import PathLike
from keras_advdetect.guard import Card
from keras_advdetect.serving.exporting import CARD


class Export(NamedTuple):
    """One version that `export` wrote."""

    path: Path
    version: int
    card: Card

    @classmethod
    def find(cls, model_dir: PathLike, version: int | None = None) -> "Export":
        """The given or else the newest whole version under `model_dir`, which may itself be a version."""
        base = Path(model_dir)
        numbered = [entry for entry in base.glob("*") if entry.name.isdecimal()]
        for path in [base, *sorted(numbered, key=lambda entry: int(entry.name), reverse=True)]:
            number = int(path.name) if path.name.isdecimal() else 1
            # A version that is still being copied lacks one of these files.
            if version in (None, number) and all(
                (path / name).is_file() for name in (CARD, "saved_model.pb", "variables/variables.index")
            ):
                fields = json.loads((path / CARD).read_text("utf-8"))
                known = {field.name for field in dataclasses.fields(Card)}
                return cls(path, number, Card.from_dict({name: fields[name] for name in known & set(fields)}))
        raise FileNotFoundError(f"{base} holds no exported guard. Write one there with `export`.")
