"""The status page, and the server that gives it beside the probes, the metrics and the JSON behind them."""

import ipaddress
import json
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple
from urllib.parse import parse_qs

from jinja2 import Environment, PackageLoader, StrictUndefined
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.agent.health import (
    HEALTH_JSON,
    HEALTH_PATH,
    LiveBgp,
    LiveCertificate,
    LiveHealth,
    LiveSession,
    Traffic,
    percent,
    redirects,
)
from exporter.agent.inspection import AgentReport, RouteCounters, live_health, status_document
from exporter.haproxy.certificates import certificate_warning
from exporter.haproxy.gateways import GatewayFrontend, gateways_among
from exporter.haproxy.lookup import ServedBackend, ServedRule, served_rule
from exporter.haproxy.rendering import Rendered
from exporter.haproxy.table import Frontend
from exporter.model.claims import socket_text
from exporter.model.match import gateway_sites_for
from exporter.probes import Answer, ProbeServer, metrics_answer

_METRIC_PREFIX = "service_exporter_agent"
_ONLY_ON_LOOPBACK = (
    "only /healthz and /metrics are served off loopback; start the agent with --public-status, "
    "or set kubernetes.publicStatus\n"
)


class StatusServer(ProbeServer):
    def __init__(
        self,
        listen: tuple[str, int],
        report: Callable[[], AgentReport],
        counters: RouteCounters | None = None,
        public: bool = False,
    ) -> None:
        self._report, self._public = report, public
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(_Metrics(report, counters or RouteCounters()))
        super().__init__(listen, self.respond)

    def respond(self, url: str, local: str) -> Answer:
        report, (path, _, query) = self._report(), url.partition("?")
        if self._came_through_the_balancer(local, report):
            return Answer(403, "ask on one of this host's own addresses\n")
        if path == "/healthz":
            return Answer(503 if report.unhealthy else 200, f"{report.unhealthy or 'ok'}\n")
        if path == "/metrics":
            return metrics_answer(self._registry)
        if not (self._public or ipaddress.ip_address(local).is_loopback):
            return Answer(403, _ONLY_ON_LOOPBACK)
        if path == "/":
            return status_page(live_health(report), report.rendered, datetime.now(UTC))
        if path == "/status":
            return Answer(200, json.dumps(status_document(report), indent=1) + "\n", "application/json")
        if path == HEALTH_PATH:
            health = live_health(report, set(parse_qs(query).get("object", ())))
            return Answer(200, HEALTH_JSON.dump_json(health).decode() + "\n", "application/json")
        return Answer(404, f"try /, /healthz, /metrics, /status or {HEALTH_PATH}\n")

    def _came_through_the_balancer(self, local: str, report: AgentReport) -> bool:
        """Listening on every address includes the public ones."""
        if report.rendered is None or local not in report.rendered.addresses:
            return False
        return local != self.server_address[0] and not ipaddress.ip_address(local).is_loopback


class _Metrics:
    def __init__(self, report: Callable[[], AgentReport], counters: RouteCounters) -> None:
        self._report, self._counters = report, counters

    def collect(self) -> Iterator[Metric]:
        report = self._report()
        reading = self._counters.read_all(report.views)
        yield from _agent_metrics(report, reading.dropped_log_lines)
        servers = GaugeMetricFamily(f"{_METRIC_PREFIX}_servers", "Backend servers.", labels=["health"])
        sizes = {section.name: len(section.servers) for section in report.rendered.backends} if report.rendered else {}
        up = sum(min(reading.up.get(name, 0), size) for name, size in sizes.items())
        servers.add_metric(["up"], up)
        servers.add_metric(["down"], sum(sizes.values()) - up)
        yield servers
        yield from _certificate_metrics(report)
        yield from _bgp_metrics(report.bgp)
        if report.rendered:
            yield from self._counters.metrics(report.rendered, reading)


