"""What the API server does to a Service as it stores it: carry over, clear, assign or refuse."""

from collections.abc import Callable, Iterator

from exporter.manifests.manifest import Body
from exporter.model.schema.routed_kinds import is_external
from exporter.model.schema.shapes import show

UNASSIGNED = -1
"""Stands for a port that the API server will choose."""


def _is_balancer(spec: Body) -> bool:
    return spec.get("type") == "LoadBalancer"


def _has_cluster_ip(spec: Body) -> bool:
    return bool(spec) and spec.get("type") != "ExternalName"


def _may_have_node_ports(spec: Body) -> bool:
    return spec.get("type") in ("NodePort", "LoadBalancer")


def _gets_node_ports(spec: Body) -> bool:
    return spec.get("type") == "NodePort" or (_is_balancer(spec) and spec.get("allocateLoadBalancerNodePorts", True))


def _has_health_port(spec: Body) -> bool:
    return _is_balancer(spec) and spec.get("externalTrafficPolicy") == "Local"


# Fields that only some Services have. One that no longer applies is cleared, unless the same update changes it.
_APPLIES: dict[str, Callable[[Body], bool]] = {
    "clusterIP": _has_cluster_ip,
    "clusterIPs": _has_cluster_ip,
    "ipFamilies": _has_cluster_ip,
    "ipFamilyPolicy": _has_cluster_ip,
    "internalTrafficPolicy": _has_cluster_ip,
    "healthCheckNodePort": _has_health_port,
    "allocateLoadBalancerNodePorts": _is_balancer,
    "loadBalancerClass": _is_balancer,
    "externalTrafficPolicy": is_external,
}
_CARRIED = ("clusterIP", "clusterIPs", "healthCheckNodePort")
_ONLY_FOR = {
    "healthCheckNodePort": (_has_health_port, "type LoadBalancer with externalTrafficPolicy Local"),
    "allocateLoadBalancerNodePorts": (_is_balancer, "type LoadBalancer"),
    "loadBalancerClass": (_is_balancer, "type LoadBalancer"),
    "loadBalancerSourceRanges": (_is_balancer, "type LoadBalancer"),
    "externalTrafficPolicy": (is_external, "type NodePort or LoadBalancer"),
}


def store_service(body: Body, old: Body) -> list[str]:
    """Changes `body` in place, given the spec that it replaces (empty if it is new). Returns the refusals."""
    spec = body["spec"]
    for key, applies in _APPLIES.items():
        if key in old and applies(old):
            if applies(spec) and key in _CARRIED:
                spec.setdefault(key, old[key])
            elif not applies(spec) and spec.get(key) == old[key]:
                del spec[key]
    _carry_node_ports(spec, old)
    if not _is_balancer(spec) and "loadBalancer" in body.get("status", {}):
        body["status"]["loadBalancer"] = {}
    refusals = list(_refusals(spec, old))
    if _gets_node_ports(spec):
        for port in spec.get("ports", ()):
            port.setdefault("nodePort", UNASSIGNED)
    if _has_health_port(spec):
        spec.setdefault("healthCheckNodePort", UNASSIGNED)
    return refusals


def held_ports(spec: Body) -> set[int]:
    """Every node port that a Service keeps others from using, whatever the protocol."""
    return {port for port in (*_node_ports(spec), spec.get("healthCheckNodePort", 0)) if port > 0}


def _node_ports(spec: Body) -> set[int]:
    return {port["nodePort"] for port in spec.get("ports", ()) if port.get("nodePort")}


def _carry_node_ports(spec: Body, old: Body) -> None:
    if not _may_have_node_ports(old):
        return
    asked_for = _node_ports(spec)
    if _gets_node_ports(old) and _gets_node_ports(spec):
        by_name = {port.get("name", ""): port.get("nodePort") for port in old.get("ports", ())}
        for port in spec.get("ports", ()):
            if (number := by_name.get(port.get("name", ""))) and number not in asked_for:
                port.setdefault("nodePort", number)
    elif not _may_have_node_ports(spec) and asked_for <= _node_ports(old):
        for port in spec.get("ports", ()):
            port.pop("nodePort", None)


def _refusals(spec: Body, old: Body) -> Iterator[str]:
    for key in ("clusterIP", "healthCheckNodePort", "loadBalancerClass"):
        was_set = key in old or key == "loadBalancerClass"
        if _APPLIES[key](old) and _APPLIES[key](spec) and was_set and spec.get(key) != old.get(key):
            yield (
                f"spec.{key} cannot change from {show(old.get(key))} to {show(spec.get(key))}; "
                "keep it, or create a Service under a new name"
            )
    for key, (applies, kind) in _ONLY_FOR.items():
        if spec.get(key, []) not in ([], "") and not applies(spec):
            yield f"spec.{key} is {show(spec[key])}, but is only for {kind}; remove it"
    if spec["type"] == "ClusterIP":
        for number in sorted(_node_ports(spec)):
            yield f"nodePort {number} is not allowed with type ClusterIP; remove it, or set type: NodePort"
    if spec.get("clusterIP") == "None" and _may_have_node_ports(spec):
        yield f"type {spec['type']} is not allowed with clusterIP None; create a Service that is not headless"
    if (health := spec.get("healthCheckNodePort")) in _node_ports(spec) - {UNASSIGNED}:
        yield f"healthCheckNodePort {health} is also one of its node ports; choose another, or leave it out"
