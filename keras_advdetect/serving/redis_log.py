"""The log through which replicas share one query history."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

TIMEOUT = 2.0  # seconds for each exchange; `?socket_timeout=` in the URL overrides it
PAGE = 10_000  # entries read at once


class RedisLog:
    """A Redis stream of entries. Each replica appends its own, and reads those of the others into its own index.

    So a look-up costs Redis the same however many entries there are, and Redis needs no module.
    """

    def __init__(self, url: str, name: str, dtype: np.dtype, capacity: int, ttl: float) -> None:
        self._redis: Any = redis.Redis.from_url(
            url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=Retry(NoBackoff(), 1)
        )
        self._where = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path  # without the password
        self._key, self._dtype, self._capacity, self._ttl = f"keras-advdetect:history:{name}", dtype, capacity, ttl
        self._last = b"0-0"
        self._unsent = np.zeros(0, dtype)

    def read(self) -> Iterator[np.ndarray]:
        """The entries that other replicas have appended since the last call, a page at a time."""
        while True:
            with self._reporting():
                page = self._redis.xrange(self._key, b"(" + self._last, count=PAGE)
            if page:
                self._last = page[-1][0]
                yield self._entries(page)
            if len(page) < PAGE:
                return

    def append(self, entries: np.ndarray) -> np.ndarray:
        """Append `entries`, and return those that other replicas appended between `read` and them."""
        # What Redis refused is already in this replica's index, so the other replicas must get it later.
        self._unsent = np.concatenate([self._unsent[-PAGE:], entries])
        if not len(self._unsent):
            return self._unsent
        with self._reporting(), self._redis.pipeline(transaction=True) as transaction:
            transaction.xrange(self._key, b"(" + self._last)
            transaction.xtrim(self._key, minid=max(int(1000 * (time.time() - self._ttl)), 0), approximate=False)
            transaction.xtrim(self._key, maxlen=max(self._capacity - len(self._unsent), 0), approximate=False)
            for entry in self._unsent[-self._capacity :]:
                transaction.xadd(self._key, {"entry": entry.tobytes()})
            transaction.pexpire(self._key, max(int(1000 * self._ttl), 1))
            missed, *_, self._last, _ = transaction.execute()
        self._unsent = self._unsent[:0]
        return self._entries(missed)

    def close(self) -> None:
        self._redis.close()

    def _entries(self, page: list[Any]) -> np.ndarray:
        return np.frombuffer(b"".join(fields[b"entry"] for _, fields in page), self._dtype)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            # The message of a failed transaction quotes its entries, and ends with the cause.
            cause = str(error).rpartition("caused error: ")[2]
            raise ConnectionError(f"The history's Redis at {self._where} is unavailable: {cause}") from error
