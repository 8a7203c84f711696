"""The recent entries of a query history, searchable by distance."""

import math

import numpy as np

from keras_advdetect.data.sketches import CHECKSUMS

SCALE = 127  # an outline's values lie in [-1, 1], and are stored as bytes
BITS = 64
BLOCK = 1 << 16  # codes that are compared at once, which keeps the temporary arrays in the CPU's cache
MAX_CANDIDATES = 4096  # bounds the cost of a look-up when a caller has crowded one neighbourhood


def entry_type(size: int) -> np.dtype:
    """The layout of one entry, in memory and in Redis alike, for outlines of `size` values."""
    return np.dtype(
        [("time", "<f8"), ("class_id", "<i4"), ("cause", "u1"), ("outline", "i1", size), ("checksum", "<f2", CHECKSUMS)]
    )


def distances(entries: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """The `(entries, views)` distances to the `(views, D)` outlines of one image."""
    stored = entries["outline"].astype(np.float32)
    cosines = stored @ outlines.T / np.sqrt(np.einsum("ij,ij->i", stored, stored))[:, None]
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))


class Index:
    """A ring of up to `capacity` entries, each kept for `ttl` seconds.

    An outline is randomly rotated, so the signs of its first 64 values are a SimHash code (Charikar, 2002): two codes
    differ in a share of their bits that is about the angle between the outlines divided by π. A search compares all
    codes, which is 8 bytes an entry, and only reads the few entries whose codes are close.
    """

    def __init__(self, dtype: np.dtype, capacity: int, ttl: float) -> None:
        self.capacity, self.ttl = capacity, ttl
        self.entries, self._codes = np.zeros(capacity, dtype), np.zeros(capacity, np.uint64)
        self._start = self._end = 0  # counts of entries since the beginning, and not places in the ring
        self.pushed_out = 0  # entries that lost their place before they expired

    def __len__(self) -> int:
        return self._end - self._start

    def add(self, entries: np.ndarray) -> None:
        self._end += len(entries)
        entries = entries[-self.capacity :]
        slots = np.arange(self._end - len(entries), self._end) % self.capacity
        self.entries[slots], self._codes[slots] = entries, _codes(entries["outline"])
        excess = max(len(self) - self.capacity, 0)
        self.pushed_out += excess
        self._start += excess

    def expire(self, now: float) -> None:
        """Erase the entries that are older than `ttl`."""
        while len(self) and self.entries["time"][first := self._start % self.capacity] <= now - self.ttl:
            oldest = self.entries[first : first + min(len(self), BLOCK)]
            expired = int(np.logical_and.accumulate(oldest["time"] <= now - self.ttl).sum())
            oldest[:expired], self._codes[first : first + expired] = 0, 0
            self._start += expired

    def is_ageing(self, slot: int, now: float) -> bool:
        """Whether an entry has used up half of its time, or has gone half way round the ring."""
        newer = (self._end - 1 - slot) % self.capacity
        return newer >= self.capacity // 2 or self.entries["time"][slot] < now - self.ttl / 2

    def candidates(self, outlines: np.ndarray, radius: float, now: float) -> np.ndarray:
        """The slots that may lie within `radius` of one of the outlines. About 1 in 200 at the very edge is missed."""
        chance = 2 * math.asin(radius / 2) / math.pi
        limit = math.ceil(BITS * chance + 2.5 * math.sqrt(BITS * chance * (1 - chance)))
        wanted, used = _codes(outlines)[:, None], self._codes[: self._end]
        differences = np.empty(len(used), np.uint8)
        for start in range(0, len(used), BLOCK):
            np.bitwise_count(used[start : start + BLOCK] ^ wanted).min(0, out=differences[start : start + BLOCK])
        slots = np.flatnonzero(differences <= limit)
        if len(slots) > MAX_CANDIDATES:
            slots = slots[np.argsort(differences[slots], kind="stable")[:MAX_CANDIDATES]]
        return slots[self.entries["time"][slots] > max(now - self.ttl, 0)]


def _codes(outlines: np.ndarray) -> np.ndarray:
    return np.packbits(outlines[:, :BITS] > 0, axis=1).view(np.uint64)[:, 0]
