"""Starts and stops a server: its ports, its workers and its health checks."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from keras_advdetect.files import PathLike
from keras_advdetect.serving import grpc_api
from keras_advdetect.serving.admission import Queue
from keras_advdetect.serving.backends import Backend, Embedded, Upstream
from keras_advdetect.serving.exports import Export
from keras_advdetect.serving.history import History
from keras_advdetect.serving.service import Service

WORKERS = 2  # one can decode files while the other holds the cores
HEALTH_SECONDS = 1.0
FLUSH_SECONDS = 1.0  # for the last answers to leave, when the server stops

Result = TypeVar("Result")


class Server:
    """Serves an exported guard over TF Serving's APIs, in background threads, until `stop` or the end of a `with`.

    Args:
        model_dir: The folder of numbered versions that `export` writes, or one version. The newest whole one is
            served. With `upstream`, only its cards are read, and it may be left out if there is no history.
        port: The gRPC port. 0 takes a free one.
        rest_port: The port for REST and `/metrics`. 0 takes a free one, and None opens none.
        model_name: The name that requests must ask for.
        host: The address to listen on. There is no TLS and no authentication.
        queue: The most requests that may wait or be worked on. More get `UNAVAILABLE`, as do those past 256 MiB in all.
        history: A `History`, or its store: `"memory"` or a `redis://` URL. Without one, each row is judged alone.
        upstream: The `host:port` of a TF Serving that computes the answers, under the same model name.

    Attributes:
        address: The `host:port` for gRPC.
        rest_address: The `host:port` for REST, or None.
        version: The newest version in `model_dir` at the start, or None without that folder.

    Raises:
        FileNotFoundError: If `model_dir` holds no export.
        OSError: If a port is taken, or the history's Redis cannot be reached.
        ValueError: If an argument is invalid, or the export is too old for a history.

    Example:
        >>> with kad.serving.Server("models/guard", port=0, history="memory") as server:
        ...     out = kad.serving.Client(server.address).predict(images)
    """

    def __init__(
        self,
        model_dir: PathLike | None = None,
        *,
        port: int = 8500,
        rest_port: int | None = None,
        model_name: str = "guard",
        host: str = "127.0.0.1",
        queue: int = 64,
        history: History | str | None = None,
        upstream: str | None = None,
    ) -> None:
        for number in (port, rest_port or 0):
            _check_port(number)
        if upstream is not None:
            _check_address(upstream)
        if queue < 1:
            raise ValueError(f"`queue` must be at least 1. Received: queue={queue}")
        if model_dir is None and (upstream is None or isinstance(history, str)):
            raise ValueError("Name the folder of the export. Only a server with an upstream and no history needs none.")
        export = None if model_dir is None else Export.find(model_dir)
        self.version = export.version if export else None
        self.rest_address: str | None = None
        self._host, self._grace = host, 0.0
        self._cleanup = contextlib.AsyncExitStack()
        try:
            if export and isinstance(history, str):
                history = History(export.card, history)
                self._cleanup.callback(history.close)
            assert not isinstance(history, str)
            workers = ThreadPoolExecutor(WORKERS, "keras-advdetect")
            self._cleanup.callback(workers.shutdown, wait=False, cancel_futures=True)
            if upstream is None:
                assert export
                backend: Backend = Embedded(export, model_name, workers)
            else:
                backend = _run(self._connect(upstream))
            _run(self._start(Service(backend, model_name, model_dir, history, Queue(queue), workers), port, rest_port))
        except BaseException:
            self.stop(0)
            raise

    def stop(self, grace: float = 25) -> None:
        """Take no more requests, give those under way `grace` seconds to finish, and then drop them."""
        self._grace = grace
        _run(self._cleanup.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _connect(self, address: str) -> Upstream:
        upstream = Upstream(address)
        self._cleanup.push_async_callback(upstream.close)
        return upstream

    async def _start(self, service: Service, port: int, rest_port: int | None) -> None:
        self._health, self._grpc = health.aio.HealthServicer(), grpc.aio.server(options=grpc_api.OPTIONS)
        self._grpc.add_generic_rpc_handlers(grpc_api.GrpcApi(service).handlers())
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        await self._check_health(service)
        try:
            self.address = self._at(self._grpc.add_insecure_port(self._at(port)))
        except RuntimeError:
            raise OSError(f"Cannot listen on {self._at(port)}. Is the port in use?") from None
        await self._grpc.start()
        self._cleanup.push_async_callback(self._grpc.stop, FLUSH_SECONDS)
        if rest_port is not None:
            await self._start_rest(service, rest_port)
        self._cleanup.push_async_callback(self._drain, service)
        self._cleanup.callback(asyncio.create_task(self._watch_health(service)).cancel)

    async def _start_rest(self, service: Service, port: int) -> None:
        # aiohttp takes a quarter of a second to import, which no other job should pay.
        from aiohttp import web  # noqa: PLC0415

        from keras_advdetect.serving.rest_api import RestApi  # noqa: PLC0415

        application = RestApi(service).application()
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=FLUSH_SECONDS)
        await runner.setup()
        self._cleanup.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, self._host, port).start()
        except OSError:
            raise OSError(f"Cannot listen on {self._at(port)}. Is the port in use?") from None
        self.rest_address = self._at(runner.addresses[0][1])

    async def _check_health(self, service: Service) -> None:
        statuses = health_pb2.HealthCheckResponse
        await self._health.set("", statuses.SERVING if await service.is_healthy() else statuses.NOT_SERVING)

    async def _watch_health(self, service: Service) -> None:
        while True:
            await asyncio.sleep(HEALTH_SECONDS)
            await self._check_health(service)

    async def _drain(self, service: Service) -> None:
        """Wait for the requests that were accepted, and not for idle connections or stalled uploads."""
        await self._health.enter_graceful_shutdown()
        await service.queue.drain(self._grace)

    def _at(self, port: int) -> str:
        return f"[{self._host}]:{port}" if ":" in self._host else f"{self._host}:{port}"


def _check_port(port: int) -> None:
    if not 0 <= port <= 65535:
        raise ValueError(f"A port is a number from 0 to 65535. Received: {port}")


def _check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or address.startswith(("http://", "https://")):
        raise ValueError(f"The upstream must be HOST:PORT, with TF Serving's gRPC port. Received: {address}")
    _check_port(int(port))


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """The one event loop of all servers in this process: gRPC's poller does not work well with several."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="keras-advdetect-server", daemon=True).start()
    return loop


def _run(coroutine: Coroutine[Any, Any, Result]) -> Result:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()
