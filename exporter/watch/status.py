"""/livez, /readyz, /healthz and /metrics."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily

from exporter.errors import ExporterError
from exporter.report.text import plain
from exporter.routes.claims import socket_text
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


class StatusServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, listen: tuple[str, int], metrics: WatchMetrics) -> None:
        self.address_family = socket.AF_INET6 if ":" in listen[0] else socket.AF_INET
        self.metrics = metrics
        try:
            super().__init__(listen, _Handler)
        except OSError as error:
            raise ExporterError(f"cannot listen on {socket_text(*listen)}: {error.strerror}; change --listen") from None

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, name="status", daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: StatusServer
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        metrics, path = self.server.metrics, self.path.partition("?")[0]
        health = metrics.health()
        if path == "/metrics":
            self._answer(200, generate_latest(metrics.registry).decode(), CONTENT_TYPE_LATEST)
        elif (problems := health.problems(path)) is None:
            self._answer(404, "try /livez, /readyz, /healthz or /metrics\n")
        elif problems:
            self._answer(503, "".join(f"{plain(line)}\n" for each in problems for line in each.split("\n")))
        else:
            self._answer(200, "ok: leader\n" if health.leader else "ok: standby\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would fill the log."""

    def _answer(self, status: int, text: str, content_type: str = "text/plain; charset=utf-8") -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
