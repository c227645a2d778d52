"""A balancer's routes once they are merged: frontends, their rules, and each rule's clusters.

Nothing here changes after it is made. What a change to the routes leaves alone stays the same object.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Any

from exporter.frozen import frozen
from exporter.haproxy.backends import ClusterPart, Proxies, limit_within_budget
from exporter.haproxy.memo import Memo, united
from exporter.haproxy.reader import ClusterRoute
from exporter.model.claims import socket_text
from exporter.model.features import Filter
from exporter.model.match import EVERYTHING, RuleKey
from exporter.model.route import Protocol, Rule, Steering

Socket = tuple[str, int]
_SLICES = 32


@frozen(eq=False)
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
    partial: bool = False  # as in a Rule
    any_case: bool = False  # as in a Rule
    from_http: bool = False  # served on HTTPS because another object brings TLS for its host
    needs_passthrough: bool = False  # it is blocked because a proxy has ended the TLS that its server must end
    guarded: bool = False  # its host's rules do not all admit the same clients
    # for a part whose rule has several backends: all of them, with their weights
    splits: Mapping[ClusterPart, Mapping[ClusterPart, int]] = field(default_factory=dict)
    mirrors: tuple[ClusterPart, ...] = ()
    steering: tuple[Steering, ...] = ()  # of its canaries
    standby: ClusterPart | None = None  # answers while no other part has a healthy server
    pages: tuple[ClusterPart, ...] = ()  # give error pages
    logins: tuple[ClusterPart, ...] = ()  # the Services that are asked about its requests
    rank: tuple[Any, ...] = ()  # on a Gateway, sorts the rules that are equally specific

    @property
    def helpers(self) -> tuple[ClusterPart, ...]:
        return (*self.pages, self.standby) if self.standby else self.pages

    @property
    def every_part(self) -> list[ClusterPart]:
        others = (other for part, split in self.splits.items() for other in split if other is not part)
        return [
            *self.parts,
            *others,
            *(canary for canary, _ in self.canaries.values()),
            *self.mirrors,
            *self.logins,
            *self.helpers,
        ]

    @property
    def refuses_unserved_shares(self) -> bool:
        """Gateway API gives no backend another's share. With several clusters, that is how they fail over."""
        if not self.splits or len(self.weights) > 1:
            return False
        (part,) = self.weights
        return part in self.splits and part.mode != "udp" and any(one.gateway for one in part.source.route.listeners)

    def _served_split(self, part: ClusterPart) -> dict[ClusterPart, int]:
        """An invalid backend always keeps its share, so that the mistake shows."""
        split = self.splits.get(part, {})
        if self.refuses_unserved_shares:
            return dict(split)
        return {other: weight for other, weight in split.items() if other.has_servers or other.wanted.invalid}

    def _can_serve(self, part: ClusterPart) -> bool:
        return part.has_servers or any(other.has_servers for other in self.splits.get(part, ()))

    @cached_property
    def weights(self) -> dict[ClusterPart, int]:
        """The clusters that get traffic. A drained one does only when no other has servers for the rule."""
        able = [part for part in self.parts if self._can_serve(part)] or self.parts[:1]
        chosen = [part for part in able if part.source.config.weight] or able
        return {part: part.source.config.weight or 1 for part in chosen}

    @cached_property
    def shares(self) -> dict[ClusterPart, int]:
        """How the traffic is divided while every backend is healthy. Only the proportions mean anything."""
        if self.standby and not any(map(self._can_serve, self.parts)):
            return {self.standby: 1}
        shares: dict[ClusterPart, int] = {}
        splits = {part: self._served_split(part) or {part: 1} for part in self.weights}
        whole = math.lcm(*(sum(split.values()) for split in splits.values()))
        for part, weight in self.weights.items():
            canary, percent = self.canaries.get(part, (part, 0))
            percent = percent if canary.has_servers else 0
            shares[canary] = weight * percent * whole
            unit = weight * (100 - percent) * whole // sum(splits[part].values())
            shares |= {backend: unit * units for backend, units in splits[part].items()}
        return {part: share for part, share in shares.items() if share}


