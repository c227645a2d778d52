"""The kinds that ask for routes: Service, Ingress and ConfigMap, and the Secrets that they name."""

import base64
from dataclasses import replace
from typing import Any

from exporter.model import objects
from exporter.model.schema import common
from exporter.model.schema.common import DNS_LABEL, PORT, PORT_NAME, PORT_OR_ZERO, PROTOCOL, TEXT_MAP, TEXTS, texts
from exporter.model.schema.parts import NOTHING_ELSE, Json, Part, Unread
from exporter.model.schema.shapes import FieldPath, Problems, Shape, boolean, integer, map_of, one_of, record, text

DEFAULT_AFFINITY_SECONDS = 10800
# A little under the API server's limits.
_ROOMY_DATA_BYTES = 1000 * 1024
_ROOMY_ANNOTATION_BYTES = 250 * 1024

_SERVICE_TYPE = one_of("ClusterIP", "NodePort", "LoadBalancer", "ExternalName")
_TRAFFIC_POLICY = one_of("Cluster", "Local")
_FAMILY_POLICY = one_of("SingleStack", "PreferDualStack", "RequireDualStack")
_AFFINITY = one_of("None", "ClientIP")
_AFFINITY_SECONDS = integer(1, 86400)
_SERVICE_SPEC = Unread(
    {
        **texts("clusterIP", "externalName", "trafficDistribution"),
        **dict.fromkeys(("clusterIPs", "externalIPs"), TEXTS),
        "internalTrafficPolicy": _TRAFFIC_POLICY,
        "publishNotReadyAddresses": boolean,
    },
    others=["topologyKeys", "ipFamily"],
    misplaced=common.IN_METADATA
    | common.AT_TOP
    | dict.fromkeys(("port", "nodePort", "targetPort", "protocol"), "an item of spec.ports"),
)
_SERVICE_PORT = Unread(others=[], misplaced=common.IN_SPEC)


def service(body: Part) -> objects.Service:
    identity = common.identity(body.also(common.TOP_LEVEL), DNS_LABEL)
    spec = body.part("spec", required=True).also(_SERVICE_SPEC)
    kind = spec.read("type", _SERVICE_TYPE, "ClusterIP", stored=True)
    allocates = spec.flag("allocateLoadBalancerNodePorts", True, stored=kind == "LoadBalancer")
    external = is_external({"type": kind, "externalIPs": spec.get("externalIPs")})
    return objects.Service(
        **identity,
        type=kind,
        ports=tuple(map(_service_port, spec.parts("ports"))),
        selector=spec.read("selector", TEXT_MAP, {}),
        load_balancer_class=spec.read("loadBalancerClass", text),
        load_balancer_ip=spec.read("loadBalancerIP", text),
        source_ranges=spec.items_of("loadBalancerSourceRanges", TEXTS),
        affinity_seconds=_affinity_seconds(spec),
        local=spec.read("externalTrafficPolicy", _TRAFFIC_POLICY, "Cluster", stored=external) == "Local",
        health_check_node_port=spec.read("healthCheckNodePort", PORT_OR_ZERO, 0),
        allocates_node_ports=kind == "NodePort" or (kind == "LoadBalancer" and allocates),
        ip_families=spec.items_of("ipFamilies", TEXTS),
        ip_family_policy=spec.read("ipFamilyPolicy", _FAMILY_POLICY),
        status=common.address_status(body),
    )


def is_external(spec: Json) -> bool:
    """Whether a Service takes traffic from outside the cluster, and so has an externalTrafficPolicy."""
    kind = spec.get("type")
    return kind in ("NodePort", "LoadBalancer") or (kind == "ClusterIP" and bool(spec.get("externalIPs")))


def _service_port(port: Part) -> objects.ServicePort:
    number = port.also(_SERVICE_PORT).read("port", PORT, 0, required=True)
    return objects.ServicePort(
        name=port.read("name", PORT_NAME),
        port=number,
        protocol=port.read("protocol", PROTOCOL, "TCP", stored=True),
        node_port=port.read("nodePort", PORT_OR_ZERO, 0),
        target_port=port.read("targetPort", common.port_or_name, number, stored=True),
        app_protocol=port.read("appProtocol", text),
    )


def _affinity_seconds(spec: Part) -> int:
    if spec.read("sessionAffinity", _AFFINITY, "None", stored=True) != "ClientIP":
        spec.discard("sessionAffinityConfig")
        return 0
    client = spec.part("sessionAffinityConfig", stored=True).part("clientIP", stored=True)
    return int(client.read("timeoutSeconds", _AFFINITY_SECONDS, DEFAULT_AFFINITY_SECONDS, stored=True))


