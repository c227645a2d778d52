"""Backends that follow a Service's pods, from its EndpointSlices."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from exporter.model.fields import PROVIDER_ID_PATTERN, ZONE_PATTERN, canonical_address, is_address
from exporter.model.objects import Node, Service, ServicePort, SliceEndpoint, Snapshot
from exporter.model.routes import Endpoint

ZONE_LABELS = ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone")

OffLimits = Callable[[str, int], str | None]  # why no pod backend may be at an address and port, if none may


def anywhere(address: str, port: int) -> None:
    return None


def pod_endpoints(
    service: Service, port: ServicePort, snapshot: Snapshot, off_limits: OffLimits = anywhere, instances: bool = False
) -> tuple[Endpoint, ...]:
    """With `instances`, each also names the instance and zone of its node."""
    nodes = {(each.address, number): each.node for each, number in _usable(service, port, snapshot)}
    return tuple(
        Endpoint(address=address, port=number, **instance_of(snapshot.nodes_by_name.get(node) if instances else None))
        for (address, number), node in sorted(nodes.items())
        if not off_limits(canonical_address(address), number)
    )


def node_endpoints(
    service: Service,
    port: ServicePort,
    node_port: int,
    nodes: Mapping[str, Node],
    snapshot: Snapshot,
    instances: bool = False,
) -> tuple[Endpoint, ...]:
    """The nodes that hold pods, weighted by how many."""
    pods = Counter(node for node, _ in {(each.node, each.address) for each, _ in _usable(service, port, snapshot)})
    return tuple(
        Endpoint(
            address=_node_address(nodes[name], service),
            port=node_port,
            weight=count,
            **instance_of(nodes[name] if instances else None),
        )
        for name, count in sorted(pods.items())
        if name in nodes
    )


def instance_of(node: Node | None) -> dict[str, Any]:
    """The fields that tell a cloud which machine a node is. An odd value is left out, and breaks no route."""
    if node is None:
        return {}
    zone = next((node.labels[label] for label in ZONE_LABELS if label in node.labels), "")
    return {
        "provider_id": node.provider_id if re.fullmatch(PROVIDER_ID_PATTERN, node.provider_id) else "",
        "zone": zone if re.fullmatch(ZONE_PATTERN, zone) else "",
    }


def _usable(service: Service, port: ServicePort, snapshot: Snapshot) -> list[tuple[SliceEndpoint, int]]:
    """A slice names its ports after the Service's, so it has already resolved a named target port."""
    slices = [each for each in snapshot.slices.get(service.ref, ()) if port.name in each.ports and each.endpoints]
    families = [each for each in (*service.ip_families, "IPv4", "IPv6") if any(s.family == each for s in slices)]
    found = [
        (endpoint, each.ports[port.name])
        for each in slices
        if each.family in families[:1] and 1 <= each.ports[port.name] <= 65535
        for endpoint in each.endpoints
        if is_address(endpoint.address)
    ]
    # Like kube-proxy, fall back on pods that are terminating but still serving.
    return [each for each in found if each[0].ready] or [each for each in found if each[0].serving]


def _node_address(node: Node, service: Service) -> str:
    wants_v6 = service.ip_families[:1] == ("IPv6",)
    return min(filter(is_address, node.addresses), key=lambda address: (":" in address) != wants_v6)
