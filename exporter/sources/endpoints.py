"""Backends that follow a Service's pods, from its EndpointSlices."""

from collections import Counter
from collections.abc import Mapping

from exporter.model.fields import is_address
from exporter.model.objects import Node, Service, ServicePort, SliceEndpoint, Snapshot
from exporter.model.routes import Endpoint


def pod_endpoints(service: Service, port: ServicePort, snapshot: Snapshot) -> tuple[Endpoint, ...]:
    found = sorted({(endpoint.address, number) for endpoint, number in _usable(service, port, snapshot)})
    return tuple(Endpoint(address=address, port=number) for address, number in found)


def node_endpoints(
    service: Service, port: ServicePort, node_port: int, nodes: Mapping[str, Node], snapshot: Snapshot
) -> tuple[Endpoint, ...]:
    """The nodes that hold pods, weighted by how many."""
    pods = Counter(node for node, _ in {(each.node, each.address) for each, _ in _usable(service, port, snapshot)})
    return tuple(
        Endpoint(address=_node_address(nodes[name], service), port=node_port, weight=count)
        for name, count in sorted(pods.items())
        if name in nodes
    )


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
