"""The rules that a balancer serves, and which one a request meets. A test holds this and http.cfg.j2 together."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Literal

from exporter.frozen import frozen
from exporter.haproxy.backends import ClusterPart, Server, servers_for
from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.maps import answer_of, ordered_rule, rule_value
from exporter.haproxy.merge import Merger
from exporter.haproxy.reader import ClusterRoute, Reader
from exporter.haproxy.table import Frontend, Merged, MergedRule, Socket
from exporter.model.claims import socket_text
from exporter.model.match import (
    EVERYTHING,
    Request,
    RuleKey,
    gateway_key_for,
    gateway_precedence,
    gateway_sites_for,
    meets,
    normal_path,
    passed_through,
    picked_host,
    rule_for,
    rule_on,
)
from exporter.model.route import Backend, Certificate, Conditions, Protocol


@frozen
class ServedBackend:
    """One cluster's backend for a rule, or its canary."""

    name: str  # HAProxy's. An agent whose templates tell Ingresses apart uses another for a `shared:` backend.
    source: ClusterRoute
    backend: Backend
    share: float  # from 0 to 1, while every backend is healthy. `Traffic.now` applies the checks.
    canary: bool
    held: bool
    part: ClusterPart = field(repr=False)
    merged: Merged = field(repr=False, compare=False)

    @property
    def cluster(self) -> str:
        return self.source.cluster

    @property
    def drained(self) -> bool:
        return not self.source.config.weight

    @cached_property
    def servers(self) -> list[Server]:
        return servers_for(self.merged.backends[self.name], self.merged.node_limit)

    def admits(self, client: str) -> bool:
        return all(ranges.admits(client) for ranges in self.part.handling.ranges)


@frozen
class ServedRule:
    protocol: Protocol
    socket: Socket
    host: str | None  # None: any
    match: str  # exact, prefix, default, fallback or passthrough. A TCP or UDP port's one rule is a fallback.
    path: str  # of an exact or prefix rule, else empty
    object: str
    backends: tuple[ServedBackend, ...]
    blocked: bool
    redirect_port: int | None  # it redirects to HTTPS there
    certificate: Certificate | None  # from a Secret. Without one, a TLS host depends on the certificate folder.
    origin: MergedRule = field(repr=False, compare=False)
    partial: bool = False  # as in a Rule
    when: Conditions | None = None

    @property
    def demands(self) -> list[str]:
        """Its logins and limits, in words."""
        filters = (given for backend in self.backends for given in backend.part.handling.filters)
        return list(dict.fromkeys(given.demand for given in filters if given.demand))

    def __str__(self) -> str:
        if self.protocol in ("tcp", "udp"):
            return f"{self.protocol}://{socket_text(*self.socket)}"
        host = self.host or "any host"
        return {
            "exact": f"the exact path {self.path} of {host}",
            "prefix": f"the prefix {self.path}{'*' if self.partial else ''} of {host}",
            "default": f"the default backend of {host}",
            "fallback": "the balancer's default backend",
            "passthrough": f"TLS passthrough for {host}",
        }[self.match] + _in_words(self.when)


def _in_words(when: Conditions | None) -> str:
    if not when:
        return ""
    words = [f"a path that matches {when.path_regex!r}"] if when.path_regex else []
    words += [f"the method {when.method}"] if when.method else []
    for kind, matches in (("header", when.headers), ("query parameter", when.query)):
        words += [f"the {kind} {m.name} {'matching' if m.regex else 'equal to'} {m.value!r}" for m in matches]
    return f" with {' and '.join(words)}"


def merged_routes(
    kv_prefix: str,
    name: str,
    values: Mapping[str, str],
    held: Collection[str] = (),
    default_hosts: Collection[str] = (),
) -> Merged:
    """`values` maps Consul keys to values, for every cluster. A running agent has the result in `Rendered.merged`."""
    documents = Reader(kv_prefix, name).read(values)
    merged = Merger().merge(documents, held, default_hosts=default_hosts)
    return replace(merged, warnings=[*documents.warnings, *merged.warnings])


def served_rules(merged: Merged) -> list[ServedRule]:
    """Sorted by address, port, host and path."""
    return [
        served_rule(merged, frontend, frontend.targets[key]) for frontend in merged.frontends for key in frontend.keys
    ]


