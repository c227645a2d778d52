"""What the planner's phases read: the objects to plan, the published routes, and the balancers' own addresses."""

import hashlib
import ipaddress
import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

from exporter.frozen import frozen
from exporter.model.claims import Claim, Slot, address_claim, route_claims
from exporter.model.codec import ROUTE_VERSION, D, UnreadableDocument, decode, decode_claims, read_route
from exporter.model.keys import BalancerKey, config_key, parse_key, route_key
from exporter.model.match import is_challenge
from exporter.model.objects import Namespaced, Snapshot
from exporter.model.pools import Pool, networks_of
from exporter.model.published import Published
from exporter.model.route import VERSION, BalancerConfig, InClusterAgent, Route
from exporter.model.settings import InCluster, Settings
from exporter.model.targets import CLOUD_ADDRESS
from exporter.planner.guards import Guards, Marker, markers
from exporter.planner.nodes import Nodes
from exporter.planner.result import Verdict
from exporter.sources.registry import SOURCES

# A full run plans every object. An incremental one leaves out those that are at rest.

Tenant = tuple[str, str]  # a balancer and a namespace


@dataclass
class Rest:
    """What the objects that are left out add up to. Each of them is published just as it would be planned."""

    flags: set[int] = field(default_factory=set)  # of those that the deletion guard counts
    groups: Counter[tuple[str, str]] = field(default_factory=Counter)  # by balancer and name: how many routes use it
    leases: Counter[str] = field(default_factory=Counter)  # by address, in any cluster
    addresses: dict[Tenant, Counter[str]] = field(default_factory=dict)
    ports: Counter[Tenant] = field(default_factory=Counter)
    rules: Counter[Tenant] = field(default_factory=Counter)
    routes: dict[str, dict[str, Route]] = field(default_factory=dict)  # by balancer and key


@frozen
class Scope:
    part: Snapshot  # the objects to plan. Those that they point to are looked up in the whole snapshot.
    nodes: Nodes
    rest: Rest = field(default_factory=Rest)
    # Encloses the work for one owner. A full run does nothing with it; an incremental one learns who read what.
    working_on: Callable[[str], AbstractContextManager[object]] = nullcontext


# What is published, as every phase of planning the balancers sees it.


@frozen
class StoredRoute:
    key: str
    balancer: str
    cluster: str
    owner: str
    route: Route | None  # None: it is malformed
    outline: Route | None = None  # of one that this release cannot read whole: enough of it for its claims
    is_older: bool = False  # in an older format

    @property
    def occupant(self) -> Route | None:
        """What its claims are read from."""
        return self.outline or self.route

    @property
    def namespace(self) -> str:
        return self.occupant.namespace if self.occupant else namespace_of(self.owner)


def _stored_route(key: str, place: BalancerKey, value: str) -> StoredRoute:
    try:
        route, version, unknown = read_route(value)
    except UnreadableDocument:
        return StoredRoute(key, place.balancer, place.cluster, route_owner(place), None, decode_claims(value))
    outline = route if unknown else None
    return StoredRoute(key, place.balancer, place.cluster, route_owner(place), route, outline, version < ROUTE_VERSION)


def route_owner(place: BalancerKey) -> str:
    """A route's key names its object, so it needs no flags to be found. Its kind may be a later release's."""
    kind, _, name = place.name.partition("/")
    if kind == "default":
        return default_backend_owner(place.balancer)
    return f"{next((source for source in SOURCES if source.lower() == kind), kind)}/{name}"


def default_backend_owner(balancer: str) -> str:
    return f"Balancer/{balancer}"


def namespace_of(owner: str) -> str:
    """Empty for an owner that has none."""
    parts = owner.split("/")
    return parts[1] if len(parts) == 3 else ""


