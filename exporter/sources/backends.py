"""Where one port of a Service is reached, on which nodes or at its pods, and the annotations that tune that."""

import ipaddress
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple, Protocol, get_args

from exporter.frozen import frozen
from exporter.model import annotations
from exporter.model.annotations import BOOLEANS, describe, spelling
from exporter.model.features import Support
from exporter.model.findings import Broken, Findings, Pending, quoted
from exporter.model.keys import group_name
from exporter.model.objects import Node, Pod, Service, ServicePort, Snapshot
from exporter.model.published import Published, json_object
from exporter.model.route import Backend, Cookie, Endpoint, Group, HealthCheck, Route, SameSite
from exporter.model.selectors import parse_selector
from exporter.model.settings import BACKEND_MODES, BackendMode, Balancer
from exporter.model.values import (
    COOKIE_PATTERN,
    MAX_COOKIE_SECONDS,
    MAX_SECONDS,
    PROVIDER_ID_PATTERN,
    ZONE_PATTERN,
    canonical_network,
    is_address,
)

ZONE_LABELS = ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone")
# By a port's appProtocol: whether it is TLS, and whether it is HTTP/2.
APP_PROTOCOL = {
    "https": (True, False),
    "kubernetes.io/wss": (True, False),
    "kubernetes.io/h2c": (False, True),
    "h2c": (False, True),
    "grpc": (False, True),
}


class Offer(NamedTuple):
    """An endpoint, as a slice gives it for one port of a Service."""

    address: str
    port: int
    node: str
    ready: bool  # if not, it is terminating but still serving


class PodPolicy(Protocol):
    """What the planner lets one object have of pods."""

    def admitted(self, service: Service, port: ServicePort, offers: Sequence[Offer], by_node: bool) -> list[Offer]:
        """Those that may get traffic, each with its true node. `by_node`: they get it through the node port."""

    def would_go_stale(self, service: Service) -> bool:
        """Whether the Service's pod addresses are refused, unless they are asked for."""

    def objection(self, address: str | None, port: int) -> str | None:
        """Why no server may be there, whatever the settings allow. None stands for any address."""

    def barred_networks(self) -> tuple[str, ...]:
        """Where a name must not lead, whatever the settings allow."""


def pod_endpoints(
    service: Service, port: ServicePort, snapshot: Snapshot, policy: PodPolicy, instances: bool = False
) -> tuple[Endpoint, ...]:
    """With `instances`, each also names the instance and zone of its node."""
    nodes = {
        (offer.address, offer.port): offer.node for offer in _usable(service, port, snapshot, policy, by_node=False)
    }
    return tuple(
        Endpoint(address=address, port=number, **instance_of(snapshot.nodes_by_name.get(node) if instances else None))
        for (address, number), node in sorted(nodes.items())
    )


def _node_endpoints(
    service: Service,
    port: ServicePort,
    nodes: Mapping[str, Node],
    snapshot: Snapshot,
    policy: PodPolicy,
    instances: bool = False,
) -> tuple[Endpoint, ...]:
    """The nodes that hold pods, weighted by how many."""
    usable = _usable(service, port, snapshot, policy, by_node=True)
    pods = Counter(node for node, _ in {(offer.node, offer.address) for offer in usable})
    return tuple(
        Endpoint(
            address=_node_address(nodes[name], service),
            port=port.node_port,
            weight=count,
            **instance_of(nodes[name] if instances else None),
        )
        for name, count in sorted(pods.items())
        if name in nodes
    )


def own_pod(service: Service, port: ServicePort, address: str, number: int, snapshot: Snapshot) -> Pod | None:
    """The pod of the Service's namespace that answers there. A tenant can write a slice, but not a Pod's status."""
    pods = [pod for pod in snapshot.pods_by_address.get(address, ()) if not pod.finished]
    for pod in pods:
        if pod.namespace != service.namespace:
            continue
        if address in pod.addresses:
            # A pod can be stuck in deletion after its address has been given out again.
            if pod.live or not any(other.live and other.namespace != pod.namespace for other in pods):
                return pod
        elif _has_host_port(pod, service, port, number):
            return pod
    return None


def _has_host_port(pod: Pod, service: Service, port: ServicePort, number: int) -> bool:
    """A node's address is shared, so there a pod has only the ports that it declares, or is selected for."""
    is_selected = bool(service.selector) and service.selector.items() <= pod.labels.items()
    is_target = pod.host_network and is_selected and port.target_port == number
    return is_target or (port.protocol, number) in pod.host_ports


