"""Merges the rules that the routes have won on one site: a host with all its ports, or else one listener."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from exporter.haproxy.backends import ClusterPart, Handling, ranges_of
from exporter.haproxy.filters import KeepOut, backend_filters, can_apply, patterns_within, rewritten_start
from exporter.haproxy.memo import one_copy
from exporter.haproxy.reader import ClusterRoute
from exporter.haproxy.table import MergedRule, Socket, frontend_name
from exporter.model.features import (
    ClientCertificate,
    ErrorPages,
    Filter,
    Header,
    Login,
    Mirror,
    RateLimit,
    RequestHeaders,
    Rewrite,
    StripPrefix,
)
from exporter.model.match import EVERYTHING, RuleKey, key_of
from exporter.model.route import BalancerConfig, Listener, Protocol, Rule, login_backends, mirrors_in


class Door(NamedTuple):
    """What tells one frontend from another."""

    socket: Socket
    protocol: Protocol


SiteKey = str | Door
_UNHANDLED = Handling()
_MOST_PAIRS = 100_000
_FOR_STANDBY = RequestHeaders(set=(Header(name="X-Code", value="503"),))


class Entrant:
    """A route as it enters the merge."""

    def __init__(self, source: ClusterRoute, held: bool, refused: bool, may_share: bool) -> None:
        route = source.route
        self.source, self.held, self.refused = source, held, refused
        self.rank = (held, not source.config.weight, source.cluster, source.key)
        self.usual = Handling(ranges_of(route), route.request_filters)
        self.attributes = json.dumps(route.attributes, sort_keys=True)
        self._may_share = may_share and route.kind in ("Ingress", "HTTPRoute") and not route.attributes and not refused
        self._parts: dict[tuple[str, str, Handling], ClusterPart] = {}
        self._canary = any(rule.canary is not None for listener in route.listeners for rule in listener.rules)
        self.logins: tuple[ClusterPart, ...] = ()
        self.certificate: ClientCertificate | None = None
        self.login: Login | None = None
        if self.usual.filters:
            self._take_protection()

    def _take_protection(self) -> None:
        filters = self.usual.filters
        # A shared backend has no sticky counter left for a rate.
        self._may_share &= not any(isinstance(given, RateLimit) for given in filters)
        self.certificate = next((given for given in filters if isinstance(given, ClientCertificate)), None)
        logins = {name: self.part(name, "http", _UNHANDLED) for name in login_backends(filters)}
        names = {name: part.name for name, part in logins.items()}
        named = (_with_way(given, self.source, names) if isinstance(given, Login) else given for given in filters)
        self.usual, self.logins = Handling(self.usual.ranges, tuple(named)), tuple(logins.values())
        self.login = next((given for given in self.usual.filters if isinstance(given, Login)), None)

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
    follows_tls: bool  # it redirects if another object brings TLS for its host
    on_gateway: bool = False
    always_secure: bool = False  # the default certificate covers its host, so it is served at `secure_door` too
    certificate: ClientCertificate | None = None  # that another route of its namespace asks of the host's clients
    lender: Entrant | None = None  # the same object in another cluster, where it has a login

    @property
    def site(self) -> SiteKey:
        return self.key.host or self.door

    @property
    def namespace(self) -> str:
        return self.entrant.source.route.namespace

    @property
    def mode(self) -> str:
        return "tcp" if self.key.match == "passthrough" else self.door.protocol.removesuffix("s")

    @property
    def blocked(self) -> bool:
        filters = self._every_filter()
        # Only a Gateway's port has the Lua that mirrors.
        cannot_mirror = mirrors_in(filters) and not self.on_gateway
        # HAProxy 2.6.12 cannot run a Gateway's Lua and that of the logins for one request.
        cannot_ask = self.on_gateway and any(given.demand for given in filters)
        return self.rule.blocked or bool(cannot_mirror) or cannot_ask or not can_apply(filters, self.mode)

    @property
    def segments(self) -> int:
        return self.key.path.rstrip("/").count("/")

    def _every_filter(self) -> tuple[Filter, ...]:
        backends = self.entrant.source.route.backends
        return sum((backends[name].filters for name in self.rule.backends), self.handling().filters)

    def mirrors(self) -> list[ClusterPart]:
        names = mirrors_in(self._every_filter()) if self.on_gateway and self.mode == "http" else []
        return [self._mirror(name) for name in names]

    def _mirror(self, backend: str) -> ClusterPart:
        return self.entrant.part(backend, "http", _UNHANDLED)

    def _with_names(self, given: Filter) -> Filter:
        """As HAProxy knows them."""
        return (
            given.model_copy(update={"backend": self._mirror(given.backend).name})
            if isinstance(given, Mirror)
            else given
        )

    def pages(self) -> list[ClusterPart]:
        names = (given.backend for given in self.rule.filters if isinstance(given, ErrorPages))
        return [self._mirror(name) for name in names if name]

    def _with_page_names(self, given: Filter) -> Filter:
        if not (isinstance(given, ErrorPages) and given.backend):
            return given
        return given.model_copy(update={"backend": self._mirror(given.backend).name})

    def standby(self) -> ClusterPart | None:
        """It has the rule's restrictions."""
        if not self.rule.standby:
            return None
        usual = self.handling()
        filters = tuple(given for given in usual.filters if not isinstance(given, ErrorPages))
        return self.part(replace(usual, filters=(*filters, _FOR_STANDBY)), self.rule.standby)

    @property
    def service(self) -> str:
        return self.entrant.source.route.backends[self.rule.backend].service

    def handling(self) -> Handling:
        of_route = _UNHANDLED if self.key.is_challenge else self.entrant.usual
        if self.lender and self.lender.login:
            of_route = Handling(of_route.ranges, (*of_route.filters, self.lender.login))
        if self.certificate:
            of_route = Handling(of_route.ranges, (self.certificate, *of_route.filters))
        if not self.rule.filters:
            return of_route
        own = tuple(map(self._with_page_names, backend_filters(self.rule.filters, self.segments)))
        return Handling(of_route.ranges, of_route.filters + own, self.segments) if own else of_route

    def part(self, handling: Handling, backend: str | None = None) -> ClusterPart:
        backend = backend or self.rule.backend
        if own := self.entrant.source.route.backends[backend].filters:
            handling = Handling(handling.ranges, handling.filters + own, self.segments)
        mirrors = mirrors_in(handling.filters)
        if not can_apply(handling.filters, self.mode) or (mirrors and not self.on_gateway):
            handling = Handling(handling.ranges)  # the rule is blocked, so no request gets there
        elif mirrors:
            handling = replace(handling, filters=tuple(map(self._with_names, handling.filters)))
        return self.entrant.part(backend, self.mode, handling)

    def split(self) -> dict[ClusterPart, int]:
        return {self.part(self.handling(), backend): weight for backend, weight in self.rule.backends.items()}


