"""The servers of one cluster's backend."""

import zlib
from typing import NamedTuple

from exporter.model.routes import Backend
from exporter.targets.haproxy.reader import ClusterRoute

MAX_WEIGHT = 256
# A server gets 16 places on the hash ring for each unit of weight. Few places would spread clients unevenly.
_HASHED_WEIGHT = 16
_HASHED_IDS = 1 << 20


class Server(NamedTuple):
    name: str  # includes the port, because HAProxy's saved state would otherwise bring back an old one
    address: str
    port: int
    weight: int


def servers_of(source: ClusterRoute, backend: Backend) -> list[Server]:
    servers = _node_servers(source, backend) if backend.group else _endpoint_servers(backend)
    heaviest = max((server.weight for server in servers), default=1)
    scale = min(MAX_WEIGHT / heaviest, _HASHED_WEIGHT if backend.affinity else 1)
    if scale == 1:
        return servers
    return [server._replace(weight=max(1, round(server.weight * scale))) for server in servers]


def stable_ids(servers: list[Server]) -> dict[str, int]:
    """HAProxy's hash ring places servers by id, which by default shifts whenever one is added."""
    names: dict[int, str] = {}
    for server in servers:
        number = zlib.crc32(server.name.encode()) % _HASHED_IDS + 1
        while number in names:
            number += 1
        names[number] = server.name
    return {name: number for number, name in names.items()}


def _node_servers(source: ClusterRoute, backend: Backend) -> list[Server]:
    nodes, port = source.groups.get(backend.group or ""), backend.node_port
    if nodes is None or port is None or port < 1:
        return []
    limit = source.config.max_backends
    if limit and not backend.all_nodes:
        names = nodes.ring.pick(f"{backend.service}:{backend.service_port}", limit)
    else:
        names = sorted(nodes.addresses)
    return [Server(f"{name}:{port}", _prefer(nodes.addresses[name], backend.family), port, 1) for name in names]


def _prefer(addresses: tuple[str, ...], family: str | None) -> str:
    for address in addresses:
        if (":" in address) == (family == "IPv6"):
            return address
    return addresses[0]


def _endpoint_servers(backend: Backend) -> list[Server]:
    weights = {(each.address, each.port): each.weight for each in backend.endpoints if each.port > 0}
    return [Server(f"{address}:{port}", address, port, weight) for (address, port), weight in sorted(weights.items())]
