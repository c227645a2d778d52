"""nginx.conf, for the UDP ports that HAProxy cannot serve."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from exporter.model.claims import socket_text
from exporter.targets.haproxy.backend_sections import BackendSection
from exporter.targets.haproxy.escaping import digest
from exporter.targets.haproxy.merged import EVERYTHING, Frontend, MergedRule
from exporter.targets.haproxy.ranges import Ranges
from exporter.targets.haproxy.servers import Server
from exporter.targets.haproxy.templating import render_template

_DNS_PORT = 53
_DNS_TIMEOUT = 10
_TIMEOUT = 120
# nginx gives a server 160 places on its hash ring for each unit of weight.
_HEAVIEST, _HEAVIEST_HASHED = 10_000, 20


class _Port(NamedTuple):
    address: str
    number: int
    socket: str
    upstream: str
    object: str
    ranges: tuple[Ranges, ...]
    servers: list[tuple[str, int]]
    by_client: bool
    one_answer: bool  # a session ends with its answer, or else a busy resolver's would fill the table
    timeout: int


def nginx_file(
    name: str,
    frontends: Iterable[Frontend],
    sections: Mapping[str, BackendSection],
    down: Collection[tuple[str, str]],
    access_log: bool,
) -> str:
    """`down` names the servers that fail HAProxy's checks, each by its backend and its own name."""
    ports = [_port(frontend, sections, down) for frontend in frontends]
    # An object's ports share a server block, so that its lists are written once.
    groups: dict[object, list[_Port]] = {}
    for port in ports:
        groups.setdefault((port.object, port.ranges, port.one_answer, port.timeout), []).append(port)
    clusters = {
        socket_text(server.address, server.port): section.source.cluster
        for section in sections.values()
        if access_log and section.mode == "udp"
        for server in section.servers
    }
    return render_template(
        "nginx.conf.j2", name=name, ports=ports, groups=list(groups.values()), access_log=access_log, clusters=clusters
    )


def _port(frontend: Frontend, sections: Mapping[str, BackendSection], down: Collection[tuple[str, str]]) -> _Port:
    rule, (address, number) = frontend.targets[EVERYTHING], frontend.socket
    first = rule.parts[0]
    by_client = any(part.wanted.affinity for part in rule.weights)
    # With every server down, the checks are more likely at fault than the nodes.
    shares = {} if rule.blocked else _shares(rule, sections, down) or _shares(rule, sections, ())
    scale = (_HEAVIEST_HASHED if by_client else _HEAVIEST) / max(shares.values(), default=1)
    return _Port(
        address,
        number,
        socket_text(address, number),
        f"udp-{digest(frontend.name)}",
        first.source.route.object,
        first.handling.ranges,
        [(server, max(1, round(share * scale))) for server, share in shares.items()],
        by_client,
        number == _DNS_PORT,
        first.wanted.read_timeout or (_DNS_TIMEOUT if number == _DNS_PORT else _TIMEOUT),
    )


def _shares(
    rule: MergedRule, sections: Mapping[str, BackendSection], down: Collection[tuple[str, str]]
) -> dict[str, float]:
    """Each cluster's weight, divided among its live servers."""
    shares: dict[str, float] = {}
    for part, weight in rule.weights.items():
        # One list is written for the port, so a cluster with another must not be reached through it.
        if part.handling.ranges != rule.parts[0].handling.ranges:
            continue
        live: list[Server] = [each for each in sections[part.name].servers if (part.name, each.name) not in down]
        total = sum(server.weight for server in live)
        for server in live:
            socket = socket_text(server.address, server.port)
            shares[socket] = shares.get(socket, 0) + weight * server.weight / total
    return shares