def instance_of(node: Node | None) -> dict[str, Any]:
    """The fields that tell a cloud which machine a node is. An odd value is left out, and breaks no route."""
    if node is None:
        return {}
    zone = next((node.labels[label] for label in ZONE_LABELS if label in node.labels), "")
    return {
        "provider_id": node.provider_id if re.fullmatch(PROVIDER_ID_PATTERN, node.provider_id) else "",
        "zone": zone if re.fullmatch(ZONE_PATTERN, zone) else "",
    }


def _offers_of(service: Service, port: ServicePort, snapshot: Snapshot) -> list[Offer]:
    """A slice names its ports after the Service's, so it has already resolved a named target port."""
    slices = [
        slice_ for slice_ in snapshot.slices.get(service.ref, ()) if port.name in slice_.ports and slice_.endpoints
    ]
    families = [family for family in (*service.ip_families, "IPv4", "IPv6") if any(s.family == family for s in slices)]
    return [
        Offer(address, slice_.ports[port.name], endpoint.node, endpoint.ready)
        for slice_ in slices
        if slice_.family in families[:1] and 1 <= slice_.ports[port.name] <= 65535
        for endpoint in slice_.endpoints
        if (endpoint.ready or endpoint.serving) and (address := plain_address(endpoint.address))
    ]


def plain_address(text: str) -> str | None:
    """In the one spelling that pods are looked up by. None if it is no address."""
    try:
        parsed = ipaddress.ip_address(text)
    except ValueError:
        return None
    return None if "%" in text else str(getattr(parsed, "ipv4_mapped", None) or parsed)


def _usable(service: Service, port: ServicePort, snapshot: Snapshot, policy: PodPolicy, by_node: bool) -> list[Offer]:
    offers = sorted(_offers_of(service, port, snapshot))
    ready = policy.admitted(service, port, [offer for offer in offers if offer.ready], by_node)
    # Like kube-proxy, fall back on pods that are terminating but still serving.
    return ready or policy.admitted(service, port, [offer for offer in offers if not offer.ready], by_node)


def _node_address(node: Node, service: Service) -> str:
    wants_v6 = service.ip_families[:1] == ("IPv6",)
    return min(filter(is_address, node.addresses), key=lambda address: (":" in address) != wants_v6)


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
    if asks_for_pods(service, balancer, for_ingress):
        return "pods"
    if service.local and balancer.support.weighs_local:
        return "endpoint-nodes"
    return (
        "ready-nodes" if notes.get(REMOVE_UNSCHEDULED) == "on" and balancer.backends == "nodes" else balancer.backends
    )


def asks_for_pods(service: Service, balancer: Balancer, for_ingress: bool) -> bool:
    """Whether someone chose pod backends, as opposed to getting them for lack of a node port."""
    notes = service.annotations
    neg = notes.get(OLD_NEG) == "true" or json_object(notes.get(NEG, "")).get("ingress") is True
    is_chosen = "pods" in (notes.get(annotations.BACKENDS), balancer.backends)
    return is_chosen or notes.get(BACKEND_TYPE) == "eni" or (neg and for_ingress)


class WouldGoStale(Broken):
    """A Service can be reached only at its pods, and nothing would keep their addresses current."""

    def __init__(self, service: Service) -> None:
        node_port = "allow it node ports" if service.type == "LoadBalancer" else "make it a NodePort Service"
        super().__init__(
            f"{service.ref} has no NodePort, and this stack runs only on a schedule, so its pods' addresses would go "
            f"stale with the next rollout and could pass to another tenant; run `service-exporter watch`, {node_port}, "
            f"or accept that with `{annotations.BACKENDS}: pods` on it"
        )


class NodeGroups(Protocol):
    """One balancer's node groups, which the planner makes as sources ask for them."""

    @property
    def eligible(self) -> Mapping[str, Node]: ...

    def define(self, selector: str, ready_only: bool) -> str: ...

    def get(self, name: str) -> Group | None: ...

    def key(self, name: str) -> str: ...