def served_rule(merged: Merged, frontend: Frontend, rule: MergedRule) -> ServedRule:
    total = sum(rule.shares.values())
    backends = tuple(
        ServedBackend(
            name=part.name,
            source=part.source,
            backend=part.wanted,
            share=rule.shares.get(part, 0) / total,
            canary=any(part is canary for canary, _ in rule.canaries.values()),
            held=part.held,
            part=part,
            merged=merged,
        )
        for part in rule.every_part
        if part in rule.shares or part not in (*rule.mirrors, *rule.logins, *rule.helpers)
    )
    host, match, path, when = rule.key
    owners = frontend.tls_hosts.get(host or "", []) if match != "passthrough" else []
    certificates: Iterator[Certificate | None] = (
        source.certificates.get(host or "") for source in owners if source.route.namespace == owners[0].route.namespace
    )
    if isinstance(frontend, GatewayFrontend):
        certificates = iter(frontend.listeners[gateway_sites_for(frontend.listeners, host)[-1]].certificates)
    return ServedRule(
        protocol=frontend.protocol,
        socket=frontend.socket,
        host=host,
        match=match,
        path=path or ("/" if match == "prefix" else ""),
        object=rule.parts[0].source.route.object,
        backends=backends,
        blocked=rule.blocked,
        redirect_port=rule.redirect_port,
        certificate=next(filter(None, certificates), None),
        origin=rule,
        partial=rule.partial,
        when=when,
    )


Outcome = Literal[
    "forwarded",
    "no-listener",
    "no-rule",
    "ambiguous-path",
    "blocked",
    "redirected",
    "answered",
    "source-range",
    "no-servers",
    "tls-ended",
    "invalid-backend",
]
_STATUS: dict[Outcome, int] = {
    "no-rule": 404,
    "ambiguous-path": 403,
    "blocked": 403,
    "tls-ended": 403,
    "redirected": 308,
    "source-range": 403,
    "no-servers": 503,
    "invalid-backend": 500,
}
_AMBIGUOUS = "A server could read the path as one with other restrictions, so the request is refused."
_BY_DEFAULT_CERTIFICATE = "An agent whose default certificate covers the host serves its rules over HTTPS too."
_ODD_PATH = re.compile(r"[%;\\]|/[./]")


@frozen
class ClientRequest:
    address: str
    port: int
    scheme: Protocol = "http"
    host: str = ""  # the Host header, which over HTTPS is also the SNI
    path: str = "/"
    client: str | None = None  # None: allow and deny lists are not applied
    proxied: bool = False  # a trusted proxy sends it, and names its scheme and client
    method: str = "GET"
    headers: tuple[tuple[str, str], ...] = ()


@frozen
class Ruling:
    """What the routes say. Health, and whether the certificate folder has a host's certificate, only an agent knows."""

    outcome: Outcome
    reasons: tuple[str, ...]  # whole sentences, in the order of the balancer's steps
    rule: ServedRule | None = None
    status: int | None = None  # of an HTTP answer that the balancer gives itself


def find_rule(merged: Merged, request: ClientRequest) -> Ruling:
    ruling = _find_rule(merged, request)
    if request.scheme != "https" or ruling.outcome not in ("no-listener", "no-rule"):
        return ruling
    host, path = _host_of(request), normal_path(request.path.partition("?")[0])
    plain = (door for door in merged.frontends if (door.protocol, door.socket[0]) == ("http", request.address))
    rules = (rule_for(frontend.targets, frontend.hosts, host, path) for frontend in plain)
    if any(rule and rule.key.host for rule in rules):
        return replace(ruling, reasons=(*ruling.reasons, _BY_DEFAULT_CERTIFICATE))
    return ruling


