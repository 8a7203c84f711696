"""Labels in any usual form, as class numbers."""

from typing import Any

import numpy as np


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
    if np.any(labels != np.round(labels.astype(np.float64))):
        raise ValueError(
            "Labels must be whole class numbers. Received: fractions, as for a regression and not a classifier"
        )
    return labels.reshape(-1).astype(np.int64)
