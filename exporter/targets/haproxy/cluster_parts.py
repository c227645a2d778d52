"""What one cluster's route brings to a rule, and the name of the HAProxy backend that serves it.

HAProxy cannot add a backend while it runs. So Ingresses that reach the same port of a Service in the same way share a
backend, and one more such Ingress is only a few map entries.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property

from exporter.model.routes import Backend
from exporter.targets.haproxy.escaping import digest
from exporter.targets.haproxy.memo import once_for_each
from exporter.targets.haproxy.ranges import Ranges
from exporter.targets.haproxy.reader import ClusterRoute, Nodes

_MAX_NAME = 160


@dataclass(frozen=True)
class Handling:
    """What a backend does to a request before a server gets it."""

    ranges: tuple[Ranges, ...] = ()  # each must admit the client
    stripped: int = 0  # how many segments it takes off the front of the path

    def __str__(self) -> str:
        return " ".join([str(self.stripped), *(each.name for each in self.ranges)])


@dataclass(frozen=True, eq=False)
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
        return frozenset((each.address, each.port, each.weight) for each in self.wanted.endpoints if each.port > 0)

    @cached_property
    def has_servers(self) -> bool:
        found = self.nodes and self.nodes.addresses if self.wanted.group else self.endpoints
        return bool(found) and not self.refused

    @cached_property
    def quiet_client_seconds(self) -> int:
        wanted = self.wanted
        return (wanted.read_timeout or 0) if wanted.http2 and self.mode == "http" else 0

    @cached_property
    def first_host(self) -> str | None:
        return _first_hosts(self.source).get(self.backend)


@once_for_each
def _first_hosts(source: ClusterRoute) -> dict[str, str]:
    rules = [rule for listener in source.route.listeners for rule in listener.rules]
    return {rule.backend: rule.host for rule in reversed(rules) if rule.host and "*" not in rule.host}
