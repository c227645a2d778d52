"""The servers of one cluster's backend."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from exporter.targets.haproxy.cluster_parts import ClusterPart

MAX_WEIGHT = 256
# A server gets 16 places on the hash ring for each unit of weight. Few places would spread clients unevenly.
_HASHED_WEIGHT = 16
_HASHED_IDS = 1 << 20
# Every node in every backend would make HAProxy grow with Services times Nodes.
NODE_SERVER_BUDGET = 50_000
FEWEST_NODES = 8


class Server(NamedTuple):
    name: str  # includes the port, because HAProxy's saved state would otherwise bring back an old one
    address: str
    port: int
    weight: int


def servers_for(parts: Sequence[ClusterPart], limit: int | None) -> list[Server]:
    """`parts` share one backend, and the published ones come first. `limit` is the balancer's `node_limit`."""
    first = parts[0]
    if first.refused:
        return []
    servers = _node_servers(first, limit) if first.wanted.group else _endpoint_servers(parts)
    heaviest = max((server.weight for server in servers), default=1)
    scale = min(MAX_WEIGHT / heaviest, _HASHED_WEIGHT if is_hashed(first) else 1)
    if scale == 1:
        return servers
    return [server._replace(weight=max(1, round(server.weight * scale))) for server in servers]


def is_hashed(part: ClusterPart) -> bool:
    return bool(part.wanted.affinity or (part.wanted.cookie and part.mode == "http"))


def limit_within_budget(backends: Mapping[int, int]) -> int | None:
    """The most nodes for one backend, given how many backends there are with each number of nodes.

    It is a power of two, so it seldom moves. When it does, the smaller choice of nodes lies within the larger.
    """

    def servers(limit: int) -> int:
        return sum(min(nodes, limit) * count for nodes, count in backends.items())

    if servers(max(backends, default=0)) <= NODE_SERVER_BUDGET:
        return None
    limit = FEWEST_NODES
    while servers(2 * limit) <= NODE_SERVER_BUDGET:
        limit *= 2
    return limit


def stable_ids(servers: list[Server]) -> dict[str, int]:
    """HAProxy's hash ring places servers by id, which by default shifts whenever one is added."""
    names: dict[int, str] = {}
    for server in servers:
        number = zlib.crc32(server.name.encode()) % _HASHED_IDS + 1
        while number in names:
            number += 1
        names[number] = server.name
    return {name: number for number, name in names.items()}


def _node_servers(part: ClusterPart, limit: int | None) -> list[Server]:
    nodes, backend, port = part.nodes, part.wanted, part.wanted.node_port
    if nodes is None or port is None:
        return []
    limit = part.source.config.max_backends or limit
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


def _endpoint_servers(parts: Sequence[ClusterPart]) -> list[Server]:
    """Routes are written one at a time, so for a moment they may list different pods of the same Service."""
    lists = {part.endpoints for part in parts if part.held == parts[0].held}
    weights = {(address, port): weight for address, port, weight in sorted(set().union(*lists))}
    return [Server(f"{address}:{port}", address, port, weight) for (address, port), weight in weights.items()]
