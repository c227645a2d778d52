"""What a target is, and what it can serve: its limits, and the one check of a route against what it supports."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar, NamedTuple, NoReturn, cast

from pydantic import BaseModel

from exporter.frozen import frozen
from exporter.model.features import AllowClients, Effect, Feature, Objection, RedirectToHttps, Support
from exporter.model.findings import Finding
from exporter.model.match import RuleKey, is_challenge, is_wildcard, path_key, seniority
from exporter.model.objects import KeyPair
from exporter.model.published import ConsulConnection
from exporter.model.resources import OutputOf, RecordedOutputs, Resource
from exporter.model.route import (
    Backend,
    BalancerConfig,
    Group,
    Listener,
    Route,
    Rule,
    backends_of,
    login_backends,
    without_servers,
)
from exporter.model.settings import Balancer, Settings
from exporter.model.target_registry import offer_target, traits_of

# A cloud's limits and quotas as data, and how much of them a balancer's routes use.


@frozen
class Limit:
    most: int | None  # None: it differs from one account to the next, and counts only once the operator gives it
    what: str  # follows a number, as in "1000 hosts in one URL map"
    source: str  # where it is documented
    setting: str = ""  # its name under the target's `quotas`, if the cloud can raise it
    restricts: bool = False  # what it counts enforces a restriction, so a route that cannot have it is closed


class Use(NamedTuple):
    limit: Limit
    unit: Hashable  # routes that use the same unit share it
    amount: int = 1
    scope: Hashable = None  # each scope has the whole limit to itself


class Tally:
    """It never falls: Pulumi deletes last, so what a run gives up is free only for the next."""

    def __init__(self, uses: Iterable[Use] = ()) -> None:
        self._units: dict[tuple[Limit, Hashable, Hashable], int] = {}
        self._totals: Counter[tuple[Limit, Hashable]] = Counter()
        self.add(uses)

    def add(self, uses: Iterable[Use]) -> None:
        for use in uses:
            unit = (use.limit, use.scope, use.unit)
            if (more := use.amount - self._units.get(unit, 0)) > 0:
                self._units[unit] = use.amount
                self._totals[use.limit, use.scope] += more

    def growth(self, uses: Iterable[Use]) -> Counter[tuple[Limit, Hashable]]:
        """By limit and scope: what these would add."""
        growth: Counter[tuple[Limit, Hashable]] = Counter()
        for (limit, scope, unit), amount in Tally(uses)._units.items():
            growth[limit, scope] += max(amount - self._units.get((limit, scope, unit), 0), 0)
        return +growth

    def passed_by(self, uses: Iterable[Use]) -> list[Limit]:
        """The limits that these would pass, or go further past."""
        totals = ((place[0], self._totals[place] + more) for place, more in self.growth(uses).items())
        return list(dict.fromkeys(limit for limit, total in totals if limit.most is not None and total > limit.most))

    def excesses(self) -> Iterator[tuple[Limit, int]]:
        """Each limit that is passed already, with the total."""
        for (limit, _), total in self._totals.items():
            if limit.most is not None and total > limit.most:
                yield limit, total


def remedy_for(limit: Limit, balancer: str, target: str) -> str:
    if not limit.setting:
        return "use fewer, or another balancer"
    return (
        f"use fewer, or have an operator raise the quota and set balancers.{balancer}.{target}.quotas.{limit.setting}"
    )


# A target turns one balancer's routes into resources.

# Stands for an address that the cloud allocates. As a balancer's address, it is the one that its hosts share. As a
# listener's, it is an address for that route alone.
CLOUD_ADDRESS = "0.0.0.0"


@frozen
class Review:
    """What a target has to say about a whole balancer."""

    size: Mapping[str, int] = field(default_factory=dict)  # figures for `plan --format json`, such as servers
    summary: str = ""  # the same in a few words, for `plan`
    findings: tuple[Finding, ...] = ()


@frozen
class BalancerPlan:
    """All that a target may build from: what this cluster publishes for one balancer, and the settings."""

    name: str
    settings: Settings
    config: BalancerConfig
    routes: tuple[Route, ...]  # sorted by key
    groups: Mapping[str, Group]  # by name
    consul: Callable[[], ConsulConnection]  # only `build` may call it
    key_pairs: Mapping[str, KeyPair] = field(default_factory=dict, repr=False)  # by a certificate's fingerprint
    recorded: RecordedOutputs = field(default_factory=dict, repr=False)  # empty in a command that reads no state

    @property
    def balancer(self) -> Balancer:
        return self.settings.balancers[self.name]

    @property
    def options(self) -> Any:
        """An instance of the target's own `options` model."""
        return self.balancer.options


