"""Flags an image by the queries that came before it."""

import hashlib
import math
import threading
import time
from typing import Any

import numpy as np

from keras_advdetect.data.sketches import Sketcher
from keras_advdetect.files import PathLike
from keras_advdetect.guard import Card, GuardedModel
from keras_advdetect.serving.causes import Cause
from keras_advdetect.serving.exports import Export
from keras_advdetect.serving.index import SCALE, Index, distances, entry_type

CAPACITY = 1_000_000
TTL = 24 * 3600.0
REFERENCE_SIZE = 100_000  # the radius suits this many entries, and shrinks as the history grows past it

# A copy is the same picture again, re-encoded, or with a camera's noise. It is this near in both parts of its sketch.
COPY_OUTLINE = 0.5  # of the radius
COPY_PIXELS = 12 / 255  # root mean square; JPEG at quality 75 changes a 32-pixel photo by about 7 grey levels


class History:
    """Remembers recent queries, to stop an attacker who keeps trying.

    It flags an image that is nearly the same as a recent one and gets another class, or that retries a flagged one.
    A copy of a recent image with the same class gets that image's answer, so sending a picture again does no harm.
    It spans all callers, holds a short sketch of each image and no picture, and may be shared between threads.
    Stateful defences are due to Chen, Carlini and Wagner (2019), "Stateful Detection of Black-Box Adversarial Attacks".

    Args:
        guard: A calibrated guard, its card, or the folder of its export.
        store: `"memory"`, or the URL of a Redis or Valkey server (6.2 or later) through which replicas share one
            history, such as `"redis://cache:6379/0"`. `rediss://` uses TLS.
        capacity: The most images to remember. Each takes about 180 bytes.
        ttl: Seconds for which an image is remembered.

    Raises:
        ValueError: If an argument is invalid, or the guard was calibrated by a release that had no history.
        ConnectionError: If Redis cannot be reached.

    Example:
        >>> history = kad.serving.History(guard)
        >>> out = guard.predict(images)
        >>> out["is_adversarial"] = history.check(images, out["class_id"], out["is_adversarial"])
    """

    def __init__(
        self,
        guard: GuardedModel | Card | PathLike,
        store: str = "memory",
        *,
        capacity: int = CAPACITY,
        ttl: float = TTL,
    ) -> None:
        if not isinstance(guard, Card):
            guard = guard.card if isinstance(guard, GuardedModel) else Export.find(guard).card
        if guard.traffic is None:
            raise ValueError(
                "The history needs a radius, which this guard lacks: an older release calibrated it. "
                "Run `calibrate` on clean images, and then save or export the guard again."
            )
        if store != "memory" and not store.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError('The history\'s store must be "memory", or a URL such as redis://HOST:6379/0.')
        if capacity < 1 or not 0 < ttl < math.inf:
            raise ValueError(f"`capacity` and `ttl` must be above zero. Received: capacity={capacity}, ttl={ttl}")
        self.spec, self._traffic = guard.pixels, guard.traffic
        self._sketcher = Sketcher(guard.pixels, guard.traffic.key)
        self._dtype = entry_type(self._sketcher.size)
        self._index, self._lock, self._log = Index(self._dtype, capacity, ttl), threading.Lock(), None
        if store != "memory":
            from keras_advdetect.serving.redis_log import RedisLog  # noqa: PLC0415 (it is slow to import)

            # Guards whose sketches cannot be compared get different streams.
            name = hashlib.sha256(f"{guard.traffic.key} {self._dtype}".encode()).hexdigest()[:16]
            self._log = RedisLog(store, name, self._dtype, capacity, ttl)
            self.refresh()

    def __len__(self) -> int:
        """The number of entries, as of the last call."""
        return len(self._index)

    @property
    def radius(self) -> float:
        """The distance between sketches, from 0 to 2, within which two images count as nearly the same."""
        return self._traffic.radius(max(len(self._index), REFERENCE_SIZE))

    @property
    def pushed_out(self) -> int:
        """How many entries were dropped for lack of room, before they expired."""
        return self._index.pushed_out

    def check(self, images: Any, class_id: Any, is_adversarial: Any) -> np.ndarray:
        """Judge a batch by the queries before it, and remember it. Each row also sees the rows before it.

        Args:
            images: A batch of N images, as the guard takes them.
            class_id: The guard's N classes for them.
            is_adversarial: The guard's N flags for them.

        Returns:
            N booleans, true where the guard or the history flags the image.

        Raises:
            ValueError: If the shapes do not fit the guard or each other.
            ConnectionError: If Redis is unavailable. The images are then unchecked, so do not pass them.
        """
        return self.causes(images, class_id, is_adversarial) != Cause.NONE

    def causes(self, images: Any, class_id: Any, is_adversarial: Any) -> np.ndarray:
        """As `check`, but return for each image the `Cause` of its flag, as an integer that is 0 if there is none."""
        entries, outlines = self._entries(images, class_id, is_adversarial)
        with self._lock:
            self._catch_up()
            added = [entries[:0]]
            for row in range(len(entries)):
                entries["cause"][row], new = self._judge(entries[row : row + 1], outlines[row])
                self._index.add(new)
                added.append(new)
            missed = self._share(np.concatenate(added))
            if len(missed):
                self._judge_again(entries, outlines, missed)
        return entries["cause"].copy()

    def add(self, images: Any, class_id: Any, is_adversarial: Any) -> None:
        """Remember a batch without judging it, such as known pictures whose copies should always pass.

        It takes the arguments of `check`, and raises the same errors.
        """
        entries, _ = self._entries(images, class_id, is_adversarial)
        with self._lock:
            self._catch_up()
            self._index.add(entries)
            self._share(entries)

    def refresh(self) -> None:
        """Erase expired entries, and read those of other replicas. `check` does so too, so only idle services need it.

        Raises:
            ConnectionError: If Redis is unavailable.
        """
        with self._lock:
            self._catch_up()

    def close(self) -> None:
        """Close the connection to Redis, if there is one."""
        if self._log:
            self._log.close()

    def _entries(self, images: Any, class_id: Any, is_adversarial: Any) -> tuple[np.ndarray, np.ndarray]:
        images, class_id, is_adversarial = map(np.asarray, (images, class_id, is_adversarial))
        if images.shape[1:] != self.spec.shape or not images.shape[:1] == class_id.shape == is_adversarial.shape:
            raise ValueError(
                f"Expected N images of shape {self.spec.shape}, N classes and N flags. "
                f"Received: shapes {images.shape}, {class_id.shape} and {is_adversarial.shape}"
            )
        outlines, checksums = self._sketcher(images)
        entries = np.zeros(len(images), self._dtype)
        entries["time"], entries["class_id"] = time.time(), class_id
        entries["cause"] = np.where(is_adversarial, Cause.DETECTOR, Cause.NONE)
        entries["outline"], entries["checksum"] = np.round(SCALE * outlines[:, 0]), checksums
        return entries, outlines

    def _catch_up(self) -> None:
        self._index.expire(time.time())
        for entries in self._log.read() if self._log else ():
            self._index.add(entries[entries["time"] > time.time() - self._index.ttl])

    def _share(self, entries: np.ndarray) -> np.ndarray:
        """Tell the other replicas of `entries`, and return what they added in the meantime."""
        if not self._log:
            return entries[:0]
        missed = self._log.append(entries)
        self._index.add(missed)
        return missed

    def _judge(self, row: np.ndarray, outlines: np.ndarray) -> tuple[int, np.ndarray]:
        """The cause for one entry, given as an array of one, and the entries to add for it."""
        (entry,), radius = row, self.radius
        slots = self._index.candidates(outlines, radius, entry["time"])
        others = self._index.entries[slots]
        apart = distances(others, outlines)
        original = _original(entry, others, apart[:, 0] <= COPY_OUTLINE * radius)
        if original is None:
            new = row.copy()
            new["cause"] = cause = entry["cause"] or _clash(entry, others[apart.min(1) <= radius])
            return cause, new
        if others["cause"][original]:
            # It is not renewed, so a scene whose first frame was a false alarm gets another chance.
            return entry["cause"] or Cause.RETRY, row[:0]
        if not self._index.is_ageing(slots[original], entry["time"]):
            return entry["cause"], row[:0]
        # The original is renewed, and never the copy. Otherwise a chain of copies could carry a pass anywhere.
        renewed = others[[original]]
        renewed["time"] = entry["time"]
        return entry["cause"], renewed

    def _judge_again(self, entries: np.ndarray, outlines: np.ndarray, missed: np.ndarray) -> None:
        """Flag the entries that clash with those that another replica was judging at the same moment."""
        passed = np.flatnonzero(entries["cause"] == Cause.NONE)
        for row in passed:
            near = distances(missed, outlines[row]).min(1) <= self.radius
            entries["cause"][row] = _clash(entries[row], missed[near])
        corrections = entries[passed[entries["cause"][passed] != Cause.NONE]]
        self._index.add(corrections)
        self._share(corrections)


def _original(entry: np.void, others: np.ndarray, alike: np.ndarray) -> int | None:
    """Which of `others` the entry is a copy of: the nearest in pixels, and of equals a flagged one, or the newest."""
    rows = np.flatnonzero(alike & (others["class_id"] == entry["class_id"]))
    if not len(rows):
        return None
    pixels = np.linalg.norm(others["checksum"][rows].astype(np.float32) - entry["checksum"], axis=1)
    best = np.lexsort((-others["time"][rows], others["cause"][rows] == Cause.NONE, pixels))[0]
    return int(rows[best]) if pixels[best] <= COPY_PIXELS else None


def _clash(entry: np.void, neighbours: np.ndarray) -> Cause:
    if (neighbours["class_id"] != entry["class_id"]).any():
        return Cause.CLASS_CHANGE
    # One flagged neighbour among passed ones says little: clean images of a class such as the digit 1 lie that close.
    return Cause.RETRY if len(neighbours) and neighbours["cause"].all() else Cause.NONE