@frozen
class BackendMaker:
    """Makes the backends of one object on one balancer."""

    owner: str
    balancer_name: str
    balancer: Balancer
    groups: NodeGroups
    snapshot: Snapshot
    published: Published
    findings: Findings
    pod_policy: PodPolicy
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
        for_solver: bool = False,
        **fields: Any,
    ) -> Backend:
        """`asker` is the Service whose traffic an ingress Service takes: its selector and affinity come first.

        With `for_solver` it answers only ACME challenges. Such a pod is never rolled, and a renewal waits for it.
        """
        mode = backend_mode(service, port, self.balancer, for_ingress)
        fields |= {"service": service.ref, "service_port": port.label}
        fields["affinity"] = (asker or service).affinity_seconds or None
        if mode == "pods":
            is_asked = for_solver or asks_for_pods(service, self.balancer, for_ingress)
            if not is_asked and self.pod_policy.would_go_stale(service):
                raise WouldGoStale(service)
            if check.port and any(check.port == own.node_port for own in service.ports):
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
            endpoints = _node_endpoints(service, port, nodes, self.snapshot, self.pod_policy, instances)
            return Backend(endpoints=self._counted(endpoints), **fields)
        group = self._group(selector, mode == "ready-nodes")
        fields["family"] = "IPv6" if service.ip_families[:1] == ("IPv6",) else "IPv4"
        return Backend(group=group, all_nodes=service.local, **fields)

    def _pods(self, service: Service, port: ServicePort) -> tuple[Endpoint, ...]:
        endpoints = pod_endpoints(service, port, self.snapshot, self.pod_policy, self.support.needs_instances)
        if not (endpoints or _offers_of(service, port, self.snapshot)):
            self.findings.warn(
                self.owner, f"{service.ref} has no ready endpoints, {_why_empty(service, self.snapshot)}"
            )
        return self._counted(endpoints)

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
        if self.balancer.control_plane_nodes or not any(map(_is_control_plane, self.snapshot.nodes)):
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


def _is_control_plane(node: Node) -> bool:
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


DEFAULT_COOKIE = "INGRESSCOOKIE"
DEFAULT_READ_SECONDS = 60
# Whether each is TLS, and whether it is HTTP/2.
_PROTOCOLS = {
    "HTTP": (False, False),
    "AUTO_HTTP": (False, False),
    "HTTPS": (True, False),
    "GRPC": (False, True),
    "GRPCS": (True, True),
}
_SAME_SITE: dict[str, SameSite] = {value.lower(): value for value in get_args(SameSite)}
_FLAGS = ("session-cookie-samesite", "session-cookie-secure")


def backend_protocol(notes: Mapping[str, str]) -> tuple[bool, bool] | None:
    name = spelling(notes, "backend-protocol")
    if name not in notes:
        return None
    if (text := notes[name].strip().upper()) not in _PROTOCOLS:
        raise Broken(f"{describe(notes, name)}; use HTTP, HTTPS, GRPC or GRPCS")
    return _PROTOCOLS[text]


def asks_for_backend_tls(notes: Mapping[str, str]) -> bool:
    protocol = notes.get(spelling(notes, "backend-protocol"), "").strip().upper()
    return protocol in _PROTOCOLS and _PROTOCOLS[protocol][0]


def timeouts(notes: Mapping[str, str], maker: BackendMaker) -> dict[str, Any]:
    """A backend's fields. It has one limit for silence in both directions, so the longer one counts."""
    connect, read, send = (
        _seconds(notes, f"proxy-{part}-timeout", MAX_SECONDS, maker) for part in ("connect", "read", "send")
    )
    longer = send if send and send > (read or DEFAULT_READ_SECONDS) else read
    return {"connect_timeout": connect, "read_timeout": longer}


def cookie(notes: Mapping[str, str], maker: BackendMaker) -> Cookie | None:
    affinity, named = spelling(notes, "affinity"), spelling(notes, "session-cookie-name")
    ages = ("session-cookie-max-age", "session-cookie-expires")
    if notes.get(affinity, "").strip().lower() != "cookie":
        for name in filter(
            notes.__contains__, [affinity, named, *(spelling(notes, ending) for ending in (*ages, *_FLAGS))]
        ):
            maker.findings.warn(maker.owner, f'{describe(notes, name)}, which has no effect without affinity: "cookie"')
        return None
    name = notes.get(named, DEFAULT_COOKIE).strip()
    if not re.fullmatch(COOKIE_PATTERN, name):
        name = DEFAULT_COOKIE
        maker.findings.warn(
            maker.owner, f"{describe(notes, named)}, so {name} is used; write up to 64 letters, digits, _, - or dots"
        )
    max_age, expires = (_seconds(notes, ending, MAX_COOKIE_SECONDS, maker) for ending in ages)
    same_site, secure = (spelling(notes, flag) for flag in _FLAGS)
    if notes.get(same_site, "").strip().lower() not in ("", *_SAME_SITE):
        maker.findings.warn(
            maker.owner, f"{describe(notes, same_site)}, which counts as Strict; write Strict, Lax or None"
        )
    if notes.get(secure, "") not in ("", *BOOLEANS):
        maker.findings.warn(maker.owner, f'{describe(notes, secure)}, which counts as "true"; write "true" or "false"')
    return Cookie(name=name, max_age=max_age or expires, **_cookie_flags(notes))


