"""Sorts a balancer's routes by the address and port that they listen on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from exporter.model.features import Effect
from exporter.model.fields import ACME_PATH
from exporter.model.objections import closed, objections_to
from exporter.model.resources import OutputOf, Resource
from exporter.model.routes import Backend, Listener, Protocol, Route, Rule
from exporter.model.targets import CLOUD_ADDRESS, Allocated, BalancerPlan

SHARED = "shared"


@dataclass(frozen=True)
class Branch:
    """One rule of one route."""

    route: Route
    rule: Rule
    redirects: bool = False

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
        return self.rule.path.startswith(ACME_PATH)

    @property
    def limits_clients(self) -> bool:
        return bool(self.route.source_ranges or self.route.denied_ranges) and not self.answers_challenges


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
        return list({each.route.object: each.route for each in self.branches}.values())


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

    def allocations(
        self, address: OutputOf, listeners: Mapping[str, Resource | None], is_hostname: bool = False
    ) -> dict[str, Allocated]:
        """Each route's status waits for its own listeners, which are given by their entrances' names."""
        waits: dict[str, list[Resource]] = {owner: [] for owner in self.routes}
        for name, listener in listeners.items():
            for route in self.entrances[name].routes:
                waits[route.object] += [listener] if listener else []
        return {owner: Allocated(address, tuple(after), is_hostname) for owner, after in waits.items()}


def sites_of(plan: BalancerPlan) -> dict[str, CloudSite]:
    """The shared site is always there, so that it keeps its address while nothing uses it."""
    config = plan.config
    sites = {SHARED: CloudSite(SHARED, _chosen(config.address))}
    for route in (_servable(each, plan) for each in plan.routes):
        for listener in route.listeners:
            own = route.object.lower() if plan.balancer.support.allocates_addresses else listener.address
            name = own if listener.address and own else SHARED
            site = sites.setdefault(name, CloudSite(name, _chosen(listener.address)))
            site.routes[route.object] = route
            entrance = site.entrance(listener.protocol, config.endpoint_of(listener)[1])
            if entrance.protocol == listener.protocol:
                entrance.branches += _branches(route, listener)
    _share_with_https(sites[SHARED], config.http_port, config.https_port)
    return sites


def _chosen(address: str | None) -> str | None:
    return None if address == CLOUD_ADDRESS else address


def _servable(route: Route, plan: BalancerPlan) -> Route:
    """A held route may date from another target, and ask for what this one cannot do. It keeps only its place."""
    return route if all(each.effect is Effect.WARN for each in objections_to(route, plan.balancer)) else closed(route)


def _branches(route: Route, listener: Listener) -> Iterator[Branch]:
    redirected = set(listener.redirect_hosts)
    for rule in listener.rules:
        branch = Branch(route, rule)
        redirects = rule.host in redirected and not (branch.answers_challenges or rule.blocked)
        yield replace(branch, redirects=redirects)


def _share_with_https(site: CloudSite, http_port: int, https_port: int) -> None:
    """One Ingress's TLS host also serves the paths that other Ingresses have on that host."""
    plain, secure = site.entrances.get(f"tcp-{http_port}"), site.entrances.get(f"tcp-{https_port}")
    if plain and secure:
        taken = {(each.route.object, each.rule.host) for each in secure.branches}
        hosts = {host for _, host in taken if host}
        secure.branches += [
            replace(each, redirects=False)
            for each in plain.branches
            if each.rule.host in hosts and (each.route.object, each.rule.host) not in taken
        ]