def wins_on(entrant: Entrant, listener: Listener, rules: Iterable[Rule]) -> list[Win]:
    config, rules = entrant.source.config, list(rules)
    if listener.address or not config.more_addresses:
        return _wins_at(config, entrant, listener, rules)
    return [win for address in config.addresses for win in _wins_at(config.at([address]), entrant, listener, rules)]


def _wins_at(config: BalancerConfig, entrant: Entrant, listener: Listener, rules: Iterable[Rule]) -> list[Win]:
    route = entrant.source.route
    door = Door(config.endpoint_of(listener), listener.protocol)
    exclusive = listener.protocol in ("tcp", "udp") or listener.address is not None
    standard = door == Door((config.address, config.http_port), "http")
    secure_door = Door((config.address, config.https_port), "https") if standard else None
    ports = (other.port for other in route.listeners if other.protocol == "https")
    https_port = (next(ports, None) or config.https_port) if listener.protocol == "http" else None
    follows_tls = config.ssl_redirect and not listener.keeps_http
    wins = []
    for rule in rules:
        key = key_of(rule, listener.protocol)
        redirect_port = https_port if rule.redirects and not key.is_challenge else None
        wins.append(
            Win(entrant, door, key, rule, exclusive, redirect_port, secure_door, follows_tls, bool(listener.gateway))
        )
    return wins


