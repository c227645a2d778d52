"""Compares this cluster's balancers with those that the other clusters have published."""

from collections.abc import Iterator

from exporter.model.findings import Findings
from exporter.model.pools import Pool
from exporter.model.routes import BalancerConfig
from exporter.plan.result import Verdict
from exporter.plan.routing.context import Context
from exporter.plan.routing.stored import default_backend_owner


def warn_of_disagreements(context: Context, findings: Findings) -> None:
    """Only a warning: clusters move to a new address one by one."""
    for place, theirs in context.stored_configs.values():
        ours = context.configs.get(place.balancer)
        is_shared = ours and not context.settings.balancers[place.balancer].support.one_cluster
        if not ours or not is_shared or place.cluster == context.settings.cluster_id:
            continue
        if _listens_on(ours) != _listens_on(theirs):
            findings.warn(
                default_backend_owner(place.balancer),
                f"it is on {_listens_on(ours)} here, but on {_listens_on(theirs)} in cluster {place.cluster}, so they "
                "do not share all their traffic; give every stack the same balancers",
            )


def _listens_on(config: BalancerConfig) -> str:
    return f"{config.address}, ports {config.http_port} and {config.https_port}"


def leased_addresses(context: Context) -> Iterator[Verdict]:
    """Stops a balancer from moving onto another cluster's lease."""
    cluster_id = context.settings.cluster_id
    published = {config.address for place, config in context.stored_configs.values() if place.cluster == cluster_id}
    new = {config.address: name for name, config in context.configs.items() if config.address not in published}
    for stored in context.foreign_routes if new else ():
        for address in stored.occupant.leases if stored.occupant else ():
            if address in new:
                reason = (
                    f"the address {address} of balancer {new[address]} is leased to {stored.owner} in cluster "
                    f"{stored.cluster}. Give the balancer another."
                )
                yield Verdict("pools", "stop", reason, (stored.key,))


def unshareable_addresses(context: Context) -> Iterator[Verdict]:
    """Stops a stack before it builds a balancer of its own on the address of another cluster's."""
    cluster_id = context.settings.cluster_id
    published = {config.address for place, config in context.stored_configs.values() if place.cluster == cluster_id}
    for name, balancer in context.settings.balancers.items():
        if not balancer.support.one_cluster or balancer.support.allocates_addresses or balancer.address in published:
            continue
        for key, (place, theirs) in context.stored_configs.items():
            if theirs.address == balancer.address:
                reason = (
                    f"the address {balancer.address} of balancer {name} is that of cluster {place.cluster}, and "
                    f"clusters cannot share one on the target {balancer.target}. Give each cluster its own."
                )
                yield Verdict("pools", "stop", reason, (key,))


def overlapping_pools(context: Context) -> Iterator[Verdict]:
    """Stops a stack before it can give out an address that another cluster may give out too."""
    for key, (place, theirs) in context.stored_configs.items():
        if place.cluster == context.settings.cluster_id:
            continue
        for name, ours in context.configs.items():
            try:
                overlap = Pool(ours.pool).overlap(Pool(theirs.pool + theirs.shared_pool))
                overlap = overlap or Pool(ours.shared_pool).overlap(Pool(theirs.pool))
            except ValueError:
                continue
            if overlap:
                reason = (
                    f"the pool {overlap[0]} of balancer {name} overlaps the pool {overlap[1]} that cluster "
                    f"{place.cluster} has on balancer {place.balancer}. Give each cluster its own addresses."
                )
                yield Verdict("pools", "stop", reason, (key,))
