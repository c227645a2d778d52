"""What an agent says of its servers at /health.json, how `routes` and `explain` ask it, and what follows from that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Literal
from urllib.parse import urlencode

import urllib3
from pydantic import TypeAdapter, ValidationError

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.backends import ClusterPart
from exporter.haproxy.lookup import ServedBackend, ServedRule
from exporter.haproxy.udp import server_weights
from exporter.model.claims import socket_text
from exporter.model.features import Redirect

HEALTH_PATH = "/health.json"
_DEFAULT_PORT = 9180
_TIMEOUT = urllib3.Timeout(connect=5, read=60)


@frozen
class LiveServer:
    name: str
    address: str  # with its port
    state: Literal["up", "down", "unknown"]
    failure: str | None  # why its last check failed, if it did


@frozen
class LiveBackend:
    key: str  # its name within the route
    name: str  # its name in HAProxy
    service: str
    weight: int  # 0 if it gets no traffic
    check: str
    servers: list[LiveServer]
    some_nodes_only: bool = False  # the Service's policy is Local, so the nodes without a pod fail their check
    closed: bool = False  # only blocked or redirected rules name it, so it needs no servers
    tls_unusable: bool = False  # its CA or client certificate is, so it answers its share with an error

    @property
    def up(self) -> int:
        return sum(server.state == "up" for server in self.servers)

    @property
    def summary(self) -> str:
        """Such as "0 of 6 servers pass GET /healthz: connection refused"."""
        if not self.servers:
            return "no servers"
        failures = Counter(server.failure for server in self.servers if server.state != "up" and server.failure)
        reasons = ", ".join(why if len(failures) == 1 else f"{why} ({count})" for why, count in failures.most_common(3))
        return f"{self.up} of {len(self.servers)} servers pass {self.check}{': ' if reasons else ''}{reasons}"


@frozen
class LiveRoute:
    """One object's route in one cluster."""

    object: str
    cluster: str
    key: str
    held: bool  # served although it is gone from Consul
    refused: str | None  # why the agent gives it no servers
    matches: list[str]  # its hosts and paths, and its ports
    backends: list[LiveBackend]
    drained: bool = False  # its cluster is, so it gets traffic only if no other can serve the route


@frozen
class LiveCertificate:
    """What a client gets when it asks for one TLS host."""

    host: str
    objects: list[str]
    certificate: str | None  # a Secret, or a file of the certificate folder
    expires: datetime | None
    problem: str | None

    @property
    def warning(self) -> str | None:
        return self.problem and f"TLS host {self.host} of {self.objects[0]} {self.problem}"


@frozen
class LiveSession:
    """The BGP session with one peer."""

    peer: str
    asn: int
    state: str  # BGP's own word, such as established or active, or else down
    error: str | None  # why it is not established, if that is known
    bfd: bool | None  # whether BFD is up. None without --bfd
    families: list[str]  # ipv4 and ipv6, as far as it carries them

    @property
    def is_up(self) -> bool:
        return self.state == "established"

    @property
    def summary(self) -> str:
        if not self.is_up:
            return f"not established: {self.error or 'waiting for the peer to answer'}"
        return {None: "established", True: "established, with BFD", False: "established, but BFD is not up"}[self.bfd]


@frozen
class LiveBgp:
    sessions: list[LiveSession]
    announced: list[str]  # the addresses that some established session carries


@frozen
class LiveHealth:
    balancer: str
    healthy: bool
    problem: str | None  # why it is not healthy, cannot read Consul, or cannot apply a change
    warnings: list[str]
    listeners: list[str]
    routes: list[LiveRoute]
    tls: list[LiveCertificate]
    bgp: LiveBgp | None = None


HEALTH_JSON = TypeAdapter(LiveHealth)


def fetch_health(agent: str, objects: Sequence[str] = ()) -> LiveHealth:
    """`agent` is a host, a host and port, or a URL. With `objects`, the answer covers only those."""
    try:
        url = urllib3.util.parse_url(agent if "://" in agent else f"http://{agent}")
        base = str(url if url.port or "://" in agent else url._replace(port=_DEFAULT_PORT)).rstrip("/")
        query = urlencode([("object", name) for name in objects])
        response = urllib3.request("GET", f"{base}{HEALTH_PATH}?{query}", timeout=_TIMEOUT, retries=False)
    except urllib3.exceptions.HTTPError as error:
        raise ExporterError(
            f"the agent at {agent} did not answer: {error.__cause__ or error}. Give the address of its --listen."
        ) from None
    try:
        return HEALTH_JSON.validate_json(response.data)
    except ValidationError:
        raise ExporterError(
            f"{agent} answered {HEALTH_PATH} with status {response.status} and no report of its health. "
            "Give the --listen address of an agent of this release, on one of its host's own addresses. "
            "Off loopback, the agent needs --public-status."
        ) from None


