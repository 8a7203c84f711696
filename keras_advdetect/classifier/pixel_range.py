"""Settles the pixel range of a model whose bounds were not given. A budget is a share of it, so it must not drift."""

from typing import Any

import keras
import numpy as np

from keras_advdetect.backend import cache, graph
from keras_advdetect.classifier import probing
from keras_advdetect.classifier.classifier import Classifier
from keras_advdetect.data.input_spec import Bounds, InputSpec, as_bounds, own_bounds

USUAL = ((0, 1), (-1, 1), *((0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)))
MIN_SPAN = 0.01  # of the range. Images that span less are on another scale, as [0, 1] is within [0, 255]
NEAR_BLACK = 0.1  # of the range. Nearly every batch has a darker pixel, and one from a wider range may not
MIN_LEVELS = 8  # distinct values, before it means anything that all of them lie on a grid
ADVICE = "State the range that the model takes: pass `kad.Classifier(model, bounds=(low, high))` as the model."


def settle(classifier: Classifier, images: np.ndarray, owner: Any) -> InputSpec:
    """The input spec for these images. Once a range has been inferred, it is kept with `owner` for all later calls.

    Raises:
        ValueError: If the range is ambiguous, or the images do not agree with it.
    """
    if classifier.bounds or not np.isfinite(images).all():
        return classifier.spec_of(images)
    kept = cache.entries(owner)
    bounds, origin = kept.get("bounds"), "earlier calls on this model used"
    if bounds is None:
        bounds, origin = _from_the_model(classifier, images.shape[1:]), "the model's first layers rescale from"
    spec = InputSpec(images.shape[1:], classifier.dtype, bounds or _from_the_images(images))
    lows, highs = (spec.to_unit(extreme(images, 0, keepdims=True).astype(np.float32)) for extreme in (np.min, np.max))
    if lows.min() < -1e-4 or highs.max() > 1 + 1e-4 or 0 < highs.max() - lows.min() < MIN_SPAN:
        raise ValueError(f"{_describe(images)}, but {origin} the pixel range {spec}. {ADVICE}")
    kept["bounds"] = spec.bounds
    return spec


def _from_the_model(classifier: Classifier, shape: tuple[int, ...]) -> Bounds | None:
    """The usual range that the steps before any weights or normalisation map to [0, 1] or [-1, 1], if any."""
    images = front = classifier.network.input
    for cut in graph.cuts(images, classifier.network.output["logits"]):
        steps = [node.operation for node in graph.nodes([front], [cut])]
        if any(getattr(step, "weights", ()) or isinstance(step, keras.layers.Normalization) for step in steps):
            break
        front = cut
    for bounds in USUAL:
        blank = np.multiply.outer(np.array([*bounds, np.mean(bounds)], np.float32), np.ones(shape, np.float32))
        found = probing.run(images, front, blank).reshape(3, -1)
        low, high, middle = np.median(found, 1)  # the median ignores padding
        linear = abs(middle - (low + high) / 2) < 0.01
        rescaled = not np.allclose((low, high), bounds, atol=0.01)
        if linear and rescaled and any(np.allclose((low, high), ends, atol=0.01) for ends in USUAL[:2]):
            return as_bounds(bounds)
    return None


def _from_the_images(images: np.ndarray) -> Bounds:
    low, high = float(images.min()), float(images.max())
    slack = 1e-5 * max(high, 1)
    small = images.dtype.kind == "f" and max(-low, high) <= 1 + slack
    if low < -slack:
        if _is_clipped(images) and not (small and high - low > 1 + slack):  # standardised, or centred on the mean
            return own_bounds(images)
        if small and max(-low, high) > 0.5:
            return as_bounds((-1, 1))
    elif small:
        # 8-bit pictures have the levels 0, 1, 2, ... of 255 in [0, 1], and only the odd ones in [-1, 1].
        if (levels := _levels(images)) is not None:
            return as_bounds((-1 if np.all(levels % 2 == 1) else 0, 1))
        if low <= NEAR_BLACK:
            return as_bounds((0, 1))
    elif images.dtype == np.uint8 or (images.dtype != np.uint16 and 2**4 <= high <= 255 + slack):
        return as_bounds((0, 255))
    elif 2**14 <= high <= 65535:
        return as_bounds((0, 65535))
    raise ValueError(f"{_describe(images)}, which leaves the pixel range ambiguous. {ADVICE}")


def _levels(images: np.ndarray) -> np.ndarray | None:
    """The distinct values in 255ths, if all are whole and there are enough of them."""
    values = np.unique(images.ravel()[:100_000]).astype(np.float64) * 255
    return values.round() if len(values) >= MIN_LEVELS and np.allclose(values, values.round(), atol=1e-2) else None


def _is_clipped(images: np.ndarray) -> bool:
    """Whether two images share each channel's least value and two its greatest, as black and white pixels do."""
    lows, highs = images.min((1, 2)), images.max((1, 2))
    shared = [np.sum(lows == lows.min(0), 0), np.sum(highs == highs.max(0), 0)]
    return bool(np.min(shared) >= 2 and np.all(lows.min(0) < highs.max(0)))


def _describe(images: np.ndarray) -> str:
    return f"The images have {images.dtype} values from {images.min():.4g} to {images.max():.4g}"
