"""The kinds that say where traffic goes: Node, EndpointSlice and Pod, and the workloads that `init` reads."""

from collections.abc import Iterator

from exporter.model import objects
from exporter.model.schema import common
from exporter.model.schema.common import PORT, PORT_NAME, PORT_OR_ZERO, PROTOCOL, TEXT_MAP, TEXTS, port_or_name, texts
from exporter.model.schema.parts import Part, Unread
from exporter.model.schema.shapes import boolean, integer, list_of, loose_text, one_of, record, text, timestamp

_NODE_SPEC = Unread(
    {"podCIDR": text, "podCIDRs": TEXTS},
    others=["configSource", "externalID"],
    misplaced=common.IN_METADATA | common.AT_TOP | dict.fromkeys(("addresses", "conditions"), "status"),
)
_NODE_STATUS = Unread(others=["config"])
_TAINT = Unread({"value": text, "timeAdded": timestamp})


def node(body: Part) -> objects.Node:
    identity = common.identity(body.also(common.TOP_LEVEL))
    spec, status = body.part("spec").also(_NODE_SPEC), body.part("status").also(_NODE_STATUS)
    addresses = [
        (each.read("type", text, required=True), each.read("address", text, required=True))
        for each in status.parts("addresses")
    ]
    taints = {
        each.also(_TAINT).read("key", text, required=True): each.read("effect", text, required=True)
        for each in spec.parts("taints")
    }
    return objects.Node(
        name=identity["name"],
        labels=common.labels(body, TEXT_MAP),
        annotations=identity["annotations"],
        addresses=tuple(address for kind, address in addresses if kind == "InternalIP" and address),
        ready=common.conditions(status).get("Ready") == "True",
        cordoned=spec.flag("unschedulable"),
        deleting=common.is_deleting(body),
        scaling_down="ToBeDeletedByClusterAutoscaler" in taints,
        provider_id=spec.read("providerID", text),
    )


SERVICE_NAME_LABEL = "kubernetes.io/service-name"
_ADDRESS_TYPE = one_of("IPv4", "IPv6", "FQDN")
_SLICE_PORT = Unread({"appProtocol": text}, others=[])
_ENDPOINT = Unread(
    {**texts("hostname", "zone"), "targetRef": record(texts("kind", "namespace", "name", "uid"))},
    others=["hints", "deprecatedTopology"],
)
_ENDPOINT_CONDITIONS = Unread({"terminating": boolean}, others=[])


def endpoint_slice(body: Part) -> objects.EndpointSlice:
    return objects.EndpointSlice(
        **common.identity(body.also(common.TOP_LEVEL), annotated=False),
        service=common.labels(body, TEXT_MAP).get(SERVICE_NAME_LABEL, ""),
        family=body.read("addressType", _ADDRESS_TYPE, "IPv4", required=True),
        ports={name: number for name, number in map(_slice_port, body.parts("ports")) if number},
        endpoints=tuple(filter(None, map(_slice_endpoint, body.parts("endpoints")))),
    )


def _slice_port(port: Part) -> tuple[str, int]:
    port.also(_SLICE_PORT).read("protocol", PROTOCOL, "TCP", stored=True)
    return port.read("name", PORT_NAME, stored=True), port.read("port", PORT_OR_ZERO, 0)


def _slice_endpoint(endpoint: Part) -> objects.SliceEndpoint | None:
    conditions = endpoint.also(_ENDPOINT).part("conditions").also(_ENDPOINT_CONDITIONS)
    ready = conditions.flag("ready", True)
    serving, node_name = conditions.flag("serving", ready), endpoint.read("nodeName", text)
    # An endpoint's addresses are interchangeable, so the first is enough.
    addresses = endpoint.items_of("addresses", TEXTS, required=True)
    return objects.SliceEndpoint(addresses[0], node_name, ready, serving) if addresses else None