def is_solver(route: Route | None) -> bool:
    """Whether it does nothing but answer ACME challenges, as the Ingresses that cert-manager makes and deletes do."""
    listeners = route.listeners if route else ()
    return bool(listeners) and all(
        listener.rules and all(is_challenge(rule.path) for rule in listener.rules) for listener in listeners
    )


class OwnAddresses:
    """Those of every cluster's balancers and agents."""

    def __init__(
        self, settings: Settings, nodes: Nodes, configs: Sequence[BalancerConfig], leases: Collection[str]
    ) -> None:
        self._settings, self._nodes = settings, nodes
        self._fixed = {address for config in configs for address in config.addresses}
        self._pools = Pool(())
        for text in {text for config in configs for text in (*config.pool, *config.shared_pool)}:
            with suppress(ValueError):  # junk in another cluster's config
                self._pools.ranges += Pool([text]).ranges
        self.stray_leases = frozenset(address for address in leases if address not in self._pools)
        agents = [balancer.kubernetes for balancer in settings.balancers.values() if balancer.kubernetes]
        self._status_ports = {agent.status_port for agent in agents}
        self._peers = {peer for agent in agents for peer in agent.peers}

    def objection(self, balancer: str, address: str, port: int) -> str | None:
        """Why no pod backend may be there, whatever the settings allow."""
        parsed = ipaddress.ip_address(address)
        if parsed.is_unspecified or parsed.is_link_local or parsed.is_multicast:
            return "is no pod's address"
        if address in self._fixed:
            return "is a balancer's own address"
        if address in self.stray_leases or self._pools.has(parsed):
            return "is an address that a balancer leases out"
        if parsed.is_loopback and not self._is_on_loopback(balancer):
            return "is the balancer's own host"
        if port in self._status_ports and (address in self._peers or self._nodes.has_address(address)):
            return "is the status port of a balancer's agent"
        return None

    def is_status_port(self, port: int) -> bool:
        return port in self._status_ports

    def barred_networks(self, balancer: str) -> tuple[str, ...]:
        """The IPv4 addresses that `objection` refuses, for a name that only the balancer resolves."""
        ranges = ["0.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3", *self._fixed, *self.stray_leases]
        ranges += [span.text for span in self._pools.ranges] + (
            [] if self._is_on_loopback(balancer) else ["127.0.0.0/8"]
        )
        return tuple(network for network in networks_of(ranges) if ":" not in network)

    def _is_on_loopback(self, balancer: str) -> bool:
        """A balancer that is being tried out on one machine has its backends there too."""
        configured = self._settings.balancers.get(balancer)
        return bool(configured and configured.address and ipaddress.ip_address(configured.address).is_loopback)


@frozen
class Move:
    """Of a balancer that this cluster has published at other addresses than its settings now give."""

    old: tuple[str, ...]
    addresses: tuple[str, ...]  # the old and the new, in the order in which they came
    behind: tuple[str, ...]  # the clusters that serve an old address, and not yet the new one
    ending: Verdict  # gives the old addresses up