@frozen(eq=False)
class Frontend:
    socket: Socket
    protocol: Protocol
    exclusive: bool = False  # belongs to one object
    targets: dict[RuleKey, MergedRule] = field(default_factory=dict)
    divided: tuple["Frontend", ...] = ()  # the same rules, divided by host
    fenced: frozenset[str] = frozenset()  # hosts without rules here, which the broader rules here must not get

    @property
    def slices(self) -> tuple["Frontend", ...]:
        """A change leaves most slices the same objects, so what is worked out for each slice is seldom redone."""
        return self.divided or (self,)

    @cached_property
    def name(self) -> str:
        return frontend_name(self.socket, self.protocol)

    @property
    def place(self) -> str:
        return f"{'UDP ' if self.protocol == 'udp' else ''}{socket_text(*self.socket)}"

    @property
    def sources(self) -> list[ClusterRoute]:
        return list(dict.fromkeys(part.source for key in self.keys for part in self.targets[key].parts))

    @property
    def keys(self) -> list[RuleKey]:
        return sorted(self.targets, key=lambda key: (key.host or "", key.path, key.match, str(key.when)))

    @cached_property
    def hosts(self) -> frozenset[str]:
        """Those whose requests never reach a wildcard's rules. An ACME solver alone does not make one."""
        return self.fenced.union(key.host for key in self.targets if key.host and key.takes_host)

    @cached_property
    def guarded_hosts(self) -> frozenset[str | None]:
        return frozenset(key.host for key, rule in self.targets.items() if rule.guarded)

    @cached_property
    def tls_hosts(self) -> dict[str, list[ClusterRoute]]:
        """The routes on each host whose TLS ends here. The first is its owner: the one with its shortest path."""
        if self.divided:
            return united(slice_.tls_hosts for slice_ in self.divided)
        by_host: dict[str, list[MergedRule]] = {}
        for key, rule in self.targets.items() if self.protocol == "https" else ():
            if key.host and key.match != "passthrough":
                by_host.setdefault(key.host, []).append(rule)
        for rules in by_host.values():
            if len(rules) > 1:
                rules.sort(key=lambda rule: (rule.from_http, len(rule.key.path), rule.key))
        return {
            host: list({part.source: 0 for rule in rules for part in rule.parts}) for host, rules in by_host.items()
        }

    @cached_property
    def passes_tls_through(self) -> bool:
        if self.divided:
            return any(slice_.passes_tls_through for slice_ in self.divided)
        return any(key.match == "passthrough" for key in self.targets)

    @cached_property
    def parts(self) -> frozenset[ClusterPart]:
        if self.divided:
            return frozenset[ClusterPart]().union(*(slice_.parts for slice_ in self.divided))
        parts = [part for rule in self.targets.values() for part in rule.parts]
        divided = (
            rule
            for rule in self.targets.values()
            if rule.canaries or rule.splits or rule.mirrors or rule.logins or rule.helpers
        )
        return frozenset(parts).union(*(rule.every_part for rule in divided))


def changed_slices(
    socket: Socket, protocol: Protocol, slices: dict[int, Frontend], changes: Mapping[RuleKey, MergedRule | None]
) -> dict[int, Frontend]:
    """All the rules of a host lie in one slice, and no slice is empty."""
    edited: dict[int, dict[RuleKey, MergedRule]] = {}
    for key, rule in changes.items():
        number = zlib.crc32((key.host or "").encode()) % _SLICES
        if number not in edited:
            edited[number] = dict(slices[number].targets) if number in slices else {}
        if rule:
            edited[number][key] = rule
        else:
            del edited[number][key]
    slices = slices | {number: Frontend(socket, protocol, targets=targets) for number, targets in edited.items()}
    return {number: slice_ for number, slice_ in slices.items() if slice_.targets}


def frontend_name(socket: Socket, protocol: Protocol) -> str:
    return f"{protocol}:{socket[0]}:{socket[1]}"


@frozen
class Merged:
    frontends: list[Frontend]
    addresses: list[str]  # the first is the one that keepalived advertises
    warnings: list[str]
    backends: dict[str, tuple[ClusterPart, ...]] = field(default_factory=dict)  # the parts of each, by its name
    node_limit: int | None = None  # the most nodes for one backend, in the clusters that set no `maxBackends`
    proxies: Proxies = field(default_factory=Proxies)
    # By a frontend's name, the rules that apply there when a trusted proxy names the other scheme.
    other_scheme: dict[str, Frontend] = field(default_factory=dict)
    headers: tuple[Filter, ...] = ()  # the changes to every request and answer
    hsts: str | None = None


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


_NO_RULES = Frontend(("", 0), "https")


class SecureView(Frontend):
    """An HTTP frontend's rules for the requests that reached a trusted proxy over HTTPS."""

    @cached_property
    def name(self) -> str:
        return f"proxied-https:{self.socket[0]}:{self.socket[1]}"


def secure_view(
    plain: Frontend, secure: Frontend | None, slices: Iterable[tuple[Frontend | None, Frontend | None]], memo: Memo
) -> SecureView:
    """`slices` pairs those of the two frontends that hold the same hosts."""
    view = SecureView(plain.socket, plain.protocol)
    divided = tuple(memo.call(_secure_slice, view.socket, *pair) for pair in slices)
    fenced = plain.fenced | (secure or _NO_RULES).fenced
    targets = united(slice_.targets for slice_ in divided)
    return replace(view, exclusive=plain.exclusive, targets=targets, divided=divided, fenced=fenced)


def _secure_slice(socket: Socket, plain: Frontend | None, secure: Frontend | None) -> SecureView:
    """The rules of HTTPS, and else those of HTTP without their redirects: the proxy may have the only certificate."""
    view, over_tls = SecureView(socket, "http"), (secure or _NO_RULES).targets
    rules = dict((plain or _NO_RULES).targets)
    for key, rule in rules.items():
        # Such a host's server ends TLS itself, perhaps to check the client's certificate.
        if rule.redirect_port and RuleKey(key.host, "passthrough") in over_tls:
            rules[key] = replace(rule, blocked=True, needs_passthrough=True)
    rules |= {key: rule for key, rule in over_tls.items() if key.match != "passthrough"}
    return replace(view, targets={key: replace(rules[key], frontend=view.name, redirect_port=None) for key in rules})