_MIRRORED_ADDRESSES = list_of(record(texts("ip", "hostname", "nodeName"), required=["ip"], others=["targetRef"]))
_MIRRORED_PORT = {"name": PORT_NAME, "port": PORT, "protocol": PROTOCOL, "appProtocol": text}
_SUBSET = Unread(
    {
        **dict.fromkeys(("addresses", "notReadyAddresses"), _MIRRORED_ADDRESSES),
        "ports": list_of(record(_MIRRORED_PORT, required=["port"], others=[])),
    },
    others=[],
)


def endpoints(body: Part) -> None:
    """The planner sees only the slices that mirror them."""
    common.identity(body.also(common.TOP_LEVEL))
    for subset in body.parts("subsets"):
        subset.also(_SUBSET)


_COUNT = integer()
_SCHEME = one_of("HTTP", "HTTPS")
_POD_SPEC = Unread({"nodeName": text, "hostNetwork": boolean})
_POD_STATUS = Unread(texts("podIP", "hostIP"))
_CONTAINER = Unread(
    {
        **texts("name", "image"),
        **dict.fromkeys(("command", "args"), list_of(loose_text)),
        "env": list_of(record({"name": loose_text, "value": loose_text, "valueFrom": record({})}, required=["name"])),
        "envFrom": list_of(record({})),
    }
)
_CONTAINER_PORT = Unread({"hostPort": PORT_OR_ZERO, "protocol": PROTOCOL})
_PROBE = Unread(
    {
        **dict.fromkeys(("initialDelaySeconds", "successThreshold", "failureThreshold"), _COUNT),
        "tcpSocket": record({"port": port_or_name, "host": text}, required=["port"]),
        "grpc": record({"port": PORT, "service": text}, required=["port"]),
        "exec": record({"command": list_of(loose_text)}),
    }
)


def pod(body: Part) -> objects.Pod:
    identity = common.identity(body.also(common.TOP_LEVEL), annotated=False)
    finished = body.part("status").also(_POD_STATUS).read("phase", text) in ("Succeeded", "Failed")
    return objects.Pod(
        **identity,
        labels=common.labels(body),
        live=not common.is_deleting(body) and not finished,
        probes=_pod_probes(body.part("spec")),
    )


def workload(body: Part) -> None:
    """A Deployment, DaemonSet or StatefulSet."""
    common.identity(body.also(common.TOP_LEVEL))
    body.part("status")
    _pod_probes(body.part("spec").part("template").part("spec"))


def _pod_probes(spec: Part) -> tuple[objects.Probe, ...]:
    return tuple(probe for container in spec.also(_POD_SPEC).parts("containers") for probe in _probes(container))


def _probes(container: Part) -> Iterator[objects.Probe]:
    """Only a probe that a balancer can repeat: a GET of the pod itself, with no header but Host."""
    ports = (each.also(_CONTAINER_PORT) for each in container.also(_CONTAINER).parts("ports"))
    named = {
        each.read("name", common.CONTAINER_PORT_NAME): each.read("containerPort", PORT, required=True) for each in ports
    }
    named.pop("", None)
    probe = container.part("readinessProbe").also(_PROBE)
    request = probe.part("httpGet")
    headers = {
        each.read("name", text, required=True).lower(): each.read("value", text)
        for each in request.parts("httpHeaders")
    }
    port = request.read("port", port_or_name, required=True)
    found = objects.Probe(
        port=named.get(port, port),
        port_names=tuple(name for name, number in named.items() if number == named.get(port, port)),
        scheme=request.read("scheme", _SCHEME, "HTTP", stored=True),
        path="/" + request.read("path", text, "/", stored=True).removeprefix("/"),
        host_header=headers.get("host", ""),
        period=probe.read("periodSeconds", _COUNT, 10, stored=True),
        timeout=probe.read("timeoutSeconds", _COUNT, 1, stored=True),
    )
    if not request.read("host", text) and headers.keys() <= {"host"} and isinstance(found.port, int):
        yield found
