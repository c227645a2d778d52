"""What the planner knows of a cluster. Objects hold only what can change a plan, so equal objects plan alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import ClassVar

INGRESS_VERSION = "networking.k8s.io/v1"
FIELD_MANAGER = "service-exporter"
_UNDATED = datetime.max.replace(tzinfo=UTC)


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True)
class AddressStatus:
    addresses: tuple[str, ...] = ()
    ours: bool = False  # we wrote it


@dataclass(frozen=True, kw_only=True)
class WithStatus(Namespaced):
    """An object that has a `status.loadBalancer`."""

    status: AddressStatus


@dataclass(frozen=True)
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


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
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

    @property
    def owner(self) -> str:
        return f"Node/{self.name}"


@dataclass(frozen=True)
class IngressBackend:
    service: str  # empty for a backend that is not a Service
    port: str  # a name or a number


@dataclass(frozen=True)
class IngressPath:
    host: str
    path: str
    type: str
    backend: IngressBackend


@dataclass(frozen=True, kw_only=True)
class Ingress(WithStatus):
    kind: ClassVar[str] = "Ingress"
    class_name: str
    hosts: tuple[str, ...]
    paths: tuple[IngressPath, ...]
    default_backend: IngressBackend | None
    tls: tuple[tuple[str, ...], ...]  # the hosts of each entry
    api_version: str  # a manifest may have a retired one
    tls_secrets: tuple[str, ...] = ()  # the secretName of each entry of `tls`, or ""


@dataclass(frozen=True, kw_only=True)
class ConfigMap(Namespaced):
    kind: ClassVar[str] = "ConfigMap"
    labels: Mapping[str, str]
    data: Mapping[str, str]
    unwritable: str  # why the API server would refuse our keys, if it would
    patched: bool  # we have written to it


@dataclass(frozen=True, kw_only=True)
class Secret(Namespaced):
    """Its tls.crt and tls.key, and nothing else. Either is empty if it is missing or is not base64."""

    kind: ClassVar[str] = "Secret"
    chain: bytes = field(repr=False)
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class KeyPair:
    """A certificate that has been checked, in PEM."""

    chain: str = field(repr=False)  # the leaf first
    key: str = field(repr=False)


@dataclass(frozen=True)
class SliceEndpoint:
    address: str
    node: str
    ready: bool
    serving: bool


@dataclass(frozen=True, kw_only=True)
class EndpointSlice(Namespaced):
    kind: ClassVar[str] = "EndpointSlice"
    service: str
    family: str
    ports: Mapping[str, int]  # by the name of the Service's port
    endpoints: tuple[SliceEndpoint, ...]


@dataclass(frozen=True)
class Probe:
    """A container's HTTP readiness probe."""

    port: int
    port_names: tuple[str, ...]
    scheme: str
    path: str
    host_header: str
    period: int
    timeout: int


@dataclass(frozen=True, kw_only=True)
class Pod(Namespaced):
    kind: ClassVar[str] = "Pod"
    labels: Mapping[str, str]
    live: bool
    probes: tuple[Probe, ...]


ClusterObject = Namespaced | Node


@dataclass(frozen=True)
class Snapshot:
    """One complete read of a cluster. It can hold Services outside `namespaces`, which others point to."""

    objects: tuple[ClusterObject, ...] = ()
    live: bool = False  # read from the API, so there is a status to write
    cluster_uid: str | None = None
    forbidden: frozenset[str] = frozenset()  # as Kind/namespace/name: asked for by name, and refused
    sources: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # file and line, by owner

    @cached_property
    def services(self) -> dict[str, Service]:
        """By namespace/name, the oldest first."""
        found = [each for each in self.objects if isinstance(each, Service)]
        return {each.ref: each for each in sorted(found, key=lambda each: each.seniority)}

    @cached_property
    def nodes(self) -> list[Node]:
        return sorted((each for each in self.objects if isinstance(each, Node)), key=lambda node: node.name)

    @cached_property
    def nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def ingresses(self) -> list[Ingress]:
        return sorted((each for each in self.objects if isinstance(each, Ingress)), key=lambda each: each.seniority)

    @cached_property
    def ingresses_by_path(self) -> dict[tuple[str, str, str], list[Ingress]]:
        """By namespace, host, and path without a final slash, the oldest first."""
        found: dict[tuple[str, str, str], list[Ingress]] = {}
        for each in self.ingresses:
            for place in {(each.namespace, path.host, path.path.rstrip("/")) for path in each.paths}:
                found.setdefault(place, []).append(each)
        return found

    @cached_property
    def config_maps(self) -> list[ConfigMap]:
        return sorted((each for each in self.objects if isinstance(each, ConfigMap)), key=lambda each: each.seniority)

    @cached_property
    def secrets(self) -> dict[str, Secret]:
        return {each.ref: each for each in self.objects if isinstance(each, Secret)}

    @cached_property
    def slices(self) -> dict[str, list[EndpointSlice]]:
        """By the namespace/name of their Service."""
        found: dict[str, list[EndpointSlice]] = {}
        for each in self.objects:
            if isinstance(each, EndpointSlice):
                found.setdefault(f"{each.namespace}/{each.service}", []).append(each)
        return found

    @cached_property
    def pods(self) -> dict[str, list[Pod]]:
        """By namespace, the oldest first."""
        found: dict[str, list[Pod]] = {}
        for pod in sorted((each for each in self.objects if isinstance(each, Pod)), key=lambda pod: pod.seniority):
            found.setdefault(pod.namespace, []).append(pod)
        return found

    @cached_property
    def probed_pods(self) -> dict[tuple[str, str, str], list[Pod]]:
        """The live pods that have a probe, by namespace, label and value, the oldest first."""
        found: dict[tuple[str, str, str], list[Pod]] = {}
        for namespace, pods in self.pods.items():
            for pod in pods:
                for label, value in pod.labels.items() if pod.live and pod.probes else ():
                    found.setdefault((namespace, label, value), []).append(pod)
        return found

    @cached_property
    def node_port_holders(self) -> dict[int, Service]:
        youngest_first = reversed(self.services.values())
        return {port.node_port: each for each in youngest_first for port in each.ports if port.node_port > 0}
