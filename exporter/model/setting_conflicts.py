"""Settings that are each valid, but cannot go together."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from exporter.model.pools import Pool
from exporter.model.setting_types import suggestion

if TYPE_CHECKING:
    from exporter.model.settings import Balancer, InCluster, Settings


def conflicts(settings: "Settings") -> Iterator[str]:
    balancers = settings.balancers
    for name in settings.pools:
        if name not in balancers:
            yield f"exporter:pools.{name}: no balancer has that name{suggestion(name, balancers)}"
    if len(defaults := [name for name, balancer in balancers.items() if balancer.default]) > 1:
        yield f"exporter:balancers: {' and '.join(defaults)} each have default: true; keep it on one"
    for name, balancer in balancers.items():
        yield from _within_balancer(name, balancer, has_pool=bool(settings.pools.get(name)))
    for (name, one), (other_name, other) in itertools.combinations(balancers.items(), 2):
        same_ports = {one.http_port, one.https_port} & {other.http_port, other.https_port}
        if one.address and one.address == other.address and same_ports:
            yield f"exporter:balancers: {name} and {other_name} both listen on {one.address}; give each its own address"
    for (name, agent), (other_name, other_agent) in itertools.combinations(settings.in_cluster_balancers.items(), 2):
        yield from (f"exporter:balancers: {name} and {other_name} {each}" for each in _of_agents(agent, other_agent))
    named = {f"pools.{name}": ranges for name, ranges in settings.pools.items()}
    named |= {f"balancers.{name}.sharedPool": balancer.shared_pool for name, balancer in balancers.items()}
    for (name, ranges), (other_name, other_ranges) in itertools.combinations(named.items(), 2):
        if overlap := Pool(ranges).overlap(Pool(other_ranges)):
            yield f"exporter:{name}: {overlap[0]} overlaps {overlap[1]} of {other_name}; put an address in one pool"


def _within_balancer(name: str, balancer: "Balancer", has_pool: bool) -> Iterator[str]:
    place, agent, support = f"exporter:balancers.{name}", balancer.kubernetes, balancer.support
    if balancer.http_port == balancer.https_port:
        yield f"{place}: httpPort and httpsPort are both {balancer.http_port}; change one"
    if has_pool and support.allocates_addresses:
        yield f"exporter:pools.{name}: the target {balancer.target} allocates addresses itself; remove the pool"
    if balancer.shared_pool and support.one_cluster:
        yield f"{place}.sharedPool: clusters cannot share an address on the target {balancer.target}; remove it"
    if agent and support.one_cluster:
        yield f"{place}.kubernetes: the target {balancer.target} has no agent to run; remove it"
    if agent and balancer.public_key and not agent.private_key_secret:
        yield f"{place}.kubernetes.privateKeySecret is required with publicKey; name the Secret that holds the key"
    for peer in agent.peers if agent else ():
        if (":" in peer) != (":" in balancer.address):
            yield (
                f"{place}.kubernetes.peers: {peer} is not of the IP version of {balancer.address}; "
                "give the peer's other address"
            )


def _of_agents(one: "InCluster", other: "InCluster") -> Iterator[str]:
    """Agents use the host's network, so two that can land on one node must differ."""
    if any(other.node_selector.get(label, value) != value for label, value in one.node_selector.items()):
        return
    remedy = "or nodeSelectors that give one label different values"
    if one.status_port == other.status_port:
        yield (
            f"can run on the same node, and both use the status port {one.status_port}; "
            f"give each its own kubernetes.statusPort, {remedy}"
        )
    if one.interface and one.interface == other.interface and one.router_id == other.router_id:
        yield (f"both use the VRRP router id {one.router_id} on {one.interface}; give each its own kubernetes.routerId")
