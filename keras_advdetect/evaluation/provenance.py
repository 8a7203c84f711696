"""What a report was made from, so that someone else can check it."""

import datetime
import hashlib
import importlib.metadata
import os
import platform
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advdetect.data import ImageSet, fingerprints
from keras_advdetect.files import printable
from keras_advdetect.guard import GuardedModel


def provenance(guard: GuardedModel, ds: Any, clean: ImageSet, attacked: int, seed: int) -> dict[str, Any]:
    packages = {name: importlib.metadata.version(name) for name in ("keras-advdetect", "keras")}
    source = getattr(ds, "path", ds)
    return {
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "versions": {**packages, "tensorflow": tf.__version__, "python": platform.python_version()},
        "seed": seed,
        "guard_sha256": _sha256(weight.numpy() for weight in guard.weights),
        "data": {
            "source": printable(os.fspath(source)) if isinstance(source, str | os.PathLike) else "given in Python",
            "sha256": _sha256(np.stack([fingerprints(clean.images), clean.labels.astype(np.uint64)], 1)),
            "labelled": clean.labelled,
            "images": len(clean),
            "attacked": attacked,
            "left_out": clean.left_out._asdict(),
        },
    }


def _sha256(arrays: Iterable[np.ndarray]) -> str:
    """A hash of the arrays' values that does not depend on their order."""
    digests = sorted(hashlib.sha256(np.asarray(array).tobytes()).digest() for array in arrays)
    return hashlib.sha256(b"".join(digests)).hexdigest()
