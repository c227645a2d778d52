"""The rules of an HTTP port, host by host and in the order in which they win, with the spellings to refuse.

Each of them climbs with `..`, has a backslash, or follows the path up to some point and then departs from it.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from exporter.frozen import frozen
from exporter.model.match import (
    broader_hosts,
    host_precedence,
    normal_path,
    precedence,
    start_of,
    takes_every_path,
)
from exporter.model.route import Match, Rule
from exporter.providers.base import Assembly, Branch, CloudSite, Entrance

# In the syntax that RE2, PCRE and Tcl share, and with no capture group, which Cloud Armor refuses.
CLIMBING = r"\\|(?:/|%2[Ff]|%5[Cc])(?:[.]|%2[Ee]){2}(?:$|[/;]|%2[Ff]|%5[Cc])"

_SLASHES = ("%2F", "%2f", "%5C", "%5c")
_AFTER_A_SEGMENT = (";", *_SLASHES)
_BEFORE_A_SEGMENT = ("/", *_AFTER_A_SEGMENT, "%2E", "%2e", *(f".{ending}" for ending in ("/", *_AFTER_A_SEGMENT)))
_LONGEST_START = 64  # or else a path would cost the square of its length
_MOST_CASES = 8  # so /Adm is refused for the sake of /admin, and /About is not


def detours(rule: Rule) -> Iterator[str]:
    """How each spelling of the rule's paths starts that departs from it: //, /%61, /a%64 ... /admin; for /admin."""
    starts = [""]  # the first is as it is written, and any others are in another letter case
    for token in re.findall("%[0-9A-F]{2}|.", normal_path(rule.path)):
        if len(starts[0]) >= _LONGEST_START:
            yield from starts
            return
        cases = [token, token.swapcase()] if rule.any_case and token.isalpha() else [token]
        if starts[0]:
            yield from (start + other for start in starts for case in cases for other in _in_place_of(case))
        starts = [start + case for start in starts for case in cases]
        if len(starts) >= _MOST_CASES:
            yield from starts[1:]
            del starts[1:]
        if token == "/":
            yield from (start + other for start in starts for other in _BEFORE_A_SEGMENT)
    start, *other_cases = starts
    yield from other_cases
    if start.endswith("/"):
        yield f"{start}."
    elif not rule.partial:
        yield from (start + other for other in _AFTER_A_SEGMENT)


def _in_place_of(token: str) -> list[str]:
    if token == "/":
        return list(_AFTER_A_SEGMENT)
    escape = token if len(token) > 1 else f"%{ord(token):02X}"
    cases = itertools.product(*({character, character.lower()} for character in escape))
    return sorted({"".join(case) for case in cases} - {token})


_Place = tuple[str | None, str, Match]
_ByHost = dict[str | None, list[Branch]]


@dataclass
class PathTable:
    paths: list[Branch] = field(default_factory=list)  # the first that matches wins
    rest: Branch | None = None  # takes every other path. None: nothing does.
    # These let in a client that another rule of their namespace keeps out, so they must refuse a path that climbs.
    exposed: list[Branch] = field(default_factory=list)
    guarded: list[Branch] = field(default_factory=list)  # restricted, and another spelling would go to an exposed one
    detours: dict[str, Branch] = field(default_factory=dict)  # how those spellings start, and where each would go

    @property
    def branches(self) -> list[Branch]:
        return [*self.paths, *filter(None, [self.rest])]


@frozen
class HostTables:
    """A request uses one table: its host's, else its wildcard's, else that of `None`, which is always there."""

    tables: Mapping[str | None, PathTable]
    canaries: Mapping[_Place, Branch]

    def canary_of(self, branch: Branch) -> Branch | None:
        canary = self.canaries.get(_place(branch))
        return canary if canary and canary.route.namespace == branch.route.namespace else None

    def is_way_around_a_host(self, wide: Branch, host: str | None) -> bool:
        """Whether a rule of that host lets in a client that its namespace keeps out of another, named host.

        Its servers may read an odd Host header as that other one.
        """
        restricted = self._restricted.get(wide.route.namespace, {}).items()
        return any(other != host and _is_way_around(wide, narrow) for (other, *_), narrow in restricted)

    @cached_property
    def _restricted(self) -> dict[str, dict[tuple[str, str, bool], Branch]]:
        """By namespace: one rule of each kind on each named host."""
        by_namespace: dict[str, dict[tuple[str, str, bool], Branch]] = {}
        for host, table in self.tables.items():
            for branch in table.branches:
                if host and branch.is_restricted:
                    kind = (host, branch.route.object, branch.is_shut)
                    by_namespace.setdefault(branch.route.namespace, {})[kind] = branch
        return by_namespace


def host_tables(
    entrance: Entrance, site: CloudSite, assembly: Assembly, most_matches: Callable[[str | None], int] | None
) -> HostTables:
    """`most_matches` is how many starts of paths the cloud can compare for a host, if there is a limit."""
    rules: dict[_Place, Branch] = {}
    canaries: dict[_Place, Branch] = {}
    # A rule for /%7Ea also takes /~a.
    normal = (
        encoded.with_rule(path=normal_path(encoded.rule.path))
        for encoded in entrance.branches
        if "%" in encoded.rule.path
    )
    for branch in (*entrance.branches, *normal):
        (rules if branch.rule.canary is None else canaries).setdefault(_place(branch), branch)
    fallback = next((candidate for candidate in rules.values() if candidate.rule.match == "fallback"), None)
    by_host: _ByHost = {None: []}
    for branch in rules.values():
        if branch.rule.match != "fallback":
            by_host.setdefault(branch.rule.host, []).append(branch)
    config = assembly.plan.config
    is_one_routes = bool(by_host[None]) and entrance.port not in (config.http_port, config.https_port)
    by_host = _with_inherited(by_host, site.tenants if config.isolates_hosts and not is_one_routes else {})
    tables = {host: _table(by_host[host], fallback) for host in sorted(by_host, key=host_precedence)}
    for host, table in tables.items():
        _guard(host, table, assembly, most_matches(host) if most_matches else None)
    return HostTables(tables, canaries)


