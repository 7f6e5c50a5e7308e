"""What `/metrics` reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from prism.protocol import Service

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "prism_requests", "Requests that have ended.", ["path", "status"], registry=registry
        )
        self.in_progress = Gauge(
            "prism_requests_in_progress", "Requests that hold a place.", registry=registry
        )
        self.duration = Histogram(
            "prism_request_seconds",
            "From a request's arrival to the end of its answer.",
            ["path"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.first_token = Histogram(
            "prism_first_token_seconds",
            "From a streamed request's arrival to its first token.",
            registry=registry,
            buckets=_SECONDS,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        for kind, count in self._service.tokens.items():
            meaning = f"The {kind} tokens of finished requests."
            yield CounterMetricFamily(f"prism_{kind}_tokens", meaning, count)
        status = self._service.model.status()
        for name, meaning, value in (
            ("sequences_running", "Sequences that share the model's steps.", status.running),
            ("sequences_waiting", "Sequences that wait for their turn.", status.waiting),
            ("memory_used_bytes", "Memory that the model uses.", status.memory_used),
            ("memory_limit_bytes", "Memory that the model may use.", status.memory_limit),
        ):
            yield GaugeMetricFamily(f"prism_{name}", meaning, value)
