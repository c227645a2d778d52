"""What the agent serves, joined with HAProxy's counters and with what its checks have found."""

import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.agent.health import LiveBackend, LiveBgp, LiveHealth, LiveRoute, LiveServer
from exporter.agent.runtime_api import (
    BACKENDS,
    AdminSession,
    Command,
    CommandRefused,
    StatRow,
    View,
    open_session,
    parse_stat,
    served_health,
    served_rows,
)
from exporter.agent.slots import Load
from exporter.agent.tls import TlsChoice
from exporter.frozen import frozen
from exporter.haproxy.certificates import server_words
from exporter.haproxy.reader import ClusterRoute
from exporter.haproxy.rendering import Rendered
from exporter.haproxy.sections import BackendSection
from exporter.model.claims import socket_text
from exporter.model.route import HealthCheck

_COUNTER_COLUMNS = ("pxname", "mode", "stot", "hrsp_5xx", "econ", "eresp", "rtime", "ctime", "act", "scur")
_LABELS = ["namespace", "object", "cluster"]
_REMEMBERED_PROCESSES = 3

_Labels = tuple[str, str, str]

_CHECK_COLUMNS = ("status", "check_status", "check_code", "last_chk")
# By HAProxy's code for the result of a check.
_FAILURES = {
    "L4TOUT": "connection timed out",
    "L6TOUT": "TLS handshake timed out",
    "L6RSP": "TLS handshake failed",
    "L7TOUT": "no answer in time",
    "L7RSP": "invalid answer",
    "SOCKERR": "socket error",
}


@frozen
class AgentReport:
    balancer: str
    views: list[View]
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
    load: Load = field(default_factory=Load)
    bgp: LiveBgp | None = None


def status_document(report: AgentReport) -> dict[str, Any]:
    health, held = served_health(report.views), set(report.held)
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
                "drained": not section.source.config.weight,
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
        tls=[host for host in hosts if not objects or any(name in objects for name in host.objects)],
        bgp=report.bgp,
    )


def _routes(report: AgentReport, rendered: Rendered, objects: Collection[str]) -> list[LiveRoute]:
    uses = [section for section in rendered.backends if not objects or section.source.route.object in objects]
    checked = served_rows(report.views, _CHECK_COLUMNS, {section.name for section in uses} if objects else None)
    rows = {(row["pxname"], row["svname"]): row for row in checked}
    rules = (rule for frontend in rendered.merged.frontends for rule in frontend.targets.values())
    in_use = {(part.source, part.name) for rule in rules for part in rule.shares}
    servers: dict[str, list[LiveServer]] = {}  # many routes may share one backend
    backends: dict[ClusterRoute, list[LiveBackend]] = {}
    keys = rendered.around.keys if rendered.around else frozenset()
    for use in uses:
        if use.name not in servers:
            servers[use.name] = [
                _server(server.name, socket_text(server.address, server.port), rows.get((use.name, server.name)))
                for server in use.servers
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
            tls_unusable=not server_words(rendered.merged.backends[use.name][0], keys),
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
            drained=not source.config.weight,
        )
        for source in sorted(
            backends,
            key=lambda cluster_route: (
                cluster_route.route.namespace,
                cluster_route.route.object,
                cluster_route.cluster,
            ),
        )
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
        # HAProxy 3 says "ECONNREFUSED returned by OS (Connection refused)", and 2.6 only the last words.
        reason = re.sub(r"\w+ returned by OS \((.*)\)", r"\1", row["last_chk"].partition(" at ")[0])
        return reason.lower() or "connection failed"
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
    return [socket_text(*place) for place in rendered.sockets] + [
        f"{socket_text(*place)}/udp" for place in rendered.udp_sockets
    ]


@dataclass
class CounterReading:
    """One process's counters. They are named after a backend, or after a route where routes share their backends."""

    dropped_log_lines: int = 0
    requests: dict[str, int] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)
    connections: dict[str, int] = field(default_factory=dict)
    milliseconds: dict[str, int] = field(default_factory=dict)  # by backend: the mean of its last 1,024 requests
    up: dict[str, int] = field(default_factory=dict)  # by backend