Tenants = frozenset[tuple[Door, str]]  # namespaces, each with a door


class Reach(NamedTuple):
    """What a wildcard, or the rules without a host, mean for the hosts under them."""

    secure_doors: frozenset[Door] = frozenset()  # where a route has asked the balancer to end TLS
    with_tls: Tenants = frozenset()  # whose Ingresses have asked for that
    tenants: Tenants = frozenset()  # who answers on a door that hosts share


class Site(NamedTuple):
    rules: dict[tuple[Door, RuleKey], MergedRule]
    reach: Reach
    warnings: list[str]
    isolated: bool = False  # another namespace's broader rules must not answer for it


NO_SITE = Site({}, Reach(), [])


def fenced_doors(site: Site, broader: Sequence[Reach]) -> frozenset[Door]:
    """Where the host has no rules, and would fall to another namespace's. `broader` has the nearest first."""
    own = {(door.socket[0], namespace) for door, namespace in site.reach.tenants} if site.isolated else ()
    addresses = {address for address, _ in own}
    fenced: set[Door] = set()
    taken = {door for door, key in site.rules if key.takes_host}
    for reach in broader if own else ():
        others = (door for door, namespace in reach.tenants if (door.socket[0], namespace) not in own)
        fenced |= {door for door in others if door not in taken and door.socket[0] in addresses}
        taken |= {door for door, _ in reach.tenants}
    return frozenset(fenced)


def merge_site(wins: Iterable[Win], wildcard: Reach) -> Site:
    """`wildcard` is that of the wildcard that covers this host."""
    mains: dict[tuple[Door, RuleKey], list[Win]] = {}
    canaries: dict[tuple[Door, RuleKey], list[Win]] = {}
    for win in _with_logins(_with_certificates(sorted(wins, key=lambda win: win.entrant.rank))):
        (mains if win.rule.canary is None else canaries).setdefault((win.door, win.key), []).append(win)
    _keep_rewrites_out(mains)
    own = _reach(mains)
    passed_through = {door for door, key in mains if key.match == "passthrough"}
    with_tls = own.secure_doors.union(wildcard.secure_doors) - passed_through
    # Or else HTTPS would take such a path to a sibling's backend, past the path's own restrictions.
    for groups in (mains, canaries):
        for (_, key), group in list(groups.items()):
            door = group[0].secure_door
            if door and door in with_tls and key.host and not key.is_challenge:
                groups.setdefault((door, key), group)
                groups[group[0].door, key] = [_redirected(win, door, own, wildcard) for win in group]
            elif door and group[0].always_secure and door not in passed_through and not key.is_challenge:
                groups.setdefault((door, key), group)
    if any(group[0].always_secure for group in mains.values()):
        # So that other namespaces' hosts are fenced off from these rules on HTTPS too.
        own = own._replace(tenants=_tenants(mains))

    warnings: list[str] = []
    rules = {place: merge_rule(*place, group, canaries.get(place, []), warnings) for place, group in mains.items()}
    rules = _within_budget(rules, warnings)
    guards = {
        (place not in rules or rules[place].blocked, win.handling().restrictions, win.entrant.attributes)
        for place, group in mains.items()
        for win in group
    }
    if len(guards) > 1 or any(key.is_challenge for _, key in mains):
        rules = {place: replace(rule, guarded=True) for place, rule in rules.items()}
    isolated = any(win.entrant.source.config.isolates_hosts for group in mains.values() for win in group)
    return Site(rules, one_copy(own), warnings, isolated)


def _with_certificates(wins: list[Win]) -> list[Win]:
    """As in ingress-nginx, one Ingress asks for client certificates on all of a host's paths."""
    asking = (win for win in reversed(wins) if win.entrant.certificate and win.rule.canary is None)
    asked = {win.namespace: win.entrant.certificate for win in asking}
    return [
        win._replace(certificate=asked[win.namespace])
        if win.namespace in asked and win.mode == "http" and not (win.entrant.certificate or win.key.is_challenge)
        else win
        for win in wins
    ]


