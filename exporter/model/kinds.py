"""The Kubernetes kinds: where the API serves each, what RBAC calls it, and the function that decodes it.

A decoder trusts its JSON, which comes from the API server or has been through `manifests/schema.py`. Any optional
field may be absent or null, and as to the API server, 0 and "" mean unset. Pydantic has no part here, since a large
cluster is decoded on every run, and validating takes several times as long as decoding.
"""

import base64
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from exporter.frozen import frozen
from exporter.model import gateway_specs as specs
from exporter.model import objects
from exporter.model.annotations import APPROVE_EXPOSURE, is_read
from exporter.model.conditions import shown_status
from exporter.model.objects import FIELD_MANAGER, INGRESS_VERSION, WRITE_BACK_MANAGER, AddressStatus, ClusterObject
from exporter.model.values import canonical_address, is_address

Json = Mapping[str, Any]
T = TypeVar("T", bound=objects.Namespaced)

CLUSTER_SCOPED = ("Node", "Namespace", "GatewayClass")
SERVICE_NAME_LABEL = "kubernetes.io/service-name"
DEFAULT_AFFINITY_SECONDS = 10800
_OUR_MANAGERS = (FIELD_MANAGER, WRITE_BACK_MANAGER)
# A little under the API server's limits.
_ROOMY_DATA_BYTES = 1000 * 1024
_ROOMY_ANNOTATION_BYTES = 250 * 1024


@frozen
class Kind:
    name: str
    api_version: str
    plural: str  # in API paths and RBAC rules
    decode: Callable[[Json], ClusterObject] | None = None  # None if the planner never sees the kind

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


def decode(kind: str, body: Json) -> ClusterObject:
    decoder = KINDS[kind].decode
    assert decoder, f"the planner has no use for a {kind}"
    return decoder(body)


def object_from(cls: type[T], body: Json, **own_fields: Any) -> T:
    """For a new kind's `decode`: reads the metadata, and the status if the class has one."""
    fields = identity(body) | own_fields
    if issubclass(cls, objects.WithStatus):
        fields["status"] = address_status(body)
    return cls(**fields)


def identity(body: Json, annotated: bool = True) -> dict[str, Any]:
    """The fields of `Namespaced`. `annotated` says that the kind's annotations can change a plan."""
    metadata = _map(body, "metadata")
    stamp = metadata.get("creationTimestamp")
    created = datetime.fromisoformat(stamp.upper()) if stamp else None
    annotations = _map(metadata, "annotations")
    kept = (key for key in annotations if (is_read(key) if annotated else key == APPROVE_EXPOSURE))
    return {
        "name": metadata.get("name") or "",
        "namespace": metadata.get("namespace") or "default",
        "uid": metadata.get("uid") or "",
        "created": created and created.replace(tzinfo=created.tzinfo or UTC),
        "annotations": {key: annotations[key] for key in kept},
    }


def address_status(body: Json) -> AddressStatus:
    """An entry with neither an IP nor a host name is no address."""
    entries = _items(_map(body, "status", "loadBalancer"), "ingress")
    if not entries:
        return AddressStatus()
    addresses = (entry.get("ip") or entry.get("hostname") for entry in entries)
    writers = [name for name, fields in _managers(body) if _has(fields, "f:status", "f:loadBalancer", "f:ingress")]
    ours = writers == [FIELD_MANAGER]
    is_vip = not ours and any(entry.get("ipMode") == "VIP" for entry in entries)
    return AddressStatus(tuple(filter(None, addresses)), ours, is_vip)


def written_data(body: Json, managers: tuple[str, ...] = _OUR_MANAGERS) -> dict[str, str]:
    """The keys of a ConfigMap that those managers wrote. One that someone else has edited since is theirs."""
    owned = [fields for manager, fields in _managers(body) if manager in managers]
    data = _map(body, "data").items()
    return {name: value for name, value in data if any(_has(fields, "f:data", f"f:{name}") for fields in owned)}


def _map(parent: Json, *path: str) -> Json:
    for name in path:
        parent = parent.get(name) or {}
    return parent


def _items(parent: Json, name: str) -> list[Any]:
    return [item for item in parent.get(name) or () if item is not None]


def _flag(parent: Json, name: str, default: bool) -> bool:
    value = parent.get(name)
    return default if value is None else bool(value)


