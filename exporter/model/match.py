"""Which rule a request meets.

A request picks its host first: its own, else the wildcard for its first label, else the rules that have no host.
Among that host's rules an exact path wins, then the longest prefix, then the default backend. The request never moves
on to another host's rules: what is left goes to the listener's fallback. One thing stands outside this order. An ACME
solver answers its own path on a host, and leaves the host's other requests where they were.

`rule_for` gives the answer. A balancer that cannot call it gets the same order as data: `precedence` sorts a list in
which the first match wins, and `start_of` keys a map in which the longest match wins.

A Gateway has Gateway API's order, at the end of this file. A request picks the most specific listener, and never leaves
it. There it tries the rules of its own host, then those of each broader one, in the order of `gateway_precedence`.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, Protocol, TypeVar
from urllib.parse import unquote, unquote_plus

from exporter.model.route import Conditions, Match, Route, Rule, ValueMatch
from exporter.model.values import matches_whole

_CHALLENGES = "/.well-known/acme-challenge/"
_MATCH_ORDER = ("exact", "prefix", "default", "fallback")


def wildcard_of(host: str) -> str:
    """A wildcard stands for one label. It is its own wildcard."""
    return f"*.{host.partition('.')[2]}"


def is_wildcard(host: str | None) -> bool:
    return host is not None and host.startswith("*")


def names_for(host: str) -> tuple[str, ...]:
    """The names by which a rule or a certificate can ask for the host, the best first."""
    return (host, wildcard_of(host)) if host and not host.startswith(".") else ()


def broader_hosts(host: str) -> tuple[str | None, ...]:
    """Whose rules get the host's requests while it has none, the nearest first. None: the rules without a host."""
    return (None,) if is_wildcard(host) else (wildcard_of(host), None)


def host_precedence(host: str | None) -> tuple[bool, bool, int, str]:
    """Sorts each host before the broader ones. A cloud's wildcard may take more labels, so the longer is first."""
    labels = host.count(".") if host and is_wildcard(host) else 0
    return host is None, is_wildcard(host), -labels, host or ""


def normal_path(path: str) -> str:
    """RFC 3986: an escaped unreserved character is that character, and other escapes are in upper case."""

    def normal(escape: re.Match[str]) -> str:
        character = unquote(escape[0])
        return character if re.fullmatch("[-A-Za-z0-9._~]", character) else escape[0].upper()

    return re.sub("%[0-9A-Fa-f]{2}", normal, path) if "%" in path else path


def is_challenge(path: str) -> bool:
    """Whether only an ACME server, which may come from anywhere and speaks plain HTTP, has a use for the path."""
    return path.startswith(_CHALLENGES)


def precedence(rule: Rule) -> tuple[int, int, str]:
    """Sorts one host's rules so that the first that matches a request is the one that it meets."""
    return _MATCH_ORDER.index(rule.match), -len(rule.path), rule.path


def takes_every_path(rule: Rule) -> bool:
    return rule.match in ("default", "fallback") or (rule.match, rule.path) == ("prefix", "/")


def start_of(match: str, path: str, partial: bool) -> str:
    """How a request's path, followed by "/?", starts if the rule matches it. Of a host's rules, the longest wins.

    No path holds a "?", so only an exact rule reaches that end.
    """
    if match == "exact":
        return f"{path}/?"
    if match != "prefix":
        return ""
    prefix = path.rstrip("/")
    return prefix if partial and prefix else f"{prefix}/"


def covers(wide: Rule, narrow: Rule) -> bool:
    """Whether the prefix of `wide` also matches the path of `narrow`."""
    return wide.match == "prefix" and f"{narrow.path}/".startswith(start_of(wide.match, wide.path, wide.partial))


class RuleKey(NamedTuple):
    """Rules on one port that have the same key match the same requests."""

    host: str | None
    match: Match | Literal["passthrough"]
    path: str = ""  # in normal form. A prefix has no final slash, so the prefix "/" is empty.
    when: Conditions | None = None

    @property
    def is_challenge(self) -> bool:
        return is_challenge(f"{self.path}/")

    @property
    def takes_host(self) -> bool:
        """Whether the rule keeps its host's requests from the broader rules. A solver's on a plain host does not."""
        return self.match != "passthrough" and (not self.host or is_wildcard(self.host) or not self.is_challenge)


EVERYTHING = RuleKey(None, "fallback")


def path_key(host: str | None, match: str, path: str) -> RuleKey:
    """Of a rule that is neither a fallback nor passed through."""
    if match == "exact":
        return RuleKey(host, "exact", normal_path(path))
    if match == "prefix":
        return RuleKey(host, "prefix", normal_path(path.rstrip("/")))
    return RuleKey(host, "default")


def key_of(rule: Rule, protocol: str) -> RuleKey:
    if protocol in ("tcp", "udp") or rule.match == "fallback":
        return EVERYTHING
    if rule.passthrough:
        return RuleKey(rule.host, "passthrough")
    key = path_key(rule.host, rule.match, rule.path)
    return key._replace(when=rule.when) if rule.when else key


class _Matchable(Protocol):
    @property
    def partial(self) -> bool: ...  # as in a Rule


_R = TypeVar("_R", bound=_Matchable)


def rule_for(rules: Mapping[RuleKey, _R], hosts: Container[str], host: str, path: str) -> _R | None:
    """`hosts` are those that a rule takes, and `path` is in normal form. A solver answers before a host is picked."""
    return next(matching(rules, host, path), None) or rule_on(rules, picked_host(hosts, host), path)


def picked_host(hosts: Container[str], host: str) -> str | None:
    """Which of `hosts` has the requests for `host`. None: the rules without a host have them."""
    return next((name for name in names_for(host) if name in hosts), None)


