"""/livez, /readyz, /healthz and /metrics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Histogram,
    Metric,
    ProcessCollector,
)
from prometheus_client.core import CounterMetricFamily

from exporter.probes import Answer, ProbeServer, metrics_answer
from exporter.report.wording import plain
from exporter.sync.metrics import PREFIX, Metrics

_UPDATE_BUCKETS = (1, 2, 4, 8, 15, 30, 60, 120, 300)


@dataclass(frozen=True)
class Health:
    """Each problem is None when all is well."""

    leader: bool
    events: int
    stuck: str | None
    consul: str | None
    cluster: str | None
    last_pass: str | None

    def problems(self, path: str) -> list[str] | None:
        live = [self.stuck]
        ready = [*live, self.consul, self.cluster]
        found = {"/livez": live, "/readyz": ready, "/healthz": [*ready, self.last_pass]}.get(path)
        return None if found is None else list(dict.fromkeys(filter(None, found)))


class WatchMetrics(Metrics):
    def __init__(self, stack: str, health: Callable[[], Health]) -> None:
        super().__init__(stack)
        self.health, self.failures = health, 0
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._updates = Histogram(
            f"{PREFIX}update_duration_seconds", "Updates.", ["stack"], registry=self.registry, buckets=_UPDATE_BUCKETS
        ).labels(stack)

    def updated(self, seconds: float) -> None:
        self._updates.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        health = self.health()
        yield from super().collect()
        yield self.gauge("leader", "1 on the replica that updates.", health.leader)
        yield self.gauge("consul_up", "1 while Consul answers.", health.consul is None)
        yield self.gauge("cluster_up", "1 while the caches follow the API server.", health.cluster is None)
        for name, meaning, value in (
            ("failures", "Passes that failed.", self.failures),
            ("watch_events", "Events from the API server, whether or not they mattered.", health.events),
        ):
            counter = CounterMetricFamily(PREFIX + name, meaning, labels=["stack"])
            counter.add_metric([self.stack], value)
            yield counter


class HealthServer(ProbeServer):
    def __init__(self, listen: tuple[str, int], metrics: WatchMetrics) -> None:
        self._metrics = metrics
        super().__init__(listen, self._answer)

    def _answer(self, path: str, _local: str) -> Answer:
        if path == "/metrics":
            return metrics_answer(self._metrics.registry)
        health = self._metrics.health()
        if (problems := health.problems(path)) is None:
            return Answer(404, "try /livez, /readyz, /healthz or /metrics\n")
        if problems:
            return Answer(503, "".join(f"{plain(line)}\n" for each in problems for line in each.split("\n")))
        return Answer(200, "ok: leader\n" if health.leader else "ok: standby\n")
