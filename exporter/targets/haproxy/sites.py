"""Merges the rules that the routes have won on one site: a host with all its ports, or else one listener."""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from exporter.model.routes import Listener, Protocol, Rule
from exporter.targets.haproxy.cluster_parts import ClusterPart, Handling
from exporter.targets.haproxy.merged import MergedRule, RuleKey, Socket, frontend_name, key_of, wildcard_of
from exporter.targets.haproxy.ranges import ranges_of
from exporter.targets.haproxy.reader import ClusterRoute


class Door(NamedTuple):
    """What tells one frontend from another."""

    socket: Socket
    protocol: Protocol


SiteKey = str | Door


class Entrant:
    """A route as it enters the merge."""

    def __init__(self, source: ClusterRoute, held: bool, refused: bool, may_share: bool) -> None:
        route = source.route
        self.source, self.held, self.refused = source, held, refused
        self.rank = (held, not source.config.weight, source.cluster, source.key)
        self.usual = Handling(ranges_of(route))
        self.attributes = json.dumps(route.attributes, sort_keys=True)
        self._may_share = may_share and route.kind == "Ingress" and not route.attributes and not refused
        self._parts: dict[tuple[str, str, Handling], ClusterPart] = {}
        self._canary = any(rule.canary is not None for listener in route.listeners for rule in listener.rules)

    def part(self, backend: str, mode: str, handling: Handling) -> ClusterPart:
        if (backend, mode, handling) not in self._parts:
            # A canary's requests are counted by its backend, since their rule names another object.
            shareable = self._may_share and mode == "http" and not self._canary
            self._parts[backend, mode, handling] = ClusterPart(
                self.source, backend, mode, handling, handling != self.usual, shareable, self.held, self.refused
            )
        return self._parts[backend, mode, handling]


class Win(NamedTuple):
    """A rule that its route may serve."""

    entrant: Entrant
    door: Door
    key: RuleKey
    rule: Rule
    exclusive: bool
    redirect_port: int | None
    secure_door: Door | None  # for a rule on the standard HTTP port, the standard HTTPS port

    @property
    def site(self) -> SiteKey:
        return self.key.host or self.door

    def handling(self) -> Handling:
        stripped = self.key.path.rstrip("/").count("/") if self.rule.strip_prefix else 0
        return Handling(() if self.key.is_challenge else self.entrant.usual.ranges, stripped)

    def part(self, handling: Handling) -> ClusterPart:
        mode = "tcp" if self.rule.passthrough else self.door.protocol.removesuffix("s")
        return self.entrant.part(self.rule.backend, mode, handling)


def wins_on(entrant: Entrant, listener: Listener, rules: Iterable[Rule]) -> list[Win]:
    route, config = entrant.source.route, entrant.source.config
    door = Door(config.endpoint_of(listener), listener.protocol)
    exclusive = listener.protocol in ("tcp", "udp") or listener.address is not None
    standard = door == Door((config.address, config.http_port), "http")
    secure_door = Door((config.address, config.https_port), "https") if standard else None
    redirected = set(listener.redirect_hosts) if listener.protocol == "http" else set()
    ports = (each.port for each in route.listeners if each.protocol == "https")
    https_port = (next(ports, None) or config.https_port) if redirected else None
    wins = []
    for rule in rules:
        key = key_of(rule, listener.protocol)
        redirects = key.host and not redirected.isdisjoint((key.host, wildcard_of(key.host))) and not key.is_challenge
        wins.append(Win(entrant, door, key, rule, exclusive, https_port if redirects else None, secure_door))
    return wins


class Site(NamedTuple):
    rules: dict[tuple[Door, RuleKey], MergedRule]
    secure_doors: frozenset[Door]  # where a route has asked the balancer to end TLS
    warnings: list[str]


def merge_site(wins: Iterable[Win], wildcard_doors: Collection[Door]) -> Site:
    """`wildcard_doors` are the secure doors of the wildcard that covers this host."""
    mains: dict[tuple[Door, RuleKey], list[Win]] = {}
    canaries: dict[tuple[Door, RuleKey], list[Win]] = {}
    for win in sorted(wins, key=lambda win: win.entrant.rank):
        (mains if win.rule.canary is None else canaries).setdefault((win.door, win.key), []).append(win)
    secure = frozenset(door for door, key in mains if door.protocol == "https" and key.match != "passthrough")
    with_tls = secure.union(wildcard_doors) - {door for door, key in mains if key.match == "passthrough"}
    # Or else HTTPS would take such a path to a sibling's backend, past the path's own restrictions.
    for found in (mains, canaries):
        for (_, key), group in list(found.items()):
            door = group[0].secure_door
            if door and door in with_tls and key.host and not key.is_challenge:
                found.setdefault((door, key), group)

    warnings: list[str] = []
    rules = {place: _merge_rule(*place, group, canaries.get(place, []), warnings) for place, group in mains.items()}
    guards = {
        (rules[place].blocked, win.handling().ranges, win.entrant.attributes)
        for place, group in mains.items()
        for win in group[:1]
    }
    if len(guards) > 1 or any(key.is_challenge for _, key in mains):
        rules = {place: replace(rule, guarded=True) for place, rule in rules.items()}
    return Site(rules, secure, warnings)


def _merge_rule(door: Door, key: RuleKey, wins: list[Win], canaries: list[Win], warnings: list[str]) -> MergedRule:
    by_cluster = {win.entrant.source.cluster: win for win in reversed(wins)}
    mains = {win.part(win.handling()): win for _, win in sorted(by_cluster.items())}
    first, *others = mains.values()
    warnings += [
        f"{other.entrant.source} has other attributes than in cluster {first.entrant.source.cluster}; make them equal"
        for other in others
        if other.entrant.attributes != first.entrant.attributes
    ]
    found = {part: _canary_of(main, canaries, warnings) for part, main in mains.items()} if canaries else {}
    return MergedRule(
        first.rule,
        list(mains),
        {part: canary for part, canary in found.items() if canary},
        key,
        frontend_name(*door),
        first.exclusive,
        blocked=any(win.rule.blocked for win in mains.values()),
        redirect_port=wins[0].redirect_port if wins[0].door == door else None,
        from_http=first.door != door,
    )


def _canary_of(main: Win, canaries: list[Win], warnings: list[str]) -> tuple[ClusterPart, int] | None:
    """A canary takes a share of its own cluster's traffic, behind the main rule's restrictions and its own."""
    source = main.entrant.source
    for win in canaries:
        its = win.entrant.source
        if (its.cluster, its.route.namespace) != (source.cluster, source.route.namespace) or win.rule.blocked:
            continue
        if main.entrant.refused or win.entrant.attributes != main.entrant.attributes:
            warnings.append(f"{its} gets no traffic: a canary needs the same attributes as {source.route.object}")
            continue
        inherited = main.handling()
        ranges = tuple(dict.fromkeys([*inherited.ranges, *win.handling().ranges]))
        return win.part(replace(inherited, ranges=ranges)), win.rule.canary or 0
    return None