def no_consul() -> NoReturn:
    """The `consul` of a plan that is not for `build`."""
    raise AssertionError("only `build` may ask for Consul's address")


@frozen
class Allocated:
    """An address or host name that the cloud chooses. It reaches a status only once `after` exist."""

    address: OutputOf
    after: tuple[Resource, ...] = ()
    is_hostname: bool = False


@frozen
class Built:
    resources: tuple[Resource, ...] = ()  # each after those that it refers to
    allocated: Mapping[str, Allocated] = field(default_factory=dict)  # by Route.object


class Target(ABC):
    name: ClassVar[str]
    support: ClassVar[Support] = Support()
    options: ClassVar[type[BaseModel] | None] = None  # the model of a balancer's settings under the key `name`
    flattens_gateways: ClassVar[bool] = False  # it serves a Gateway as the plain route that `flattened` makes of it
    # The types of resource that each stand for one server. Its address may pass to another tenant, so `sync` and
    # `watch` delete one even while a guard holds the deletions.
    server_types: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def build(self, balancer: BalancerPlan) -> Built:
        """A pure function, which must import no SDK."""

    def objections(self, route: Route, balancer: Balancer) -> Iterable[Objection]:
        """What `support` cannot express. The route has no pool address yet, and has not been through contests."""
        return ()

    def uses(self, balancer: BalancerPlan) -> Iterable[Use]:
        """What its routes take of the cloud's limits. The planner asks for one route at a time."""
        return ()

    def review(self, balancer: BalancerPlan) -> Review:
        """Its size, and findings on the whole of it. They change nothing that is published."""
        return Review()


def register_target(target: Target) -> None:
    offer_target(target.name, lambda: target)


def target_named(name: str) -> Target:
    return cast(Target, traits_of(name))


# A Gateway and its routes as one plain route, for a target that knows only hosts, paths and ports.

_NOWHERE = Rule(backend="nowhere")
_NO_SERVERS = {_NOWHERE.backend: Backend(service="")}

_Offers = dict[tuple[object, ...], list[Rule]]  # by a Gateway's listener: its rules, those that win a tie first


def is_on_gateway(route: Route) -> bool:
    return any(listener.gateway for listener in route.listeners)


def _as_plain(route: Route) -> Route:
    """One object's route as the target would get it, so that it can object to what it lacks."""
    listeners = tuple(_plain(listener, listener.rules or (_NOWHERE,)) for listener in route.listeners)
    backends = {name: _plain_backend(backend) for name, backend in route.backends.items()}
    return route.model_copy(update={"listeners": listeners, "backends": backends | _NO_SERVERS})


def with_its_gateways(route: Route) -> tuple[Route, ...]:
    """Also stand-ins for the Gateways that it joins, so that what it takes of a cloud can be counted alone."""
    opened: dict[str, list[Listener]] = {}
    for listener in route.listeners if route.kind != "Gateway" else ():
        if listener.gateway:
            opened.setdefault(listener.gateway.name, []).append(listener.model_copy(update={"rules": ()}))
    gateways = (
        route.model_copy(update={"kind": "Gateway", "namespace": namespace, "name": name, "listeners": tuple(own)})
        for ref, own in opened.items()
        for namespace, name in [ref.split("/")]
    )
    return (route, *gateways)


def flattened(routes: Sequence[Route]) -> Iterator[Route]:
    """Each Gateway takes in what has joined it. Other routes pass unchanged."""
    yield from (route for route in routes if not is_on_gateway(route))
    opened: dict[str, list[Listener]] = {}
    offers: _Offers = {}
    backends = dict(_NO_SERVERS)
    for route in sorted(filter(is_on_gateway, routes), key=seniority):
        prefix = f"{route.kind.lower()}_{route.namespace}_{route.name}_"
        backends |= {prefix + name: _plain_backend(backend) for name, backend in route.backends.items()}
        for listener in route.listeners:
            if listener.gateway and not listener.rules:
                opened.setdefault(listener.gateway.name, []).append(listener)
            offers.setdefault(_place(listener), []).extend(
                rule.sent_to(prefix + rule.backend) for rule in listener.rules
            )
    for gateway in (route for route in routes if route.kind == "Gateway"):
        listeners = tuple(_by_port(opened.get(f"{gateway.namespace}/{gateway.name}", ()), offers))
        used = {name: backends[name] for name in sorted(backends_of(listeners))}
        yield gateway.model_copy(update={"listeners": listeners, "backends": used})


