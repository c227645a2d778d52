"""The stack's outputs. They describe what is published, never what changed, so a second run leaves them alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from exporter.model.fields import UNASSIGNED
from exporter.model.keys import is_service_key
from exporter.plan.result import Plan, ServedRoute

# By balancer and `Route.object`: what stands for the address that a cloud allocates. A route without one is left out.
Allocations = Mapping[tuple[str, str], Any]


def stack_outputs(plan: Plan, datacenter: str, allocated: Allocations | None = None) -> dict[str, Any]:
    settings = plan.settings
    records = [e for key, e in plan.entries.items() if is_service_key(settings.kv_prefix, settings.cluster_id, key)]
    outputs: dict[str, Any] = {
        "clusterId": settings.cluster_id,
        "kvPrefix": settings.kv_prefix,
        "datacenter": datacenter,
        "keys": len(plan.entries),
        "services": len({entry.flags for entry in records}),
        "nodes": sum(choice.listed for choice in plan.nodes),
        "objectsWithErrors": sorted({finding.object for finding in plan.errors}),
    }
    if settings.catalog:
        outputs["catalogInstances"] = len(plan.instances)
    if settings.balancers:
        outputs["routes"] = len(plan.routes)
        outputs["addresses"] = own_addresses(plan, allocated)
        outputs["hosts"] = served_hosts(plan, allocated)
        outputs["firewall"] = {name: _openings(name, plan.routes) for name in settings.balancers}
    return outputs


def own_addresses(plan: Plan, allocated: Allocations | None = None) -> dict[str, list[Any]]:
    """By owner: the addresses that an object has to itself."""
    found = {
        each.owner: [known for lease in each.route.leases for known in _known(lease, each, plan, allocated)]
        for each in plan.routes
    }
    return {owner: addresses for owner, addresses in found.items() if addresses}


def served_hosts(plan: Plan, allocated: Allocations | None = None) -> dict[str, list[Any]]:
    """The addresses at which each host is served."""
    found: dict[str, dict[Any, None]] = {}
    for each in plan.routes:
        for listener in each.route.listeners:
            addresses = _known(
                listener.address or plan.settings.balancers[each.balancer].address, each, plan, allocated
            )
            for rule in listener.rules if addresses else ():
                if rule.host and rule.canary is None:
                    found.setdefault(rule.host, {}).update(dict.fromkeys(addresses))
    return {host: sorted(found[host], key=lambda each: each if isinstance(each, str) else "") for host in sorted(found)}


def _known(address: str, served: ServedRoute, plan: Plan, allocated: Allocations | None) -> list[Any]:
    if not plan.settings.balancers[served.balancer].support.allocates_addresses:
        return [address]
    given = (allocated or {}).get((served.balancer, served.route.object))
    return [] if given is None else [given]


def _openings(balancer: str, routes: Sequence[ServedRoute]) -> dict[str, list[int]]:
    """The TCP ports that a balancer dials: on nodes for traffic, on nodes for checks alone, and on pods."""
    node: set[int | None] = set()
    health: set[int | None] = set()
    pod: set[int | None] = set()
    for backend in (b for each in routes if each.balancer == balancer for b in each.route.backends.values()):
        if backend.pods:
            pod.update({endpoint.port for endpoint in backend.endpoints}, [backend.check.port])
        elif backend.node_port:
            node.add(backend.node_port)
            health.add(backend.check.port)
    named = {"nodePorts": node, "healthPorts": health - node, "podPorts": pod}
    return {name: sorted(port for port in ports if port and port != UNASSIGNED) for name, ports in named.items()}
