"""Merges the ports of Gateways: the listeners that are open on each, and the rules that are attached to those.

These rules are never contested. Of two with the same key the senior route's is served, from every cluster that has it.
"""

import ssl
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from exporter.frozen import frozen
from exporter.haproxy.memo import united
from exporter.haproxy.reader import ClusterRoute
from exporter.haproxy.sites import Door, Entrant, Win, merge_rule, wins_on
from exporter.haproxy.table import Frontend, MergedRule, changed_slices
from exporter.model.claims import identity
from exporter.model.match import EVERYTHING, RuleKey, gateway_key_of, gateway_sites_for, seniority
from exporter.model.route import Certificate, ClientCheck, GatewayListener, Listener, Rule


class OpenListener(NamedTuple):
    mode: str  # http, passthrough, terminate or closed
    source: ClusterRoute  # the route that opens it
    certificates: tuple[Certificate, ...] = ()


@frozen(eq=False)
class GatewayFrontend(Frontend):
    """A Gateway's port for HTTP, or for HTTPS and TLS. Its TCP and UDP ports are frontends like any other."""

    listeners: Mapping[str | None, OpenListener] = field(default_factory=dict)  # by hostname
    client_check: ClientCheck | None = None

    @cached_property
    def tls_hosts(self) -> dict[str, list[ClusterRoute]]:
        """None, since its certificates are its listeners', and no other port may serve them."""
        return {}

    @cached_property
    def keys_by_host(self) -> dict[str | None, list[RuleKey]]:
        by_host: dict[str | None, list[RuleKey]] = {}
        for key in self.targets:
            by_host.setdefault(key.host, []).append(key)
        return by_host

    @cached_property
    def passes_tls_through(self) -> bool:
        return any(listener.mode == "passthrough" for listener in self.listeners.values())


@lru_cache(maxsize=4096)
def is_loadable(ca: str) -> bool:
    """HAProxy would refuse its whole configuration for one bad bundle."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ca)
    except ssl.SSLError:
        return False
    return True


def _mode_of(gateway: GatewayListener) -> str:
    return gateway.stream or "http"


class _Opener(NamedTuple):
    entrant: Entrant
    listener: Listener
    gateway: GatewayListener


class _Attached(NamedTuple):
    win: Win
    gateway: GatewayListener
    rank: tuple[Any, ...]


class _Port:
    def __init__(self, door: Door) -> None:
        self.door = door
        self.openers: dict[Entrant, list[_Opener]] = {}
        self.attached: dict[RuleKey, dict[Entrant, list[_Attached]]] = {}
        self.changed: set[RuleKey] = set()
        self.warnings: dict[RuleKey | None, list[str]] = {}
        self.frontend: Frontend | None = None
        self._listeners: dict[str | None, OpenListener] = {}
        self._slices: dict[int, Frontend] = {}

    def merge(self) -> None:
        """Merges again the rules that have changed, or all of them if the listeners' hostnames or modes have."""
        old = self._listeners
        self._listeners, check = self._open()
        if _modes(old) != _modes(self._listeners):
            self.changed.update(self.attached)
        served = self.frontend.targets if self.frontend else {}
        changes = {key: rule for key in self.changed if (rule := self._merge_rule(key)) or key in served}
        self.changed = set()
        self._slices = changed_slices(*self.door, self._slices, changes)
        targets = united(slice_.targets for slice_ in self._slices.values())
        if self.door.protocol in ("tcp", "udp"):
            self.frontend = Frontend(*self.door, True, targets) if targets else None
        elif self._listeners:
            divided = tuple(self._slices.values())
            self.frontend = GatewayFrontend(
                *self.door, False, targets, divided, listeners=self._listeners, client_check=check
            )
        else:
            self.frontend = None

    def _open(self) -> tuple[dict[str | None, OpenListener], ClientCheck | None]:
        """HAProxy checks clients for a whole port. A listener that needs another check than the port's is closed."""
        by_rank = sorted(self.openers, key=lambda entrant: (entrant.source.route.kind != "Gateway", entrant.rank))
        openers = [opener for entrant in by_rank for opener in self.openers[entrant]]
        checks = [check for opener in openers if (check := opener.listener.client_check) and is_loadable(check.ca)]
        port_check = min(checks, key=lambda check: check.optional, default=None)
        listeners: dict[str | None, OpenListener] = {}
        self.warnings[None] = []
        for entrant, listener, gateway in openers:
            if gateway.hostname in listeners:
                continue
            source, check = entrant.source, listener.client_check
            unchecked = check and not check.optional and check != port_check
            if unchecked:
                self.warnings[None].append(
                    f"{source} has a closed listener on port {listener.port}: its CAs for clients cannot be loaded, "
                    "or differ from those of the port's other listeners"
                )
            is_closed = listener.closed or unchecked or entrant.refused
            certificates = tuple(own for own in source.route.certificates if own.fingerprint in listener.certificates)
            listeners[gateway.hostname] = OpenListener(
                "closed" if is_closed else _mode_of(gateway), source, certificates
            )
        return listeners, port_check

    def _merge_rule(self, key: RuleKey) -> MergedRule | None:
        self.warnings.pop(key, None)
        candidates = [
            rule for rules in self.attached[key].values() for rule in rules if self._serves(key, rule.gateway)
        ]
        if not self.attached[key]:
            del self.attached[key]
        if not candidates:
            return None
        candidates.sort(key=lambda candidate: (candidate.rank, candidate.win.entrant.rank))
        wins = [candidate.win for candidate in candidates]
        warnings: list[str] = []
        rule = merge_rule(self.door, key, [win for win in wins if _same_route(win, wins[0])], [], warnings)
        if warnings:
            self.warnings[key] = warnings
        is_guarded = rule.blocked or any(part.handling.restrictions for part in rule.parts)
        return replace(rule, rank=candidates[0].rank, guarded=is_guarded)

    def _serves(self, key: RuleKey, gateway: GatewayListener) -> bool:
        """Whether the listener is open, and no more specific one takes the rule's host."""
        listener = self._listeners.get(gateway.hostname)
        if not listener or listener.mode != _mode_of(gateway):
            return False
        return key == EVERYTHING or gateway_sites_for(self._listeners, key.host)[-1:] == [gateway.hostname]


