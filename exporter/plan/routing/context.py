"""What every phase of planning the balancers reads."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property

from exporter.model.balancer_keys import BalancerKey, config_key, parse_key, route_key
from exporter.model.claims import Claim, Slot, address_claim, route_claims
from exporter.model.objects import Namespaced, Snapshot
from exporter.model.published import Published
from exporter.model.routes import VERSION, BalancerConfig, D, InClusterAgent, Route, UnreadableDocument, decode
from exporter.model.settings import InCluster, Settings
from exporter.model.targets import CLOUD_ADDRESS
from exporter.plan.guards.verdicts import Guards
from exporter.plan.routing.off_limits import OwnAddresses
from exporter.plan.routing.stored import StoredRoute, read_route
from exporter.plan.scope import Scope
from exporter.sources.registry import SOURCES


@dataclass(frozen=True)
class Context:
    settings: Settings
    snapshot: Snapshot
    published: Published
    guards: Guards
    pretending: dict[str, datetime]
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    given_scope: Scope | None = None  # None: the whole snapshot
    kept: Mapping[str, Route] = field(default_factory=dict)  # by key: what a guard keeps of a route

    @cached_property
    def scope(self) -> Scope:
        return self.given_scope or Scope(self.snapshot)

    @cached_property
    def objects(self) -> dict[str, Namespaced]:
        """Those of the scope that can have a route, by owner."""
        found = self.scope.part.objects
        return {each.owner: each for each in found if isinstance(each, Namespaced) and each.kind in SOURCES}

    @cached_property
    def configs(self) -> dict[str, BalancerConfig]:
        return {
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
            )
            for name, balancer in self.settings.balancers.items()
        }

    @cached_property
    def allocating(self) -> frozenset[str]:
        """The balancers whose addresses a cloud gives out."""
        return frozenset(name for name, each in self.settings.balancers.items() if each.support.allocates_addresses)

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
        return {key: place for key, place in sorted(parsed, key=lambda each: each[0]) if place}

    @cached_property
    def stored_routes(self) -> list[StoredRoute]:
        """Of every cluster, apart from those on another cluster's own cloud balancer."""
        return [
            read_route(key, place, self.published.entries[key].value)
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
        found: dict[str, list[StoredRoute]] = {}
        for stored in self.stored_routes:
            if stored.cluster == self.settings.cluster_id:
                found.setdefault(stored.owner, []).append(stored)
        return found

    @cached_property
    def foreign_routes(self) -> list[StoredRoute]:
        return [stored for stored in self.stored_routes if stored.cluster != self.settings.cluster_id]

    @cached_property
    def own_addresses(self) -> OwnAddresses:
        configs = [*self.configs.values(), *(config for _, config in self.stored_configs.values())]
        routes = [each.occupant for each in self.stored_routes if each.balancer not in self.allocating]
        leases = {address for route in routes if route for address in route.leases}
        return OwnAddresses(self.settings, self.snapshot, configs, leases)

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
        found = self.stored_configs.get(config_key(self.settings.kv_prefix, stored.balancer, stored.cluster))
        return found[1] if found else ours

    def claims_of(self, balancer: str, route: Route) -> list[Claim]:
        """Of a route of this cluster."""
        if balancer in self.allocating and route.leases:
            # The cloud builds a balancer for it alone, so only an address that it requests can clash.
            return [Claim(Slot("address", each), route.object) for each in route.leases if each != CLOUD_ADDRESS]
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
        found = self.stored_configs.get(config_key(self.settings.kv_prefix, place.balancer, place.cluster))
        return place.balancer in self.allocating or bool(found and found[1].address == CLOUD_ADDRESS)


def _agent(wanted: InCluster | None) -> InClusterAgent | None:
    if wanted is None:
        return None
    # Pulumi hands mappings over sorted, and a file has them in any order.
    text = json.dumps(wanted.model_dump(by_alias=True, exclude_defaults=True, exclude={"clusters"}), sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return InClusterAgent(namespace=wanted.namespace, image=wanted.image, digest=digest)
