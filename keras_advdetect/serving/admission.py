"""Bounds the memory that waiting requests hold."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from keras_advdetect.serving.errors import Code, ServingError

MAX_REQUEST_BYTES = 64 << 20
MAX_QUEUE_BYTES = 256 << 20
UPLOAD_SECONDS = 60
POLL_SECONDS = 0.05

MAX_UPLOADS = 4
MAX_WAITING_UPLOADS = 256
PATIENCE = 2.0  # seconds that an upload may keep one other waiting; with more waiting, it is divided among them

Message = TypeVar("Message")


class Queue:
    """Counts the requests that have been accepted and not yet answered, and their bytes."""

    def __init__(self, max_requests: int) -> None:
        self.max_requests, self.max_bytes = max_requests, MAX_QUEUE_BYTES
        self.requests = self.bytes = 0
        self._draining = False

    async def drain(self, seconds: float) -> None:
        """Accept no more requests, and wait up to `seconds` until none is left."""
        self._draining, end = True, time.monotonic() + seconds
        while self.requests and time.monotonic() < end:
            await asyncio.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        if self._draining:
            raise ServingError(Code.UNAVAILABLE, "The server is stopping.")
        if self.requests >= self.max_requests:
            raise ServingError(Code.UNAVAILABLE, "The queue is full.")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    @contextlib.contextmanager
    def memory(self) -> Iterator[Callable[[int], None]]:
        """Gives a function by which a request says how many bytes it now holds."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if self.bytes - held + size > self.max_bytes:
                raise ServingError(Code.UNAVAILABLE, "The queue is full.")
            self.bytes, held = self.bytes - held + size, size

        try:
            yield hold
        finally:
            self.bytes -= held


class Uploads:
    """Lets a few gRPC messages be read at a time, since gRPC tells a message's size only once it is in memory.

    An upload that keeps others waiting loses its turn, so stalled ones cannot block the server.
    """

    def __init__(self) -> None:
        self._turns, self._waiting = asyncio.Semaphore(MAX_UPLOADS), 0

    async def read(self, start: Callable[[], Awaitable[Message]]) -> Message:
        if self._waiting >= MAX_WAITING_UPLOADS:
            raise ServingError(Code.UNAVAILABLE, "The queue is full.")
        self._waiting += 1
        try:
            await self._turns.acquire()
        finally:
            self._waiting -= 1
        reading, started = asyncio.ensure_future(start()), time.monotonic()
        try:
            while not (await asyncio.wait([reading], timeout=POLL_SECONDS))[0]:
                elapsed = time.monotonic() - started
                if elapsed > UPLOAD_SECONDS or elapsed * self._waiting > PATIENCE:
                    raise ServingError(Code.UNAVAILABLE, "The request took too long to arrive.")
            return reading.result()
        finally:
            reading.cancel()
            self._turns.release()
