"""What the agent serves, joined with what HAProxy's checks have found: /status and /health.json."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from exporter.agent.admin import StatRow, server_health, server_rows
from exporter.agent.live_health import LiveBackend, LiveHealth, LiveRoute, LiveServer
from exporter.agent.tls import TlsChoice
from exporter.model.claims import socket_text
from exporter.model.routes import HealthCheck
from exporter.targets.haproxy.reader import ClusterRoute
from exporter.targets.haproxy.rendering import Rendered

_COLUMNS = ("svname", "status", "check_status", "check_code", "last_chk")
# By HAProxy's code for the result of a check.
_FAILURES = {
    "L4TOUT": "connection timed out",
    "L6TOUT": "TLS handshake timed out",
    "L6RSP": "TLS handshake failed",
    "L7TOUT": "no answer in time",
    "L7RSP": "invalid answer",
    "SOCKERR": "socket error",
}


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
    runtime_updates: int = 0
    old_processes: int = 0
    outdated_keys: int = 0
    dropped_log_lines: int = 0
    tls: TlsChoice = field(default_factory=TlsChoice)


def status_document(report: AgentReport) -> dict[str, Any]:
    health, held = server_health(report.folder), set(report.held)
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
                "held": section.source.key in held,
                "servers": servers,
            }
        )
    return {
        "balancer": report.balancer,
        "healthy": report.unhealthy is None,
        "consul": report.consul_problem or "ok",
        "update": report.update_problem or "ok",
        "reloads": report.reloads,
        "runtime_updates": report.runtime_updates,
        "listeners": _listeners(rendered),
        "warnings": report.warnings,
        "routes": [{"object": name, "backends": backends} for name, backends in sorted(routes.items())],
    }


def live_health(report: AgentReport, objects: Collection[str] = ()) -> LiveHealth:
    """With `objects`, only their routes and TLS hosts."""
    hosts = report.tls.hosts_at(datetime.now(UTC))
    return LiveHealth(
        balancer=report.balancer,
        healthy=report.unhealthy is None,
        problem=report.unhealthy or report.update_problem or report.consul_problem,
        warnings=report.warnings,
        listeners=_listeners(report.rendered),
        routes=_routes(report, report.rendered, objects) if report.rendered else [],
        tls=[each for each in hosts if not objects or any(name in objects for name in each.objects)],
    )


def _routes(report: AgentReport, rendered: Rendered, objects: Collection[str]) -> list[LiveRoute]:
    uses = [each for each in rendered.backends if not objects or each.source.route.object in objects]
    checked = server_rows(report.folder, _COLUMNS, {each.name for each in uses} if objects else None)
    rows = {(row["pxname"], row["svname"]): row for row in checked}
    rules = (rule for frontend in rendered.merged.frontends for rule in frontend.targets.values())
    in_use = {(part.source, part.name) for rule in rules for part in rule.shares}
    servers: dict[str, list[LiveServer]] = {}  # many routes may share one backend
    backends: dict[ClusterRoute, list[LiveBackend]] = {}
    for use in uses:
        if use.name not in servers:
            servers[use.name] = [
                _server(each.name, socket_text(each.address, each.port), rows.get((use.name, each.name)))
                for each in use.servers
            ]
        backend = LiveBackend(
            key=use.key,
            name=use.name,
            service=use.backend.service,
            weight=(use.source.config.weight or 1) if (use.source, use.name) in in_use else 0,
            check=_check_text(use.backend.check),
            servers=servers[use.name],
            some_nodes_only=use.backend.all_nodes,
            closed=use.name in rendered.closed,
        )
        backends.setdefault(use.source, []).append(backend)
    held = set(report.held)
    return [
        LiveRoute(
            object=source.route.object,
            cluster=source.cluster,
            key=source.key,
            held=source.key in held,
            refused=rendered.refused.get(source.key),
            matches=list(dict.fromkeys(_matches(source))),
            backends=backends[source],
        )
        for source in sorted(backends, key=lambda each: (each.route.namespace, each.route.object, each.cluster))
    ]


def _server(name: str, address: str, row: StatRow | None) -> LiveServer:
    if row is None:
        return LiveServer(name, address, "unknown", None)
    is_up = row["status"].startswith("UP") or row["status"] == "no check"
    return LiveServer(name, address, "up" if is_up else "down", _failure(row) or (None if is_up else "not passed yet"))


def _failure(row: StatRow) -> str | None:
    code = row["check_status"].removeprefix("* ")  # The star marks a check that is running again.
    if code == "L7STS":
        return f"status {row['check_code']}"
    if code == "L4CON":
        return row["last_chk"].partition(" at ")[0].lower() or "connection failed"
    return _FAILURES.get(code)


def _check_text(check: HealthCheck) -> str:
    port = f" on port {check.port}" if check.port else ""
    return f"GET {check.path}{port}" if check.path else f"TCP connect{port}"


def _matches(source: ClusterRoute) -> Iterator[str]:
    for listener in source.route.listeners:
        place = socket_text(*source.config.endpoint_of(listener))
        if listener.protocol in ("tcp", "udp"):
            yield f"{place}/{listener.protocol}"
            continue
        for rule in listener.rules:
            host = f"{rule.host}:{listener.port}" if rule.host and listener.port else rule.host
            yield f"{host or (place if listener.port else '*')}{rule.path}"


def _listeners(rendered: Rendered | None) -> list[str]:
    if rendered is None:
        return []
    return [socket_text(*each) for each in rendered.sockets] + [f"{socket_text(*e)}/udp" for e in rendered.udp_sockets]
