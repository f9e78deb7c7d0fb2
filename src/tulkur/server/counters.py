"""The counters of all worker processes in shared memory, and their export to Prometheus."""

import ctypes
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from http import HTTPStatus
from itertools import accumulate, product
from multiprocessing.sharedctypes import RawArray

from prometheus_client import Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

STATUS_CLIENT_CLOSED = 499  # as in nginx
MAX_PATH_COUNT = 80
OTHER_PATH = "other"
BUCKET_BOUNDS = Histogram.DEFAULT_BUCKETS  # seconds; the last is infinite
STATUSES = (*map(int, HTTPStatus), STATUS_CLIENT_CLOSED)
_INDICES_BY_STATUS = {status: index for index, status in enumerate(STATUSES)}


class _Durations(ctypes.Structure):
    _fields_ = (
        ("total_seconds", ctypes.c_double),
        ("bucket_counts", ctypes.c_int64 * len(BUCKET_BOUNDS)),
    )


class WorkerCounters(ctypes.Structure):
    """Only one worker's event loop writes to these, so they need no lock."""

    _fields_ = (
        ("process_id", ctypes.c_int64),  # 0 while the worker is not serving
        ("connection_count", ctypes.c_int64),
        ("queued_characters", ctypes.c_int64),
        ("accepted_characters", ctypes.c_int64),
        ("durations", _Durations * len(STATUSES) * MAX_PATH_COUNT),  # [path][status]
    )

    def reset_gauges(self) -> None:
        """Forget the state of a process that has exited. Its replacement continues the totals."""
        self.process_id = 0
        self.connection_count = 0
        self.queued_characters = 0


type CounterArray = ctypes.Array[WorkerCounters]


def allocate_counters(worker_count: int) -> CounterArray:
    """Return zeroed counters for each worker, which a spawned process can take as an argument."""
    if worker_count == 1:
        return (WorkerCounters * 1)()
    return RawArray(WorkerCounters, worker_count)


class ServerMetrics(Collector):
    """Records the requests of one worker, and reports the sums over all workers."""

    def __init__(self, counters: Sequence[WorkerCounters], worker_index: int) -> None:
        self._counters = counters
        self._durations = counters[worker_index].durations
        self._path_indices = {OTHER_PATH: 0}

    def register_path(self, path: str) -> None:
        """Allow `path` as a label. All workers must register the same paths in the same order."""
        self._path_indices.setdefault(path, len(self._path_indices))

    def record_request(self, path: str, status: int, seconds: float) -> None:
        """Add a finished request to the histogram of durations."""
        durations = self._durations[self._path_indices[path]][_INDICES_BY_STATUS[status]]
        durations.bucket_counts[bisect_left(BUCKET_BOUNDS, seconds)] += 1
        durations.total_seconds += seconds

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of the whole server."""
        workers = self._counters
        yield from self._collect_processes()
        yield self._collect_durations()
        accepted_count = sum(worker.accepted_characters for worker in workers)
        yield CounterMetricFamily("tulkur_characters", "Characters accepted", accepted_count)
        yield GaugeMetricFamily(
            "tulkur_queue_characters",
            "Characters that count against --max-queue",
            sum(worker.queued_characters for worker in workers),
        )
        running_count = sum(1 for worker in workers if worker.process_id)
        yield GaugeMetricFamily("tulkur_workers", "Worker processes serving", running_count)

    def _collect_durations(self) -> Metric:
        histogram = HistogramMetricFamily(
            "tulkur_request_seconds", "Request duration", labels=["path", "status"]
        )
        bounds = list(map(floatToGoString, BUCKET_BOUNDS))
        for (path, path_index), status in product(self._path_indices.items(), STATUSES):
            status_index = _INDICES_BY_STATUS[status]
            rows = [worker.durations[path_index][status_index] for worker in self._counters]
            if total_seconds := math.fsum(row.total_seconds for row in rows):
                counts = map(sum, zip(*(row.bucket_counts for row in rows), strict=True))
                buckets = list(zip(bounds, accumulate(counts), strict=True))
                histogram.add_metric([path, str(status)], buckets, total_seconds)
        return histogram

    def _collect_processes(self) -> Iterable[Metric]:
        """Return the CPU time and memory of each process, labeled if there are several."""
        metrics: dict[str, Metric] = {}
        for index, worker in enumerate(self._counters):
            labels = {"worker": str(index)} if len(self._counters) > 1 else {}
            collector = ProcessCollector(pid=partial(int, worker.process_id), registry=None)
            for metric in collector.collect():
                samples = [sample._replace(labels=labels) for sample in metric.samples]
                metric.samples = []
                metrics.setdefault(metric.name, metric).samples += samples
        return metrics.values()