def _has(fields: Any, name: str, *below: str) -> bool:
    return isinstance(fields, dict) and name in fields and (not below or _has(fields[name], *below))


def _managers(body: Json) -> list[tuple[str, Json]]:
    """Who has written to the object, each with its fields."""
    entries = _items(_map(body, "metadata"), "managedFields")
    return [(entry.get("manager") or "", _map(entry, "fieldsV1")) for entry in entries]


def _is_deleting(body: Json) -> bool:
    return bool(_map(body, "metadata").get("deletionTimestamp"))


def _service(body: Json) -> objects.Service:
    spec = _map(body, "spec")
    service_type = spec.get("type") or "ClusterIP"
    allocates = service_type == "LoadBalancer" and _flag(spec, "allocateLoadBalancerNodePorts", True)
    affinity = _map(spec, "sessionAffinityConfig", "clientIP").get("timeoutSeconds") or DEFAULT_AFFINITY_SECONDS
    return objects.Service(
        **identity(body),
        type=service_type,
        ports=tuple(map(_service_port, _items(spec, "ports"))),
        selector=_map(spec, "selector"),
        load_balancer_class=spec.get("loadBalancerClass") or "",
        external_name=spec.get("externalName") or "",
        load_balancer_ip=spec.get("loadBalancerIP") or "",
        source_ranges=tuple(_items(spec, "loadBalancerSourceRanges")),
        affinity_seconds=affinity if spec.get("sessionAffinity") == "ClientIP" else 0,
        local=spec.get("externalTrafficPolicy") == "Local",
        health_check_node_port=spec.get("healthCheckNodePort") or 0,
        allocates_node_ports=service_type == "NodePort" or allocates,
        ip_families=tuple(_items(spec, "ipFamilies")),
        ip_family_policy=spec.get("ipFamilyPolicy") or "",
        cluster_ips=tuple(_items(spec, "clusterIPs")),
        status=address_status(body),
    )


def _service_port(port: Json) -> objects.ServicePort:
    number = port.get("port") or 0
    return objects.ServicePort(
        name=port.get("name") or "",
        port=number,
        protocol=port.get("protocol") or "TCP",
        node_port=port.get("nodePort") or 0,
        target_port=port.get("targetPort") or number,
        app_protocol=port.get("appProtocol") or "",
    )


def _ingress(body: Json) -> objects.Ingress:
    spec = _map(body, "spec")
    rules = [(rule.get("host") or "", _items(_map(rule, "http"), "paths")) for rule in _items(spec, "rules")]
    default, tls = spec.get("defaultBackend"), _items(spec, "tls")
    return objects.Ingress(
        **identity(body),
        api_version=body.get("apiVersion") or INGRESS_VERSION,
        class_name=spec.get("ingressClassName") or "",
        hosts=tuple(dict.fromkeys(host for host, _ in rules if host)),
        paths=tuple(_ingress_path(host, path) for host, paths in rules for path in paths),
        default_backend=_ingress_backend(default) if default else None,
        tls=tuple(tuple(_items(entry, "hosts")) for entry in tls),
        tls_secrets=tuple(entry.get("secretName") or "" for entry in tls),
        status=address_status(body),
    )


def _ingress_path(host: str, path: Json) -> objects.IngressPath:
    return objects.IngressPath(
        host=host,
        path=path.get("path") or "/",
        type=path.get("pathType") or "ImplementationSpecific",
        backend=_ingress_backend(_map(path, "backend")),
    )


def _ingress_backend(backend: Json) -> objects.IngressBackend:
    service, port = _map(backend, "service"), _map(backend, "service", "port")
    return objects.IngressBackend(service.get("name") or "", str(port.get("name") or port.get("number") or ""))


def _config_map(body: Json) -> objects.ConfigMap:
    return objects.ConfigMap(
        **identity(body),
        labels=_map(body, "metadata", "labels"),
        data=_map(body, "data"),
        unwritable=_why_unwritable(body),
        patched=any(name in _OUR_MANAGERS for name, _ in _managers(body)),
        written=written_data(body),
    )


