"""What the kinds share: names, ports, metadata and statuses."""

import json
from datetime import UTC, datetime
from typing import Any

from exporter.model.annotations import is_read
from exporter.model.objects import FIELD_MANAGER, AddressStatus
from exporter.model.schema.parts import Part, Unread
from exporter.model.schema.shapes import (
    FieldPath,
    Problems,
    Shape,
    integer,
    is_map,
    list_of,
    loose_text,
    map_of,
    matching,
    one_of,
    record,
    text,
    timestamp,
)

# In these, a missing pair of quotes stops a run. In any other, `true` is read as "true".
_STRICT_ANNOTATIONS = (
    "kube-service-exporter.github.com/",
    "service-exporter/",
    "kubernetes.io/ingress.class",
    "kubernetes.io/ingress.allow-http",
    "service.alpha.kubernetes.io/app-protocols",
    "service.beta.kubernetes.io/class",
    "service.beta.kubernetes.io/backend-type",
    "service.beta.kubernetes.io/load-balancer-source-ranges",
    "service.beta.kubernetes.io/alibaba-cloud-loadbalancer-backend-label",
    "service.beta.kubernetes.io/alibaba-cloud-loadbalancer-remove-unscheduled-backend",
    "cloud.google.com/app-protocols",
    "cloud.google.com/neg",
    "alpha.cloud.google.com/load-balancer-neg",
)

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_LABEL_RULE = "use at most 63 lower-case letters, digits and hyphens, with no hyphen at either end"
DNS_LABEL = matching(_LABEL, 63, _LABEL_RULE)
DNS_NAME = matching(
    rf"{_LABEL}(?:\.{_LABEL})*",
    253,
    "use at most 253 lower-case letters, digits, hyphens and dots, with a letter or digit at each end",
)
PORT_NAME = matching(f"(?:{_LABEL})?", 63, _LABEL_RULE)
CONTAINER_PORT_NAME = matching(
    rf"(?:(?=.*[a-z])(?!.*--){_LABEL})?",
    15,
    "write a number without quotes, or a port name of at most 15 lower-case letters, digits and hyphens",
)
PORT = integer(1, 65535)
PORT_OR_ZERO = integer(0, 65535)
PROTOCOL = one_of("TCP", "UDP", "SCTP")
TEXTS = list_of(text)
TEXT_MAP = map_of(text)
LOOSE_MAP = map_of(loose_text)


def port_or_name(value: Any, path: FieldPath, report: Problems) -> Any:
    return (CONTAINER_PORT_NAME if isinstance(value, str) else PORT_OR_ZERO)(value, path, report)


def any_text(value: Any, path: FieldPath, report: Problems) -> Any:
    return value if isinstance(value, str) else json.dumps(value)


def texts(*names: str) -> dict[str, Shape]:
    return dict.fromkeys(names, text)


def _annotation(value: Any, path: FieldPath, report: Problems) -> Any:
    return (text if str(path[-1]).startswith(_STRICT_ANNOTATIONS) else loose_text)(value, path, report)


def _field_set(value: Any, path: FieldPath, report: Problems) -> Any:
    is_map(value, path, report)
    return value


ANNOTATIONS = map_of(_annotation)
IN_METADATA = dict.fromkeys(("name", "namespace", "labels", "annotations"), "metadata")
IN_SPEC = dict.fromkeys(
    (
        *("type", "ports", "selector", "externalTrafficPolicy", "loadBalancerClass", "loadBalancerIP"),
        *("loadBalancerSourceRanges", "rules", "tls", "defaultBackend", "ingressClassName", "taints", "unschedulable"),
    ),
    "spec",
)
AT_TOP = dict.fromkeys(("metadata", "spec", "status", "data"), "nothing, level with kind")

TOP_LEVEL = Unread(others=["apiVersion", "kind"], misplaced=IN_METADATA | IN_SPEC)
_METADATA = Unread(
    {
        "generateName": text,
        "resourceVersion": loose_text,
        "generation": integer(0, 2**63 - 1),
        "labels": LOOSE_MAP,
        "finalizers": TEXTS,
        "deletionTimestamp": timestamp,
        "ownerReferences": list_of(record(texts("apiVersion", "kind", "name", "uid"))),
    },
    others=["managedFields", "selfLink", "deletionGracePeriodSeconds", "clusterName"],
    misplaced=IN_SPEC | AT_TOP,
)
_MANAGED_FIELDS = Unread({**texts("operation", "subresource"), "time": timestamp})
_CONDITION = Unread({**texts("reason", "message"), "lastHeartbeatTime": timestamp, "lastTransitionTime": timestamp})
_STATUS_ENTRY = Unread({"ipMode": text, "ports": list_of(record({"port": PORT, "protocol": PROTOCOL, "error": text}))})


def identity(
    body: Part, name: Shape = DNS_NAME, annotations: Shape = ANNOTATIONS, annotated: bool = True
) -> dict[str, Any]:
    """The fields of `Namespaced`. `annotated` says that the kind's annotations can change a plan."""
    metadata = body.part("metadata", required=True).also(_METADATA)
    stamp = metadata.read("creationTimestamp", timestamp)
    created = datetime.fromisoformat(stamp.upper()) if stamp else None
    found = metadata.read("annotations", annotations, {}).items()
    return {
        "name": metadata.read("name", name, required=True),
        "namespace": metadata.read("namespace", DNS_LABEL, "default"),
        "uid": metadata.read("uid", text),
        "created": created and created.replace(tzinfo=created.tzinfo or UTC),
        "annotations": {key: value for key, value in found if is_read(key)} if annotated else {},
    }


def labels(body: Part, shape: Shape = LOOSE_MAP) -> dict[str, str]:
    found: dict[str, str] = body.part("metadata").read("labels", shape, {})
    return found


def is_deleting(body: Part) -> bool:
    return bool(body.part("metadata").read("deletionTimestamp", timestamp))


def managers(body: Part) -> list[tuple[str, dict[str, Any]]]:
    """Who has written to the object, each with its fields."""
    entries = (each.also(_MANAGED_FIELDS) for each in body.part("metadata").parts("managedFields"))
    return [(each.read("manager", text), each.read("fieldsV1", _field_set, {})) for each in entries]


def conditions(status: Part) -> dict[str, str]:
    entries = (each.also(_CONDITION) for each in status.parts("conditions"))
    return {each.read("type", text, required=True): each.read("status", text, required=True) for each in entries}


def address_status(body: Part) -> AddressStatus:
    """An entry with neither an IP nor a host name is no address."""
    entries = (each.also(_STATUS_ENTRY) for each in body.part("status").part("loadBalancer").parts("ingress"))
    pairs = [(each.read("ip", text), each.read("hostname", text)) for each in entries]
    if not pairs:
        return AddressStatus()
    writers = [name for name, fields in managers(body) if _has(fields, "f:status", "f:loadBalancer", "f:ingress")]
    return AddressStatus(tuple(ip or host for ip, host in pairs if ip or host), ours=writers == [FIELD_MANAGER])


def _has(fields: Any, name: str, *below: str) -> bool:
    return isinstance(fields, dict) and name in fields and (not below or _has(fields[name], *below))