def _agent_metrics(report: AgentReport, dropped_by_haproxy: int) -> Iterator[Metric]:
    backends = report.rendered.backends if report.rendered else []
    gauges = {
        "healthy": ("1 while /healthz passes.", report.unhealthy is None),
        "consul_up": ("1 if the last read of Consul worked.", report.consul_problem is None),
        "consul_last_success_timestamp_seconds": ("When Consul last answered.", report.consul_answered_at),
        "up_to_date": ("0 while a change or new templates cannot be applied.", report.update_problem is None),
        "last_reload_timestamp_seconds": ("When HAProxy was last reloaded.", report.updated_at),
        "last_reload_duration_seconds": ("From rendering those files to serving them.", report.update_seconds),
        "routes": ("Objects that are served.", len({section.source.route.object for section in backends})),
        "held_routes": ("Routes that are served although they are gone from Consul.", len(report.held)),
        "outdated_keys": ("Keys that a restore of Consul took back, and that are ignored.", report.outdated_keys),
        "old_processes": ("HAProxy processes that are finishing their connections.", report.old_processes),
        "connections": ("Clients' open connections to HAProxy.", report.load.connections),
        "connection_limit": ("The most that HAProxy takes.", report.load.slots),
        "connection_limits_reached": ("Limits that were met in the last minute.", len(report.load.warnings)),
        "warnings": ("Warnings in /status.", len(report.warnings)),
    }
    for name, (meaning, value) in gauges.items():
        yield GaugeMetricFamily(f"{_METRIC_PREFIX}_{name}", meaning, float(value))
    counters = {
        "reloads": ("Times that HAProxy was started or reloaded.", report.reloads),
        "runtime_updates": ("Changes that HAProxy took without a reload.", report.runtime_updates),
        "failures": ("Updates that failed.", report.failures),
        "access_log_dropped_lines": ("Lines that were not written.", report.dropped_log_lines + dropped_by_haproxy),
    }
    for name, (meaning, count) in counters.items():
        yield CounterMetricFamily(f"{_METRIC_PREFIX}_{name}", meaning, count)


def _certificate_metrics(report: AgentReport) -> Iterator[Metric]:
    labels = ["host", "namespace", "object"]
    valid = GaugeMetricFamily(
        f"{_METRIC_PREFIX}_certificate_valid", "0 if a TLS host's is missing or expired.", labels=labels
    )
    expiry = GaugeMetricFamily(
        f"{_METRIC_PREFIX}_certificate_expiry_timestamp_seconds", "When it expires.", labels=labels
    )
    for tls_host in report.tls.hosts_at(datetime.now(UTC)):
        values = [tls_host.host, tls_host.objects[0].split("/")[1], tls_host.objects[0]]
        valid.add_metric(values, tls_host.problem is None)
        if tls_host.expires:
            expiry.add_metric(values, tls_host.expires.timestamp())
    yield from (valid, expiry)


def _bgp_metrics(bgp: LiveBgp | None) -> Iterator[Metric]:
    prefix = f"{_METRIC_PREFIX}_bgp"
    sessions = GaugeMetricFamily(f"{prefix}_session_up", "1 while the session is established.", labels=["peer"])
    bfd = GaugeMetricFamily(f"{prefix}_bfd_up", "1 while BFD with the peer is up.", labels=["peer"])
    for session in bgp.sessions if bgp else ():
        sessions.add_metric([session.peer], session.is_up)
        if session.bfd is not None:
            bfd.add_metric([session.peer], session.bfd)
    yield from (sessions, bfd)
    if bgp:
        yield GaugeMetricFamily(f"{prefix}_announced_addresses", "Addresses that some peer gets.", len(bgp.announced))


# The page: the problems, a row for each host or port with where its traffic goes, and the certificates

_State = Literal["down", "degraded", "up"]
_WORST_FIRST = {"down": 0, "degraded": 1, "up": 2}
_EXPIRING = timedelta(days=14)
_USUAL_PORTS = {"http": 80, "https": 443}
_ANY_HOST = "any host"

