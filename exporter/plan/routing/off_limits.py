"""Where no pod backend may be. A tenant writes its own EndpointSlices, and could point one back at a balancer."""

import ipaddress
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from exporter.model.fields import canonical_address, is_address
from exporter.model.objects import Snapshot
from exporter.model.pools import Pool
from exporter.model.routes import BalancerConfig
from exporter.model.settings import Settings
from exporter.sources.endpoints import OffLimits


class OwnAddresses:
    """Those of every cluster's balancers and agents."""

    def __init__(
        self, settings: Settings, snapshot: Snapshot, configs: Sequence[BalancerConfig], leases: Collection[str]
    ) -> None:
        self._settings, self._snapshot = settings, snapshot
        self._fixed = {config.address for config in configs}
        self._pools = Pool(())
        for text in {text for config in configs for text in (*config.pool, *config.shared_pool)}:
            with suppress(ValueError):  # junk in another cluster's config
                self._pools.ranges += Pool([text]).ranges
        self.stray_leases = frozenset(address for address in leases if address not in self._pools)
        agents = [each.kubernetes for each in settings.balancers.values() if each.kubernetes]
        self._status_ports = {agent.status_port for agent in agents}
        self._peers = {peer for agent in agents for peer in agent.peers}
        self._pod_ranges = {name: Pool(each.pod_ranges) for name, each in settings.balancers.items()}

    def off_limits(self, balancer: str) -> OffLimits:
        return partial(self._objection, balancer)

    def _objection(self, balancer: str, address: str, port: int) -> str | None:
        parsed = ipaddress.ip_address(address)
        if mapped := getattr(parsed, "ipv4_mapped", None):
            parsed, address = mapped, str(mapped)
        if parsed.is_unspecified or parsed.is_link_local or parsed.is_multicast:
            return "is no pod's address"
        if address in self._fixed:
            return "is a balancer's own address"
        if address in self.stray_leases or self._pools.has(parsed):
            return "is an address that a balancer leases out"
        if parsed.is_loopback and not self._is_on_loopback(balancer):
            return "is the balancer's own host"
        if port in self._status_ports and (address in self._peers or self._is_node(address)):
            return "is the status port of a balancer's agent"
        allowed = self._pod_ranges.get(balancer)
        if allowed and allowed.ranges and not allowed.has(parsed):
            return f"is outside the podRanges of balancer {balancer}"
        return None

    def _is_on_loopback(self, balancer: str) -> bool:
        """A balancer that is being tried out on one machine has its backends there too."""
        found = self._settings.balancers.get(balancer)
        return bool(found and found.address and ipaddress.ip_address(found.address).is_loopback)

    def _is_node(self, address: str) -> bool:
        addresses = (each for node in self._snapshot.nodes for each in node.addresses)
        return address in map(canonical_address, filter(is_address, addresses))
