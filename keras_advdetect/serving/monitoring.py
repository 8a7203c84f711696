"""A server's Prometheus metrics."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from keras_advdetect.serving.admission import Queue
from keras_advdetect.serving.causes import Cause
from keras_advdetect.serving.drift import Drift
from keras_advdetect.serving.errors import Code, ServingError
from keras_advdetect.serving.history import History


class Metrics:
    """The metrics of one server, in a registry of their own.

    Attributes:
        drift: The drift test of the version that is being served, if its card is at hand.
    """

    def __init__(self, queue: Queue, history: History | None) -> None:
        self.registry = registry = CollectorRegistry()
        self.drift: Drift | None = None
        self._queue, self._history = queue, history
        self.up = Gauge("advdetect_up", "Whether a part that answers depend on works.", ["part"], registry=registry)
        self._images = Counter("advdetect_images", "Images judged.", registry=registry)
        self._flagged = Counter("advdetect_flagged_images", "Images flagged, by cause.", ["cause"], registry=registry)
        self._requests = Counter("advdetect_requests", "Predict requests, by status.", ["code"], registry=registry)
        self._seconds = Histogram("advdetect_request_seconds", "Latency of answered requests.", registry=registry)
        # A series that starts at zero lets Prometheus see its first increase.
        self.count(np.zeros(0, int))
        for code in (Code.OK, Code.UNAVAILABLE, Code.INTERNAL):
            self._requests.labels(code.name)
        registry.register(self)
        ProcessCollector(registry=registry)

    def count(self, causes: np.ndarray) -> None:
        self._images.inc(len(causes))
        for cause, count in zip(Cause, np.bincount(causes, minlength=len(Cause)).tolist(), strict=True):
            if cause != Cause.NONE:
                self._flagged.labels(cause.name.lower()).inc(count)

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        code, start = Code.INTERNAL, time.perf_counter()
        try:
            yield
            code = Code.OK
            self._seconds.observe(time.perf_counter() - start)
        except ServingError as error:
            code = error.code
            raise
        except asyncio.CancelledError:
            code = Code.CANCELLED
            raise
        finally:
            self._requests.labels(code.name).inc()

    def collect(self) -> Iterator[Metric]:
        """The values that are read at each scrape."""
        queue, history = self._queue, self._history
        yield GaugeMetricFamily("advdetect_queue_requests", "Requests accepted and not yet answered.", queue.requests)
        yield GaugeMetricFamily("advdetect_queue_bytes", "Bytes that requests hold.", queue.bytes)
        if history is not None:
            yield GaugeMetricFamily("advdetect_history_entries", "Images that the history holds.", len(history))
            yield CounterMetricFamily(
                "advdetect_history_pushed_out", "Entries dropped before they expired.", history.pushed_out
            )
        if self.drift:
            statistics, limits = self.drift.statistics, self.drift.limits
            alarms = {output: statistics[output] > limit for output, limit in limits.items()}
            yield _by_output("advdetect_drift_statistic", "How far the last window is from calibration.", statistics)
            yield _by_output("advdetect_drift_limit", "The largest statistic that raises no alarm.", limits)
            yield _by_output("advdetect_drift_alarm", "Whether the statistic is past its limit.", alarms)


def _by_output(name: str, documentation: str, values: dict) -> Metric:
    family = GaugeMetricFamily(name, documentation, labels=["output"])
    for output, value in values.items():
        family.add_metric([output], float(value))
    return family