def with_cookie_flags(notes: Mapping[str, str], route: Route) -> Route:
    """An older route, whose cookies have the flags that are now asked for."""
    flags = _cookie_flags(notes)
    flagged = {
        name: backend.model_copy(update={"cookie": backend.cookie.model_copy(update=flags)})
        for name, backend in route.backends.items()
        if backend.cookie
    }
    return route.model_copy(update={"backends": route.backends | flagged})


def _cookie_flags(notes: Mapping[str, str]) -> dict[str, Any]:
    """Those that are asked for. They protect the cookie, so a value that cannot be read counts as the strictest."""
    same_site, secure = (notes.get(spelling(notes, flag), "").strip() for flag in _FLAGS)
    flags: dict[str, Any] = {"same_site": _SAME_SITE.get(same_site.lower(), "Strict")} if same_site else {}
    return flags | ({"secure": True} if secure and BOOLEANS.get(secure, True) else {})


def _seconds(notes: Mapping[str, str], ending: str, most: int, maker: BackendMaker) -> int | None:
    name = spelling(notes, ending)
    if name not in notes:
        return None
    digits = re.fullmatch("0*([1-9][0-9]{0,17})s?", notes[name].strip())
    if not digits:
        maker.findings.warn(maker.owner, f'{describe(notes, name)}, which has no effect; write seconds, such as "600"')
        return None
    if int(digits[1]) > most:
        maker.findings.warn(maker.owner, f"{describe(notes, name)}, which counts as the most, {most}; lower it")
    return min(int(digits[1]), most)


SOURCE_RANGES = "service.beta.kubernetes.io/load-balancer-source-ranges"


def carried_ports(service: Service, ports: Sequence[ServicePort], maker: BackendMaker) -> list[ServicePort]:
    """Those that the balancer's target can carry on an address of the object's own."""
    limit = "does not serve that protocol; move that port to a Service of another class"
    return _ports_within(maker.support.transports, limit, service, ports, maker)


def tcp_ports(service: Service, ports: Sequence[ServicePort], maker: BackendMaker) -> list[ServicePort]:
    """Those that can be served on the balancer's shared address."""
    limit = "serves only TCP for an exported Service; move that port to a Service of type LoadBalancer"
    return _ports_within(frozenset({"TCP"}), limit, service, ports, maker)


def udp_check(service: Service, port: ServicePort) -> HealthCheck:
    """UDP has no handshake, so a TCP port of the same Service shows that a node is alive. The same number is best."""
    if service.local and service.health_check_node_port:
        return HealthCheck()  # which becomes kube-proxy's own check
    return HealthCheck(port=service.tcp_node_ports.get(port.port) or next(iter(service.tcp_node_ports.values()), None))


def _ports_within(
    transports: frozenset[str], limit: str, service: Service, ports: Sequence[ServicePort], maker: BackendMaker
) -> list[ServicePort]:
    refusals = [
        f"port {port.label} of {service.ref} is {port.protocol}, and balancer {maker.balancer_name} {limit}"
        for port in ports
        if port.protocol not in transports
    ]
    if len(refusals) == len(ports):
        raise Broken(*refusals or [f"{service.ref} has no ports; add one"])
    maker.findings.error(maker.owner, *refusals)
    return [port for port in ports if port.protocol in transports]


def source_ranges(service: Service) -> tuple[str, ...]:
    annotated = service.annotations.get(SOURCE_RANGES, "").strip()
    networks = set()
    for text in service.source_ranges or (annotated.split(",") if annotated else ()):
        try:
            networks.add(canonical_network(text.strip() if "/" in text else ""))
        except ValueError:
            raise Broken(f"the source range {quoted(text)} is not a CIDR; write one such as 192.0.2.0/24") from None
    return tuple(sorted(networks))
