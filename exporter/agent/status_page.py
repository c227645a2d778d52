"""The page at the agent's /. It shows what /health.json says."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from exporter.agent.live_health import LiveCertificate, LiveHealth, LiveRoute
from exporter.probes import Answer

EXPIRING = timedelta(days=14)

_State = Literal["up", "degraded", "down"]

_environment = Environment(
    loader=PackageLoader("exporter.agent"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@dataclass(frozen=True)
class _ClusterRow:
    name: str
    share: int  # of the object's traffic now, in percent
    state: _State
    health: str
    remark: str


@dataclass(frozen=True)
class _ObjectRow:
    kind: str
    name: str  # with its namespace
    matches: list[str]
    state: _State
    clusters: list[_ClusterRow]


@dataclass(frozen=True)
class _Trouble:
    state: _State
    subject: str
    text: str


def status_page(health: LiveHealth, now: datetime) -> Answer:
    objects = [_object_row(list(routes)) for _, routes in groupby(health.routes, lambda route: route.object)]
    nonce = secrets.token_urlsafe(12)
    page = _environment.get_template("status.html.j2").render(
        health=health,
        objects=objects,
        troubles=sorted(_troubles(health, objects, now), key=lambda each: each.state != "down"),
        clusters=len({route.cluster for route in health.routes}),
        now=now,
        certificate_state=_certificate_state,
        nonce=nonce,
    )
    # Should a tenant's text ever get past the escaping, the browser would neither run it nor fetch anything for it.
    policy = f"default-src 'none'; img-src data:; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'"
    headers = (("Content-Security-Policy", policy), ("Cache-Control", "no-store"))
    return Answer(200, page, "text/html; charset=utf-8", headers)


def _object_row(routes: list[LiveRoute]) -> _ObjectRow:
    # A cluster without a healthy server gives its share to the others.
    weights = [max((each.weight for each in route.backends if each.up), default=0) for route in routes]
    total = sum(weights) or 1
    clusters = [_cluster_row(route, round(100 * weight / total)) for route, weight in zip(routes, weights, strict=True)]
    state: _State = "up" if all(each.state == "up" for each in clusters) else "degraded" if any(weights) else "down"
    kind, _, name = routes[0].object.partition("/")
    return _ObjectRow(kind, name, list(dict.fromkeys(m for route in routes for m in route.matches)), state, clusters)


def _cluster_row(route: LiveRoute, share: int) -> _ClusterRow:
    if not (backends := [each for each in route.backends if not each.closed]):
        return _ClusterRow(route.cluster, 0, "up", "redirected or blocked by the balancer", "")
    up, total = sum(each.up for each in backends), sum(len(each.servers) for each in backends)
    failing = [each for each in backends if each.up < len(each.servers) or not each.servers]
    # Under `externalTrafficPolicy: Local`, the nodes without a pod are meant to fail.
    failing = [each for each in failing if not (each.some_nodes_only and each.up)]
    if route.refused:
        health = f"no servers: {route.refused}"
    elif failing:
        health = "; ".join(f"{each.service}: {each.summary}" if len(backends) > 1 else each.summary for each in failing)
    else:
        health = f"{up} of {total} servers up"
    remark = "gone from Consul" if route.held else "" if any(each.weight for each in backends) or not up else "drained"
    return _ClusterRow(route.cluster, share, "down" if not up else "degraded" if failing else "up", health, remark)


def _certificate_state(host: LiveCertificate, now: datetime) -> _State:
    return "down" if host.problem else "degraded" if host.expires and host.expires < now + EXPIRING else "up"


def _troubles(health: LiveHealth, objects: list[_ObjectRow], now: datetime) -> Iterator[_Trouble]:
    if health.problem:
        yield _Trouble("down", "Agent", health.problem)
    for row in objects:
        if row.state != "up":
            failing = [f"{each.name}: {each.health}" for each in row.clusters if each.state != "up"]
            yield _Trouble(row.state, f"{row.kind}/{row.name}", "; ".join(failing))
    for host in health.tls:
        if (state := _certificate_state(host, now)) != "up":
            yield _Trouble(state, host.host, host.problem or f"its certificate expires on {host.expires:%Y-%m-%d}")
    told = {host.warning for host in health.tls}
    yield from (_Trouble("degraded", "Warning", each) for each in health.warnings if each not in told)
