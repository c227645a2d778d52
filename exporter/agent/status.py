"""/healthz, /metrics and /status."""

import contextlib
import ipaddress
import json
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.agent.admin import server_health
from exporter.balancer.files import Rendered
from exporter.errors import ExporterError
from exporter.routes.claims import socket_text


@dataclass(frozen=True)
class Report:
    balancer: str
    folder: Path
    rendered: Rendered | None
    held: list[str]
    warnings: list[str]
    unhealthy: str | None
    consul_problem: str | None
    update_problem: str | None
    consul_answered_at: float
    updated_at: float
    update_seconds: float
    reloads: int
    failures: int


def parse_listen(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and 1 <= int(port) <= 65535):
        raise ExporterError(f"--listen: cannot use {text!r}; write an address and port, such as 127.0.0.1:9180")
    return host.strip("[]") or "0.0.0.0", int(port)


def status_document(report: Report) -> dict[str, Any]:
    health = server_health(report.folder)
    rendered = report.rendered
    routes: dict[str, list[dict[str, Any]]] = {}
    for section in rendered.backends if rendered else ():
        servers = []
        for server in section.servers:
            state, check = health.get((section.name, server.name), ("unknown", ""))
            address = socket_text(server.address, server.port)
            servers.append({"name": server.name, "address": address, "health": state.split()[0], "check": check})
        routes.setdefault(section.source.route.object, []).append(
            {
                "name": section.name,
                "cluster": section.source.cluster,
                "service": section.backend.service,
                "weight": rendered.shares.get(section.name, 0) if rendered else 0,
                "held": section.source.key in report.held,
                "servers": servers,
            }
        )
    return {
        "balancer": report.balancer,
        "healthy": report.unhealthy is None,
        "consul": report.consul_problem or "ok",
        "update": report.update_problem or "ok",
        "reloads": report.reloads,
        "listeners": [socket_text(*each) for each in rendered.sockets] if rendered else [],
        "warnings": report.warnings,
        "routes": [{"object": name, "backends": backends} for name, backends in sorted(routes.items())],
    }


class _Metrics:
    def __init__(self, report: Callable[[], Report]) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        report = self._report()
        backends = report.rendered.backends if report.rendered else []
        gauges = {
            "healthy": ("1 while /healthz passes.", report.unhealthy is None),
            "consul_up": ("1 if the last read of Consul worked.", report.consul_problem is None),
            "consul_last_success_timestamp_seconds": ("When Consul last answered.", report.consul_answered_at),
            "up_to_date": ("0 while a change or new templates cannot be applied.", report.update_problem is None),
            "last_reload_timestamp_seconds": ("When files were last loaded.", report.updated_at),
            "last_reload_duration_seconds": ("From rendering those files to serving them.", report.update_seconds),
            "routes": ("Objects that are served.", len({each.source.route.object for each in backends})),
            "held_routes": ("Routes that are served although they are gone from Consul.", len(report.held)),
            "warnings": ("Warnings in /status.", len(report.warnings)),
        }
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"service_exporter_agent_{name}", meaning, float(value))
        yield CounterMetricFamily("service_exporter_agent_reloads", "Times that files were loaded.", report.reloads)
        yield CounterMetricFamily("service_exporter_agent_failures", "Updates that failed.", report.failures)
        up = [state.startswith("UP") for state, _ in server_health(report.folder).values()]
        servers = GaugeMetricFamily("service_exporter_agent_servers", "Backend servers.", labels=["health"])
        servers.add_metric(["up"], sum(up))
        servers.add_metric(["down"], len(up) - sum(up))
        yield servers


class StatusServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, listen: tuple[str, int], report: Callable[[], Report]) -> None:
        self.address_family = socket.AF_INET6 if ":" in listen[0] else socket.AF_INET
        self.report = report
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(_Metrics(report))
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
        report = self.server.report()
        path = self.path.partition("?")[0]
        if self._came_through_the_balancer(report):
            self._answer(403, "ask on one of this host's own addresses\n")
        elif path == "/healthz":
            self._answer(503 if report.unhealthy else 200, f"{report.unhealthy or 'ok'}\n")
        elif path == "/metrics":
            self._answer(200, generate_latest(self.server.registry).decode(), CONTENT_TYPE_LATEST)
        elif path == "/status":
            self._answer(200, json.dumps(status_document(report), indent=1) + "\n", "application/json")
        else:
            self._answer(404, "try /healthz, /metrics or /status\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would fill the log."""

    def _came_through_the_balancer(self, report: Report) -> bool:
        """Listening on every address includes the public ones."""
        local = self.connection.getsockname()[0].removeprefix("::ffff:")
        if report.rendered is None or local not in report.rendered.addresses:
            return False
        return local != self.server.server_address[0] and not ipaddress.ip_address(local).is_loopback

    def _answer(self, status: int, text: str, content_type: str = "text/plain; charset=utf-8") -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