def _find_rule(merged: Merged, request: ClientRequest) -> Ruling:
    socket = (request.address, request.port)
    there = [candidate for candidate in merged.frontends if candidate.socket == socket]
    # A TCP port carries any protocol, and a TCP connection can be made to any frontend.
    frontend = next(
        (candidate for candidate in there if (candidate.protocol == "udp") == (request.scheme == "udp")), None
    )
    if frontend is None:
        return Ruling("no-listener", (f"No route listens on port {request.port} of that address.",))
    if frontend.protocol in ("tcp", "udp"):
        reason = f"The port belongs to one {frontend.protocol.upper()} route."
        return _ruling(merged, frontend, frontend.targets[EVERYTHING], request, [reason])
    proxied = request.proxied and bool(merged.proxies)
    if request.scheme not in ("tcp", frontend.protocol) and not proxied:
        reason = f"Port {request.port} speaks {frontend.protocol.upper()}, not {request.scheme.upper()}."
        return Ruling("no-listener", (reason,))

    host = _host_of(request)
    if isinstance(frontend, GatewayFrontend):
        return _gateway_ruling(merged, frontend, host, request)
    if passed := passed_through(frontend.targets, frontend.hosts, host):
        reason = f"TLS for {passed.key.host} is passed through by its SNI, so the path plays no part."
        return _ruling(merged, frontend, passed, request, [reason])
    if proxied and request.scheme != frontend.protocol:
        frontend = merged.other_scheme.get(frontend.name, frontend)
    path = normal_path(request.path.partition("?")[0])
    site = picked_host(frontend.hosts, host)
    asked = Request(path, request.method, request.headers)
    rule = rule_for(frontend.targets, frontend.hosts, host, path)
    rule = rule if rule and rule.key.is_challenge else ordered_rule(frontend, site, asked, rule)
    reasons = [_why_host(host, rule.key.host if rule and rule.key.host else site), _why_path(rule, path)]
    if site in frontend.fenced:
        reasons[0] = f"The rules of {site} are on another port, and another namespace's rules do not answer for it."
    if _is_ambiguous(frontend, host, site, request.path.partition("?")[0], asked, rule):
        reasons.append(_AMBIGUOUS)
        return Ruling("ambiguous-path", tuple(reasons), served_rule(merged, frontend, rule) if rule else None, 403)
    if rule is None:
        return Ruling("no-rule", tuple(reasons), None, 404)
    return _ruling(merged, frontend, rule, request, reasons)


def rules_within_reach(merged: Merged, request: ClientRequest) -> list[ServedRule]:
    """The rules that could forward a request of which only the host and the path are known."""
    gateways = (frontend for frontend in merged.frontends if isinstance(frontend, GatewayFrontend))
    frontend = next((gateway for gateway in gateways if gateway.socket == (request.address, request.port)), None)
    sites = gateway_sites_for(frontend.listeners, _host_of(request)) if frontend else []
    if not (frontend and sites and frontend.listeners[sites[-1]].mode == "http"):
        ruling = find_rule(merged, request)
        return [ruling.rule] if ruling.rule and ruling.outcome in ("forwarded", "no-servers") else []
    asked, reached = Request(normal_path(request.path)), []
    keys = (key for site in sites for key in frontend.keys_by_host.get(site, ()))
    fitting = (key for key in keys if meets(asked, key._replace(when=None)))
    for key in sorted(fitting, key=lambda key: (sites.index(key.host), gateway_precedence(key))):
        if not answer_of(rule := frontend.targets[key]):
            reached.append(served_rule(merged, frontend, rule))
        if not key.when:
            break
    return reached


def _host_of(request: ClientRequest) -> str:
    return request.host.lstrip(":").partition(":")[0].lower().rstrip(".")


def _gateway_ruling(merged: Merged, frontend: GatewayFrontend, host: str, request: ClientRequest) -> Ruling:
    sites = gateway_sites_for(frontend.listeners, host)
    if not sites:
        return Ruling("no-rule", (f"No listener of the Gateway takes the host {host!r}.",), None, 404)
    reasons = [f"The Gateway's listener for {sites[-1] or 'any host'} is the most specific for {host!r}."]
    if frontend.listeners[sites[-1]].mode in ("passthrough", "terminate"):
        for site in sites:
            if rule := frontend.targets.get(RuleKey(site, "passthrough")):
                return _ruling(merged, frontend, rule, request, [*reasons, "It takes connections by their SNI."])
        return Ruling("no-rule", (*reasons, "No route takes that SNI, so the connection is closed."))

    rules = {key: frontend.targets[key] for site in sites for key in frontend.keys_by_host.get(site, ())}
    keys = sorted(rules, key=lambda key: rules[key].rank)
    sent, _, query = request.path.partition("?")
    asked = Request(normal_path(sent), request.method, request.headers, query)
    key = gateway_key_for(keys, frontend.listeners, host, asked)
    if _ODD_PATH.search(sent) and any(rule.guarded for rule in rules.values()):
        loose = _loosened(asked.path)
        other = gateway_key_for(keys, frontend.listeners, host, asked._replace(path=loose)) if loose else None
        if not loose or (key and other and rule_value(rules[other]) != rule_value(rules[key])):
            return Ruling("ambiguous-path", (*reasons, _AMBIGUOUS), None, 403)
    if key is None:
        return Ruling("no-rule", (*reasons, "None of its rules matches the request."), None, 404)
    reasons.append(f"Of its rules that match, {served_rule(merged, frontend, rules[key])} comes first.")
    return _ruling(merged, frontend, rules[key], request, reasons)


