"""A balancer's routes once they are merged: frontends, their rules, and each rule's clusters.

Nothing here changes after it is made. What a change to the routes leaves alone stays the same object.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from exporter.model.fields import ACME_PATH, normal_path
from exporter.model.routes import Match, Protocol, Rule
from exporter.targets.haproxy.cluster_parts import ClusterPart
from exporter.targets.haproxy.memo import united
from exporter.targets.haproxy.reader import ClusterRoute
from exporter.targets.haproxy.servers import limit_within_budget

Socket = tuple[str, int]


class RuleKey(NamedTuple):
    """Rules of one frontend that have the same key match the same requests."""

    host: str | None
    match: Match | Literal["passthrough"]
    path: str = ""  # in normal form. A prefix has no final slash, so the prefix "/" is empty.

    @property
    def is_challenge(self) -> bool:
        """Whether only an ACME server, which may come from anywhere and speaks plain HTTP, has a use for it."""
        return f"{self.path}/".startswith(ACME_PATH)


EVERYTHING = RuleKey(None, "fallback")


def key_of(rule: Rule, protocol: Protocol) -> RuleKey:
    if protocol in ("tcp", "udp") or rule.match == "fallback":
        return EVERYTHING
    if rule.passthrough:
        return RuleKey(rule.host, "passthrough")
    path = {"exact": rule.path, "prefix": rule.path.rstrip("/"), "default": ""}[rule.match]
    return RuleKey(rule.host, rule.match, normal_path(path))


def wildcard_of(host: str) -> str:
    return f"*.{host.partition('.')[2]}"


@dataclass(frozen=True, eq=False)
class MergedRule:
    """A rule, and the clusters that share its traffic."""

    rule: Rule
    parts: list[ClusterPart] = field(default_factory=list)  # one for each cluster, the lowest first
    # who takes what percentage of a part
    canaries: Mapping[ClusterPart, tuple[ClusterPart, int]] = field(default_factory=dict)
    key: RuleKey = EVERYTHING
    frontend: str = ""
    exclusive: bool = False  # its listener belongs to one object
    blocked: bool = False
    redirect_port: int | None = None  # to HTTPS
    from_http: bool = False  # served on HTTPS because another object brings TLS for its host
    guarded: bool = False  # its host's rules do not all admit the same clients

    @property
    def every_part(self) -> list[ClusterPart]:
        return [*self.parts, *(canary for canary, _ in self.canaries.values())]

    @cached_property
    def weights(self) -> dict[ClusterPart, int]:
        """The clusters that get traffic. A drained one does only when no other has servers for the rule."""
        able = [part for part in self.parts if part.has_servers] or self.parts[:1]
        chosen = [part for part in able if part.source.config.weight] or able
        return {part: part.source.config.weight or 1 for part in chosen}

    @cached_property
    def shares(self) -> dict[ClusterPart, int]:
        """How the traffic is divided while every backend is healthy. Only the proportions mean anything."""
        shares: dict[ClusterPart, int] = {}
        for part, weight in self.weights.items():
            canary, percent = self.canaries.get(part, (part, 0))
            percent = percent if canary.has_servers else 0
            shares |= {canary: weight * percent, part: weight * (100 - percent)}
        return {part: share for part, share in shares.items() if share}


@dataclass(frozen=True, eq=False)
class Frontend:
    socket: Socket
    protocol: Protocol
    exclusive: bool = False  # belongs to one object
    targets: dict[RuleKey, MergedRule] = field(default_factory=dict)
    divided: tuple["Frontend", ...] = ()  # the same rules, divided by host

    @property
    def slices(self) -> tuple["Frontend", ...]:
        """A change leaves most slices the same objects, so what is worked out for each slice is seldom redone."""
        return self.divided or (self,)

    @property
    def name(self) -> str:
        return frontend_name(self.socket, self.protocol)

    @property
    def sources(self) -> list[ClusterRoute]:
        return list(dict.fromkeys(part.source for key in self.keys for part in self.targets[key].parts))

    @property
    def keys(self) -> list[RuleKey]:
        return sorted(self.targets, key=lambda key: (key.host or "", key.path, key.match))

    @cached_property
    def hosts(self) -> frozenset[str]:
        """Those whose requests never reach a wildcard's rules. An ACME solver alone does not make one."""
        return frozenset(key.host for key in self.targets if key.host and takes_host(key))

    @cached_property
    def guarded_hosts(self) -> frozenset[str | None]:
        return frozenset(key.host for key, rule in self.targets.items() if rule.guarded)

    @cached_property
    def tls_hosts(self) -> dict[str, list[ClusterRoute]]:
        """The routes on each host whose TLS ends here. The first is its owner: the one with its shortest path."""
        if self.divided:
            return united(each.tls_hosts for each in self.divided)
        found: dict[str, list[MergedRule]] = {}
        for key, rule in self.targets.items() if self.protocol == "https" else ():
            if key.host and key.match != "passthrough":
                found.setdefault(key.host, []).append(rule)
        for rules in found.values():
            if len(rules) > 1:
                rules.sort(key=lambda rule: (rule.from_http, len(rule.key.path), rule.key))
        return {host: list({part.source: 0 for rule in rules for part in rule.parts}) for host, rules in found.items()}

    @cached_property
    def passes_tls_through(self) -> bool:
        if self.divided:
            return any(each.passes_tls_through for each in self.divided)
        return any(key.match == "passthrough" for key in self.targets)

    @cached_property
    def parts(self) -> frozenset[ClusterPart]:
        if self.divided:
            return frozenset[ClusterPart]().union(*(each.parts for each in self.divided))
        parts = [part for rule in self.targets.values() for part in rule.parts]
        return frozenset(parts).union(*(rule.every_part for rule in self.targets.values() if rule.canaries))