def _with_logins(wins: list[Win]) -> list[Win]:
    """Or else a client could try again until it drew the cluster whose copy of the object has no login."""
    asking = (win for win in reversed(wins) if win.entrant.login and not win.key.is_challenge)
    lenders = {(win.entrant.source.route.object, win.key): win.entrant for win in asking}
    if not lenders:
        return wins
    return [
        win if win.entrant.login else win._replace(lender=lenders.get((win.entrant.source.route.object, win.key)))
        for win in wins
    ]


def _keep_rewrites_out(mains: dict[tuple[Door, RuleKey], list[Win]]) -> None:
    """With /x/(.*) rewritten to /$1, /x/admin must not reach a Service whose /admin another rule restricts."""
    starts = {place: start for place, (win, *_) in mains.items() if (start := rewritten_start(win.rule))}
    restricted: dict[str, list[Win]] = {}
    for place, (win, *_) in mains.items() if starts else ():
        is_as_sent = place not in starts and not win.rule.has(Rewrite)
        if is_as_sent and win.mode == "http" and (win.rule.blocked or win.handling().restrictions):
            restricted.setdefault(win.service, []).append(win)
    for place, start in starts.items() if restricted else ():
        win = mains[place][0]
        own = set(win.handling().restrictions)
        stricter = (
            (other.key, other.rule)
            for other in restricted.get(win.service, ())
            if other.rule.blocked or not own.issuperset(other.handling().restrictions)
        )
        if patterns := patterns_within(start, stricter):
            keep_out = KeepOut(patterns=patterns)
            mains[place] = [win._replace(rule=win.rule.with_filter(keep_out)) for win in mains[place]]


def _within_budget(
    rules: dict[tuple[Door, RuleKey], MergedRule], warnings: list[str]
) -> dict[tuple[Door, RuleKey], MergedRule]:
    """Each path gets a list of the patterns that come before it, so too many of both close the patterns."""
    patterns: dict[tuple[Door, str], list[RuleKey]] = {}
    for (door, key), rule in rules.items():
        if key.when:
            patterns.setdefault((door, rule.parts[0].source.route.namespace), []).append(key)
    for (door, namespace), keys in patterns.items():
        if len(keys) * sum(door == other for other, _ in rules) <= _MOST_PAIRS:
            continue
        warnings.append(
            f"the regular expressions of namespace {namespace} on {keys[0].host or 'any host'}, times that host's "
            f"paths, are over {_MOST_PAIRS}, so the plain start of each answers 403; use fewer"
        )
        for key in keys:
            plain = key._replace(when=None)
            rules[door, plain] = replace(rules.pop((door, key)), key=plain, blocked=True)
    return rules


def _reach(mains: Mapping[tuple[Door, RuleKey], list[Win]]) -> Reach:
    secure = [win for win, *_ in mains.values() if win.door.protocol == "https" and not win.rule.passthrough]
    listing = (win for win in secure if win.entrant.source.route.kind == "Ingress" and not win.key.is_challenge)
    with_tls = frozenset((win.door, win.namespace) for win in listing)
    return Reach(frozenset(win.door for win in secure), with_tls, _tenants(mains))


def _tenants(mains: Mapping[tuple[Door, RuleKey], list[Win]]) -> Tenants:
    """Neither a solver, the balancer's default backend, nor a route that has a port to itself is a host's tenant."""
    return frozenset(
        (door, win.namespace)
        for (door, key), (win, *_) in mains.items()
        if key != EVERYTHING and (key.takes_host or win.rule.passthrough) and not win.exclusive
        if key.host or door.socket[1] in (win.entrant.source.config.http_port, win.entrant.source.config.https_port)
    )