def _why_unwritable(body: Json) -> str:
    def size(entries: Json) -> int:
        return sum(len(f"{name}{value}".encode(errors="replace")) for name, value in entries.items())

    data, binary, annotations = _map(body, "data"), _map(body, "binaryData"), _map(body, "metadata", "annotations")
    if body.get("immutable"):
        return "it is immutable"
    if binary.keys() & {"bind-ip", "status"}:
        return "its binaryData has one of those keys"
    is_full = size(data) + size(binary) > _ROOMY_DATA_BYTES or size(annotations) > _ROOMY_ANNOTATION_BYTES
    return "it is nearly full" if is_full else ""


def _secret(body: Json) -> objects.Secret:
    chain, key = _secret_value(body, "tls.crt"), _secret_value(body, "tls.key")
    others = {*_map(body, "data"), *_map(body, "stringData")} - {"tls.crt", "tls.key"}
    data = {name: _secret_value(body, name) for name in others}
    return objects.Secret(**identity(body, annotated=False), chain=chain, key=key, data=data)


def _secret_value(body: Json, name: str) -> bytes:
    """As in the API server, `stringData` wins."""
    plain, encoded = (_map(body, field).get(name) or "" for field in ("stringData", "data"))
    try:
        return plain.encode() if plain else base64.b64decode("".join(encoded.split()), validate=True)
    except (ValueError, AttributeError):
        return b""


def _node(body: Json) -> objects.Node:
    metadata, spec, status = identity(body), _map(body, "spec"), _map(body, "status")
    addresses = (entry.get("address") for entry in _items(status, "addresses") if entry.get("type") == "InternalIP")
    conditions = {condition.get("type"): condition.get("status") for condition in _items(status, "conditions")}
    return objects.Node(
        name=metadata["name"],
        labels=_map(body, "metadata", "labels"),
        annotations=metadata["annotations"],
        addresses=tuple(filter(None, addresses)),
        ready=conditions.get("Ready") == "True",
        cordoned=_flag(spec, "unschedulable", False),
        deleting=_is_deleting(body),
        scaling_down=any(taint.get("key") == "ToBeDeletedByClusterAutoscaler" for taint in _items(spec, "taints")),
        provider_id=spec.get("providerID") or "",
        pod_networks=tuple(_items(spec, "podCIDRs")),
    )


def _endpoint_slice(body: Json) -> objects.EndpointSlice:
    return objects.EndpointSlice(
        **identity(body, annotated=False),
        service=_map(body, "metadata", "labels").get(SERVICE_NAME_LABEL, ""),
        family=body.get("addressType") or "IPv4",
        ports={port.get("name") or "": port["port"] for port in _items(body, "ports") if port.get("port")},
        endpoints=tuple(filter(None, map(_slice_endpoint, _items(body, "endpoints")))),
    )


def _slice_endpoint(endpoint: Json) -> objects.SliceEndpoint | None:
    conditions = _map(endpoint, "conditions")
    ready = _flag(conditions, "ready", True)
    serving, node_name = _flag(conditions, "serving", ready), endpoint.get("nodeName") or ""
    # An endpoint's addresses are interchangeable, so the first is enough.
    addresses = _items(endpoint, "addresses")
    return objects.SliceEndpoint(addresses[0], node_name, ready, serving) if addresses else None


def _pod(body: Json) -> objects.Pod:
    spec, status = _map(body, "spec"), _map(body, "status")
    containers = _items(spec, "containers")
    finished = status.get("phase") in ("Succeeded", "Failed")
    host_network, addresses = _flag(spec, "hostNetwork", False), _addresses(status, "podIP")
    host_ports = frozenset(_host_ports(containers, host_network))
    return objects.Pod(
        **identity(body, annotated=False),
        labels=_map(body, "metadata", "labels"),
        live=not _is_deleting(body) and not finished,
        probes=tuple(filter(None, map(_probe, containers))),
        finished=finished,
        node=spec.get("nodeName") or "",
        addresses=() if host_network else addresses,
        host_network=host_network,
        host_ports=host_ports,
        host_addresses=addresses if host_network else _addresses(status, "hostIP") if host_ports else (),
    )


def _addresses(status: Json, name: str) -> tuple[str, ...]:
    given = [status.get(name), *(entry.get("ip") for entry in _items(status, f"{name}s"))]
    return tuple(canonical_address(address) for address in dict.fromkeys(given) if address and is_address(address))


