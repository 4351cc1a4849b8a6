"""The server's Prometheus metrics, and Triton's statistics."""

import functools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from trivet.serving.http.statistics import Statistics

_SECONDS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]
_ROWS = [2**power for power in range(11)]


class Metrics:
    def __init__(self) -> None:
        self.statistics = Statistics()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        count = functools.partial(Counter, namespace="trivet", registry=registry)
        gauge = functools.partial(Gauge, namespace="trivet", registry=registry)
        histogram = functools.partial(Histogram, namespace="trivet", registry=registry)
        seconds = functools.partial(histogram, buckets=_SECONDS)
        self.requests = functools.cache(count("requests", "Inference requests, by HTTP status.", ["code"]).labels)
        self.request_seconds = seconds("request_seconds", "From a request's headers to its answer, if that is 200.")
        self.queue_seconds = seconds("queue_seconds", "How long the oldest request of each batch had waited.")
        self.batch_seconds = seconds("batch_seconds", "The time to run a batch.")
        self.batch_rows = histogram("batch_rows", "Rows in a batch, without padding.", buckets=_ROWS)
        self.queued = gauge("queued_requests", "Requests that wait for the device.")
        self.held_bytes = gauge("held_bytes", "Memory for bodies that are arriving, waiting or being sent.")
        self.ready = gauge("ready", "1 while the server takes requests.")
        self.requests(200)
