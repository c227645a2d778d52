"""What the cloud targets share: one pass over a balancer, its routes by address and port, and their servers."""

import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, Field

from exporter.frozen import frozen
from exporter.model.features import Effect, Objection
from exporter.model.findings import Finding, Findings, listed, quoted
from exporter.model.match import is_challenge, wildcard_of
from exporter.model.pools import Ring
from exporter.model.resources import OutputOf, Resource, ResourceId
from exporter.model.route import Backend, BalancerConfig, HealthCheck, Listener, Protocol, Route, Rule
from exporter.model.setting_types import Number
from exporter.model.settings import Balancer
from exporter.model.targets import (
    CLOUD_ADDRESS,
    Allocated,
    BalancerPlan,
    Built,
    Limit,
    Review,
    Tally,
    Target,
    Use,
    closed,
    flattened,
    is_on_gateway,
    objections_to,
    remedy_for,
)
from exporter.model.values import UNASSIGNED

KNOWN: dict[type[BaseModel], str] = {
    Route: "version kind namespace name shared filters listeners backends attributes certificates "
    "pre_shared_certificates created",
    Listener: "protocol address port rules keeps_http",
    Rule: "backend host path match partial passthrough canary filters weight others",
    Backend: "service service_port group node_port family all_nodes endpoints pods tls sni http2 proxy_protocol "
    "proxy_version affinity check connect_timeout read_timeout cookie",
    HealthCheck: "path host port plain interval timeout",
}


def _unknown_fields(route: Route) -> list[str]:
    """Those that the route sets, and that are not listed above."""
    rules = (rule for listener in route.listeners for rule in listener.rules)
    checks = (backend.check for backend in route.backends.values())
    parts = (route, *route.listeners, *rules, *route.backends.values(), *checks)
    return sorted({name for part in parts for name in _unknown_in(part)})


def _unknown_in(part: BaseModel) -> Iterator[str]:
    known = next(names.split() for kind, names in KNOWN.items() if isinstance(part, kind))
    fields = type(part).model_fields
    return (name for name in part.model_fields_set.difference(known) if getattr(part, name) != fields[name].default)


def digest(*parts: object, length: int = 10) -> str:
    """It is part of resources' names, so it is a stored format."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:length]


Quotas = dict[str, Annotated[Number, Field(ge=0)]]  # a target's setting, by `Limit.setting`


def quotas_among(*limits: Limit) -> AfterValidator:
    names = [limit.setting for limit in limits]

    def check(quotas: dict[str, int]) -> dict[str, int]:
        if unknown := sorted(quotas.keys() - names):
            raise ValueError(f"{unknown[0]} is no quota of this target; use {', '.join(names)}")
        return quotas

    return AfterValidator(check)


class Assembly:
    """Collects one balancer's resources, each after those that it refers to."""

    def __init__(self, plan: BalancerPlan, unbuilt: frozenset[ResourceId] = frozenset()) -> None:
        self.plan = plan
        self.unbuilt = unbuilt  # the cloud has refused them in this update, or something that they need
        self.served: dict[ResourceId, set[str]] = {}
        self.shared_ids: set[ResourceId] = set()
        self.owner = f"Balancer/{plan.name}"
        self.resources: dict[ResourceId, Resource] = {}
        self.allocated: dict[str, Allocated] = {}
        self.findings = Findings()

    def add(
        self, type: str, name: str, inputs: dict[str, Any], after: Iterable[Resource] = (), **options: Any
    ) -> Resource:
        """Inputs that are None are left out."""
        depends_on = tuple(dict.fromkeys(earlier.id for earlier in after))
        resource = Resource(type, self.logical_name(name), without_none(inputs), depends_on, **options)
        return self.resources.setdefault(resource.id, resource)

    def serves(self, resource: Resource, *routes: Route) -> Resource:
        """If it is not built, their objects get a finding."""
        self.served.setdefault(resource.id, set()).update(map(self.owner_of, routes))
        return resource

    def shared(self, resource: Resource) -> Resource:
        """If something that it needs is not built, it is assembled again, and must then do without `unbuilt`."""
        self.shared_ids.add(resource.id)
        return resource

    def recorded(self, type: str, name: str) -> Mapping[str, Any]:
        """Its outputs in the state. Empty if it is not there."""
        return self.plan.recorded.get(ResourceId(type, self.logical_name(name)), {})

    def all_recorded(self, type: str) -> Mapping[str, Mapping[str, Any]]:
        """By the names that `add` was given."""
        return self._recorded_by_type.get(type, {})

    @cached_property
    def _recorded_by_type(self) -> dict[str, dict[str, Mapping[str, Any]]]:
        by_type: dict[str, dict[str, Mapping[str, Any]]] = {}
        for (type, name), outputs in self.plan.recorded.items():
            if name.startswith(start := self.logical_name("")):
                by_type.setdefault(type, {})[name.removeprefix(start)] = outputs
        return by_type

    def logical_name(self, name: str) -> str:
        return f"{self.plan.name}/{name}"

    def cloud_name(self, name: str, limit: int = 63) -> str:
        """A name that all four clouds take. Its digest keeps `a-b/c` apart from `a/b-c`, and long names apart."""
        cluster, balancer = self.plan.settings.cluster_id, self.plan.name
        words = re.sub("[^a-z0-9]+", "-", f"k8s-{cluster}-{balancer}-{name}".lower())
        ending = digest(cluster, balancer, name)
        return f"{words[: limit - len(ending) - 1].rstrip('-')}-{ending}"

    def owner_of(self, route: Route) -> str:
        return self.owner if route.kind == "Default" else route.object


