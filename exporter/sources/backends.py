"""Where one port of a Service is reached: on which nodes, or at its pods."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from exporter.model import annotations
from exporter.model.balancer_keys import group_name
from exporter.model.findings import Broken, Findings, Pending, quoted
from exporter.model.objects import Node, Service, ServicePort, Snapshot
from exporter.model.published import Published, json_object
from exporter.model.routes import Backend, Endpoint, Group, HealthCheck
from exporter.model.selectors import parse_selector
from exporter.model.settings import BACKEND_MODES, BackendMode, Balancer
from exporter.model.targets import Support
from exporter.sources.endpoints import OffLimits, anywhere, node_endpoints, pod_endpoints

BACKEND_TYPE = "service.beta.kubernetes.io/backend-type"
BACKEND_LABEL = "service.beta.kubernetes.io/alibaba-cloud-loadbalancer-backend-label"
REMOVE_UNSCHEDULED = "service.beta.kubernetes.io/alibaba-cloud-loadbalancer-remove-unscheduled-backend"
OLD_NEG = "alpha.cloud.google.com/load-balancer-neg"
NEG = "cloud.google.com/neg"
CONTROL_PLANE_LABELS = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")
MAX_ENDPOINTS = 20_000  # of one route: more than fit in one Consul value


def backend_mode(service: Service, port: ServicePort, balancer: Balancer, for_ingress: bool) -> BackendMode:
    notes = service.annotations
    asked = next((mode for mode in BACKEND_MODES if mode == notes.get(annotations.BACKENDS)), None)
    if annotations.BACKENDS in notes and not asked:
        raise Broken(_on(service, annotations.BACKENDS, f"use one of {', '.join(BACKEND_MODES)}"))
    if not port.node_port and not service.allocates_node_ports:
        return "pods"
    if asked:
        return asked
    neg = notes.get(OLD_NEG) == "true" or json_object(notes.get(NEG, "")).get("ingress") is True
    if notes.get(BACKEND_TYPE) == "eni" or (neg and for_ingress):
        return "pods"
    if service.local and balancer.support.weighs_local and balancer.backends != "pods":
        return "endpoint-nodes"
    return (
        "ready-nodes" if notes.get(REMOVE_UNSCHEDULED) == "on" and balancer.backends == "nodes" else balancer.backends
    )


class NodeGroups(Protocol):
    """One balancer's node groups, which the planner makes as sources ask for them."""

    @property
    def eligible(self) -> Mapping[str, Node]: ...

    def define(self, selector: str, ready_only: bool) -> str: ...

    def get(self, name: str) -> Group | None: ...

    def key(self, name: str) -> str: ...