@frozen
class Context:
    settings: Settings
    snapshot: Snapshot
    published: Published
    guards: Guards
    now: datetime
    scope: Scope
    kept: Mapping[str, Route] = field(default_factory=dict)  # by key: what a guard keeps of a route

    @property
    def nodes(self) -> Nodes:
        return self.scope.nodes

    @cached_property
    def marker(self) -> Marker:
        """This cluster's, as it is published."""
        return markers(self.settings.kv_prefix, self.published).get(self.settings.cluster_id, Marker())

    @cached_property
    def objects(self) -> dict[str, Namespaced]:
        """Those of the scope that can have a route, by owner."""
        planned = self.scope.part.objects
        return {
            candidate.owner: candidate
            for candidate in planned
            if isinstance(candidate, Namespaced) and candidate.kind in SOURCES
        }

    @cached_property
    def moves(self) -> dict[str, Move]:
        """By balancer."""
        settings, moves = self.settings, {}
        in_settings = {balancer.address for balancer in settings.balancers.values()} | {CLOUD_ADDRESS}
        for name, balancer in settings.balancers.items():
            stored = {place.cluster: config for place, config in self.stored_configs.values() if place.balancer == name}
            had = stored[settings.cluster_id].addresses if settings.cluster_id in stored else ()
            old = tuple(address for address in had if address not in in_settings)
            if not old or balancer.support.one_cluster:
                continue
            addresses = tuple(address for address in (*had, balancer.address) if address in (*old, balancer.address))
            behind = tuple(
                cluster
                for cluster, config in stored.items()
                if cluster != settings.cluster_id and balancer.address not in config.addresses
                if not set(old).isdisjoint(config.addresses)
            )
            reason = f"balancer {name} gives up {', '.join(old)}."
            ending = self.guards.verdict("address", "hold", reason, [name, old, balancer.address])
            moves[name] = Move(old, addresses, behind, replace(ending, approved=ending.approved and not behind))
        return moves

    @cached_property
    def configs(self) -> dict[str, BalancerConfig]:
        configs = {
            name: BalancerConfig(
                version=VERSION,
                address=balancer.address or CLOUD_ADDRESS,
                http_port=balancer.http_port,
                https_port=balancer.https_port,
                weight=self.settings.weight,
                max_backends=balancer.max_backends,
                pool=self.settings.pools.get(name, ()),
                shared_pool=balancer.shared_pool,
                agent=_agent(self.settings.in_cluster_balancers.get(name)),
                ssl_redirect=balancer.ssl_redirect,
                headers=balancer.header_changes,
                hsts=balancer.hsts or None,
                isolates_hosts=balancer.host_sharing == "namespace",
                trusted_proxies=tuple(sorted({*balancer.trusted_proxies})),
                accept_proxy_protocol=tuple(sorted({*balancer.accept_proxy_protocol})),
            )
            for name, balancer in self.settings.balancers.items()
        }
        moving = {name: move for name, move in self.moves.items() if not move.ending.approved}
        return configs | {name: configs[name].at(move.addresses) for name, move in moving.items()}

    @cached_property
    def allocating(self) -> frozenset[str]:
        """The balancers whose addresses a cloud gives out."""
        return frozenset(
            name for name, balancer in self.settings.balancers.items() if balancer.support.allocates_addresses
        )

    @cached_property
    def claim_configs(self) -> dict[str, BalancerConfig]:
        """Balancers that have no address yet are told apart by name."""
        return {
            name: config.model_copy(update={"address": f"balancer {name}"}) if name in self.allocating else config
            for name, config in self.configs.items()
        }

    @cached_property
    def stored_keys(self) -> dict[str, BalancerKey]:
        parsed = ((key, parse_key(self.settings.kv_prefix, key)) for key in self.published.entries)
        return {key: place for key, place in sorted(parsed, key=lambda pair: pair[0]) if place}

    @cached_property
    def stored_routes(self) -> list[StoredRoute]:
        """Of every cluster, apart from those on another cluster's own cloud balancer."""
        return [
            _stored_route(key, place, self.published.entries[key].value)
            for key, place in self.stored_keys.items()
            if place.part == "routes" and not self._is_apart(place)
        ]

    @cached_property
    def stored_configs(self) -> dict[str, tuple[BalancerKey, BalancerConfig]]:
        return {
            key: (place, config)
            for key, place in self.stored_keys.items()
            if place.part == "config" and (config := self.read(BalancerConfig, key))
        }

    @cached_property
    def own_routes(self) -> dict[str, list[StoredRoute]]:
        """This cluster's, by owner."""
        by_owner: dict[str, list[StoredRoute]] = {}
        for stored in self.stored_routes:
            if stored.cluster == self.settings.cluster_id:
                by_owner.setdefault(stored.owner, []).append(stored)
        return by_owner

    @cached_property
    def joined_routes(self) -> list[StoredRoute]:
        """This cluster's that are on a Gateway's address, of the objects that still exist."""
        owners = (owner for owner, subject in self.objects.items() if SOURCES[subject.kind].joins)
        return [stored for owner in owners for stored in self.own_routes.get(owner, ())]

    @cached_property
    def pod_services_left_behind(self) -> frozenset[str]:
        """The Services whose pods are published by a route whose object is gone, as in a rename."""
        gone = (
            stored.route for owner, routes in self.own_routes.items() if owner not in self.objects for stored in routes
        )
        return frozenset(
            backend.service for route in gone if route for backend in route.backends.values() if backend.pods
        )

    @cached_property
    def foreign_routes(self) -> list[StoredRoute]:
        return [stored for stored in self.stored_routes if stored.cluster != self.settings.cluster_id]

    @cached_property
    def own_addresses(self) -> OwnAddresses:
        configs = [*self.configs.values(), *(config for _, config in self.stored_configs.values())]
        routes = [stored.occupant for stored in self.stored_routes if stored.balancer not in self.allocating]
        leases = {address for route in routes if route for address in route.leases}
        return OwnAddresses(self.settings, self.nodes, configs, leases)

    def read(self, kind: type[D], key: str) -> D | None:
        try:
            return decode(kind, self.published.entries[key].value)
        except (KeyError, UnreadableDocument):
            return None

    def config_of(self, stored: StoredRoute) -> BalancerConfig | None:
        """The settings that a published route's claims are read with."""
        ours = self.claim_configs.get(stored.balancer)
        if ours and stored.cluster == self.settings.cluster_id:
            return ours
        stored_config = self.stored_configs.get(config_key(self.settings.kv_prefix, stored.balancer, stored.cluster))
        theirs = stored_config[1] if stored_config else ours
        # Clusters that have an address in common contest the same hosts and ports, however far each has moved.
        if ours and theirs and ours.address != theirs.address and not set(ours.addresses).isdisjoint(theirs.addresses):
            return theirs.at(ours.addresses)
        return theirs

    def claims_of(self, balancer: str, route: Route) -> list[Claim]:
        """Of a route of this cluster."""
        if balancer in self.allocating and route.leases:
            # The cloud builds a balancer for it alone, so only an address that it requests can clash.
            return [
                Claim(Slot("address", address), route.object) for address in route.leases if address != CLOUD_ADDRESS
            ]
        return route_claims(route, self.settings.cluster_id, self.claim_configs[balancer])

    def stored_claims(self, stored: StoredRoute) -> list[Claim]:
        route, config = self.kept.get(stored.key) or stored.occupant, self.config_of(stored)
        if route and stored.cluster == self.settings.cluster_id and stored.balancer in self.configs:
            return self.claims_of(stored.balancer, route)
        if route and config:
            return route_claims(route, stored.cluster, config)
        return [address_claim(address, "", stored.cluster) for address in (route.leases if route else ())]

    def key_of(self, balancer: str, route: Route) -> str:
        settings = self.settings
        return route_key(settings.kv_prefix, balancer, settings.cluster_id, route.kind, route.namespace, route.name)

    def _is_apart(self, place: BalancerKey) -> bool:
        if place.cluster == self.settings.cluster_id:
            return False
        stored_config = self.stored_configs.get(config_key(self.settings.kv_prefix, place.balancer, place.cluster))
        return place.balancer in self.allocating or bool(stored_config and stored_config[1].address == CLOUD_ADDRESS)


def _agent(wanted: InCluster | None) -> InClusterAgent | None:
    if wanted is None:
        return None
    # Pulumi hands mappings over sorted, and a file has them in any order.
    text = json.dumps(wanted.model_dump(by_alias=True, exclude_defaults=True, exclude={"clusters"}), sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return InClusterAgent(namespace=wanted.namespace, image=wanted.image, digest=digest)
