"""The UDP routes, and nginx.conf for all of them or for some."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import field
from typing import NamedTuple

from exporter.frozen import frozen
from exporter.haproxy.backends import Ranges, Server, digest
from exporter.haproxy.memo import united
from exporter.haproxy.sections import BackendSection
from exporter.haproxy.slots import UDP_CONNECTIONS, udp_limits
from exporter.haproxy.table import Frontend, MergedRule, Socket
from exporter.haproxy.templating import render_template
from exporter.model.claims import socket_text
from exporter.model.match import EVERYTHING

_DNS_PORT = 53
_DNS_TIMEOUT = 10
_TIMEOUT = 120
# nginx gives a server 160 places on its hash ring for each unit of weight.
_HEAVIEST, _HEAVIEST_HASHED = 10_000, 20


class UdpPort(NamedTuple):
    place: Socket
    upstream: str
    object: str
    ranges: tuple[Ranges, ...]
    servers: dict[str, int]  # the weight of each that gets traffic
    clusters: dict[str, str]  # of each server
    by_client: bool
    one_answer: bool  # a session ends with its answer, or else a busy resolver's would fill the table
    timeout: int

    @property
    def socket(self) -> str:
        return socket_text(*self.place)


@frozen
class UdpRoutes:
    balancer: str = ""
    objects: Mapping[str, list[UdpPort]] = field(default_factory=dict)
    access_log: bool = False
    trusted: Collection[str] = ()  # the proxies, whose sessions have no limit as one client's

    @property
    def ports(self) -> list[UdpPort]:
        return [port for ports in self.objects.values() for port in ports]

    def file(self, objects: Iterable[str], resumes_sessions: bool = False) -> str:
        """`resumes_sessions` is for an nginx that the agent runs, which gives it those of the one before."""
        ports = [port for name in objects for port in self.objects.get(name, ())]
        # An object's ports share a server block, so that its lists are written once.
        groups: dict[object, list[UdpPort]] = {}
        for port in ports:
            groups.setdefault((port.object, port.ranges, port.one_answer, port.timeout), []).append(port)
        return render_template(
            "nginx.conf.j2",
            name=self.balancer,
            ports=ports,
            groups=list(groups.values()),
            access_log=self.access_log,
            clusters=united(port.clusters for port in ports),
            trusted=self.trusted,
            connections=UDP_CONNECTIONS,
            limits=udp_limits(len(ports)),
            resumes_sessions=resumes_sessions,
        )


def ports_by_object(
    frontends: Iterable[Frontend], sections: Mapping[str, BackendSection], down: Collection[tuple[str, str]]
) -> dict[str, list[UdpPort]]:
    """`down` names the servers that fail HAProxy's checks, each by its backend and its own name."""
    objects: dict[str, list[UdpPort]] = {}
    for port in (_port(frontend, sections, down) for frontend in frontends):
        objects.setdefault(port.object, []).append(port)
    return objects


def _port(frontend: Frontend, sections: Mapping[str, BackendSection], down: Collection[tuple[str, str]]) -> UdpPort:
    rule, number = frontend.targets[EVERYTHING], frontend.socket[1]
    first = rule.parts[0]
    servers = {part.name: sections[part.name].servers for part in rule.shares}
    return UdpPort(
        frontend.socket,
        f"udp-{digest(frontend.name)}",
        first.source.route.object,
        first.handling.ranges,
        server_weights(rule, servers, down),
        {
            socket_text(server.address, server.port): part.source.cluster
            for part in rule.shares
            for server in servers[part.name]
        },
        _is_by_client(rule),
        number == _DNS_PORT,
        first.wanted.read_timeout or (_DNS_TIMEOUT if number == _DNS_PORT else _TIMEOUT),
    )


def _is_by_client(rule: MergedRule) -> bool:
    return any(part.wanted.affinity for part in rule.weights)


def server_weights(
    rule: MergedRule, servers: Mapping[str, list[Server]], down: Collection[tuple[str, str]]
) -> dict[str, int]:
    """What nginx is given for each server that gets traffic. `servers` has those of each backend, by its name."""
    # With every server down, the checks are more likely at fault than the nodes.
    shares = {} if rule.blocked else _shares(rule, servers, down) or _shares(rule, servers, ())
    scale = (_HEAVIEST_HASHED if _is_by_client(rule) else _HEAVIEST) / max(shares.values(), default=1)
    return {server: max(1, round(share * scale)) for server, share in shares.items()}


def _shares(
    rule: MergedRule, servers: Mapping[str, list[Server]], down: Collection[tuple[str, str]]
) -> dict[str, float]:
    """Each backend's share, divided among its live servers."""
    shares: dict[str, float] = {}
    for part, weight in rule.shares.items():
        # One list is written for the port, so a cluster with another must not be reached through it.
        if part.handling.ranges != rule.parts[0].handling.ranges:
            continue
        live = [candidate for candidate in servers[part.name] if (part.name, candidate.name) not in down]
        total = sum(server.weight for server in live)
        for server in live:
            socket = socket_text(server.address, server.port)
            shares[socket] = shares.get(socket, 0) + weight * server.weight / total
    return shares