# Where a rule's traffic goes now, given an agent's checks. The status page, `routes` and `explain` all ask here.

_Shares = dict[ClusterPart, float]


class Traffic:
    """Without an agent's health, the shares stay those of healthy backends."""

    def __init__(self, health: LiveHealth | None) -> None:
        self._is_live = health is not None
        self._routes = {route.key: route for route in health.routes} if health else {}
        self._backends = {(key, live.name): live for key, route in self._routes.items() for live in route.backends}

    def route(self, backend: ServedBackend) -> LiveRoute | None:
        return self._routes.get(backend.source.key)

    def health(self, backend: ServedBackend) -> LiveBackend | None:
        if not (route := self.route(backend)):
            return None
        # An operator's templates can give a backend another name than the one that is worked out from Consul.
        alike = (live for live in route.backends if backend.source.route.backends.get(live.key) == backend.backend)
        return self._backends.get((route.key, backend.name)) or next(alike, None)

    def error(self, rule: ServedRule, backend: ServedBackend) -> str | None:
        """Why the balancer answers a backend's share with an error, however healthy its servers are."""
        for login in (login for login in rule.origin.logins if login.source is backend.source):
            if (health := self._backends.get((login.source.key, login.name))) and not health.up:
                return f"its login {health.service} fails: {health.summary}"
        return self._refusal(backend)

    def _refusal(self, backend: ServedBackend) -> str | None:
        if backend.backend.invalid:
            return "the backend is invalid"
        health = self.health(backend)
        return "the CA or the client certificate for its TLS cannot be used" if health and health.tls_unusable else None

    def now(self, rule: ServedRule) -> ServedRule:
        """The rule with its present shares. They add up to less than 1 if some traffic finds no healthy server."""
        if not self._is_live or rule.blocked or redirects(rule):
            return rule
        shares = self._nginx_shares(rule) if rule.protocol == "udp" else self._haproxy_shares(rule)
        backends = tuple(replace(backend, share=shares.get(backend.part, 0)) for backend in rule.backends)
        return replace(rule, backends=backends)

    def failing_share(self, rule: ServedRule) -> float:
        """For a rule from `now`: how much of its traffic reaches no server."""
        return round(1 - sum(backend.share for backend in rule.backends if not self.error(rule, backend)), 9)

    def _haproxy_shares(self, rule: ServedRule) -> _Shares:
        """As `choose_backend` in pieces.j2 does it: a dead backend's share goes to each cluster's first backend."""
        shares = {backend.part: backend.share for backend in rule.backends if self._keeps_its_share(backend)}
        if rule.origin.refuses_unserved_shares:
            return shares
        spare = sum(backend.share for backend in rule.backends if backend.part not in shares)
        reserves = {part: weight for part, weight in rule.origin.weights.items() if part in shares}
        for part, weight in reserves.items():
            shares[part] += spare * weight / sum(reserves.values())
        return shares

    def _keeps_its_share(self, backend: ServedBackend) -> bool:
        health = self.health(backend)
        return bool(self._refusal(backend) or (health.up if health else backend.servers))

    def _nginx_shares(self, rule: ServedRule) -> _Shares:
        down = {
            (backend.name, server.name)
            for backend in rule.backends
            if (health := self.health(backend))
            for server in health.servers
            if server.state == "down"
        }
        weights = server_weights(rule.origin, {backend.name: backend.servers for backend in rule.backends}, down)
        sums = {
            backend.part: sum(weights.get(socket_text(server.address, server.port), 0) for server in backend.servers)
            for backend in rule.backends
            if backend.share
        }
        return {part: weight / sum(sums.values()) for part, weight in sums.items() if weight}


def redirects(rule: ServedRule) -> bool:
    return bool(rule.redirect_port) or any(isinstance(given, Redirect) for given in rule.origin.rule.filters)


def percent(share: float) -> str:
    """Only no traffic is 0%, and only all of it is 100%."""
    share = round(share, 9)
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"
