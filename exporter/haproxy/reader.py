"""Turns one balancer's Consul values into routes, each with its own cluster's settings and node groups."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from exporter.frozen import frozen
from exporter.model.codec import RouteReading, UnreadableDocument, decode, read_route
from exporter.model.keys import BalancerKey, balancer_prefix, config_key, group_key, parse_key
from exporter.model.pools import Ring
from exporter.model.published import differing_keys
from exporter.model.route import BalancerConfig, Certificate, Group, Route

_WORD = r"[A-Za-z0-9][-A-Za-z0-9_.]*"
_KEY_TAIL = re.compile(rf"{_WORD}(/{_WORD})*")


class Nodes:
    """A group, ready to be picked from."""

    def __init__(self, group: Group) -> None:
        self.addresses = {node.name: node.addresses for node in group.nodes if node.addresses}
        self.ring = Ring(list(self.addresses))


@frozen(eq=False)
class ClusterRoute:
    """One cluster's route. It stays the same object while its values do, so its identity serves as a cache key."""

    key: str
    cluster: str
    route: Route
    config: BalancerConfig
    groups: Mapping[str, Nodes]

    @cached_property
    def certificates(self) -> dict[str, Certificate]:
        """By the host that each is for."""
        return {host: certificate for certificate in reversed(self.route.certificates) for host in certificate.hosts}

    def __str__(self) -> str:
        return f"{self.route.object} in cluster {self.cluster}"


@frozen
class Documents:
    configs: dict[str, BalancerConfig]  # by cluster, lowest first
    sources: list[ClusterRoute]
    warnings: list[str]


Decoded = BalancerConfig | Nodes | RouteReading | UnreadableDocument


def at_common_addresses(configs: Mapping[str, BalancerConfig]) -> dict[str, BalancerConfig]:
    """While a balancer moves, clusters that have an address in common are each served at the addresses of all."""
    joined: dict[str, tuple[str, ...]] = {}
    for config in configs.values():
        linked = [other for address in config.addresses for other in joined.get(address, ())]
        together = tuple(dict.fromkeys([*linked, *config.addresses]))
        joined |= dict.fromkeys(together, together)
    return {
        cluster: config if joined[config.address] == config.addresses else config.at(joined[config.address])
        for cluster, config in configs.items()
    }


