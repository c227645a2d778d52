"""What one cluster's route brings to a rule: its HAProxy backend, its lists of clients and its servers.

HAProxy cannot add a backend while it runs. So Ingresses that reach the same port of a Service in the same way share a
backend, and one more such Ingress is only a few map entries.
"""

import hashlib
import ipaddress
import json
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from functools import cached_property, reduce
from typing import NamedTuple

from exporter.frozen import frozen
from exporter.haproxy.filters import FilterLines, filter_lines
from exporter.haproxy.memo import once_for_each, one_copy
from exporter.haproxy.reader import ClusterRoute, Nodes
from exporter.model.features import Filter, Limit, StripPrefix, UrlChange
from exporter.model.route import Backend, Route

# A longer list goes into a file, which HAProxy loads once however many sections name it.
_LONGEST_INLINE = 8


def digest(*texts: str, length: int = 24) -> str:
    """Stands for any text in a name. At the default length, no tenant can make one that equals another's."""
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:length]


@frozen
class Ranges:
    name: str  # a digest, so that comparing two long lists is quick
    allowed: tuple[str, ...] = field(compare=False)  # none: everyone
    denied: tuple[str, ...] = field(compare=False)

    def admits(self, client: str) -> bool:
        address = ipaddress.ip_address(client)
        allowed, denied = (
            any(address in ipaddress.ip_network(network) for network in networks)
            for networks in (self.allowed, self.denied)
        )
        return (allowed or not self.allowed) and not denied

    @property
    def files(self) -> dict[str, str]:
        return self._rendered[1]

    @property
    def refusals(self) -> list[str]:
        """The conditions on which to refuse a client. They use the ACL `ipv6_client`."""
        return self._rendered[0]

    @cached_property
    def _rendered(self) -> tuple[list[str], dict[str, str]]:
        conditions, files = [], {}
        for keyword, networks in (("unless", self.allowed), ("if", self.denied)):
            tests = []
            # HAProxy would match one IP version against the other's ranges.
            for client, is_ipv6 in (("!ipv6_client", False), ("ipv6_client", True)):
                words = [network for network in networks if (":" in network) == is_ipv6]
                if len(words) > _LONGEST_INLINE:
                    file = _file_name(words)
                    files[file] = "".join(f"{network}\n" for network in words)
                    words = ["-f", file]
                if words:
                    tests.append(f"{client} {{ src {' '.join(words)} }}")
            if tests:
                conditions.append(f"{keyword} {' || '.join(tests)}")
        return conditions, files


def ranges_of(route: Route) -> tuple[Ranges, ...]:
    """Empty for a route that admits everyone."""
    allowed, denied = route.source_ranges, route.denied_ranges
    return (Ranges(digest(*allowed, "but", *denied), allowed, denied),) if allowed or denied else ()


@frozen
class Proxies:
    """Where clusters disagree, each half errs on its safe side.

    A false address could pass any cluster's allow list, so that takes the trust of all. A false scheme exposes only
    the sender's own request, while an ignored one loops, so that takes the trust of one.
    """

    naming_scheme: tuple[str, ...] = ()
    naming_client: tuple[str, ...] = ()
    sending_header: tuple[str, ...] = ()  # `acceptProxyProtocol`, which names clients too

    def __bool__(self) -> bool:
        return bool(self.naming_scheme)

    def __contains__(self, address: str) -> bool:
        return any(ipaddress.ip_address(address) in ipaddress.ip_network(network) for network in self.naming_client)

    @cached_property
    def files(self) -> dict[str, str]:
        kinds = (self.naming_scheme, self.naming_client, self.sending_header)
        lists = [networks for kind in kinds for networks in _by_version(kind).values()]
        return {_file_name(networks): "".join(f"{network}\n" for network in networks) for networks in lists}

    @staticmethod
    def tests(networks: tuple[str, ...]) -> list[str]:
        """The lines of one ACL. `field` spoils an IPv6 address, or else 2002:a00:1:: would pass for 10.0.0.1."""
        fetches = {4: "src,field(1,:) -m ip", 6: "src"}
        return [
            f"{fetches[version]} -f {_file_name(of_version)}" for version, of_version in _by_version(networks).items()
        ]


def proxies_of(trusted: frozenset[tuple[str, ...]], senders: frozenset[tuple[str, ...]]) -> Proxies:
    """From the clusters' lists of `trustedProxies`, and of `acceptProxyProtocol`."""
    return Proxies(tuple(sorted(frozenset[str]().union(*trusted))), _in_all(trusted), _in_all(senders))


