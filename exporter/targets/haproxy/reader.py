"""Turns one balancer's Consul values into routes, each with its own cluster's settings and node groups."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from exporter.model.balancer_keys import BalancerKey, balancer_prefix, config_key, group_key, parse_key
from exporter.model.routes import BalancerConfig, Group, Route, UnreadableDocument, decode
from exporter.model.subset import Ring
from exporter.targets.haproxy.memo import Memo

_WORD = r"[A-Za-z0-9][-A-Za-z0-9_.]*"
_KEY_TAIL = re.compile(rf"{_WORD}(/{_WORD})*")


class Nodes:
    """A group, ready to be picked from."""

    def __init__(self, group: Group) -> None:
        self.addresses = {node.name: node.addresses for node in group.nodes if node.addresses}
        self.ring = Ring(list(self.addresses))


@dataclass(frozen=True, eq=False)
class ClusterRoute:
    """One cluster's route. The same values give the same object, so its identity serves as a cache key."""

    key: str
    cluster: str
    route: Route
    config: BalancerConfig
    groups: Mapping[str, Nodes]

    def __str__(self) -> str:
        return f"{self.route.object} in cluster {self.cluster}"


@dataclass(frozen=True)
class Documents:
    configs: dict[str, BalancerConfig]  # by cluster, lowest first
    sources: list[ClusterRoute]
    warnings: list[str]


Decoded = BalancerConfig | Nodes | Route | UnreadableDocument


class Reader:
    """Decodes a value once for as long as it stays the same."""

    def __init__(self, kv_prefix: str, name: str) -> None:
        self.kv_prefix, self.name = kv_prefix, name
        self.prefix = balancer_prefix(kv_prefix, name)
        self.memo = Memo()

    def place(self, key: str) -> BalancerKey | None:
        """None for a key that is not part of this balancer's model."""
        return self.memo.call(self._place, key)

    def decode(self, key: str, value: str) -> Decoded:
        """`key` must have a place."""
        return self.memo.call(self._decode, key, value)

    def config_key(self, cluster: str) -> str:
        return config_key(self.kv_prefix, self.name, cluster)

    def group_keys(self, cluster: str, route: Route) -> dict[str, str]:
        names = sorted({backend.group for backend in route.backends.values() if backend.group})
        return {name: group_key(self.kv_prefix, self.name, cluster, name) for name in names}

    def read(self, values: Mapping[str, str]) -> Documents:
        warnings, sources = [], []
        configs: dict[str, BalancerConfig] = {}
        groups: dict[str, Nodes] = {}
        routes: list[tuple[str, str, Route]] = []
        for key in sorted(values):
            if not (place := self.place(key)):
                continue
            match self.decode(key, values[key]):
                case BalancerConfig() as config:
                    configs[place.cluster] = config
                case Nodes() as nodes:
                    groups[key] = nodes
                case Route() as route:
                    routes.append((key, place.cluster, route))
                case problem:
                    warnings.append(f"{key} is left out: {problem}")
        for key, cluster, route in routes:
            if cluster not in configs:
                warnings.append(f"{key} is left out: {self.config_key(cluster)} is missing")
                continue
            wanted = self.group_keys(cluster, route)
            warnings += [f"{key} has no nodes: {each} is missing" for each in wanted.values() if each not in groups]
            found = tuple((name, groups[each]) for name, each in wanted.items() if each in groups)
            sources.append(self.memo.call(self._source, key, values[key], cluster, configs[cluster], found))
        return Documents(dict(sorted(configs.items())), sources, warnings)

    def _place(self, key: str) -> BalancerKey | None:
        if key.startswith(self.prefix) and _KEY_TAIL.fullmatch(key.removeprefix(self.prefix)):
            return parse_key(self.kv_prefix, key)
        return None

    def _decode(self, key: str, value: str) -> Decoded:
        place = self.place(key)
        assert place
        try:
            if place.part == "config":
                return decode(BalancerConfig, value)
            if place.part == "groups":
                return Nodes(decode(Group, value))
            route = decode(Route, value)
        except UnreadableDocument as problem:
            return problem
        if place.name != f"{route.kind.lower()}/{route.namespace}/{route.name}":
            return UnreadableDocument(f"it holds the route of {route.object}")
        return route

    def _source(
        self, key: str, value: str, cluster: str, config: BalancerConfig, groups: tuple[tuple[str, Nodes], ...]
    ) -> ClusterRoute:
        route = self.decode(key, value)
        assert isinstance(route, Route)
        return ClusterRoute(key, cluster, route, config, dict(groups))