_environment = Environment(
    loader=PackageLoader("exporter.agent"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


class _Certificate(NamedTuple):
    host: str
    objects: tuple[str, ...]
    name: str | None
    expires: datetime | None
    state: _State
    trouble: str
    warning: str | None  # the agent's own words for the same trouble


# By the name of a Gateway's frontend, or else by "", and by the host.
_Certificates = dict[tuple[str, str | None], _Certificate]


class _Line(NamedTuple):
    """One backend in one cluster."""

    cluster: str
    service: str  # only if the rule has several
    share: float
    state: _State
    health: str
    remark: str
    is_idle: bool  # a drain keeps traffic from it, so its health harms nobody


class _Verdict(NamedTuple):
    state: _State
    trouble: str = ""
    answer: str = ""  # what happens in place of forwarding
    lines: tuple[_Line, ...] = ()


class _Place(NamedTuple):
    """A rule, as the page's search needs it to find the rows that serve a URL."""

    protocol: str
    address: str
    port: int
    host: str | None  # None: any. Empty: only its address finds it.
    match: str
    path: str
    partial: bool
    conditional: bool
    gateway: bool


@dataclass(eq=False)
class _Row:
    """The rules of one object and host that fare alike."""

    number: int
    name: str
    object: str
    verdict: _Verdict
    certificate: _Certificate | None  # if it is in trouble
    ports: dict[str, None] = field(default_factory=dict)
    paths: dict[str, None] = field(default_factory=dict)
    places: list[_Place] = field(default_factory=list)

    @property
    def state(self) -> _State:
        certificate = self.certificate.state if self.certificate else "up"
        return min(self.verdict.state, certificate, key=_WORST_FIRST.__getitem__)


class _Problem(NamedTuple):
    state: _State
    subjects: dict[str, str]  # each with the search that shows it, if any does
    text: str
    object: str = ""
    rows: tuple[int, ...] = ()


def status_page(health: LiveHealth, rendered: Rendered | None, now: datetime) -> Answer:
    certificates = _certificates(health, rendered, now)
    rows = _rows(rendered, Traffic(health), certificates) if rendered else []
    rows.sort(key=lambda row: (_WORST_FIRST[row.state], row.name, row.object))
    by_expiry = sorted(set(certificates.values()), key=lambda own: (bool(own.expires), own.expires or now, own.host))
    problems = [_Problem("down", {"Agent": ""}, health.problem)] if health.problem else []
    problems += [*_route_problems(rows), *_certificate_problems(by_expiry, rows), *_bgp_problems(health)]
    problems += _warnings(health, rendered, by_expiry)
    nonce = secrets.token_urlsafe(12)
    page = _environment.get_template("status.html.j2").render(
        health=health,
        rows=rows,
        problems=sorted(problems, key=lambda problem: _WORST_FIRST[problem.state]),
        certificates=by_expiry,
        clusters=len({route.cluster for route in health.routes}),
        drained=sorted({route.cluster for route in health.routes if route.drained}),
        now=now,
        percent=percent,
        session_state=_session_state,
        nonce=nonce,
    )
    # Should a tenant's text ever get past the escaping, the browser would neither run it nor fetch anything for it.
    policy = f"default-src 'none'; img-src data:; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'"
    headers = (("Content-Security-Policy", policy), ("Cache-Control", "no-store"))
    return Answer(200, page, "text/html; charset=utf-8", headers)


def _certificates(health: LiveHealth, rendered: Rendered | None, now: datetime) -> _Certificates:
    certificates: _Certificates = {("", live.host): _certificate(live, live.warning, now) for live in health.tls}
    opened = dict(rendered.around.keys) if rendered and rendered.around else {}
    for gateway in gateways_among(rendered.merged.frontends if rendered else ()):
        for hostname, listener in gateway.listeners.items() if gateway.protocol == "https" else ():
            if listener.mode not in ("http", "terminate"):
                continue
            usable = [own for own in listener.certificates if own.sealed in opened]
            name, owner = hostname or socket_text(*gateway.socket), listener.source.route.object
            live = LiveCertificate(name, [owner], None, None, "has no usable certificate")
            if first := min(usable, key=lambda own: own.expires, default=None):
                expired = (
                    f"has a certificate that expired on {first.expires:%Y-%m-%d}" if first.expires <= now else None
                )
                live = replace(live, certificate=f"Secret {first.secret}", expires=first.expires, problem=expired)
            warning = None if usable else certificate_warning(gateway, hostname)
            certificates[gateway.name, hostname] = _certificate(live, warning, now)
    return certificates


def _certificate(live: LiveCertificate, warning: str | None, now: datetime) -> _Certificate:
    state: _State = "down" if live.problem else "up"
    trouble = live.problem or ""
    if not live.problem and live.expires and live.expires < now + _EXPIRING:
        state, trouble = "degraded", f"has a certificate that expires on {live.expires:%Y-%m-%d}"
    return _Certificate(live.host, tuple(live.objects), live.certificate, live.expires, state, trouble, warning)


def _certificate_of(frontend: Frontend, rule: ServedRule, certificates: _Certificates) -> _Certificate | None:
    if isinstance(frontend, GatewayFrontend):
        return certificates.get((frontend.name, gateway_sites_for(frontend.listeners, rule.host)[-1]))
    return certificates.get(("", rule.host)) if rule.protocol == "https" and rule.match != "passthrough" else None


def _rows(rendered: Rendered, traffic: Traffic, certificates: _Certificates) -> list[_Row]:
    merged, bound = rendered.merged, set(rendered.sockets)
    rules = [
        (frontend, served_rule(merged, frontend, frontend.targets[key]))
        for frontend in merged.frontends
        for key in frontend.keys
    ]
    rows: dict[object, _Row] = {}
    over_https: dict[object, _Row] = {}
    # A redirect to HTTPS joins the row that it leads to, so it comes after that.
    for frontend, rule in sorted(rules, key=lambda pair: bool(pair[1].redirect_port)):
        certificate = _certificate_of(frontend, rule, certificates)
        certificate = certificate if certificate and certificate.trouble else None
        if reason := rendered.unbound.get(frontend):
            verdict = _unserved(f"{frontend.place} is not served: {reason}")
        elif rule.protocol == "https" and rule.socket not in bound:
            verdict = _Verdict("down") if certificate else _unserved("HTTPS is not served without a certificate")
        else:
            verdict = _verdict(rule, traffic)
        place = _place(frontend, rule)
        name = rule.host or (_ANY_HOST if place.host is None and not place.gateway else socket_text(*rule.socket))
        row = over_https.get((rule.object, rule.origin.key)) if rule.redirect_port and verdict.state == "up" else None
        row = row or rows.setdefault(
            (name, rule.object, verdict, certificate), _Row(len(rows), name, rule.object, verdict, certificate)
        )
        if rule.protocol == "https":
            over_https[rule.object, rule.origin.key] = row
        row.ports[_port_text(rule)] = row.paths[_path_text(rule)] = None
        row.places.append(place)
    return list(rows.values())


def _place(frontend: Frontend, rule: ServedRule) -> _Place:
    host = rule.host or ("" if frontend.exclusive else None)
    is_gateway = isinstance(frontend, GatewayFrontend)
    return _Place(rule.protocol, *rule.socket, host, rule.match, rule.path, rule.partial, bool(rule.when), is_gateway)


def _port_text(rule: ServedRule) -> str:
    port = rule.socket[1]
    text = rule.protocol if port == _USUAL_PORTS.get(rule.protocol) or not rule.host else f"{rule.protocol}:{port}"
    return f"{text} redirects" if rule.redirect_port else text


def _path_text(rule: ServedRule) -> str:
    if rule.when:
        return str(rule)
    if rule.protocol in ("tcp", "udp"):
        return ""
    paths = {"prefix": f"{rule.path}{'*' * rule.partial}", "exact": f"{rule.path} (exact)"}
    return paths.get(rule.match) or ("TLS, by its SNI" if rule.match == "passthrough" else "default backend")


def _unserved(why: str) -> _Verdict:
    return _Verdict("down", trouble=why, answer=why)


def _verdict(planned: ServedRule, traffic: Traffic) -> _Verdict:
    if planned.blocked:
        return _unserved("closed, because it asks for a restriction that is not enforced")
    if redirects(planned):
        return _Verdict("up", answer="redirected to HTTPS" if planned.redirect_port else "redirected")
    rule = traffic.now(planned)
    lines = tuple(_line(rule, backend, traffic) for backend in rule.backends)
    failing = traffic.failing_share(rule)
    troubled = [line for line in lines if line.state != "up" and not line.is_idle]
    reasons: dict[str, list[str]] = {}
    for line in troubled:
        reasons.setdefault(f"{line.service}: {line.health}" if line.service else line.health, []).append(line.cluster)
    for line in lines if failing else ():
        if line.is_idle and line.state != "down":
            reasons.setdefault("drained, so it takes no traffic", []).append(line.cluster)
    said = [f"{', '.join(dict.fromkeys(clusters))}: {reason}" for reason, clusters in reasons.items()]
    if 0 < failing < 1:
        said.insert(0, f"{percent(failing)} of its traffic fails")
    return _Verdict("down" if failing == 1 else "degraded" if said else "up", "; ".join(said), lines=lines)


def _line(rule: ServedRule, backend: ServedBackend, traffic: Traffic) -> _Line:
    state, health = _health(rule, backend, traffic)
    is_idle = backend.drained and backend.part not in rule.origin.shares
    remarks = {
        "canary": backend.canary,
        "drained" if is_idle else "drained, but no other cluster serves it": backend.drained,
        "gone from Consul": backend.held,
        "used anyway, since every check fails": rule.protocol == "udp" and state == "down" and backend.share,
    }
    remark = "; ".join(text for text, applies in remarks.items() if applies)
    has_several = len({other.backend.service for other in rule.backends}) > 1
    service = backend.backend.service if has_several else ""
    return _Line(backend.cluster, service, backend.share, state, health, remark, is_idle)


def _health(rule: ServedRule, backend: ServedBackend, traffic: Traffic) -> tuple[_State, str]:
    route, live = traffic.route(backend), traffic.health(backend)
    if route and route.refused:
        return "down", f"no servers: {route.refused}"
    if error := traffic.error(rule, backend):
        return "down", error
    if not (live and live.up):
        return "down", live.summary if live else "no servers"
    # Under `externalTrafficPolicy: Local`, the nodes without a pod are meant to fail.
    if live.up < len(live.servers) and not live.some_nodes_only:
        return "degraded", live.summary
    return "up", f"{live.up} of {len(live.servers)} servers up"


def _session_state(session: LiveSession) -> _State:
    return "down" if not session.is_up else "degraded" if session.bfd is False else "up"


def _bgp_problems(health: LiveHealth) -> Iterator[_Problem]:
    for session in health.bgp.sessions if health.bgp else ():
        if (state := _session_state(session)) != "up":
            yield _Problem(state, {f"BGP peer {session.peer}": session.peer}, session.summary)


def _route_problems(rows: list[_Row]) -> Iterator[_Problem]:
    """One for each fault of an object, however many hosts and clusters it touches."""
    alike: dict[tuple[_State, str, str], list[_Row]] = {}
    for row in rows:
        if row.verdict.trouble:
            alike.setdefault((row.verdict.state, row.verdict.trouble, row.object), []).append(row)
    for (state, trouble, owner), group in alike.items():
        subjects = {_subject(row): owner if row.name == _ANY_HOST else row.name for row in group}
        yield _Problem(state, subjects, trouble, owner, tuple(row.number for row in group))


def _subject(row: _Row) -> str:
    paths = {place.path for place in row.places}
    return row.name + (paths.pop().removesuffix("/") if len(paths) == 1 else "")


def _certificate_problems(certificates: list[_Certificate], rows: list[_Row]) -> Iterator[_Problem]:
    numbers: dict[_Certificate | None, list[int]] = {}
    for row in rows:
        numbers.setdefault(row.certificate, []).append(row.number)
    alike: dict[tuple[_State, str, str], list[_Certificate]] = {}
    for certificate in certificates:
        if certificate.trouble:
            alike.setdefault((certificate.state, certificate.trouble, certificate.objects[0]), []).append(certificate)
    for (state, trouble, owner), group in alike.items():
        touched = tuple(number for certificate in group for number in numbers.get(certificate, ()))
        yield _Problem(state, {certificate.host: certificate.host for certificate in group}, trouble, owner, touched)


def _warnings(health: LiveHealth, rendered: Rendered | None, certificates: list[_Certificate]) -> list[_Problem]:
    """Those that no other problem has said."""
    said = {certificate.warning for certificate in certificates}
    said |= {f"{route.key} has no servers: {route.refused}" for route in health.routes if route.refused}
    unbound = rendered.unbound if rendered else {}
    ports = tuple(f"{frontend.place} is not served" for frontend in unbound if frontend.targets)
    news = (warning for warning in health.warnings if warning not in said and not warning.startswith(ports))
    return [_Problem("degraded", {"Warning": ""}, warning) for warning in news]
