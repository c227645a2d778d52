"""Merges the clusters' routes into frontends. In a clash the lowest clusterId that is not drained wins."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from exporter.model.claims import Claim, listener_claims, rule_claims, socket_text
from exporter.model.routes import Listener, Protocol, Rule
from exporter.targets.haproxy.memo import Memo
from exporter.targets.haproxy.reader import ClusterRoute, Documents

Socket = tuple[str, int]


class Part(NamedTuple):
    """One cluster's backend for a rule."""

    source: ClusterRoute
    backend: str
    mode: str  # HAProxy's: tcp or http


@dataclass
class MergedRule:
    """A rule, and the clusters that share its traffic."""

    rule: Rule
    parts: list[Part] = field(default_factory=list)


@dataclass
class Frontend:
    socket: Socket
    protocol: Protocol
    exclusive: bool = False  # belongs to one object
    targets: dict[str, MergedRule] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.protocol}:{self.socket[0]}:{self.socket[1]}"

    @property
    def sources(self) -> list[ClusterRoute]:
        return list(dict.fromkeys(part.source for target in self.targets.values() for part in target.parts))


@dataclass(frozen=True)
class Merged:
    frontends: list[Frontend]
    addresses: list[str]  # the first is the one that keepalived advertises
    warnings: list[str]


def merge(documents: Documents, held: Collection[str], memo: Memo) -> Merged:
    """Routes whose keys are in `held` are no longer published, so they lose to every route that is."""
    frontends: dict[Socket, Frontend] = {}
    holders: dict[str, tuple[Hashable, object]] = {}
    warnings = []

    def take(claims: list[Claim], source: ClusterRoute) -> bool:
        for resource, terms in claims:
            if resource in holders and holders[resource][0] != terms:
                warnings.append(f"{source} does not get {resource}: it is held by {holders[resource][1]}")
                return False
        for resource, terms in claims:
            holders.setdefault(resource, (terms, source))
        return True

    for config in documents.configs.values():
        socket = (config.address, config.http_port)
        frontends[socket] = Frontend(socket, "http")
        holders[f"port {socket_text(*socket)}"] = (("http", None), "the balancer's HTTP listener")

    for source in sorted(documents.sources, key=lambda s: (s.key in held, not s.config.weight, s.cluster, s.key)):
        for listener, needs, by_rule in memo.call(_claims, source):
            if not take(needs, source):
                continue
            socket = source.config.endpoint_of(listener)
            mode = "tcp" if listener.protocol == "tcp" else "http"
            exclusive = mode == "tcp" or listener.address is not None
            frontend = frontends.setdefault(socket, Frontend(socket, listener.protocol, exclusive))
            for rule, claims in zip(listener.rules, by_rule, strict=True):
                if take(claims, source):
                    target = frontend.targets.setdefault(claims[0].resource if mode == "http" else "", MergedRule(rule))
                    if all(part.source is not source for part in target.parts):
                        target.parts.append(Part(source, rule.backend, mode))
                        target.parts.sort(key=lambda part: part.source.cluster)

    fixed = [config.address for config in documents.configs.values()]
    others = sorted({address for address, _ in frontends} - set(fixed[:1]))
    return Merged([frontends[socket] for socket in sorted(frontends)], fixed[:1] + others, warnings)


def _claims(source: ClusterRoute) -> list[tuple[Listener, list[Claim], list[list[Claim]]]]:
    route, cluster, config = source.route, source.cluster, source.config
    return [
        (
            listener,
            listener_claims(route, listener, cluster, config),
            [rule_claims(route, listener, rule, cluster, config) for rule in listener.rules],
        )
        for listener in route.listeners
    ]