def without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    return [without_none(item) for item in value] if isinstance(value, list | tuple) else value


def without_https(route: Route, advice: str) -> Iterator[Objection]:
    """For a balancer that has no certificate."""
    secure = [listener.protocol == "https" for listener in route.listeners]
    plain = (listener for listener in route.listeners if listener.protocol == "http")
    if all(secure):
        yield Objection(f"it is not served, since it asks for HTTPS and the balancer has none; {advice}", Effect.CLOSE)
    elif (
        any(secure)
        and route.kind != "Default"
        and not any(rule.redirects for listener in plain for rule in listener.rules)
    ):
        yield Objection(f"it is served over HTTP alone; {advice}", Effect.WARN)


class CloudTarget(Target):
    flattens_gateways = True

    @abstractmethod
    def assemble(self, assembly: Assembly) -> None: ...

    @abstractmethod
    def own_objections(self, route: Route, balancer: Balancer) -> Iterable[Objection]:
        """The names and limits of this cloud, which its provider's preview does not check."""

    @abstractmethod
    def own_uses(self, site: "CloudSite", plan: BalancerPlan) -> Iterable[Use]:
        """With each limit at its default."""

    def objections(self, route: Route, balancer: Balancer) -> Iterator[Objection]:
        if unknown := _unknown_fields(route):
            advice = "it may be a restriction, so the route is not served; use a balancer of another target"
            yield Objection(f"the {self.name} target does not know {', '.join(unknown)}: {advice}", Effect.CLOSE)
        if route.attributes:
            advice = "only HAProxy's templates read them; if they restrict access, use source ranges"
            yield Objection(f"its custom-attrs have no effect on the {self.name} target: {advice}", Effect.WARN)
        yield from self.own_objections(route, balancer)

    def uses(self, balancer: BalancerPlan) -> Iterator[Use]:
        quotas: Mapping[str, int] = balancer.options.quotas
        for site in sites_of(Assembly(balancer)).values():
            for use in self.own_uses(site, balancer):
                if use.limit.setting in quotas:
                    yield use._replace(limit=replace(use.limit, most=quotas[use.limit.setting]))
                elif use.limit.most is not None:
                    yield use

    def build(self, balancer: BalancerPlan) -> Built:
        assembly = self._assembled(balancer)
        resources = dict(assembly.resources)
        for id, owners in assembly.served.items():
            resources[id] = replace(resources[id], serves=tuple(sorted(owners)))
        for id in assembly.shared_ids:
            resources[id] = replace(resources[id], fallback=partial(self._fallback, balancer, id))
        return Built(tuple(resources.values()), assembly.allocated)

    def _fallback(self, balancer: BalancerPlan, id: ResourceId, unbuilt: frozenset[ResourceId]) -> Resource:
        return self._assembled(balancer, unbuilt).resources[id]

    def _assembled(self, balancer: BalancerPlan, unbuilt: frozenset[ResourceId] = frozenset()) -> Assembly:
        assembly = Assembly(balancer, unbuilt)
        self.assemble(assembly)
        return assembly

    def review(self, balancer: BalancerPlan) -> Review:
        assembly = self._assembled(balancer)
        for limit, total in Tally(self.uses(balancer)).excesses():
            problem = f"it has {total} {limit.what}, and the limit is {limit.most}, so it gets no more"
            assembly.findings.warn(assembly.owner, f"{problem}; {remedy_for(limit, balancer.name, self.name)}")
        count = len(assembly.resources)
        findings: list[Finding] = sorted(assembly.findings)
        return Review({"resources": count}, f"{count} {self.name} resource{'s' * (count != 1)}", tuple(findings))