def _place(listener: Listener) -> tuple[object, ...]:
    return listener.protocol, listener.address, listener.port, listener.gateway


def _plain(listener: Listener, rules: tuple[Rule, ...]) -> Listener:
    return listener.model_copy(update={"gateway": None, "rules": rules})


def _plain_backend(backend: Backend) -> Backend:
    return without_servers(backend) if backend.invalid else backend


def _by_port(opened: Sequence[Listener], offers: _Offers) -> Iterator[Listener]:
    ports: dict[tuple[object, ...], list[Listener]] = {}
    for listener in opened:
        ports.setdefault(_place(listener)[:3], []).append(listener)
    for listeners in ports.values():
        by_hostname = {one.gateway.hostname: offers[_place(one)] for one in listeners if one.gateway}
        rules = tuple(_host_rules(by_hostname)) if listeners[0].protocol == "http" else by_hostname.get(None, [])[:1]
        yield _plain(listeners[0], tuple(rules) or (_NOWHERE,))


def _host_rules(by_hostname: Mapping[str | None, Sequence[Rule]]) -> Iterator[Rule]:
    """A plain route's request never leaves its host, so each host gets a copy of the broader rules that it reaches."""
    tables: dict[str | None, dict[RuleKey, Rule]] = {hostname: {} for hostname in by_hostname}
    for hostname, rules in by_hostname.items():
        for rule in rules:
            # A more specific listener takes all of its host's requests.
            if hostname or not rule.host or rule.host not in by_hostname:
                key = path_key(None, rule.match, rule.path)
                tables.setdefault(hostname or rule.host, {}).setdefault(key, rule)
    for host, own in tables.items():
        broader = {} if host in by_hostname else tables.get(None, {})
        prefixes = [f"{key.path.rstrip('/')}/" for key in own if key.match == "prefix"]
        reached = (
            rule for key, rule in broader.items() if key not in own and not f"{key.path}/".startswith(tuple(prefixes))
        )
        served = [*own.values(), *reached] or [_NOWHERE] * bool(host)
        yield from (rule.model_copy(update={"host": host}) for rule in served)


# The one check of a route against what its balancer's target supports.

_OUTCOMES = {
    Effect.WARN: "it is served without that",
    Effect.HOLD: "remove that, or use a balancer of another target",
    Effect.CLOSE: "it is not served, since it would be open without that; use a balancer of another target",
}


def objections_to(route: Route, balancer: Balancer) -> list[Objection]:
    """A listener on an address of its own must have one, if only CLOUD_ADDRESS."""
    target, wildcards = target_named(balancer.target), []
    if Feature.GATEWAY not in target.support.features and target.flattens_gateways and is_on_gateway(route):
        route = _as_plain(route)
        if any(is_wildcard(rule.host) for listener in route.listeners for rule in listener.rules):
            wildcards = [Objection(f"the target {target.name} serves no wildcard on a Gateway; name each host")]
    return [
        *wildcards,
        *_lacking(route, target.support, target.name),
        *_too_many(route, target.support, target.name),
        *target.objections(route, balancer),
    ]


def closed(route: Route) -> Route:
    """It keeps its hosts, ports and addresses, so no broader rule takes its requests, but nothing answers them."""
    return route.model_copy(update={"backends": {name: without_servers(b) for name, b in route.backends.items()}})


def without_redirects(route: Route, balancer: Balancer) -> Route:
    """On a target that cannot redirect, such rules keep their place over HTTP with no servers. HTTPS is as it was."""
    rules = (rule for listener in route.listeners for rule in listener.rules)
    if Feature.REDIRECT in balancer.support.features or not any(rule.redirects for rule in rules):
        return route
    backends = dict(route.backends)

    def served(rule: Rule) -> Rule:
        if not rule.redirects:
            return rule
        if is_challenge(rule.path):
            return rule.without_filter(RedirectToHttps)
        name = rule.backend.removesuffix("_plain") + "_plain"  # no Service or port has an underscore in its name
        backends[name] = without_servers(route.backends[rule.backend])
        return rule.without_filter(RedirectToHttps).sent_to(name)

    def plain(listener: Listener) -> Listener:
        return listener.model_copy(update={"rules": tuple(map(served, listener.rules))})

    listeners = tuple(map(plain, route.listeners))
    used = sorted(backends_of(listeners) | login_backends(route.filters))
    return route.model_copy(update={"listeners": listeners, "backends": {name: backends[name] for name in used}})