def _in_all(lists: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(sorted(reduce(_in_both, {frozenset(networks) for networks in lists} or {frozenset[str]()})))


def _in_both(ours: frozenset[str], theirs: frozenset[str]) -> frozenset[str]:
    left, right = ([ipaddress.ip_network(text) for text in side] for side in (ours, theirs))
    overlapping = ((a, b) for a in left for b in right if a.version == b.version and a.overlaps(b))
    return frozenset(str(a if a.prefixlen > b.prefixlen else b) for a, b in overlapping)


def _by_version(networks: Iterable[str]) -> dict[int, list[str]]:
    versions: dict[int, list[str]] = {}
    for network in networks:
        versions.setdefault(6 if ":" in network else 4, []).append(network)
    return versions


def _file_name(networks: list[str]) -> str:
    return f"ranges-{digest(*networks)}.acl"


_MAX_NAME = 160


def _replaces_prefix(given: Filter) -> bool:
    return isinstance(given, StripPrefix) or (isinstance(given, UrlChange) and bool(given.prefix))


@frozen
class Handling:
    """What a backend does to a request before a server gets it."""

    ranges: tuple[Ranges, ...] = ()  # each must admit the client
    filters: tuple[Filter, ...] = ()
    segments: int = 0  # of the rule's path, if a filter replaces them

    def __post_init__(self) -> None:
        # Or else each depth of path in a rule would get a backend of its own, with all the filters and servers.
        if self.segments and not any(map(_replaces_prefix, self.filters)):
            object.__setattr__(self, "segments", 0)

    def __str__(self) -> str:
        words = [str(self.segments), *(ranges.name for ranges in self.ranges)]
        return " ".join([*words, *(given.model_dump_json(exclude_defaults=True) for given in self.filters)])

    @property
    def restrictions(self) -> tuple[Ranges | Filter, ...]:
        return (*self.ranges, *(given for given in self.filters if given.restricts)) if self.filters else self.ranges

    @property
    def lines(self) -> FilterLines:
        return filter_lines(self.filters, self.segments)


@frozen(eq=False)
class ClusterPart:
    """One cluster's backend for a rule. It stays the same object while its route does."""

    source: ClusterRoute
    backend: str  # its name within the route
    mode: str  # tcp, http, or udp for a backend in which HAProxy only checks the servers
    handling: Handling = field(default_factory=Handling)
    unusual: bool = False  # its handling is not that of the route as a whole
    shareable: bool = False
    held: bool = False  # its route is no longer published
    refused: bool = False  # its route gets no servers

    @property
    def wanted(self) -> Backend:
        return self.source.route.backends[self.backend]

    @cached_property
    def name(self) -> str:
        route, cluster = self.source.route, self.source.cluster
        if self.shareable:
            wanted = self.wanted
            service = re.sub(r"[^-A-Za-z0-9_.]", "_", f"{wanted.service.rpartition('/')[2]}.{wanted.service_port}")
            settings = digest(wanted.model_dump_json(exclude={"endpoints"}, exclude_defaults=True), str(self.handling))
            words = ["shared", route.namespace, service, cluster, self.mode, settings[:12]]
        else:
            words = [route.kind.lower(), route.namespace, route.name, self.backend, cluster, self.mode]
            words += [digest(str(self.handling), length=12)] if self.unusual else []
        name = ":".join(words)
        return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 33]}:{digest(name, length=32)}"

    @cached_property
    def restrictions(self) -> frozenset[str]:
        """A name for each thing that may keep a client out. An attribute may be an allow list."""
        attributes = self.source.route.attributes
        admitting = (given for given in self.handling.filters if given.restricts and not isinstance(given, Limit))
        names = frozenset(
            [f"ranges:{ranges.name}" for ranges in self.handling.ranges]
            + [f"filter:{digest(given.model_dump_json())}" for given in admitting]
            + [f"attribute:{digest(name, json.dumps(value, sort_keys=True))}" for name, value in attributes.items()]
        )
        return one_copy(names)

    @cached_property
    def nodes(self) -> Nodes | None:
        """The group to pick servers from, if the backend has one that can be dialled."""
        wanted = self.wanted
        return self.source.groups.get(wanted.group or "") if (wanted.node_port or 0) > 0 else None

    @cached_property
    def nodes_to_pick_from(self) -> int:
        """Zero unless the balancer is free to choose how many nodes it uses."""
        free = not self.wanted.all_nodes and not self.source.config.max_backends
        return len(self.nodes.addresses) if self.nodes and free else 0

    @cached_property
    def endpoints(self) -> frozenset[tuple[str, int, int]]:
        """The address, port and weight of each."""
        return frozenset(
            (endpoint.address, endpoint.port, endpoint.weight)
            for endpoint in self.wanted.endpoints
            if endpoint.port > 0
        )

    @cached_property
    def has_servers(self) -> bool:
        servers = self.nodes and self.nodes.addresses if self.wanted.group else self.endpoints
        return bool(servers or self.wanted.external) and not self.refused

    @cached_property
    def quiet_client_seconds(self) -> int:
        wanted = self.wanted
        return (wanted.read_timeout or 0) if wanted.http2 and self.mode == "http" else 0

    @property
    def may_end_tls(self) -> bool:
        """Whether its requests may come over HTTPS, as those for the standard HTTP port do once their host has TLS."""
        return self.shareable or _may_end_tls(self.source)

    @cached_property
    def first_host(self) -> str | None:
        return _first_hosts(self.source).get(self.backend)


@once_for_each
def _may_end_tls(source: ClusterRoute) -> bool:
    return any(listener.protocol == "https" or not listener.address for listener in source.route.listeners)


@once_for_each
def _first_hosts(source: ClusterRoute) -> dict[str, str]:
    rules = [rule for listener in source.route.listeners for rule in listener.rules]
    return {name: rule.host for rule in reversed(rules) if rule.host and "*" not in rule.host for name in rule.backends}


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
    if first.refused or first.wanted.invalid:
        return []
    servers = _node_servers(first, limit) if first.wanted.group else _endpoint_servers(parts)
    heaviest = max((server.weight for server in servers), default=1)
    scale = min(MAX_WEIGHT / heaviest, _HASHED_WEIGHT if is_hashed(first) else 1)
    if scale == 1:
        return servers
    return [server._replace(weight=max(1, round(server.weight * scale))) for server in servers]


def is_hashed(part: ClusterPart) -> bool:
    return bool(part.wanted.affinity or ((part.wanted.cookie or part.wanted.hash_by) and part.mode == "http"))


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
