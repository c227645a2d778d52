"""What every step of planning the balancers reads."""

import hashlib
import json
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from exporter.model.balancer_keys import BalancerKey, config_key, parse_key, route_key
from exporter.model.keys import cluster_owner
from exporter.model.objects import Snapshot
from exporter.model.published import Published
from exporter.model.routes import VERSION, BalancerConfig, D, InClusterAgent, Route, UnreadableDocument, decode
from exporter.model.settings import InCluster, Settings
from exporter.model.targets import CLOUD_ADDRESS
from exporter.plan.guards.verdicts import Guards
from exporter.sources.registry import SOURCES


@dataclass(frozen=True)
class StoredRoute:
    key: str
    balancer: str
    cluster: str
    owner: str
    route: Route | None  # None: junk, or of a newer version


@dataclass(frozen=True)
class Context:
    settings: Settings
    snapshot: Snapshot
    published: Published
    guards: Guards
    pretending: dict[str, datetime]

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
    def stored_keys(self) -> dict[str, BalancerKey]:
        parsed = ((key, parse_key(self.settings.kv_prefix, key)) for key in self.published.entries)
        return dict(sorted((key, place) for key, place in parsed if place))

    @cached_property
    def stored_routes(self) -> list[StoredRoute]:
        """Of every cluster."""
        return [
            StoredRoute(key, place.balancer, place.cluster, _owner(place), self.read(Route, key))
            for key, place in self.stored_keys.items()
            if place.part == "routes"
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

    def read(self, kind: type[D], key: str) -> D | None:
        try:
            return decode(kind, self.published.entries[key].value)
        except (KeyError, UnreadableDocument):
            return None

    def config_of(self, stored: StoredRoute) -> BalancerConfig | None:
        """The settings that a published route is served with."""
        ours = self.configs.get(stored.balancer)
        found = self.stored_configs.get(config_key(self.settings.kv_prefix, stored.balancer, stored.cluster))
        return found[1] if found and not (ours and stored.cluster == self.settings.cluster_id) else ours

    def key_of(self, balancer: str, route: Route) -> str:
        settings = self.settings
        return route_key(settings.kv_prefix, balancer, settings.cluster_id, route.kind, route.namespace, route.name)


def default_backend_owner(balancer: str) -> str:
    return f"Balancer/{balancer}"


def _agent(wanted: InCluster | None) -> InClusterAgent | None:
    if wanted is None:
        return None
    # Pulumi hands mappings over sorted, and a file has them in any order.
    text = json.dumps(wanted.model_dump(by_alias=True, exclude_defaults=True, exclude={"clusters"}), sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return InClusterAgent(namespace=wanted.namespace, image=wanted.image, digest=digest)


def _owner(place: BalancerKey) -> str:
    """A route's key names its object, so it needs no flags to be found."""
    kind, _, name = place.name.partition("/")
    if kind == "default":
        return default_backend_owner(place.balancer)
    known = next((each for each in SOURCES if each.lower() == kind), None)
    return f"{known}/{name}" if known else cluster_owner(place.cluster)