@dataclass(frozen=True)
class BackendMaker:
    """Makes the backends of one object on one balancer."""

    owner: str
    balancer_name: str
    balancer: Balancer
    groups: NodeGroups
    snapshot: Snapshot
    published: Published
    findings: Findings
    off_limits: OffLimits = anywhere
    _sizes: list[int] = field(default_factory=list, init=False)  # running totals of the endpoints made

    @property
    def support(self) -> Support:
        return self.balancer.support

    def make(
        self,
        service: Service,
        port: ServicePort,
        check: HealthCheck,
        *,
        asker: Service | None = None,
        for_ingress: bool = False,
        **fields: Any,
    ) -> Backend:
        """`asker` is the Service whose traffic an ingress Service takes: its selector and affinity come first."""
        mode = backend_mode(service, port, self.balancer, for_ingress)
        fields |= {"service": service.ref, "service_port": port.label}
        fields["affinity"] = (asker or service).affinity_seconds or None
        if mode == "pods":
            if check.port and any(check.port == each.node_port for each in service.ports):
                check = check.model_copy(update={"port": None, "plain": False})
            return Backend(endpoints=self._pods(service, port), pods=True, check=check, **fields)
        if not port.node_port:
            raise Pending(f"port {port.label} of {service.ref} has no nodePort yet")
        if service.local and service.health_check_node_port and check.port is None:
            check = HealthCheck(path="/healthz", port=service.health_check_node_port, plain=True)
        fields |= {"node_port": port.node_port, "check": check}
        selector = (asker and _selector(asker)) or _selector(service)
        if mode == "endpoint-nodes":
            nodes, instances = self._nodes(selector), self.support.needs_instances
            found = node_endpoints(service, port, port.node_port, nodes, self.snapshot, instances)
            return Backend(endpoints=self._counted(found), **fields)
        group = self._group(selector, mode == "ready-nodes")
        fields["family"] = "IPv6" if service.ip_families[:1] == ("IPv6",) else "IPv4"
        return Backend(group=group, all_nodes=service.local, **fields)

    def _pods(self, service: Service, port: ServicePort) -> tuple[Endpoint, ...]:
        refused: list[str] = []

        def noting(address: str, number: int) -> str | None:
            if reason := self.off_limits(address, number):
                refused.append(f"{address} port {number}, which {reason}")
            return reason

        found = pod_endpoints(service, port, self.snapshot, noting, self.support.needs_instances)
        if refused:
            more = f" (and {len(refused) - 1} more)" if refused[1:] else ""
            self.findings.error(
                self.owner, f"{service.ref} has an endpoint at {refused[0]}{more}; it gets no traffic, so remove it"
            )
        elif not found:
            self.findings.warn(
                self.owner, f"{service.ref} has no ready endpoints, {_why_empty(service, self.snapshot)}"
            )
        return self._counted(found)

    def _counted(self, endpoints: tuple[Endpoint, ...]) -> tuple[Endpoint, ...]:
        """A small object can ask for its ports times its pods, so it is refused before they are all made."""
        self._sizes.append(len(endpoints) + sum(self._sizes[-1:]))
        if self._sizes[-1] > MAX_ENDPOINTS:
            raise Broken(f"its ports and pods make over {MAX_ENDPOINTS} servers; use fewer ports, or node backends")
        return endpoints

    def _nodes(self, selector: str) -> dict[str, Node]:
        eligible = self.groups.eligible
        if not eligible and self.groups.key(group_name("", ready_only=False)) in self.published.entries:
            raise Broken(f"balancer {self.balancer_name} has no node left; check its nodeSelector and the cluster")
        nodes = {name: node for name, node in eligible.items() if parse_selector(selector).matches(node.labels)}
        if eligible and not nodes:
            raise self._no_match(selector)
        return nodes

    def _group(self, selector: str, ready_only: bool) -> str:
        name = self.groups.define(selector, ready_only)
        group = self.groups.get(name)
        if group and not group.nodes and self.snapshot.nodes:
            if selector and self.groups.eligible:
                raise self._no_match(selector)
            self.findings.warn(self.owner, f"no node can take its traffic; {self._why_no_nodes()}")
        return name

    def _why_no_nodes(self) -> str:
        if self.balancer.control_plane_nodes or not any(map(is_control_plane, self.snapshot.nodes)):
            return "`service-exporter explain` says why"
        return (
            f"to let control-plane nodes take it, set balancers.{self.balancer_name}.controlPlaneNodes: true. "
            "`service-exporter explain` says why each node is left out"
        )

    def _no_match(self, selector: str) -> Broken:
        return Broken(
            f"its backend selector {quoted(selector)} matches no node that balancer {self.balancer_name} can use; "
            "correct it, or add such a node"
        )


def is_control_plane(node: Node) -> bool:
    return any(label in node.labels for label in CONTROL_PLANE_LABELS)


def _why_empty(service: Service, snapshot: Snapshot) -> str:
    if snapshot.live or service.ref in snapshot.slices:
        return "so nothing answers there; check its selector and its pods"
    return "since the manifests hold no EndpointSlice of it; read the live cluster to find its pods"


def _selector(service: Service) -> str:
    name = annotations.BACKEND_SELECTOR if annotations.BACKEND_SELECTOR in service.annotations else BACKEND_LABEL
    text = service.annotations.get(name, "").strip()
    try:
        parse_selector(text)
    except ValueError as error:
        raise Broken(_on(service, name, str(error))) from None
    if name == BACKEND_LABEL and text and not all("=" in term for term in text.split(",")):
        raise Broken(_on(service, name, "write key=value pairs joined by commas"))
    return text


def _on(service: Service, annotation: str, advice: str) -> str:
    return f"on {service.ref}, {annotations.describe(service.annotations, annotation)}; {advice}"