class CloudServer(NamedTuple):
    address: str
    port: int
    weight: int
    provider_id: str
    label: str  # its node's name, or its address


def servers_of(backend: Backend, plan: BalancerPlan, most_weight: int, family: str | None = None) -> list[CloudServer]:
    """`family` overrides the Service's preference among a node's addresses."""
    servers = [CloudServer(e.address, e.port, e.weight, e.provider_id, e.address) for e in backend.endpoints]
    group = plan.groups.get(backend.group or "")
    if group and backend.node_port:
        wants_v6 = (family or backend.family) == "IPv6"
        nodes = {node.name: node for node in group.nodes if node.addresses}
        names = list(nodes)
        if plan.config.max_backends and not backend.all_nodes:
            names = Ring(names).pick(f"{backend.service}:{backend.service_port}", plan.config.max_backends)
        for name in names:
            address = min(nodes[name].addresses, key=lambda candidate: (":" in candidate) != wants_v6)
            servers.append(CloudServer(address, backend.node_port, 1, nodes[name].provider_id, name))
    # Two nodes can report one address, and a cloud refuses the same server twice.
    distinct = {(server.address, server.port): server for server in reversed(servers) if server.port != UNASSIGNED}
    return _scaled(sorted(distinct.values()), most_weight)


def _scaled(servers: Sequence[CloudServer], most: int) -> list[CloudServer]:
    heaviest = max([most, *(server.weight for server in servers)])
    return [server._replace(weight=max(1, round(server.weight * most / heaviest))) for server in servers]


def usable_check(check: HealthCheck, paths: re.Pattern[str]) -> HealthCheck:
    """A TCP check, if the cloud takes no such path."""
    port = None if check.port == UNASSIGNED else check.port
    if check.path and not paths.fullmatch(check.path):
        return check.model_copy(update={"path": None, "host": None, "port": port})
    return check.model_copy(update={"port": port})


def unusable_checks(route: Route, paths: re.Pattern[str], rule: str) -> Iterator[Objection]:
    """`rule` says in words what `paths` match."""
    for backend in route.backends.values():
        if backend.check.path and not paths.fullmatch(backend.check.path):
            problem = f"{backend.service} gets a TCP check in place of {quoted(backend.check.path)}"
            yield Objection(f"{problem}; use a health-check path {rule}", Effect.WARN)


def some_of(names: Sequence[str]) -> str:
    return listed(names, 3)


SHARED = "shared"


