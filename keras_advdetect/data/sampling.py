"""Takes a sample of bounded size from a stream of any length and order."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_advdetect.data.sources import Batch, Source
from keras_advdetect.progress import Advance

# When to stop reading a stream that is not known to end:
MAX_REPEATS = 2_000  # after this many images in a row that were seen before
MAX_SHUFFLED = 50_000  # after this many images, if the classes come in mixed order
MAX_SORTED = 2_000_000  # after this many, if the stream is sorted by class and the last classes may be yet to come
MAX_RUN = 50  # a stream counts as mixed if its label changes at least once in this many images
OVERSAMPLING = 5  # a sample from a mixed stream is drawn from this many times its size


class Sample(NamedTuple):
    """Images with no exact copies, in random order, with their labels if the data has any."""

    images: np.ndarray
    labels: np.ndarray | None


def fingerprints(images: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each image's exact bytes."""
    digests = (hashlib.sha1(image, usedforsecurity=False).digest()[:8] for image in np.ascontiguousarray(images))
    return np.frombuffer(b"".join(digests), np.uint64)


def once(source: Source, max_shuffled: int = MAX_SHUFFLED) -> Iterator[Batch]:
    """One pass over `source`, even an endless one."""
    if source.finite:
        yield from source.batches()
        return
    seen: set[int] = set()
    repeats = switches = 0
    last = None
    for images, labels in source.batches():
        fresh = np.zeros(len(images), bool)
        for row, key in enumerate(fingerprints(images).tolist()):
            fresh[row] = key not in seen
            seen.add(key)
        repeats = 0 if fresh.any() else repeats + len(images)
        if fresh.any():
            yield images[fresh], None if labels is None else labels[fresh]
            switches += len(images) if labels is None else int(np.count_nonzero(np.diff(labels, prepend=last or 0)))
            last = None if labels is None else labels[-1]
        shuffled = switches > len(seen) / MAX_RUN
        if repeats >= MAX_REPEATS or len(seen) >= (max_shuffled if shuffled else MAX_SORTED):
            return


def images_within(max_values: int, shape: Sequence[int]) -> int:
    """How many images of this shape hold at most `max_values` numbers in all. It is at least one."""
    return max(max_values // max(math.prod(shape), 1), 1)


def sample(source: Source, limit: int, seed: int, max_values: int, on_batch: Advance | None = None) -> Sample:
    """Up to `limit` distinct images, in the classes' own proportions but with at least one of each.

    They hold at most `max_values` numbers in all.

    Each image is ranked by a hash of its pixels, so the order of the stream does not matter and exact copies count
    once. `ImageSet.distinct` removes near copies from the sample.
    """
    salt = np.random.default_rng(seed).integers(2**63, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
    pool, labelled = None, True
    for images, labels in once(source, OVERSAMPLING * limit):
        pool = pool or _Pool(min(limit, images_within(max_values, images.shape[1:])), images)
        if images.shape[1:] != pool.images.shape[1:]:
            shapes = sorted({images.shape[1:], pool.images.shape[1:]})
            raise ValueError(f"The images differ in shape: {shapes}. Resize them to one size.")
        labelled &= labels is not None
        for row, rank in enumerate((fingerprints(images) * salt).tolist()):
            pool.add(rank, images[row], 0 if labels is None else int(labels[row]))
        if on_batch:
            on_batch(len(images))
    if not pool or not pool.kept:
        raise ValueError("The data set is empty: it holds no images.")
    pool.trim()
    slots, classes = np.array([entry for _, entry in sorted(pool.kept.items())]).T
    return Sample(pool.images[slots], classes if labelled else None)


class _Pool:
    """The best-ranked images so far. They share one array, because freeing many small ones returns no memory."""

    def __init__(self, limit: int, like: np.ndarray) -> None:
        kind = np.float32 if like.dtype in (np.float64, np.int64) else like.dtype  # as they will be used
        self.limit, self.images = limit, np.empty((int(1.1 * limit) + 1, *like.shape[1:]), kind)
        self.kept: dict[int, tuple[int, int]] = {}  # by rank: the slot and the label
        self.free: list[int] = []

    def add(self, rank: int, image: np.ndarray, label: int) -> None:
        if rank in self.kept:
            return
        if len(self.kept) == len(self.images):
            self.trim()
        slot = self.free.pop() if self.free else len(self.kept)
        np.copyto(self.images[slot, ...], image)
        self.kept[rank] = slot, label

    def trim(self) -> None:
        """Keep the first of each class, and then the first of the rest."""
        ranks = sorted(self.kept)
        firsts = set({self.kept[rank][1]: rank for rank in reversed(ranks)}.values())
        dropped = sorted(ranks, key=lambda rank: rank not in firsts)[self.limit :]
        self.free += [self.kept.pop(rank)[0] for rank in dropped]