def rule_on(rules: Mapping[RuleKey, _R], host: str | None, path: str) -> _R | None:
    """The rule for a request that has picked `host`."""
    return next(matching(rules, host, path), None) or rules.get(EVERYTHING)


def matching(rules: Mapping[RuleKey, _R], host: str | None, path: str) -> Iterator[_R]:
    """The rules that name just this host and match the path, the best first."""
    if exact := rules.get(RuleKey(host, "exact", path)):
        yield exact
    for end in range(len(path), -1, -1):
        prefix = rules.get(RuleKey(host, "prefix", path[:end]))
        if prefix and (prefix.partial or path[end : end + 1] in ("", "/")):
            yield prefix
    if default := rules.get(RuleKey(host, "default")):
        yield default


def passed_through(rules: Mapping[RuleKey, _R], hosts: Container[str], host: str) -> _R | None:
    """The rule that takes a TLS connection by its SNI. A host that has rules of its own is not its wildcard's."""
    for name in names_for(host):
        if rule := rules.get(RuleKey(name, "passthrough")):
            return rule
        if name in hosts:
            break
    return None


def sharing_a_host(routes: Mapping[str, Route], others: Iterable[Route]) -> set[str]:
    """The keys of those `routes` whose requests one of `others`, of their own namespace, may answer, or the reverse."""

    # A Gateway's wildcards are the broader ones, so they do for every route.
    def sites(route: Route, with_broader: bool) -> Iterator[tuple[object, ...]]:
        for listener in route.listeners:
            hostname = listener.gateway.hostname if listener.gateway else None
            for host in {rule.host or hostname for rule in listener.rules}:
                for name in gateway_names_for(host) if with_broader else [host]:
                    yield route.namespace, listener.address, listener.port, name

    named: set[tuple[object, ...]] = set()
    covering: set[tuple[object, ...]] = set()
    for other in others:
        named.update(sites(other, False))
        covering.update(sites(other, True))
    return {
        key
        for key, route in routes.items()
        if not (covering.isdisjoint(sites(route, False)) and named.isdisjoint(sites(route, True)))
    }


def gateway_names_for(host: str | None) -> list[str | None]:
    """The hostnames that cover a host or a wildcard on a Gateway, the most specific first. None covers them all."""
    labels = host.split(".") if host else []
    wildcards = (".".join(["*", *labels[start:]]) for start in range(1, len(labels)))
    return list(dict.fromkeys([host or None, *wildcards, None]))


def gateway_sites_for(listeners: Container[str | None], host: str | None) -> list[str | None]:
    """The hosts whose rules a request tries, in order. The last is its listener's. Empty if no listener takes it."""
    names = gateway_names_for(host)
    return next((names[: place + 1] for place, name in enumerate(names) if name in listeners), [])


def gateway_key_of(rule: Rule, listener_hostname: str | None) -> RuleKey:
    when = rule.when if rule.when != Conditions() else None
    return path_key(rule.host or listener_hostname, rule.match, rule.path)._replace(when=when)


def seniority(route: Route) -> tuple[float, str, str]:
    """Sorts the routes of a Gateway for the rules that are equally specific. One with no time is the newest."""
    return route.created.timestamp() if route.created else float("inf"), f"{route.namespace}/{route.name}", route.kind


def gateway_precedence(key: RuleKey) -> tuple[int, ...]:
    """Sorts one host's rules. Ties go by `seniority`, and then by the order within a route.

    Gateway API leaves the place of a regular expression open. Here it is after the exact paths, the longest first.
    """
    when = key.when or Conditions()
    kind = 0 if key.match == "exact" else 1 if when.path_regex else 2
    return kind, -len(key.path), -len(when.path_regex or ""), not when.method, -len(when.headers), -len(when.query)


class Request(NamedTuple):
    path: str  # in normal form
    method: str = "GET"
    headers: tuple[tuple[str, str], ...] = ()
    query: str = ""

    def header(self, name: str) -> str | None:
        values = [value for sent, value in self.headers if sent.lower() == name.lower()]
        return ",".join(values) if values else None

    def cookie(self, name: str) -> str | None:
        pairs = (pair.strip().partition("=") for pair in re.split("[;,]", self.header("cookie") or ""))
        return next((value for sent, _, value in pairs if sent == name), None)

    def parameter(self, name: str) -> str | None:
        pairs = (pair.partition("=") for pair in self.query.split("&"))
        return next((unquote_plus(value) for sent, _, value in pairs if unquote_plus(sent) == name), None)


def meets(request: Request, key: RuleKey) -> bool:
    """Whether it has the path and meets the conditions. The host is not compared."""
    when = key.when or Conditions()
    return (
        f"{request.path}/?".startswith(start_of(key.match, key.path, False))
        and (not when.path_regex or matches_whole(when.path_regex, request.path))
        and when.method in (None, request.method)
        and all(_has_value(wanted, request.header(wanted.name)) for wanted in when.headers)
        and all(_has_value(wanted, request.cookie(wanted.name)) for wanted in when.cookies)
        and all(_has_value(wanted, request.parameter(wanted.name)) for wanted in when.query)
    )


def _has_value(wanted: ValueMatch, sent: str | None) -> bool:
    return sent is not None and (matches_whole(wanted.value, sent) if wanted.regex else sent == wanted.value)


def gateway_key_for(
    keys: Iterable[RuleKey], listeners: Container[str | None], host: str, request: Request
) -> RuleKey | None:
    """`keys` are those of one port, in the order that breaks ties. `listeners` are its listeners' hostnames."""
    sites = gateway_sites_for(listeners, host)
    met = (key for key in keys if key.host in sites and meets(request, key))
    return min(met, key=lambda key: (sites.index(key.host), gateway_precedence(key)), default=None)