def takes_host(key: RuleKey) -> bool:
    return key.match != "passthrough" and ((key.host or "*").startswith("*") or not key.is_challenge)


def frontend_name(socket: Socket, protocol: Protocol) -> str:
    return f"{protocol}:{socket[0]}:{socket[1]}"


@dataclass(frozen=True)
class Merged:
    frontends: list[Frontend]
    addresses: list[str]  # the first is the one that keepalived advertises
    warnings: list[str]
    backends: dict[str, tuple[ClusterPart, ...]] = field(default_factory=dict)  # the parts of each, by its name
    node_limit: int | None = None  # the most nodes for one backend, in the clusters that set no `maxBackends`


class BackendIndex:
    """The parts that each HAProxy backend serves. A backend whose parts have not changed keeps the same tuple."""

    def __init__(self) -> None:
        self._parts = frozenset[ClusterPart]()
        self._by_name: dict[str, tuple[ClusterPart, ...]] = {}
        self._node_counts = Counter[int]()  # how many backends can pick from each number of nodes

    @property
    def node_limit(self) -> int | None:
        return limit_within_budget(+self._node_counts)

    def update(self, frontends: Iterable[Frontend]) -> dict[str, tuple[ClusterPart, ...]]:
        """By the backends' names, in order."""
        parts = frozenset[ClusterPart]().union(*(frontend.parts for frontend in frontends))
        changes: dict[str, set[ClusterPart]] = {}
        for part in parts ^ self._parts:
            changes.setdefault(part.name, set()).add(part)
        by_name = dict(self._by_name)
        for name, changed in changes.items():
            old = by_name.pop(name, ())
            new = sorted(changed.symmetric_difference(old), key=lambda part: (part.held, part.source.key, part.backend))
            self._node_counts.subtract(part.nodes_to_pick_from for part in old[:1])
            self._node_counts.update(part.nodes_to_pick_from for part in new[:1])
            if new:
                by_name[name] = tuple(new)
        self._parts, self._by_name = parts, {name: by_name[name] for name in sorted(by_name)}
        return self._by_name
