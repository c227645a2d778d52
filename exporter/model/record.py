"""The ExportedService record and the node list, byte for byte as kube-service-exporter writes them."""

from functools import cached_property
from typing import Any

from exporter.frozen import frozen
from exporter.model import go_formats
from exporter.model.annotations import Options, ingress_reference
from exporter.model.findings import Broken, Findings, quoted
from exporter.model.go_formats import Fields, attribute_fields, struct_hash
from exporter.model.objects import Node, Service, ServicePort, Snapshot
from exporter.model.values import UNASSIGNED, UNASSIGNED_TEXT

_VERSION = 1
_JSON_NAMES = {
    "ClusterId": "ClusterName",
    "Port": "port",
    "DNSName": "dns_name",
    "ServicePerCluster": "service_per_cluster",
    "HealthCheckPath": "health_check_path",
    "HealthCheckPort": "health_check_port",
    "BackendProtocol": "backend_protocol",
    "ProxyProtocol": "proxy_protocol",
    "LoadBalancerClass": "load_balancer_class",
    "LoadBalancerListenPort": "load_balancer_listen_port",
    "IngressSNI": "ingress_sni",
}


@frozen
class Destination:
    """Where a port's traffic goes: to the port itself, or over TLS to an ingress Service."""

    service: Service
    port: ServicePort
    sni: str = ""


@frozen
class ExportedService:
    cluster_id: str
    service: Service
    port: ServicePort
    target: Destination
    options: Options

    @property
    def node_port(self) -> int:
        return self.target.port.node_port

    @property
    def id(self) -> str:
        cluster = self.cluster_id if self.options.per_cluster else ""
        parts = (self.options.id_prefix, cluster, self.service.namespace, self.service.name, self.port.label)
        return "-".join(filter(None, parts))

    def template_fields(self) -> Fields:
        return self._scalars() | attribute_fields(self.options.attributes) | {"Id": self.id, "Version": _VERSION}

    def value(self) -> str:
        scalars, attributes = self._scalars(), self.options.attributes
        hashed: dict[str, Any] = scalars | {"CustomAttrs": attributes or {}, "Version": _VERSION.to_bytes(8, "little")}
        written: dict[str, Any] = {"hash": struct_hash("ExportedService", hashed)}
        written |= {json_name: scalars[name] for name, json_name in _JSON_NAMES.items() if scalars[name]}
        if self.node_port == UNASSIGNED:
            derived = ["health_check_port"] if self.options.health_check_port is None else []
            written |= dict.fromkeys(["hash", "port", *derived], UNASSIGNED_TEXT)
        return go_formats.dumps_fields(written | {"custom_attrs": attributes})

    def _scalars(self) -> dict[str, str | int | bool]:
        options = self.options
        return {
            "ClusterId": self.cluster_id,
            "Namespace": self.service.namespace,
            "Name": self.service.name,
            "PortName": self.port.label,
            "Port": self.node_port,
            "DNSName": options.dns_name,
            "ServicePerCluster": options.per_cluster,
            "HealthCheckPath": options.health_check_path,
            "HealthCheckPort": self.node_port if options.health_check_port is None else options.health_check_port,
            "BackendProtocol": options.protocol,
            "ProxyProtocol": options.proxy_protocol,
            "LoadBalancerClass": options.balancer_class,
            "LoadBalancerListenPort": options.listen_port,
            "IngressSNI": self.target.sni,
            "IdPrefix": options.id_prefix,
        }


def find_target(service: Service, port: ServicePort, snapshot: Snapshot, findings: Findings) -> Destination:
    reference = ingress_reference(service)
    if reference is None:
        return Destination(service, port)
    name, port_name = reference
    ingress = snapshot.services.get(name)
    if ingress is None:
        raise Broken(missing_service("the ingress Service", name, snapshot))
    ingress_port = ingress.port_named(port_name)
    if ingress_port is None:
        findings.warn(
            service.owner,
            f"the ingress Service {name} has no port named {quoted(port_name)}, so traffic goes straight to this "
            "Service; name one of its ports",
        )
        return Destination(service, port)
    label = "default" if port.label[0].isdigit() else port.label
    return Destination(ingress, ingress_port, f"{label}.{service.name}.{service.namespace}.local")


def missing_service(role: str, name: str, snapshot: Snapshot) -> str:
    if f"Service/{name}" in snapshot.forbidden:
        return f"{role} {quoted(name)} is outside `namespaces` and may not be read; grant get on it"
    return f"{role} {quoted(name)} does not exist; create it, or correct the name"


EMPTY_LIST = "null"


@frozen
class NodeChoice:
    """Why a node is in the list, or is not."""

    name: str
    listed: bool
    reason: str


@frozen
class NodeList:
    nodes: list[Node]  # those that are listed, by name
    choices: tuple[NodeChoice, ...]  # one for every node of the cluster

    @cached_property
    def value(self) -> str:
        """As stored at `nodes/<clusterId>`: one entry for each address."""
        entries = [
            go_formats.dumps_fields({"Name": node.name, "Address": address})
            for node in self.nodes
            for address in node.addresses
        ]
        return f"[{','.join(entries)}]" if entries else EMPTY_LIST
