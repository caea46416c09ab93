"""The server's Prometheus registry. With several models, each one's samples have a `model` label."""

from collections.abc import Iterator, Mapping

import prometheus_client as prometheus
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from elinvar.frontend.client import EngineClient
from elinvar.server.monitor import Monitor
from elinvar.server.options import ServerOptions


class Metrics(Collector):
    def __init__(self, engines: Mapping[str, EngineClient], options: ServerOptions) -> None:
        self._has_several = len(engines) > 1
        self.monitors = {name: Monitor(engine, options) for name, engine in engines.items()}
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        self._refused = prometheus.Counter(
            "elinvar_failed_requests",
            "Requests answered with an error.",
            ["status", "model"] if self._has_several else ["status"],
            registry=self.registry,
        )

    def count_refusal(self, status: int, model: str | None) -> None:
        """`model` is None for a request that was refused before its model was known."""
        labels = [status, model or ""] if self._has_several else [status]
        self._refused.labels(*labels).inc()

    def collect(self) -> Iterator[Metric]:
        """Each family once, with the samples of all models."""
        families: dict[str, Metric] = {}
        for name, monitor in self.monitors.items():
            label = {"model": name} if self._has_several else {}
            for own in monitor.registry.collect():
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                family.samples += [sample._replace(labels=sample.labels | label) for sample in own.samples]
        yield from families.values()