def _loosened(path: str) -> str | None:
    """How a lax server may read the path. None if it could read it as anything."""
    loose = re.sub(r"/(\.?(/|$))+", "/", re.sub(";[^/]*", "", re.sub(r"%2F|%5C|\\", "/", path)))
    return None if ".." in loose.split("/") or "%00" in loose else loose


def _is_ambiguous(
    frontend: Frontend, host: str, site: str | None, sent: str, asked: Request, rule: MergedRule | None
) -> bool:
    if not _ODD_PATH.search(sent) or frontend.guarded_hosts.isdisjoint((host, site)):
        return False
    path = normal_path(sent)
    if (loose := _loosened(path)) is None:
        return True
    if loose == path:
        return False
    other = ordered_rule(frontend, site, asked._replace(path=loose), rule_on(frontend.targets, site, loose))
    return other is not None and rule is not None and rule_value(other) != rule_value(rule)


def _why_host(host: str, site: str | None) -> str:
    if site is None:
        return f"No rule names the host {host!r} or a wildcard for it, so the rules without a host apply."
    if site == host:
        return f"The host {host} has rules of its own."
    return f"The host {host} has no rules of its own, so those of {site} apply."


def _why_path(rule: MergedRule | None, path: str) -> str:
    if rule is None:
        return f"None of them matches the path {path!r}, and there is no default backend."
    if rule.key.when:
        return f"The regular expression {rule.rule.path_regex!r} is the first to match."
    return {
        "exact": f"The path {rule.key.path} matches exactly.",
        "prefix": f"The longest prefix that matches is {rule.key.path or '/'}.",
        "default": "No path matches, so the request goes to their default backend.",
        "fallback": "No path matches, so the request goes to the balancer's default backend.",
    }[rule.key.match]


def _own_status(rule: MergedRule) -> int | None:
    filters = (*rule.parts[0].source.route.filters, *rule.rule.filters)
    return next((given.own_status for given in filters if given.own_status), None)


def _ruling(merged: Merged, frontend: Frontend, rule: MergedRule, request: ClientRequest, reasons: list[str]) -> Ruling:
    served = served_rule(merged, frontend, rule)
    chosen = [backend for backend in served.backends if backend.share]
    if rule.from_http:
        reasons.append(f"{served.object} lists no TLS for the host, but another object does, so HTTPS serves it too.")
    outcome: Outcome = "forwarded"
    if rule.needs_passthrough:
        outcome = "tls-ended"
        reasons.append(
            "TLS for the host is passed through, so its server takes no request whose TLS a proxy has ended."
        )
    elif rule.blocked:
        outcome = "blocked"
        reasons.append(f"{served.object} asks for a restriction that the balancer cannot enforce, so it is closed.")
    elif rule.redirect_port:
        outcome = "redirected"
        reasons.append(f"The host has TLS, so the rule of {served.object} redirects to HTTPS.")
    elif request.client and not any(backend.admits(request.client) for backend in chosen):
        outcome = "source-range"
        reasons.append(f"The source ranges of {served.object} do not admit the client {request.client}.")
    elif status := _own_status(rule):
        if status // 100 == 3:
            return Ruling("redirected", (*reasons, f"The rule of {served.object} redirects."), served, status)
        return Ruling("answered", (*reasons, f"The rule of {served.object} answers {status}."), served, status)
    elif all(backend.backend.invalid for backend in chosen):
        outcome = "invalid-backend"
        reasons.append(f"{served.object} has no valid backend for this rule.")
    elif not any(backend.servers or backend.backend.external for backend in chosen):
        outcome = "no-servers"
        reasons.append(f"{served.object} has no server for this rule in any cluster.")
    if outcome == "forwarded":
        reasons += [f"{served.object} needs {demand}." for demand in served.demands]
    # A port that belongs to one object refuses a client before it can send a request.
    answers = rule.parts[0].mode == "http" and not (
        outcome == "source-range" and frontend.exclusive and not request.proxied
    )
    return Ruling(outcome, tuple(reasons), served, _STATUS.get(outcome) if answers else None)