def _redirected(win: Win, door: Door, own: Reach, wildcard: Reach) -> Win:
    """Another namespace's wildcard brings no redirect, since its certificate could be anything."""
    has_tls = any(door == secure for secure, _ in own.with_tls) or (door, win.namespace) in wildcard.with_tls
    return win._replace(redirect_port=door.socket[1]) if has_tls and win.follows_tls else win


def merge_rule(door: Door, key: RuleKey, wins: list[Win], canaries: list[Win], warnings: list[str]) -> MergedRule:
    by_cluster = {win.entrant.source.cluster: win for win in reversed(wins)}
    mains = {win.part(win.handling()): win for _, win in sorted(by_cluster.items())}
    first, *others = mains.values()
    warnings += [
        f"{other.entrant.source} has other attributes than in cluster {first.entrant.source.cluster}; make them equal"
        for other in others
        if other.entrant.attributes != first.entrant.attributes
    ]
    warnings += [
        f"{win.entrant.source} has no login, so that of cluster {win.lender.source.cluster} applies; make them equal"
        for win in mains.values()
        if win.lender
    ]
    entrants = [win.lender or win.entrant for win in (*mains.values(), *canaries)]
    canary_by_part = {part: _canary_of(main, canaries, warnings) for part, main in mains.items()} if canaries else {}
    return MergedRule(
        first.rule,
        list(mains),
        {part: canary for part, canary in canary_by_part.items() if canary},
        key,
        frontend_name(*door),
        first.exclusive,
        blocked=any(win.blocked for win in mains.values()),
        redirect_port=next(filter(None, (win.redirect_port for win in wins if win.door == door)), None),
        partial=any(win.rule.partial for win in wins),
        any_case=any(win.rule.any_case for win in wins),
        from_http=first.door != door,
        steering=next((win.rule.steering for win in canaries if win.rule.steering), ())
        if any(canary_by_part.values())
        else (),
        standby=next(filter(None, (win.standby() for win in mains.values())), None),
        pages=tuple(dict.fromkeys(pages for win in mains.values() for pages in win.pages())),
        splits={part: win.split() for part, win in mains.items() if win.rule.others},
        logins=tuple(dict.fromkeys(login for entrant in entrants for login in entrant.logins)),
        mirrors=tuple(dict.fromkeys(mirror for win in mains.values() for mirror in win.mirrors())),
    )


def _canary_of(main: Win, canaries: list[Win], warnings: list[str]) -> tuple[ClusterPart, int] | None:
    """A canary takes a share of its own cluster's traffic, behind the main rule's restrictions and its own."""
    source = main.entrant.source
    for win in canaries:
        its = win.entrant.source
        if (its.cluster, its.route.namespace) != (source.cluster, source.route.namespace) or win.blocked:
            continue
        if main.entrant.refused or win.entrant.attributes != main.entrant.attributes:
            warnings.append(f"{its} gets no traffic: a canary needs the same attributes as {source.route.object}")
            continue
        inherited, own = main.handling(), win.handling()
        ranges = tuple(dict.fromkeys([*inherited.ranges, *own.ranges]))
        added = tuple(given for given in own.filters if given not in (*inherited.filters, StripPrefix()))
        segments = inherited.segments or (own.segments if added else 0)
        return win.part(Handling(ranges, inherited.filters + added, segments)), win.rule.canary or 0
    return None


def _with_way(login: Login, source: ClusterRoute, names: Mapping[str, str]) -> Login:
    """With the words that tell the frontend `logins` where the service is. `names` are HAProxy's for the backends."""
    service, config = login.service, source.config
    if not service:
        return login
    if service.namespaces:
        port = config.https_port if service.tls else config.http_port
        door = frontend_name((config.address, port), "https" if service.tls else "http")
        way = f"rules|{door}|{','.join(service.namespaces)}"
    elif service.networks:
        port = service.port or (443 if service.tls else 80)
        way = f"{'tls' if service.tls else 'plain'}|{port}|{','.join(service.networks)}"
    else:
        way = f"backend|{names[service.backend or '']};1;{source.route.object};random"
    return login.model_copy(update={"service": service.model_copy(update={"backend": way})})