def _place(branch: Branch) -> _Place:
    return branch.rule.host, branch.rule.path, branch.rule.match


def _with_inherited(written: _ByHost, tenants: Mapping[str, set[str]]) -> _ByHost:
    """A host with no rules here, or only a solver's, gets the broader rules: those of its `tenants`, if it has any."""
    by_host = dict(written)
    for host in sorted(filter(None, {*written, *tenants}), key=host_precedence, reverse=True):
        own = written.get(host, [])
        if not all(branch.answers_challenges for branch in own):
            continue
        nearest = broader_hosts(host)
        inherited = served = next(by_host[candidate] for candidate in nearest if candidate in by_host)
        if namespaces := tenants.get(host):
            theirs = (
                [branch for branch in written.get(key, ()) if branch.route.namespace in namespaces] for key in nearest
            )
            inherited = next(filter(None, theirs), [])
            # A cloud's wildcard may take names of more labels too.
            farther = (host.split(".", labels)[-1] for labels in range(1, host.count(".") + 1))
            reached = next((by_host[key] for domain in farther if (key := f"*.{domain}") in by_host), served)
            if not own and inherited == served == reached:
                continue
        taken = {_place(branch)[1:] for branch in own}
        by_host[host] = own + [branch for branch in inherited if _place(branch)[1:] not in taken]
    return by_host


def _table(branches: Iterable[Branch], fallback: Branch | None) -> PathTable:
    ranked = sorted(branches, key=lambda branch: precedence(branch.rule))
    rest = next((branch for branch in ranked if takes_every_path(branch.rule)), fallback)
    return PathTable([branch for branch in ranked if not takes_every_path(branch.rule)], rest)


def _is_way_around(wide: Branch, narrow: Branch) -> bool:
    """Another namespace's servers do not have the restricted pages, and its requests are not this one's to refuse."""
    if not wide.forwards or wide.route.namespace != narrow.route.namespace:
        return False
    if narrow.is_shut or not wide.limits_clients:
        return True
    allowed, wider = set(narrow.route.source_ranges), set(wide.route.source_ranges)
    allows_more = bool(allowed) and not (wider and wider <= allowed)
    return allows_more or not set(narrow.route.denied_ranges) <= set(wide.route.denied_ranges)


def _guard(host: str | None, table: PathTable, assembly: Assembly, most_matches: int | None) -> None:
    """HAProxy compares paths as a server would read them. A cloud's balancer may compare them as they are spelt."""
    restricted = [branch for branch in table.branches if branch.is_restricted]
    for namespace in sorted({branch.route.namespace for branch in restricted}):
        own = [branch for branch in restricted if branch.route.namespace == namespace]
        kinds = {(branch.route.object, branch.is_shut): branch for branch in own}.values()
        exposed = [wide for wide in table.branches if any(_is_way_around(wide, narrow) for narrow in kinds)]
        guarded, starts = _ways_around([branch for branch in own if exposed and branch is not table.rest], table)
        if starts and most_matches and len(table.detours | starts) + 2 * len(table.paths) > most_matches:
            closing = list(dict.fromkeys(starts.values()))
            _close(closing, host, table, assembly)
            exposed, guarded, starts = [branch for branch in exposed if branch not in closing], [], {}
        table.exposed += exposed
        table.guarded += guarded
        table.detours |= starts


def _ways_around(restricted: list[Branch], table: PathTable) -> tuple[list[Branch], dict[str, Branch]]:
    prefixes = {
        start_of("prefix", branch.rule.path, branch.rule.partial): branch
        for branch in table.paths
        if restricted and branch.rule.match == "prefix"
    }
    guarded: list[Branch] = []
    starts: dict[str, Branch] = {}
    for narrow in restricted:
        around = {}
        for start in detours(narrow.rule):
            shorter = (start[:length] for length in range(len(start), 0, -1))
            wide = next((prefixes[prefix] for prefix in shorter if prefix in prefixes), table.rest)
            if wide and _is_way_around(wide, narrow):
                around[start] = wide
        guarded += [narrow] if around else []
        starts |= around
    return guarded, starts


def _close(branches: list[Branch], host: str | None, table: PathTable, assembly: Assembly) -> None:
    for branch in branches:
        assembly.findings.error(
            assembly.owner_of(branch.route),
            f"{host or 'any host'} at {branch.rule.path} is not served: the restricted paths under it have more "
            f"spellings than balancer {assembly.plan.name} can refuse; restrict fewer, shorter prefixes, or give them "
            "a host of their own",
        )
    table.paths = [replace(listed, closed=True) if listed in branches else listed for listed in table.paths]
    table.rest = replace(table.rest, closed=True) if table.rest and table.rest in branches else table.rest
