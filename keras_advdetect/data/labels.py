"""Labels in any usual form, as class numbers."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_advdetect.files import printable


def as_labels(labels: Any, count: int) -> np.ndarray:
    """Class numbers for `count` images, from integers, a column of them, or one-hot rows (smoothed ones too)."""
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biuf":
        raise ValueError(f"Labels must be class numbers or one-hot rows. Received: values of type {labels.dtype}")
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise ValueError(f"Expected one label for each of {count} images. Received: labels of shape {labels.shape}")
    if labels.ndim == 2 and labels.shape[1] > 1:
        totals = labels.sum(1, dtype=np.float32)
        if not np.allclose(totals, 1, atol=0.02):
            raise ValueError(
                "Expected one class for each image, and found multi-label data: "
                f"a row of labels adds up to {totals[np.abs(totals - 1).argmax()]:g}."
            )
        return labels.argmax(1)
    if not np.isfinite(labels).all():
        raise ValueError("Some labels are missing: they are NaN.")
    if np.any(labels != np.round(labels.astype(np.float64))):
        raise ValueError(
            "Labels must be whole class numbers. Received: fractions, as for a regression and not a classifier"
        )
    return labels.reshape(-1).astype(np.int64)


def by_name(
    labels: Iterable[str], class_names: Sequence[str] | None, present: Iterable[str], subject: str
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Class numbers for labels that are names, and the names in order of class.

    Without `class_names`, the names that are `present` count in alphabetical order, as in Keras. Names that are all
    numbers are the classes themselves. `subject` starts the error for a name that is not a class.
    """
    labels, present = list(map(printable, labels)), list(map(printable, sorted(set(present))))
    if all(name.isdecimal() for name in present) and not set(labels) <= set(class_names or ()):
        return np.array([int(label) for label in labels]), None
    names = tuple(class_names or present)
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1 and name in present]:
        raise ValueError(f"The class names hold {repeated[0]!r} more than once.")
    if unknown := sorted(set(labels) - set(names)):
        raise ValueError(f"{subject} that are not among the classes {list(names)}: {unknown}")
    index = {name: position for position, name in enumerate(names)}
    return np.array([index[label] for label in labels]), names