class Reader:
    """Decodes a value once for as long as it stays the same."""

    def __init__(self, kv_prefix: str, name: str) -> None:
        self.kv_prefix, self.name = kv_prefix, name
        self.prefix = balancer_prefix(kv_prefix, name)
        self._places: dict[str, BalancerKey | None] = {}
        self._decoded: dict[str, dict[str, Decoded]] = {}
        self._asked: set[str] = set()  # the keys decoded since the last `read`, which may have several values
        # What the last call of `read` found, each by key.
        self._values: dict[str, str] = {}
        self._shared: dict[str, BalancerConfig | Nodes] = {}
        self._configs: dict[str, BalancerConfig] = {}  # by cluster, each with all the addresses that it is served at
        self._sources: dict[str, ClusterRoute] = {}
        self._warnings: dict[str, list[str]] = {}
        self._users: dict[str, set[str]] = {}  # the routes that have needed a config or group

    def place(self, key: str) -> BalancerKey | None:
        """None for a key that is not part of this balancer's model."""
        if key not in self._places:
            ours = key.startswith(self.prefix) and _KEY_TAIL.fullmatch(key.removeprefix(self.prefix))
            self._places[key] = parse_key(self.kv_prefix, key) if ours else None
        return self._places[key]

    def decode(self, key: str, value: str) -> Decoded:
        """`key` must have a place."""
        known = self._decoded.setdefault(key, {})
        if value not in known:
            known[value] = self._decode(key, value)
            self._asked.add(key)
        return known[value]

    def config_key(self, cluster: str) -> str:
        return config_key(self.kv_prefix, self.name, cluster)

    def group_keys(self, cluster: str, route: Route) -> dict[str, str]:
        names = sorted({backend.group for backend in route.backends.values() if backend.group})
        return {name: group_key(self.kv_prefix, self.name, cluster, name) for name in names}

    def read(self, values: Mapping[str, str]) -> Documents:
        """Looks again only at the keys that differ from the last call's, and at the routes that depend on them."""
        old, self._values = self._values, dict(values)
        changed = set(differing_keys(old, values))
        changed.update(*(self._users.pop(key, ()) for key in changed))
        places = {key: place for key in changed if (place := self.place(key))}
        routes = {key for key, place in places.items() if place.part == "routes"}
        self._read_again(places.keys() - routes)
        published = {
            place.cluster: document
            for key, document in self._shared.items()
            if isinstance(document, BalancerConfig) and (place := self.place(key))
        }
        before, self._configs = self._configs, at_common_addresses(dict(sorted(published.items())))
        for cluster in (cluster for cluster, config in self._configs.items() if before.get(cluster) != config):
            routes.update(self._users.pop(self.config_key(cluster), ()))
        self._read_again(routes)
        self._forget_old_values(changed)
        self._forget_old_keys()
        warnings = [warning for key in sorted(self._warnings) for warning in self._warnings[key]]
        sources = [self._sources[key] for key in sorted(self._sources)]
        return Documents(self._configs, sources, warnings)

    def _read_again(self, keys: Iterable[str]) -> None:
        for key in keys:
            for by_key in (self._shared, self._sources, self._warnings):
                by_key.pop(key, None)
            if key in self._values and (place := self.place(key)):
                self._read(key, place.cluster)

    def _read(self, key: str, cluster: str) -> None:
        match self.decode(key, self._values[key]):
            case RouteReading(route, _, unknown):
                self._read_route(key, cluster, route)
                if unknown:
                    warning = f"{key} has rules that are closed, since this release does not know {unknown}"
                    self._warnings.setdefault(key, []).append(f"{warning}; upgrade the agent")
            case UnreadableDocument() as problem:
                self._warnings[key] = [f"{key} is left out: {problem}"]
            case shared:
                self._shared[key] = shared

    def _read_route(self, key: str, cluster: str, route: Route) -> None:
        wanted = self.group_keys(cluster, route)
        for needed in (self.config_key(cluster), *wanted.values()):
            self._users.setdefault(needed, set()).add(key)
        config = self._configs.get(cluster)
        if config is None:
            self._warnings[key] = [f"{key} is left out: {self.config_key(cluster)} is missing"]
            return
        groups = {
            name: nodes for name, nodes_key in wanted.items() if isinstance(nodes := self._shared.get(nodes_key), Nodes)
        }
        if missing := [nodes_key for name, nodes_key in wanted.items() if name not in groups]:
            self._warnings[key] = [f"{key} has no nodes: {nodes_key} is missing" for nodes_key in missing]
        self._sources[key] = ClusterRoute(key, cluster, route, config, groups)

    def _forget_old_values(self, changed: set[str]) -> None:
        for key in changed | self._asked:
            known = self._decoded.pop(key, {})
            if (value := self._values.get(key)) in known:
                self._decoded[key] = {value: known[value]}
        self._asked = set()

    def _forget_old_keys(self) -> None:
        if len(self._places) > 2 * len(self._values) + 100:
            live = self._values.keys()
            self._places = {key: place for key, place in self._places.items() if key in live}
            self._users = {key: left for key, users in self._users.items() if (left := users & live)}

    def _decode(self, key: str, value: str) -> Decoded:
        place = self.place(key)
        assert place
        try:
            if place.part == "config":
                return decode(BalancerConfig, value)
            if place.part == "groups":
                return Nodes(decode(Group, value))
            reading = read_route(value)
        except UnreadableDocument as problem:
            return problem
        route = reading.route
        if place.name != f"{route.kind.lower()}/{route.namespace}/{route.name}":
            return UnreadableDocument(f"it holds the route of {route.object}")
        return reading
