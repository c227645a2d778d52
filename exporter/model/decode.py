"""From the API's JSON to the planner's objects. Any optional field may be absent or null."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from exporter.model import objects
from exporter.model.objects import FIELD_MANAGER

Json = Mapping[str, Any]

DEFAULT_AFFINITY_SECONDS = 10800
# A little under the API server's limits.
_ROOMY_DATA_BYTES = 1000 * 1024
_ROOMY_ANNOTATION_BYTES = 250 * 1024
# Other annotations change often and can be large. "exporter" also catches misspellings of our own prefixes.
_ANNOTATION_MARKS = ("exporter", "service.beta.", "service.alpha.", "cloud.google.com/", "kubernetes.io/ingress.")


def _part(parent: Json, *path: str) -> Json:
    for name in path:
        parent = parent.get(name) or {}
    return parent


def _items(parent: Json, name: str) -> list[Any]:
    return [item for item in parent.get(name) or [] if item is not None]


def _annotations(metadata: Json) -> dict[str, str]:
    found = _part(metadata, "annotations").items()
    return {name: value for name, value in found if any(mark in name for mark in _ANNOTATION_MARKS)}


def identity(body: Json) -> dict[str, Any]:
    metadata = body["metadata"]
    created = datetime.fromisoformat(stamp.upper()) if (stamp := metadata.get("creationTimestamp")) else None
    return {
        "namespace": metadata.get("namespace") or "default",
        "name": metadata["name"],
        "uid": metadata.get("uid") or "",
        "created": created and created.replace(tzinfo=created.tzinfo or UTC),
        "annotations": _annotations(metadata),
    }


def address_status(body: Json) -> objects.AddressStatus:
    entries = _items(_part(body, "status", "loadBalancer"), "ingress")
    if not entries:
        return objects.AddressStatus()
    writers = [
        each.get("manager")
        for each in _items(body["metadata"], "managedFields")
        if "f:ingress" in _part(each, "fieldsV1", "f:status", "f:loadBalancer")
    ]
    addresses = tuple(each.get("ip") or each.get("hostname") or "" for each in entries)
    return objects.AddressStatus(addresses, ours=writers == [FIELD_MANAGER])


def service(body: Json) -> objects.Service:
    spec = _part(body, "spec")
    kind = spec.get("type") or "ClusterIP"
    timeout = _part(spec, "sessionAffinityConfig", "clientIP").get("timeoutSeconds") or DEFAULT_AFFINITY_SECONDS
    allocates = kind == "LoadBalancer" and spec.get("allocateLoadBalancerNodePorts") is not False
    return objects.Service(
        **identity(body),
        type=kind,
        ports=tuple(
            objects.ServicePort(
                name=port.get("name") or "",
                port=port["port"],
                protocol=port.get("protocol") or "TCP",
                node_port=port.get("nodePort") or 0,
                target_port=port.get("targetPort") or port["port"],
                app_protocol=port.get("appProtocol") or "",
            )
            for port in _items(spec, "ports")
        ),
        selector=_part(spec, "selector"),
        load_balancer_class=spec.get("loadBalancerClass") or "",
        load_balancer_ip=spec.get("loadBalancerIP") or "",
        source_ranges=tuple(_items(spec, "loadBalancerSourceRanges")),
        affinity_seconds=timeout if spec.get("sessionAffinity") == "ClientIP" else 0,
        local=spec.get("externalTrafficPolicy") == "Local",
        health_check_node_port=spec.get("healthCheckNodePort") or 0,
        allocates_node_ports=kind == "NodePort" or allocates,
        ip_families=tuple(_items(spec, "ipFamilies")),
        ip_family_policy=spec.get("ipFamilyPolicy") or "",
        status=address_status(body),
    )


def node(body: Json) -> objects.Node:
    metadata, spec, status = body["metadata"], _part(body, "spec"), _part(body, "status")
    internal = [each.get("address") for each in _items(status, "addresses") if each.get("type") == "InternalIP"]
    return objects.Node(
        name=metadata["name"],
        labels=_part(metadata, "labels"),
        annotations=_annotations(metadata),
        addresses=tuple(filter(None, internal)),
        ready=any(c.get("type") == "Ready" and c.get("status") == "True" for c in _items(status, "conditions")),
        cordoned=bool(spec.get("unschedulable")),
        deleting=bool(metadata.get("deletionTimestamp")),
        scaling_down=any(taint.get("key") == "ToBeDeletedByClusterAutoscaler" for taint in _items(spec, "taints")),
    )


def _ingress_backend(backend: Json) -> objects.IngressBackend:
    port = _part(backend, "service", "port")
    name = _part(backend, "service").get("name") or ""
    return objects.IngressBackend(name, port.get("name") or str(port.get("number") or ""))


def ingress(body: Json) -> objects.Ingress:
    spec = _part(body, "spec")
    rules = _items(spec, "rules")
    return objects.Ingress(
        **identity(body),
        api_version=body.get("apiVersion") or objects.INGRESS_VERSION,
        class_name=spec.get("ingressClassName") or "",
        hosts=tuple(dict.fromkeys(rule["host"] for rule in rules if rule.get("host"))),
        paths=tuple(
            objects.IngressPath(
                host=rule.get("host") or "",
                path=path.get("path") or "/",
                type=path.get("pathType") or "ImplementationSpecific",
                backend=_ingress_backend(_part(path, "backend")),
            )
            for rule in rules
            for path in _items(_part(rule, "http"), "paths")
        ),
        default_backend=_ingress_backend(spec["defaultBackend"]) if spec.get("defaultBackend") else None,
        tls=tuple(tuple(_items(entry, "hosts")) for entry in _items(spec, "tls")),
        status=address_status(body),
    )


def _why_unwritable(body: Json) -> str:
    def size(*maps: Json) -> int:
        return sum(len(f"{name}{value}".encode(errors="replace")) for each in maps for name, value in each.items())

    if body.get("immutable"):
        return "it is immutable"
    if _part(body, "binaryData").keys() & {"bind-ip", "status"}:
        return "its binaryData has one of those keys"
    data, notes = size(_part(body, "data"), _part(body, "binaryData")), size(_part(body, "metadata", "annotations"))
    return "it is nearly full" if data > _ROOMY_DATA_BYTES or notes > _ROOMY_ANNOTATION_BYTES else ""


def config_map(body: Json) -> objects.ConfigMap:
    return objects.ConfigMap(
        **identity(body),
        labels=_part(body, "metadata", "labels"),
        data=_part(body, "data"),
        unwritable=_why_unwritable(body),
        patched=any(each.get("manager") == FIELD_MANAGER for each in _items(body["metadata"], "managedFields")),
    )


def endpoint_slice(body: Json) -> objects.EndpointSlice:
    endpoints = []
    for each in _items(body, "endpoints"):
        conditions = _part(each, "conditions")
        ready = conditions.get("ready") is not False
        serving = ready if conditions.get("serving") is None else conditions["serving"]
        # An endpoint's addresses are interchangeable, so the first is enough.
        for address in _items(each, "addresses")[:1]:
            endpoints.append(objects.SliceEndpoint(address, each.get("nodeName") or "", ready, serving))
    return objects.EndpointSlice(
        **identity(body),
        service=_part(body, "metadata", "labels").get("kubernetes.io/service-name", ""),
        family=body.get("addressType") or "IPv4",
        ports={port.get("name") or "": port["port"] for port in _items(body, "ports") if port.get("port")},
        endpoints=tuple(endpoints),
    )


def _probes(container: Json) -> Iterator[objects.Probe]:
    """Only a probe that a balancer can repeat: a GET of the pod itself, with no header but Host."""
    probe = _part(container, "readinessProbe")
    get = _part(probe, "httpGet")
    headers = {(each.get("name") or "").lower(): each.get("value") or "" for each in _items(get, "httpHeaders")}
    if not get or get.get("host") or set(headers) - {"host"}:
        return
    named = {port["name"]: port.get("containerPort") for port in _items(container, "ports") if port.get("name")}
    number = named.get(get.get("port"), get.get("port"))
    if isinstance(number, int):
        yield objects.Probe(
            port=number,
            port_names=tuple(name for name, port in named.items() if port == number),
            scheme=get.get("scheme") or "HTTP",
            path="/" + (get.get("path") or "").removeprefix("/"),
            host_header=headers.get("host", ""),
            period=probe.get("periodSeconds") or 10,
            timeout=probe.get("timeoutSeconds") or 1,
        )


def pod(body: Json) -> objects.Pod:
    finished = _part(body, "status").get("phase") in ("Succeeded", "Failed")
    return objects.Pod(
        **identity(body),
        labels=_part(body, "metadata", "labels"),
        live=not finished and not body["metadata"].get("deletionTimestamp"),
        probes=tuple(probe for each in _items(_part(body, "spec"), "containers") for probe in _probes(each)),
    )
