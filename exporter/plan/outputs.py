"""The stack's outputs. They describe what is published, never what changed, so a second run leaves them alone."""

from collections.abc import Sequence
from typing import Any

from exporter.model.fields import UNASSIGNED
from exporter.model.keys import is_service_key
from exporter.plan.result import Plan, ServedRoute


def stack_outputs(plan: Plan, datacenter: str) -> dict[str, Any]:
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
        outputs["addresses"] = {each.owner: list(each.route.leases) for each in plan.routes if each.route.leases}
        outputs["hosts"] = served_hosts(plan)
        outputs["firewall"] = {name: _openings(name, plan.routes) for name in settings.balancers}
    return outputs


def served_hosts(plan: Plan) -> dict[str, list[str]]:
    """The addresses at which each host is served."""
    found: dict[str, set[str]] = {}
    for each in plan.routes:
        for listener in each.route.listeners:
            address = listener.address or plan.settings.balancers[each.balancer].address
            for rule in listener.rules:
                if rule.host:
                    found.setdefault(rule.host, set()).add(address)
    return {host: sorted(found[host]) for host in sorted(found)}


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