class RouteCounters:
    """Sums what each HAProxy process has counted, because a reload starts from zero between two scrapes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readings: dict[Path, dict[int, CounterReading]] = {}  # the last of each recent process of a folder
        self._requests: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()

    def read(self, view: View) -> CounterReading:
        """Adds what one process has counted since it was last read."""
        with self._lock, suppress(OSError, CommandRefused), open_session(view.folder) as session:
            reading, recent = _read_counters(session), self._readings.get(view.folder, {})
            before = recent.pop(session.pid, CounterReading())
            for totals, growth in (
                (self._requests, _growth(before.requests, reading.requests)),
                (self._errors, _growth(before.errors, reading.errors)),
            ):
                for key, count in growth.items():
                    if name := key if "|" in key else view.name_of(key):
                        totals[name] += count
            self._readings = {folder: known for folder, known in self._readings.items() if folder.exists()}
            self._readings[view.folder] = dict([*recent.items(), (session.pid, reading)][-_REMEMBERED_PROCESSES:])
            return reading
        return CounterReading()

    def read_all(self, views: Iterable[View]) -> CounterReading:
        """Gives each backend's present state, from the process that serves it."""
        whole = CounterReading()
        for view in views:
            reading = self.read(view)
            whole.dropped_log_lines += reading.dropped_log_lines
            for key, count in reading.connections.items():
                if name := key if "|" in key else view.name_of(key):
                    whole.connections[name] = whole.connections.get(name, 0) + count
            for own in filter(view.serves, reading.up):
                if name := view.name_of(own):
                    whole.requests[name], whole.up[name] = reading.requests[own], reading.up[own]
                    whole.milliseconds[name] = reading.milliseconds[own]
        return whole

    def keep_only(self, rendered: Rendered) -> None:
        names = {
            name
            for section in rendered.backends
            for name in (section.counter or section.name, _answered_by_us(section))
        }
        with self._lock:
            for totals in (self._requests, self._errors):
                for name in totals.keys() - names:
                    del totals[name]

    def metrics(self, rendered: Rendered, reading: CounterReading) -> Iterator[Metric]:
        counters: dict[_Labels, set[str]] = {}
        backends: dict[_Labels, dict[str, int]] = {}  # how many servers each has
        for section in rendered.backends:
            labels = (section.source.route.namespace, section.source.route.object, section.source.cluster)
            counters.setdefault(labels, set()).add(section.counter or section.name)
            if section.name not in rendered.closed:
                backends.setdefault(labels, {})[section.name] = len(section.servers)
            if self._requests[answered := _answered_by_us(section)]:
                counters[(*labels[:2], "")] = {answered}

        prefix = "service_exporter_agent_route"
        requests = CounterMetricFamily(f"{prefix}_requests", "HTTP requests, or TCP connections.", labels=_LABELS)
        errors = CounterMetricFamily(f"{prefix}_errors", "5xx answers, or failed TCP connections.", labels=_LABELS)
        latency = GaugeMetricFamily(f"{prefix}_latency_seconds", "Recent mean wait for a server.", labels=_LABELS)
        healthy = GaugeMetricFamily(f"{prefix}_healthy_servers", "Servers that pass their check.", labels=_LABELS)
        servers = GaugeMetricFamily(f"{prefix}_servers", "Servers, healthy or not.", labels=_LABELS)
        held = GaugeMetricFamily(f"{prefix}_connections", "Open requests and TCP connections.", labels=_LABELS)
        for labels, names in counters.items():
            held.add_metric(labels, sum(reading.connections.get(name, 0) for name in names))
            requests.add_metric(labels, sum(self._requests[name] for name in names))
            errors.add_metric(labels, sum(self._errors[name] for name in names))
        for labels, sizes in backends.items():
            busy = {name: min(reading.requests.get(name, 0), 1024) for name in sizes}
            waited = sum(reading.milliseconds.get(name, 0) * count for name, count in busy.items())
            latency.add_metric(labels, waited / max(sum(busy.values()), 1) / 1000)
            healthy.add_metric(labels, sum(reading.up.get(name, 0) for name in sizes))
            servers.add_metric(labels, sum(sizes.values()))
        yield from (requests, errors, held, latency, healthy, servers)


def _read_counters(session: AdminSession) -> CounterReading:
    reading = CounterReading(int(session.info.get("DroppedLogs", 0)))
    for row in parse_stat(session.send(Command(("show", "stat", "-1", str(BACKENDS), "-1"))), _COUNTER_COLUMNS):
        name, is_http = row["pxname"], row["mode"] == "http"
        reading.requests[name] = int(row["stot"])
        reading.errors[name] = int(row["hrsp_5xx"]) if is_http else int(row["econ"]) + int(row["eresp"])
        reading.milliseconds[name] = int(row["rtime" if is_http else "ctime"])
        reading.up[name] = int(row["act"])
        reading.connections[name] = int(row["scur"])
    for line in session.send(Command(("show", "table", "routes"))).splitlines():
        if "key" in (entry := dict(re.findall(r"(\w+)=(\S+)", line))):
            reading.connections[entry["key"]] = int(entry.get("conn_cur", 0))
            reading.requests[entry["key"]] = int(entry["http_req_cnt"])
            reading.errors[entry["key"]] = int(entry["http_fail_cnt"]) + int(entry["gpc0"])
    return reading


def _answered_by_us(section: BackendSection) -> str:
    """The counter of a route's redirects and refusals, which reach no cluster."""
    return f"{section.source.route.object}|"


def _growth(before: dict[str, int], now: dict[str, int]) -> dict[str, int]:
    """A counter that has fallen was cleared, or has wrapped round."""
    grown = ((name, count, count - before.get(name, 0)) for name, count in now.items())
    return {name: step if step > 0 else count for name, count, step in grown if step}