@frozen(eq=False)
class Branch:
    """One rule of one route."""

    route: Route
    rule: Rule
    redirects: bool = False
    follows_tls: bool = False  # it redirects if another object brings TLS for its host
    closed: bool = False  # the target cannot serve it as it asks

    def with_rule(self, **changes: Any) -> "Branch":
        return replace(self, rule=self.rule.model_copy(update=changes))

    @property
    def backend(self) -> Backend:
        return self.route.backends[self.rule.backend]

    @property
    def name(self) -> str:
        """Of its backend, unique in the balancer."""
        return f"{self.route.object.lower()}/{self.rule.backend}"

    @property
    def answers_challenges(self) -> bool:
        """A certificate authority must reach these paths, over HTTP and from anywhere."""
        return is_challenge(self.rule.path)

    @property
    def limits_clients(self) -> bool:
        return bool(self.route.source_ranges or self.route.denied_ranges) and not self.answers_challenges

    @property
    def is_shut(self) -> bool:
        return self.rule.blocked or self.closed

    @property
    def is_restricted(self) -> bool:
        return self.limits_clients or (self.is_shut and not self.answers_challenges)

    @property
    def forwards(self) -> bool:
        return not (self.is_shut or self.redirects)


def refusal_of(branch: Branch | None) -> int:
    """The status for a rule that is shut, or for none."""
    return 404 if branch is None else 403 if branch.rule.blocked else 503


@dataclass
class Entrance:
    """One port of a site."""

    protocol: Protocol
    port: int
    branches: list[Branch] = field(default_factory=list)

    @property
    def name(self) -> str:
        """It stays the same when the port changes from TCP to HTTP, since both cannot exist at once."""
        return f"{'udp' if self.protocol == 'udp' else 'tcp'}-{self.port}"

    @property
    def routes_requests(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def routes(self) -> list[Route]:
        return list({branch.route.object: branch.route for branch in self.branches}.values())


@dataclass
class CloudSite:
    """One address. Where the cloud allocates addresses, it is named after its route, so that no edit renames it."""

    name: str
    address: str | None  # None: the cloud chooses
    entrances: dict[str, Entrance] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)  # by object

    def entrance(self, protocol: Protocol, port: int) -> Entrance:
        wanted = Entrance(protocol, port)
        return self.entrances.setdefault(wanted.name, wanted)

    @cached_property
    def tenants(self) -> dict[str, set[str]]:
        """The namespaces that name each host, on any port. A solver or a canary makes none a host's tenant."""
        by_host: dict[str, set[str]] = {}
        for branch in (branch for entrance in self.entrances.values() for branch in entrance.branches):
            if branch.rule.host and branch.rule.canary is None and not branch.answers_challenges:
                by_host.setdefault(branch.rule.host, set()).add(branch.route.namespace)
        return by_host

    def allocations(
        self, address: OutputOf, listeners: Mapping[str, Resource | None], is_hostname: bool = False
    ) -> dict[str, Allocated]:
        """Each route's status waits for its own listeners, which are given by their entrances' names."""
        waits: dict[str, list[Resource]] = {owner: [] for owner in self.routes}
        for name, listener in listeners.items():
            for route in self.entrances[name].routes:
                waits[route.object] += [listener] if listener else []
        return {owner: Allocated(address, tuple(after), is_hostname) for owner, after in waits.items()}


def sites_of(assembly: Assembly) -> dict[str, CloudSite]:
    """The shared site is always there, so that it keeps its address while nothing uses it."""
    plan, config = assembly.plan, assembly.plan.config
    sites = {SHARED: CloudSite(SHARED, _chosen(config.address))}
    for published in flattened([_servable(route, plan.balancer) for route in plan.routes]):
        # A held route may date from another target, and ask for what this one cannot do. It keeps only its place.
        is_closed = any(objection.effect is not Effect.WARN for objection in objections_to(published, plan.balancer))
        route = closed(published) if is_closed else published
        # The planner has closed it, and its lists may be just what the cloud has no room for.
        is_closed |= bool(route.source_ranges or route.denied_ranges) and route == closed(route)
        for listener in route.listeners:
            own = route.object.lower() if plan.balancer.support.allocates_addresses else listener.address
            name = own if listener.address and own else SHARED
            site = sites.setdefault(name, CloudSite(name, _chosen(listener.address)))
            site.routes[route.object] = route
            entrance = site.entrance(listener.protocol, config.endpoint_of(listener)[1])
            if entrance.protocol == listener.protocol:
                entrance.branches += _branches(route, listener, config, is_closed)
    _share_with_https(sites[SHARED], config.http_port, config.https_port)
    return sites


