"""What the planner knows of a cluster. Objects hold only what can change a plan, so equal objects plan alike."""

from collections.abc import Mapping
from dataclasses import field, replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain
from typing import ClassVar, Self, TypeVar

from exporter.frozen import frozen
from exporter.model import gateway_specs as specs
from exporter.model.match import is_challenge

INGRESS_VERSION = "networking.k8s.io/v1"
FIELD_MANAGER = "service-exporter"
# Of keys in ConfigMaps. The first release's patches have the other, so removing one of those leaves the keys in place.
WRITE_BACK_MANAGER = "service-exporter-write-back"
_UNDATED = datetime.max.replace(tzinfo=UTC)


@frozen(kw_only=True)
class Namespaced:
    kind: ClassVar[str]
    namespace: str
    name: str
    uid: str = ""
    created: datetime | None = None
    annotations: Mapping[str, str] = field(default_factory=dict)

    @property
    def ref(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def owner(self) -> str:
        return f"{self.kind}/{self.namespace}/{self.name}"

    @property
    def seniority(self) -> tuple[datetime, str, str, str]:
        """Sorts the oldest first, the undated last, then by name."""
        return self.created or _UNDATED, self.namespace, self.name, self.kind


@frozen
class AddressStatus:
    addresses: tuple[str, ...] = ()
    ours: bool = False  # we wrote it
    is_vip: bool = False  # another controller wrote it with `ipMode: VIP`, so kube-proxy takes the address's packets


@frozen(kw_only=True)
class WithStatus(Namespaced):
    """An object that has a `status.loadBalancer`."""

    status: AddressStatus


# The addresses in a `status.loadBalancer`, our keys in a ConfigMap, or our part of a Gateway API status as JSON.
Shown = list[str] | dict[str, str] | str


@frozen
class StatusChange:
    owner: str
    uid: str  # so that no other object of this name, in this cluster or another, is ever written to
    before: Shown | None = None  # what the plan saw, without which the change is not made. None: whatever is ours
    after: Shown | None = None  # None clears it
    takes_over: bool = False  # `before` is another controller's, and is replaced all the same


@frozen
class ServicePort:
    name: str
    port: int
    protocol: str
    node_port: int  # 0: none
    target_port: int | str
    app_protocol: str

    @property
    def label(self) -> str:
        return self.name or str(self.port)


@frozen(kw_only=True)
class Service(WithStatus):
    kind: ClassVar[str] = "Service"
    type: str
    ports: tuple[ServicePort, ...]
    selector: Mapping[str, str]
    load_balancer_class: str
    load_balancer_ip: str
    source_ranges: tuple[str, ...]
    affinity_seconds: int  # 0: no affinity
    local: bool
    health_check_node_port: int
    allocates_node_ports: bool
    ip_families: tuple[str, ...]
    ip_family_policy: str
    cluster_ips: tuple[str, ...] = ()
    external_name: str = ""

    @cached_property
    def tcp_node_ports(self) -> dict[int, int]:
        """By the Service's own port number."""
        return {port.port: port.node_port for port in self.ports if port.protocol == "TCP" and port.node_port}

    def port_named(self, name: str) -> ServicePort | None:
        return next((port for port in self.ports if port.name == name), None)

    def find_port(self, name_or_number: str) -> ServicePort | None:
        numbered = [port for port in self.ports if str(port.port) == name_or_number]
        tcp_first = sorted(numbered, key=lambda port: port.protocol != "TCP")
        return self.port_named(name_or_number) or next(iter(tcp_first), None)


@frozen(kw_only=True)
class Node:
    name: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    addresses: tuple[str, ...]  # of type InternalIP
    ready: bool
    cordoned: bool
    deleting: bool
    scaling_down: bool
    provider_id: str = ""
    pod_networks: tuple[str, ...] = ()  # its podCIDRs, which not every network plugin uses

    @property
    def owner(self) -> str:
        return f"Node/{self.name}"


@frozen
class IngressBackend:
    service: str  # empty for a backend that is not a Service
    port: str  # a name or a number


@frozen
class IngressPath:
    host: str
    path: str
    type: str
    backend: IngressBackend


@frozen(kw_only=True)
class Ingress(WithStatus):
    kind: ClassVar[str] = "Ingress"
    class_name: str
    hosts: tuple[str, ...]
    paths: tuple[IngressPath, ...]
    default_backend: IngressBackend | None
    tls: tuple[tuple[str, ...], ...]  # the hosts of each entry
    api_version: str  # a manifest may have a retired one
    tls_secrets: tuple[str, ...] = ()  # the secretName of each entry of `tls`, or ""

    @property
    def backends(self) -> list[IngressBackend]:
        return [path.backend for path in self.paths] + ([self.default_backend] if self.default_backend else [])

    @property
    def ruled_hosts(self) -> set[str]:
        """The hosts that it has rules for, apart from a solver's. The rules without a host count as ""."""
        hosts = [path.host for path in self.paths if not is_challenge(path.path)]
        return {
            host.lower().removesuffix(".") for host in (*hosts, *((*self.hosts, "") if self.default_backend else ()))
        }

    @property
    def ruleless_tls_hosts(self) -> list[str]:
        """The TLS hosts that its broader rules must serve. An entry that names no host counts as ""."""
        listed = (host.lower().removesuffix(".") for hosts in self.tls for host in hosts or [""])
        named = self.ruled_hosts - {""}
        return [host for host in dict.fromkeys(listed) if host not in named]


@frozen(kw_only=True)
class ConfigMap(Namespaced):
    kind: ClassVar[str] = "ConfigMap"
    labels: Mapping[str, str]
    data: Mapping[str, str]
    unwritable: str  # why the API server would refuse our keys, if it would
    patched: bool  # we have written to it
    written: Mapping[str, str]  # the part of `data` that we wrote


@frozen(kw_only=True)
class Secret(Namespaced):
    """A value is empty if it is missing or is not base64."""

    kind: ClassVar[str] = "Secret"
    chain: bytes = field(repr=False)  # tls.crt
    key: bytes = field(repr=False)  # tls.key
    data: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # the others


@frozen
class KeyPair:
    """A certificate that has been checked, in PEM."""

    chain: str = field(repr=False)  # the leaf first
    key: str = field(repr=False)


@frozen
class SliceEndpoint:
    address: str
    node: str
    ready: bool
    serving: bool


@frozen(kw_only=True)
class EndpointSlice(Namespaced):
    kind: ClassVar[str] = "EndpointSlice"
    service: str
    family: str
    ports: Mapping[str, int]  # by the name of the Service's port
    endpoints: tuple[SliceEndpoint, ...]


@frozen
class Probe:
    """A container's HTTP readiness probe."""

    port: int
    port_names: tuple[str, ...]
    scheme: str
    path: str
    host_header: str
    period: int
    timeout: int


@frozen(kw_only=True)
class Pod(Namespaced):
    kind: ClassVar[str] = "Pod"
    labels: Mapping[str, str]
    live: bool
    probes: tuple[Probe, ...]
    finished: bool = False  # it still shows its addresses, but another pod may have them
    node: str = ""
    addresses: tuple[str, ...] = ()  # its own, so none with `host_network`
    host_network: bool = False
    host_ports: frozenset[tuple[str, int]] = frozenset()  # as protocol and number
    host_addresses: tuple[str, ...] = ()  # its node's, if it can be reached there


@frozen(kw_only=True)
class Namespace(Namespaced):
    kind: ClassVar[str] = "Namespace"
    labels: Mapping[str, str]

    @property
    def owner(self) -> str:
        return f"{self.kind}/{self.name}"


@frozen(kw_only=True)
class GatewayObject(Namespaced):
    """Of any kind of Gateway API."""

    generation: int = 0
    shown: str = ""  # our part of its status
    unknown: str = ""  # the path of a field that we do not know

    def without_status(self) -> Self:
        """As others look it up, so that writing its status changes no other object's plan."""
        return replace(self, shown="", generation=0)


@frozen(kw_only=True)
class GatewayClass(GatewayObject):
    kind: ClassVar[str] = "GatewayClass"
    spec: specs.ClassSpec

    @property
    def owner(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def is_ours(self) -> bool:
        return self.spec.controller_name == specs.CONTROLLER


@frozen(kw_only=True)
class Gateway(GatewayObject):
    kind: ClassVar[str] = "Gateway"
    spec: specs.GatewaySpec
    status: AddressStatus

    def without_status(self) -> Self:
        return replace(self, shown="", generation=0, status=AddressStatus())


@frozen(kw_only=True)
class ListenerSet(GatewayObject):
    kind: ClassVar[str] = "ListenerSet"
    spec: specs.ListenerSetSpec

    @property
    def gateway(self) -> str:
        """Its parent's namespace/name. Empty if that is no Gateway."""
        parent = self.spec.parent_ref
        return parent.ref_from(self.namespace) if parent.names("Gateway", specs.GROUP) else ""


@frozen(kw_only=True)
class GatewayRoute(GatewayObject):
    """Each of the five kinds is a subclass, in ROUTE_CLASSES."""

    spec: specs.RouteSpec


ROUTE_CLASSES: list[type[GatewayRoute]] = [type(kind, (GatewayRoute,), {"kind": kind}) for kind in specs.ROUTE_KINDS]


@frozen(kw_only=True)
class ReferenceGrant(GatewayObject):
    kind: ClassVar[str] = "ReferenceGrant"
    spec: specs.GrantSpec


@frozen(kw_only=True)
class BackendTlsPolicy(GatewayObject):
    kind: ClassVar[str] = "BackendTLSPolicy"
    spec: specs.PolicySpec

    @property
    def services(self) -> list[str]:
        """The namespace/name of each that it targets."""
        return sorted({f"{self.namespace}/{at.name}" for at in self.spec.target_refs if at.names("Service")})


ClusterObject = Namespaced | Node
G = TypeVar("G", bound=GatewayObject)


@frozen
class Snapshot:
    """One complete read of a cluster. It can hold Services outside `namespaces`, which others point to."""

    objects: tuple[ClusterObject, ...] = ()
    live: bool = False  # read from the API, so there is a status to write
    cluster_uid: str | None = None
    forbidden: frozenset[str] = frozenset()  # as Kind/namespace/name: asked for by name, and refused
    sources: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # file and line, by owner
    # Every namespace was searched for pods at the endpoints that are no pod of their own Service's namespace.
    all_pods_searched: bool = False
    unlisted: frozenset[str] = frozenset()  # the kinds of Gateway API that have no CRD, or may not be listed

    @cached_property
    def services(self) -> dict[str, Service]:
        """By namespace/name, the oldest first."""
        services = [service for service in self.objects if isinstance(service, Service)]
        return {service.ref: service for service in sorted(services, key=lambda service: service.seniority)}

    @cached_property
    def services_by_port_id(self) -> dict[str, Service]:
        """By namespace-name-port, which is how a record's id ends. Of two that give the same, the older."""
        youngest_first = reversed(self.services.values())
        return {
            f"{service.namespace}-{service.name}-{port.label}": service
            for service in youngest_first
            for port in service.ports
        }

    @cached_property
    def nodes(self) -> list[Node]:
        return sorted((node for node in self.objects if isinstance(node, Node)), key=lambda node: node.name)

    @cached_property
    def nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def ingresses(self) -> list[Ingress]:
        return sorted(
            (ingress for ingress in self.objects if isinstance(ingress, Ingress)), key=lambda ingress: ingress.seniority
        )

    @cached_property
    def ingresses_by_path(self) -> dict[tuple[str, str, str], list[Ingress]]:
        """By namespace, host, and path without a final slash, the oldest first."""
        by_path: dict[tuple[str, str, str], list[Ingress]] = {}
        for ingress in self.ingresses:
            for place in {(ingress.namespace, path.host, path.path.rstrip("/")) for path in ingress.paths}:
                by_path.setdefault(place, []).append(ingress)
        return by_path

    @cached_property
    def ingresses_by_host(self) -> dict[tuple[str, str], list[Ingress]]:
        """By namespace and each of their `ruled_hosts`, the oldest first."""
        return _by_ruled_host(self.ingresses)

    @cached_property
    def host_speakers(self) -> dict[tuple[str, str], list[Ingress]]:
        """The same, of the few that have an annotation which speaks for a whole host."""
        endings = ("/server-alias", "/app-root", "/from-to-www-redirect")
        return _by_ruled_host(
            [one for one in self.ingresses if any(name.endswith(endings) for name in one.annotations)]
        )

    @cached_property
    def ruleless_tls_by_host(self) -> dict[tuple[str, str], list[Ingress]]:
        """The same, of the few that have `ruleless_tls_hosts`."""
        return _by_ruled_host([ingress for ingress in self.ingresses if ingress.tls and ingress.ruleless_tls_hosts])

    @cached_property
    def ingresses_by_service(self) -> dict[str, list[Ingress]]:
        """By the namespace/name of each Service that they lead to, the oldest first."""
        by_service: dict[str, list[Ingress]] = {}
        for ingress in self.ingresses:
            for name in {backend.service for backend in ingress.backends}:
                by_service.setdefault(f"{ingress.namespace}/{name}", []).append(ingress)
        return by_service

    @cached_property
    def config_maps(self) -> list[ConfigMap]:
        return sorted(
            (config_map for config_map in self.objects if isinstance(config_map, ConfigMap)),
            key=lambda config_map: config_map.seniority,
        )

    @cached_property
    def secrets(self) -> dict[str, Secret]:
        return {secret.ref: secret for secret in self.objects if isinstance(secret, Secret)}

    @cached_property
    def slices(self) -> dict[str, list[EndpointSlice]]:
        """By the namespace/name of their Service."""
        by_service: dict[str, list[EndpointSlice]] = {}
        for slice_ in self.objects:
            if isinstance(slice_, EndpointSlice):
                by_service.setdefault(f"{slice_.namespace}/{slice_.service}", []).append(slice_)
        return by_service

    @cached_property
    def slices_by_address(self) -> dict[str, list[EndpointSlice]]:
        by_address: dict[str, list[EndpointSlice]] = {}
        for slice_ in chain.from_iterable(self.slices.values()):
            for endpoint in slice_.endpoints:
                by_address.setdefault(endpoint.address, []).append(slice_)
        return by_address

    @cached_property
    def pods(self) -> dict[str, list[Pod]]:
        """By namespace, the oldest first."""
        by_namespace: dict[str, list[Pod]] = {}
        for pod in sorted(
            (candidate for candidate in self.objects if isinstance(candidate, Pod)), key=lambda pod: pod.seniority
        ):
            by_namespace.setdefault(pod.namespace, []).append(pod)
        return by_namespace

    @cached_property
    def pods_by_address(self) -> dict[str, list[Pod]]:
        """A pod that can be reached at its node's address is listed there too."""
        by_address: dict[str, list[Pod]] = {}
        for pod in self.objects:
            if isinstance(pod, Pod):
                for address in (*pod.addresses, *pod.host_addresses):
                    by_address.setdefault(address, []).append(pod)
        return by_address

    @cached_property
    def cluster_ip_holders(self) -> dict[str, Service]:
        return {address: service for service in self.services.values() for address in service.cluster_ips}

    @cached_property
    def probed_pods(self) -> dict[tuple[str, str, str], list[Pod]]:
        """The live pods that have a probe, by namespace, label and value, the oldest first."""
        by_label: dict[tuple[str, str, str], list[Pod]] = {}
        for namespace, pods in self.pods.items():
            for pod in pods:
                for label, value in pod.labels.items() if pod.live and pod.probes else ():
                    by_label.setdefault((namespace, label, value), []).append(pod)
        return by_label

    @cached_property
    def node_port_holders(self) -> dict[int, Service]:
        youngest_first = reversed(self.services.values())
        return {port.node_port: service for service in youngest_first for port in service.ports if port.node_port > 0}

    @cached_property
    def config_maps_by_name(self) -> dict[str, ConfigMap]:
        return {config_map.ref: config_map for config_map in self.config_maps}

    @cached_property
    def namespace_labels(self) -> dict[str, Mapping[str, str]]:
        return {namespace.name: namespace.labels for namespace in self.objects if isinstance(namespace, Namespace)}

    @cached_property
    def gateway_classes(self) -> dict[str, GatewayClass]:
        return {gateway_class.name: gateway_class for gateway_class in self._oldest_first(GatewayClass)}

    @cached_property
    def gateways(self) -> dict[str, Gateway]:
        return {gateway.ref: gateway for gateway in self._oldest_first(Gateway)}

    @cached_property
    def listener_sets(self) -> dict[str, ListenerSet]:
        return {listener_set.ref: listener_set for listener_set in self._oldest_first(ListenerSet)}

    @cached_property
    def listener_sets_by_gateway(self) -> dict[str, list[ListenerSet]]:
        by_gateway: dict[str, list[ListenerSet]] = {}
        for listener_set in self.listener_sets.values():
            by_gateway.setdefault(listener_set.gateway, []).append(listener_set)
        return by_gateway

    @cached_property
    def grants(self) -> dict[str, list[ReferenceGrant]]:
        by_namespace: dict[str, list[ReferenceGrant]] = {}
        for grant in self._oldest_first(ReferenceGrant):
            by_namespace.setdefault(grant.namespace, []).append(grant)
        return by_namespace

    @cached_property
    def tls_policies(self) -> dict[str, list[BackendTlsPolicy]]:
        """By the namespace/name of each Service that they target, the oldest first."""
        by_service: dict[str, list[BackendTlsPolicy]] = {}
        for policy in self._oldest_first(BackendTlsPolicy):
            for service in policy.services:
                by_service.setdefault(service, []).append(policy)
        return by_service

    def _oldest_first(self, kind: type[G]) -> list[G]:
        chosen = (subject.without_status() for subject in self.objects if isinstance(subject, kind))
        return sorted(chosen, key=lambda subject: subject.seniority)


def _by_ruled_host(ingresses: list[Ingress]) -> dict[tuple[str, str], list[Ingress]]:
    by_host: dict[tuple[str, str], list[Ingress]] = {}
    for ingress in ingresses:
        for host in ingress.ruled_hosts:
            by_host.setdefault((ingress.namespace, host), []).append(ingress)
    return by_host