def _lacking(route: Route, support: Support, target: str) -> Iterator[Objection]:
    if len(support.features) == len(Feature):
        return
    lacking = _features_of(route, CLOUD_ADDRESS if support.allocates_addresses else None) - support.features
    for feature in (known for known in Feature if known in lacking):
        message = f"it asks for {feature.words}, which the target {target} does not support"
        yield Objection(f"{message}; {_OUTCOMES[feature.effect]}", feature.effect)


def _too_many(route: Route, support: Support, target: str) -> Iterator[Objection]:
    if not (support.most_ports or support.most_rules or support.most_source_ranges):
        return
    for what, count, most, effect in (
        (
            "ports",
            len({(listener.protocol, listener.port) for listener in route.listeners}),
            support.most_ports,
            Effect.HOLD,
        ),
        (
            "rules",
            max((len(listener.rules) for listener in route.listeners), default=0),
            support.most_rules,
            Effect.HOLD,
        ),
        ("source ranges", len(route.source_ranges), support.most_source_ranges, Effect.CLOSE),
    ):
        if most and count > most:
            outcome = ", so it is not served" if effect is Effect.CLOSE else ""
            yield Objection(f"it has {count} {what}, and the target {target} takes {most}{outcome}; use fewer", effect)


def _features_of(route: Route, cloud_address: str | None = None) -> set[Feature]:
    """`cloud_address` is what stands for an address that the cloud allocates, on a target where it does."""
    used: list[tuple[Feature, object]] = [(Feature.CERTIFICATES, route.certificates)]
    used += [(given.feature, True) for given in route.filters if not isinstance(given, AllowClients)]
    for listener in route.listeners:
        is_alone = listener.address or (listener.port and any(rule.host is None for rule in listener.rules))
        used += [
            (Feature.SOURCE_RANGES if is_alone else Feature.HOST_SOURCE_RANGES, route.source_ranges),
            (Feature.OWN_ADDRESS, listener.address),
            (Feature.REQUESTED_ADDRESS, cloud_address and listener.address not in (None, cloud_address)),
            (Feature.SHARED_ADDRESS_PORT, listener.port and not listener.address),
            (Feature.GATEWAY, listener.gateway),
            (Feature.CLIENT_CERTIFICATES, listener.client_check),
            (Feature.TCP, listener.protocol == "tcp"),
            (Feature.HTTP, listener.protocol in ("http", "https")),
        ]
        for rule in listener.rules:
            used += [
                (Feature.PASSTHROUGH if rule.passthrough else Feature.HTTPS, listener.protocol == "https"),
                (Feature.WILDCARD_HOSTS, rule.host and rule.host.startswith("*")),
                (Feature.CANARY, rule.canary is not None),
                (Feature.WEIGHTED_BACKENDS, rule.others),
                (Feature.REQUEST_MATCHES, rule.when or rule.steering),
                (Feature.ERROR_PAGES, rule.standby),
                *((given.feature, True) for given in rule.filters),
            ]
    for backend in route.backends.values():
        used += [
            (Feature.POD_BACKENDS, backend.pods),
            (Feature.BACKEND_TLS, backend.tls),
            (Feature.BACKEND_SNI, backend.sni),
            (Feature.BACKEND_VERIFICATION, backend.verify or backend.client_certificate),
            *((given.feature, True) for given in backend.filters),
            (Feature.BACKEND_HTTP2 if backend.tls else Feature.BACKEND_H2C, backend.http2),
            (Feature.PROXY_PROTOCOL, backend.proxy_protocol),
            (Feature.PROXY_VERSION_2, backend.proxy_version == 2),
            (Feature.CLIENT_AFFINITY, backend.affinity),
            (Feature.COOKIE_AFFINITY, backend.cookie),
            (Feature.COOKIE_SCOPE, backend.cookie and (backend.cookie.domain or backend.cookie.path != "/")),
            (Feature.HASHING, backend.hash_by),
            (Feature.EXTERNAL_NAMES, backend.external),
            (Feature.TIMEOUTS, backend.connect_timeout or backend.read_timeout),
        ]
    features = {feature for feature, value in used if value}
    # A balancer's default backend has an HTTPS listener only to catch what other routes' HTTPS leaves.
    return features - {Feature.HTTPS} if route.kind == "Default" else features