def _servable(route: Route, balancer: Balancer) -> Route:
    """A route on a Gateway that dates from another target must not close the others there. It loses its own rules."""
    if not (is_on_gateway(route) and route.backends):
        return route
    if all(objection.effect is Effect.WARN for objection in objections_to(route, balancer)):
        return route
    listeners = (
        listener.model_copy(update={"rules": tuple(map(_bare, listener.rules))}) for listener in route.listeners
    )
    return closed(route).model_copy(update={"listeners": tuple(listeners)})


def _bare(rule: Rule) -> Rule:
    return Rule(backend=rule.backend, host=rule.host, path=rule.path, match=rule.match)


def close_unredirected(
    site: CloudSite, assembly: Assembly, no_https: str | None, can_redirect: Callable[[str | None], bool]
) -> None:
    """What the cloud cannot redirect, it does not serve over HTTP. `no_https` is advice, if it has no certificate."""
    for entrance in site.entrances.values():
        for place, branch in enumerate(entrance.branches):
            host = branch.rule.host
            if not branch.redirects or (not no_https and can_redirect(host)):
                continue
            entrance.branches[place] = replace(branch, redirects=False, closed=True)
            problem, way_out = f"{host or 'a rule without a host'} is not served", 'or set ssl-redirect to "false"'
            if no_https:
                problem += ", since it asks for HTTPS and the balancer has none"
                assembly.findings.error(branch.route.object, f"{problem}; {no_https}, {way_out}")
            else:
                problem += f" over HTTP, since balancer {assembly.plan.name} cannot redirect it to HTTPS"
                assembly.findings.warn(branch.route.object, f"{problem}; name each host, {way_out}")


def _chosen(address: str | None) -> str | None:
    return None if address == CLOUD_ADDRESS else address


def _branches(route: Route, listener: Listener, config: BalancerConfig, is_closed: bool) -> Iterator[Branch]:
    for rule in listener.rules:
        branch = Branch(route, rule)
        may_redirect = listener.protocol == "http" and not (branch.answers_challenges or rule.blocked)
        yield replace(
            branch,
            redirects=may_redirect and rule.redirects,
            follows_tls=may_redirect and config.ssl_redirect and not listener.keeps_http,
            closed=is_closed,
        )


def _share_with_https(site: CloudSite, http_port: int, https_port: int) -> None:
    """One Ingress's TLS host also serves, and redirects, the paths that other objects have on that host.

    A wildcard does the same for the hosts of its own namespace.
    """
    plain, secure = site.entrances.get(f"tcp-{http_port}"), site.entrances.get(f"tcp-{https_port}")
    if not (plain and secure):
        return
    taken = {(secured.route.object, secured.rule.host) for secured in secure.branches}
    by_host: dict[str, list[Branch]] = {}
    for branch in secure.branches:
        if branch.rule.host and branch.rule.canary is None and not branch.answers_challenges:
            by_host.setdefault(branch.rule.host, []).append(branch)
    tenants = {host: {sibling.route.namespace for sibling in branches} for host, branches in by_host.items()}
    with_tls = {host: {sibling.route.namespace for sibling in by_host[host] if _ends_tls(sibling)} for host in by_host}
    for place, branch in enumerate(plain.branches):
        host, namespace = branch.rule.host, branch.route.namespace
        if not host or not (host in by_host or namespace in tenants.get(wildcard_of(host), ())):
            continue
        is_wanted = namespace in tenants.get(host, ()) or not branch.answers_challenges
        if is_wanted and (branch.route.object, host) not in taken:
            secure.branches.append(replace(branch, redirects=False))
        if branch.follows_tls and (with_tls.get(host) or namespace in with_tls.get(wildcard_of(host), ())):
            plain.branches[place] = replace(branch, redirects=True)


def _ends_tls(branch: Branch) -> bool:
    return branch.route.kind == "Ingress" and not branch.rule.passthrough
