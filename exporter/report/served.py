"""What the fleet serves, worked out from the balancers' keys as their agents would, with any agent's live health."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from exporter.agent.live_health import LiveBackend, LiveCertificate, LiveHealth, LiveRoute
from exporter.model.balancer_keys import parse_key
from exporter.model.routes import BalancerConfig, decode_claims
from exporter.model.targets import CLOUD_ADDRESS
from exporter.targets.haproxy.listing import ServedBackend, merged_routes
from exporter.targets.haproxy.merged import Merged
from exporter.targets.haproxy.reader import Reader


@dataclass(frozen=True)
class Served:
    """One balancer, or one of the separate load balancers that a cloud builds for it."""

    balancer: str
    merged: Merged
    configs: Mapping[str, BalancerConfig]  # by cluster
    live: LiveHealth | None = None

    def live_route(self, backend: ServedBackend) -> LiveRoute | None:
        return self._live_routes.get(backend.source.key)

    def health(self, backend: ServedBackend) -> LiveBackend | None:
        route, defined = self.live_route(backend), backend.source.route.backends
        return (
            next((each for each in route.backends if defined.get(each.key) == backend.backend), None) if route else None
        )

    def certificate(self, host: str | None) -> LiveCertificate | None:
        return self._live_certificates.get(host or "")

    @cached_property
    def _live_routes(self) -> dict[str, LiveRoute]:
        return {each.key: each for each in self.live.routes} if self.live else {}

    @cached_property
    def _live_certificates(self) -> dict[str, LiveCertificate]:
        return {each.host: each for each in self.live.tls} if self.live else {}


def served_balancers(kv_prefix: str, values: Mapping[str, str], agents: Sequence[LiveHealth] = ()) -> list[Served]:
    by_balancer: dict[str, dict[str, str]] = {}
    for key, value in values.items():
        if place := parse_key(kv_prefix, key):
            by_balancer.setdefault(place.balancer, {})[key] = value
    live = {each.balancer: each for each in agents}
    found = []
    for name, keys in sorted(by_balancer.items()):
        reader = Reader(kv_prefix, name)
        configs = reader.read({key: value for key, value in keys.items() if "/routes/" not in key}).configs
        in_a_cloud = any(config.address == CLOUD_ADDRESS for config in configs.values())
        for part in _separately(kv_prefix, keys) if in_a_cloud else [keys]:
            found.append(Served(name, merged_routes(kv_prefix, name, part), configs, live.get(name)))
    return found


def _separately(kv_prefix: str, values: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Consul does not know the addresses that a cloud chose, so routes that only seem to share one are kept apart."""
    shared: dict[str, dict[str, str]] = {}
    routes: dict[tuple[str, str], dict[str, str]] = {}
    for key, value in values.items():
        place = parse_key(kv_prefix, key)
        assert place
        if place.part != "routes":
            shared.setdefault(place.cluster, {})[key] = value
        else:
            route = decode_claims(value)
            routes.setdefault((place.cluster, key if route and route.leases else ""), {})[key] = value
    return (shared.get(cluster, {}) | found for (cluster, _), found in sorted(routes.items()))