_PATH_TYPE = one_of("Exact", "Prefix", "ImplementationSpecific")
_INGRESS_SPEC = Unread(others=[], misplaced=common.IN_METADATA | common.AT_TOP | {"backend": "the name defaultBackend"})
_RULE = Unread(others=[], misplaced={"paths": "http"})
_BACKEND = Unread({"resource": record(texts("apiGroup", "kind", "name"), required=["kind", "name"])}, others=[])


def ingress(body: Part) -> objects.Ingress:
    identity = common.identity(body.also(common.TOP_LEVEL))
    spec = body.part("spec", required=True).also(_INGRESS_SPEC)
    rules = [
        (rule.also(_RULE).read("host", text), rule.part("http").also(NOTHING_ELSE)) for rule in spec.parts("rules")
    ]
    default = spec.part("defaultBackend")
    return objects.Ingress(
        **identity,
        api_version=body.read("apiVersion", text, objects.INGRESS_VERSION),
        class_name=spec.read("ingressClassName", text),
        hosts=tuple(dict.fromkeys(host for host, _ in rules if host)),
        paths=tuple(_ingress_path(host, path) for host, http in rules for path in http.parts("paths", required=True)),
        default_backend=_ingress_backend(default) if default else None,
        tls=tuple(entry.also(NOTHING_ELSE).items_of("hosts", TEXTS) for entry in spec.parts("tls")),
        tls_secrets=tuple(entry.read("secretName", text) for entry in spec.parts("tls")),
        status=common.address_status(body),
    )


def _ingress_path(host: str, path: Part) -> objects.IngressPath:
    return objects.IngressPath(
        host=host,
        path=path.also(NOTHING_ELSE).read("path", text, "/"),
        type=path.read("pathType", _PATH_TYPE, "ImplementationSpecific", stored=True),
        backend=_ingress_backend(path.part("backend", required=True)),
    )


def _ingress_backend(backend: Part) -> objects.IngressBackend:
    target = backend.also(_BACKEND).part("service")
    name = target.read("name", DNS_LABEL, required=True)
    port = target.part("port", required=True).also(NOTHING_ELSE)
    port_name, number = port.read("name", PORT_NAME), port.read("number", PORT_OR_ZERO)
    return objects.IngressBackend(name, port_name or str(number))


TLS_KEYS = ("tls.crt", "tls.key")


def secret(body: Part) -> objects.Secret:
    chain, key = (_secret_value(body, name) for name in TLS_KEYS)
    return objects.Secret(**common.identity(body, annotated=False), chain=chain, key=key)


def _secret_value(body: Part, name: str) -> bytes:
    """No value is ever refused, since the message would quote it. As in the API server, `stringData` wins."""
    plain, encoded = (body.read(field, _any_map, {}).get(name, "") for field in ("stringData", "data"))
    try:
        return plain.encode() if plain else base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return b""


_CONFIG_MAP = replace(common.TOP_LEVEL, others=["apiVersion", "kind", "immutable"])
_ANY_TEXT_MAP = map_of(common.any_text)


def _any_map(value: Any, path: FieldPath, report: Problems) -> Any:
    return _ANY_TEXT_MAP(value, path, report) if isinstance(value, dict) else None


def config_map(body: Part, values: Shape = TEXT_MAP, annotations: Shape = common.ANNOTATIONS) -> objects.ConfigMap:
    identity = common.identity(body.also(_CONFIG_MAP), annotations=annotations)
    data = body.read("data", values, {})
    return objects.ConfigMap(
        **identity,
        labels=common.labels(body),
        data=data,
        unwritable=_why_unwritable(body, data, body.part("metadata").read("annotations", annotations, {})),
        patched=any(name == objects.FIELD_MANAGER for name, _ in common.managers(body)),
    )


def unrelated_config_map(body: Part) -> objects.ConfigMap:
    """One without `configMapLabel`. What it holds is none of our business, so it cannot stop a run."""
    return config_map(body, _any_map, _ANY_TEXT_MAP)


def _why_unwritable(body: Part, data: Json, annotations: Json) -> str:
    def size(*maps: Json) -> int:
        return sum(len(f"{name}{value}".encode(errors="replace")) for each in maps for name, value in each.items())

    binary = body.read("binaryData", _any_map, {})
    if body.get("immutable"):
        return "it is immutable"
    if binary.keys() & {"bind-ip", "status"}:
        return "its binaryData has one of those keys"
    is_full = size(data, binary) > _ROOMY_DATA_BYTES or size(annotations) > _ROOMY_ANNOTATION_BYTES
    return "it is nearly full" if is_full else ""
