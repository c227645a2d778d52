"""The fields of each kind that a load-balancer controller reads, and their types."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from exporter.manifests.shapes import (
    FieldPath,
    Problems,
    Shape,
    anything,
    boolean,
    integer,
    list_of,
    loose_text,
    map_of,
    matching,
    one_of,
    record,
    text,
    timestamp,
)

# Annotations that decide what is published. Other tools' annotations may lack their quotes.
READ_ANNOTATIONS = (
    "kube-service-exporter.github.com/",
    "service-exporter/",
    "kubernetes.io/",
    "ingress.kubernetes.io/",
    "service.kubernetes.io/",
    "service.alpha.kubernetes.io/",
    "service.beta.kubernetes.io/",
    "cloud.google.com/",
    "alpha.cloud.google.com/",
    "consul.hashicorp.com/service-",
    "kube-vip.io/",
    "metallb.io/",
    "metallb.universe.tf/",
)

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_LABEL_RULE = "use at most 63 lower-case letters, digits and hyphens, with no hyphen at either end"
DNS_LABEL = matching(_LABEL, 63, _LABEL_RULE)
DNS_NAME = matching(
    rf"{_LABEL}(?:\.{_LABEL})*",
    253,
    "use at most 253 lower-case letters, digits, hyphens and dots, with a letter or digit at each end",
)
_PORT_NAME = matching(f"(?:{_LABEL})?", 63, _LABEL_RULE)
_CONTAINER_PORT_NAME = matching(
    rf"(?:(?=.*[a-z])(?!.*--){_LABEL})?",
    15,
    "write a number without quotes, or a port name of at most 15 lower-case letters, digits and hyphens",
)
_PORT = integer(1, 65535)
_PORT_OR_ZERO = integer(0, 65535)
_PROTOCOL = one_of("TCP", "UDP", "SCTP")
_TEXTS = list_of(text)


def _port_or_name(value: Any, path: FieldPath, report: Problems) -> Any:
    return (_CONTAINER_PORT_NAME if isinstance(value, str) else _PORT_OR_ZERO)(value, path, report)


def _annotation(value: Any, path: FieldPath, report: Problems) -> Any:
    return (text if str(path[-1]).startswith(READ_ANNOTATIONS) else loose_text)(value, path, report)


def _any_text(value: Any, path: FieldPath, report: Problems) -> Any:
    return value if isinstance(value, str) else json.dumps(value)


def _texts(*names: str) -> dict[str, Shape]:
    return dict.fromkeys(names, text)


_IN_METADATA = dict.fromkeys(("name", "namespace", "labels", "annotations"), "metadata")
_IN_SPEC = dict.fromkeys(
    (
        *("type", "ports", "selector", "externalTrafficPolicy", "loadBalancerClass", "loadBalancerIP"),
        *("loadBalancerSourceRanges", "rules", "tls", "defaultBackend", "ingressClassName", "taints", "unschedulable"),
    ),
    "spec",
)
_AT_TOP = dict.fromkeys(("metadata", "spec", "status", "data"), "nothing, level with kind")


def _object(
    fields: Mapping[str, Shape],
    *,
    required: Collection[str] = (),
    others: Collection[str] = (),
    name: Shape = DNS_NAME,
    label: Shape = loose_text,
    annotation: Shape = _annotation,
) -> Shape:
    managed = record({**_texts("manager", "operation", "subresource"), "time": timestamp, "fieldsV1": record({})})
    metadata = record(
        {
            **_texts("uid", "generateName"),
            "name": name,
            "namespace": DNS_LABEL,
            "resourceVersion": loose_text,
            "generation": integer(0, 2**63 - 1),
            "labels": map_of(label),
            "annotations": map_of(annotation),
            "creationTimestamp": timestamp,
            "deletionTimestamp": timestamp,
            "finalizers": _TEXTS,
            "ownerReferences": list_of(record(_texts("apiVersion", "kind", "name", "uid"))),
            "managedFields": list_of(managed),
        },
        required=["name"],
        others=["selfLink", "deletionGracePeriodSeconds", "clusterName"],
        misplaced=_IN_SPEC | _AT_TOP,
    )
    return record(
        {"metadata": metadata, **fields},
        required=["metadata", *required],
        others=["apiVersion", "kind", *others],
        misplaced=_IN_METADATA | _IN_SPEC,
    )


_CONDITIONS = list_of(
    record(
        {
            **_texts("type", "status", "reason", "message"),
            "lastHeartbeatTime": timestamp,
            "lastTransitionTime": timestamp,
        },
        required=["type", "status"],
    )
)
_PORT_STATUS = record({"port": _PORT, "protocol": _PROTOCOL, "error": text})
_LOAD_BALANCER_STATUS = record(
    {"ingress": list_of(record({**_texts("ip", "hostname", "ipMode"), "ports": list_of(_PORT_STATUS)}))}
)

_SERVICE_PORT = record(
    {
        "name": _PORT_NAME,
        "protocol": _PROTOCOL,
        "appProtocol": text,
        "port": _PORT,
        "targetPort": _port_or_name,
        "nodePort": _PORT_OR_ZERO,
    },
    required=["port"],
    others=[],
    misplaced=_IN_SPEC,
)
_SERVICE_SPEC = record(
    {
        **_texts("clusterIP", "externalName", "loadBalancerIP", "loadBalancerClass", "trafficDistribution"),
        **dict.fromkeys(("clusterIPs", "externalIPs", "loadBalancerSourceRanges", "ipFamilies"), _TEXTS),
        **dict.fromkeys(("externalTrafficPolicy", "internalTrafficPolicy"), one_of("Cluster", "Local")),
        **dict.fromkeys(("allocateLoadBalancerNodePorts", "publishNotReadyAddresses"), boolean),
        "type": one_of("ClusterIP", "NodePort", "LoadBalancer", "ExternalName"),
        "ports": list_of(_SERVICE_PORT),
        "selector": map_of(text),
        "healthCheckNodePort": _PORT_OR_ZERO,
        "ipFamilyPolicy": one_of("SingleStack", "PreferDualStack", "RequireDualStack"),
        "sessionAffinity": one_of("None", "ClientIP"),
        "sessionAffinityConfig": record({"clientIP": record({"timeoutSeconds": integer(1, 86400)})}),
    },
    others=["topologyKeys", "ipFamily"],
    misplaced=_IN_METADATA
    | _AT_TOP
    | dict.fromkeys(("port", "nodePort", "targetPort", "protocol"), "an item of spec.ports"),
)
_SERVICE = _object(
    {"spec": _SERVICE_SPEC, "status": record({"loadBalancer": _LOAD_BALANCER_STATUS, "conditions": _CONDITIONS})},
    required=["spec"],
    name=DNS_LABEL,
)

_TAINT = record({**_texts("key", "value", "effect"), "timeAdded": timestamp}, required=["key", "effect"])
_NODE = _object(
    {
        "spec": record(
            {
                **_texts("podCIDR", "providerID"),
                "podCIDRs": _TEXTS,
                "unschedulable": boolean,
                "taints": list_of(_TAINT),
            },
            others=["configSource", "externalID"],
            misplaced=_IN_METADATA | _AT_TOP | dict.fromkeys(("addresses", "conditions"), "status"),
        ),
        "status": record(
            {
                "addresses": list_of(record(_texts("type", "address"), required=["type", "address"])),
                "conditions": _CONDITIONS,
            },
            others=["config"],
        ),
    },
    label=text,
)

_BACKEND = record(
    {
        "service": record(
            {"name": DNS_LABEL, "port": record({"name": _PORT_NAME, "number": _PORT_OR_ZERO}, others=[])},
            required=["name", "port"],
        ),
        "resource": record(_texts("apiGroup", "kind", "name"), required=["kind", "name"]),
    },
    others=[],
)
_INGRESS_PATH = record(
    {"path": text, "pathType": one_of("Exact", "Prefix", "ImplementationSpecific"), "backend": _BACKEND},
    required=["backend"],
    others=[],
)
_INGRESS_RULE = record(
    {"host": text, "http": record({"paths": list_of(_INGRESS_PATH)}, required=["paths"], others=[])},
    others=[],
    misplaced={"paths": "http"},
)
_INGRESS_SPEC = record(
    {
        "ingressClassName": text,
        "defaultBackend": _BACKEND,
        "rules": list_of(_INGRESS_RULE),
        "tls": list_of(record({"hosts": _TEXTS, "secretName": text}, others=[])),
    },
    others=[],
    misplaced=_IN_METADATA | _AT_TOP | {"backend": "the name defaultBackend"},
)
_INGRESS = _object(
    {"spec": _INGRESS_SPEC, "status": record({"loadBalancer": _LOAD_BALANCER_STATUS})}, required=["spec"]
)

_ENDPOINT = record(
    {
        **_texts("hostname", "nodeName", "zone"),
        "addresses": _TEXTS,
        "conditions": record(dict.fromkeys(("ready", "serving", "terminating"), boolean), others=[]),
        "targetRef": record(_texts("kind", "namespace", "name", "uid")),
    },
    required=["addresses"],
    others=["hints", "deprecatedTopology"],
)
_ENDPOINT_PORT = record(
    {"name": _PORT_NAME, "protocol": _PROTOCOL, "port": _PORT_OR_ZERO, "appProtocol": text}, others=[]
)
_ENDPOINT_SLICE = _object(
    {"addressType": one_of("IPv4", "IPv6", "FQDN"), "endpoints": list_of(_ENDPOINT), "ports": list_of(_ENDPOINT_PORT)},
    required=["addressType"],
    label=text,
)

_HTTP_GET = record(
    {
        **_texts("path", "host"),
        "port": _port_or_name,
        "scheme": one_of("HTTP", "HTTPS"),
        "httpHeaders": list_of(record(_texts("name", "value"), required=["name"])),
    },
    required=["port"],
)
_PROBE = record(
    {
        **dict.fromkeys(("initialDelaySeconds", "timeoutSeconds", "periodSeconds"), integer()),
        **dict.fromkeys(("successThreshold", "failureThreshold"), integer()),
        "httpGet": _HTTP_GET,
        "tcpSocket": record({"port": _port_or_name, "host": text}, required=["port"]),
        "grpc": record({"port": _PORT, "service": text}, required=["port"]),
        "exec": record({"command": list_of(loose_text)}),
    }
)
_CONTAINER_PORT = record(
    {"name": _CONTAINER_PORT_NAME, "containerPort": _PORT, "hostPort": _PORT_OR_ZERO, "protocol": _PROTOCOL},
    required=["containerPort"],
)
_CONTAINER = record(
    {
        **_texts("name", "image"),
        **dict.fromkeys(("command", "args"), list_of(loose_text)),
        "env": list_of(record({"name": loose_text, "value": loose_text, "valueFrom": record({})}, required=["name"])),
        "envFrom": list_of(record({})),
        "ports": list_of(_CONTAINER_PORT),
        "readinessProbe": _PROBE,
    }
)
_POD_SPEC = record(
    {"containers": list_of(_CONTAINER), "initContainers": list_of(_CONTAINER), "nodeName": text, "hostNetwork": boolean}
)
_POD = _object({"spec": _POD_SPEC, "status": record({**_texts("phase", "podIP", "hostIP"), "conditions": _CONDITIONS})})
_WORKLOAD = _object({"spec": record({"template": record({"spec": _POD_SPEC})}), "status": anything})

SHAPES = {
    "Service": _SERVICE,
    "Node": _NODE,
    "Ingress": _INGRESS,
    "EndpointSlice": _ENDPOINT_SLICE,
    "ConfigMap": _object({"data": map_of(text)}, others=["binaryData", "immutable"]),
    "Pod": _POD,
    "Deployment": _WORKLOAD,
    "DaemonSet": _WORKLOAD,
    "StatefulSet": _WORKLOAD,
}
UNRELATED_CONFIG_MAP = _object(
    {"data": lambda value, path, report: map_of(_any_text)(value, path, report) if isinstance(value, dict) else None},
    others=["binaryData", "immutable"],
    annotation=_any_text,
)