def _modes(listeners: Mapping[str | None, OpenListener]) -> dict[str | None, str]:
    return {hostname: listener.mode for hostname, listener in listeners.items()}


def _same_route(one: Win, other: Win) -> bool:
    ours, theirs = one.entrant.source, other.entrant.source
    return identity(ours.route, ours.cluster) == identity(theirs.route, theirs.cluster)


def _key_of(rule: Rule, listener: Listener, gateway: GatewayListener) -> RuleKey:
    if listener.protocol in ("tcp", "udp"):
        return EVERYTHING
    key = gateway_key_of(rule, gateway.hostname)
    return RuleKey(key.host, "passthrough") if gateway.stream else key


class Gateways:
    """Keeps its work between calls."""

    def __init__(self) -> None:
        self._ports: dict[Door, _Port] = {}
        self._places: dict[Entrant, set[tuple[Door, RuleKey | None]]] = {}
        self._touched: set[Door] = set()

    def withdraw(self, entrant: Entrant) -> None:
        for door, key in self._places.pop(entrant, ()):
            port = self._ports[door]
            self._touched.add(door)
            if key is None:
                del port.openers[entrant]
            else:
                del port.attached[key][entrant]
                port.changed.add(key)

    def enter(self, entrant: Entrant, listener: Listener, gateway: GatewayListener) -> None:
        source = entrant.source
        door = Door(source.config.endpoint_of(listener), listener.protocol)
        port = self._ports.get(door) or self._ports.setdefault(door, _Port(door))
        places = self._places.setdefault(entrant, set())
        self._touched.add(door)
        if not listener.rules:
            port.openers.setdefault(entrant, []).append(_Opener(entrant, listener, gateway))
            places.add((door, None))
        for number, win in enumerate(wins_on(entrant, listener, listener.rules)):
            key = _key_of(win.rule, listener, gateway)
            rank = (entrant.held, *seniority(source.route), number)
            attached = _Attached(win._replace(key=key, exclusive=key == EVERYTHING), gateway, rank)
            port.attached.setdefault(key, {}).setdefault(entrant, []).append(attached)
            port.changed.add(key)
            places.add((door, key))

    def frontends(self) -> dict[Door, Frontend]:
        for door in self._touched:
            port = self._ports[door]
            port.merge()
            if not (port.openers or port.attached):
                del self._ports[door]
        self._touched = set()
        return {door: port.frontend for door, port in self._ports.items() if port.frontend}

    @property
    def addresses(self) -> set[str]:
        """A Gateway holds its address before any route is attached."""
        return {door.socket[0] for door, port in self._ports.items() if port.openers}

    @property
    def warnings(self) -> list[str]:
        return sorted({line for port in self._ports.values() for lines in port.warnings.values() for line in lines})


def gateways_among(frontends: Iterable[Frontend]) -> Sequence[GatewayFrontend]:
    return [frontend for frontend in frontends if isinstance(frontend, GatewayFrontend)]