def _host_ports(containers: list[Json], host_network: bool) -> Iterator[tuple[str, int]]:
    for port in (port for container in containers for port in _items(container, "ports")):
        if number := port.get("containerPort" if host_network else "hostPort"):
            yield port.get("protocol") or "TCP", number


def _probe(container: Json) -> objects.Probe | None:
    """Only a probe that a balancer can repeat: a GET of the pod itself, with no header but Host."""
    probe, request = _map(container, "readinessProbe"), _map(container, "readinessProbe", "httpGet")
    numbers = {port["name"]: port.get("containerPort") for port in _items(container, "ports") if port.get("name")}
    headers = {header["name"].lower(): header.get("value") or "" for header in _items(request, "httpHeaders")}
    port = numbers.get(request.get("port"), request.get("port"))
    if request.get("host") or headers.keys() - {"host"} or not port or not isinstance(port, int):
        return None
    return objects.Probe(
        port=port,
        port_names=tuple(name for name, number in numbers.items() if number == port),
        scheme=request.get("scheme") or "HTTP",
        path="/" + (request.get("path") or "").removeprefix("/"),
        host_header=headers.get("host", ""),
        period=probe.get("periodSeconds") or 10,
        timeout=probe.get("timeoutSeconds") or 1,
    )


def _namespace(body: Json) -> objects.Namespace:
    metadata = _map(body, "metadata")
    return objects.Namespace(namespace="", name=metadata["name"], labels=_map(metadata, "labels"))


def _gateway_object(cls: Callable[..., ClusterObject], shape: type[specs.Spec], body: Json) -> ClusterObject:
    """These are validated, which also gives a manifest the defaults of its CRD."""
    spec, unknown = specs.read_spec(shape, body.get("spec") or {})
    is_served = shape in (specs.GatewaySpec, specs.ListenerSetSpec, specs.RouteSpec)
    fields = identity(body, annotated=is_served) | {"spec": spec, "unknown": unknown, "shown": shown_status(body)}
    if cls is objects.GatewayClass:
        fields["namespace"] = ""
    elif cls is objects.Gateway:
        addresses = tuple(entry["value"] for entry in _items(_map(body, "status"), "addresses"))
        writers = [name for name, owned in _managers(body) if _has(owned, "f:status", "f:addresses")]
        fields["status"] = AddressStatus(addresses, ours=writers == [FIELD_MANAGER])
    return cls(generation=_map(body, "metadata").get("generation") or 0, **fields)


def _gateway_kind(cls: type[objects.GatewayObject], shape: type[specs.Spec], plural: str = "", at: str = "v1") -> Kind:
    decoder = partial(_gateway_object, cls, shape)
    return Kind(cls.kind, f"{specs.GROUP}/{at}", plural or f"{cls.kind.lower()}s", decoder)


KINDS = {
    kind.name: kind
    for kind in (
        Kind("Service", "v1", "services", _service),
        Kind("Ingress", INGRESS_VERSION, "ingresses", _ingress),
        Kind("ConfigMap", "v1", "configmaps", _config_map),
        Kind("Secret", "v1", "secrets", _secret),
        Kind("Node", "v1", "nodes", _node),
        Kind("EndpointSlice", "discovery.k8s.io/v1", "endpointslices", _endpoint_slice),
        Kind("Endpoints", "v1", "endpoints"),
        Kind("Pod", "v1", "pods", _pod),
        Kind("Deployment", "apps/v1", "deployments"),
        Kind("DaemonSet", "apps/v1", "daemonsets"),
        Kind("StatefulSet", "apps/v1", "statefulsets"),
        Kind("Namespace", "v1", "namespaces", _namespace),
        _gateway_kind(objects.GatewayClass, specs.ClassSpec, "gatewayclasses"),
        _gateway_kind(objects.Gateway, specs.GatewaySpec),
        _gateway_kind(objects.ListenerSet, specs.ListenerSetSpec),
        *(_gateway_kind(cls, specs.RouteSpec) for cls in objects.ROUTE_CLASSES),
        _gateway_kind(objects.ReferenceGrant, specs.GrantSpec, at="v1beta1"),  # which older CRDs serve too
        _gateway_kind(objects.BackendTlsPolicy, specs.PolicySpec, "backendtlspolicies"),
        Kind("Event", "v1", "events"),
    )
}
BUILT_IN_KINDS = frozenset(KINDS)  # A registered source adds its kind to KINDS, in its own process alone.
