"""/healthz, /metrics and /status."""

import ipaddress
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.agent.admin import server_health
from exporter.model.claims import socket_text
from exporter.probes import Answer, ProbeServer, metrics_answer
from exporter.targets.haproxy.rendering import Rendered


@dataclass(frozen=True)
class AgentReport:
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


def status_document(report: AgentReport) -> dict[str, Any]:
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
    def __init__(self, report: Callable[[], AgentReport]) -> None:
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


class StatusServer(ProbeServer):
    def __init__(self, listen: tuple[str, int], report: Callable[[], AgentReport]) -> None:
        self._report = report
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(_Metrics(report))
        super().__init__(listen, self._answer)

    def _answer(self, path: str, local: str) -> Answer:
        report = self._report()
        if self._came_through_the_balancer(local, report):
            return Answer(403, "ask on one of this host's own addresses\n")
        if path == "/healthz":
            return Answer(503 if report.unhealthy else 200, f"{report.unhealthy or 'ok'}\n")
        if path == "/metrics":
            return metrics_answer(self._registry)
        if path == "/status":
            return Answer(200, json.dumps(status_document(report), indent=1) + "\n", "application/json")
        return Answer(404, "try /healthz, /metrics or /status\n")

    def _came_through_the_balancer(self, local: str, report: AgentReport) -> bool:
        """Listening on every address includes the public ones."""
        if report.rendered is None or local not in report.rendered.addresses:
            return False
        return local != self.server_address[0] and not ipaddress.ip_address(local).is_loopback
