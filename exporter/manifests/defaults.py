"""The defaults that the API server fills in, as far as they bear on routing."""

from exporter.manifests.manifest import Body

_PROBE_DEFAULTS = {"timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3}


def fill_defaults(body: Body) -> None:
    """Changes a type-checked body in place."""
    spec = body.get("spec", {})
    match body["kind"]:
        case "Service":
            _service(spec)
        case "Ingress":
            for rule in spec.get("rules", ()):
                for path in rule.get("http", {}).get("paths", ()):
                    path.setdefault("pathType", "ImplementationSpecific")
        case "EndpointSlice":
            for port in body.get("ports", ()):
                port.setdefault("name", "")
                port.setdefault("protocol", "TCP")
        case "Pod":
            for container in (*spec.get("containers", ()), *spec.get("initContainers", ())):
                _container(container)


def is_external(spec: Body) -> bool:
    """Whether a Service takes traffic from outside the cluster, and so has an externalTrafficPolicy."""
    kind = spec.get("type")
    return kind in ("NodePort", "LoadBalancer") or (kind == "ClusterIP" and bool(spec.get("externalIPs")))


def _service(spec: Body) -> None:
    spec.setdefault("type", "ClusterIP")
    if spec.setdefault("sessionAffinity", "None") == "None":
        spec.pop("sessionAffinityConfig", None)
    else:
        spec.setdefault("sessionAffinityConfig", {}).setdefault("clientIP", {}).setdefault("timeoutSeconds", 10800)
    if is_external(spec):
        spec.setdefault("externalTrafficPolicy", "Cluster")
    if spec["type"] == "LoadBalancer":
        spec.setdefault("allocateLoadBalancerNodePorts", True)
    _drop_unset(spec, "healthCheckNodePort", "clusterIP")
    for port in spec.get("ports", ()):
        _drop_unset(port, "name", "nodePort", "targetPort")
        port.setdefault("protocol", "TCP")
        port.setdefault("targetPort", port["port"])


def _container(container: Body) -> None:
    for port in container.get("ports", ()):
        port.setdefault("protocol", "TCP")
    if (probe := container.get("readinessProbe")) is None:
        return
    for key, default in _PROBE_DEFAULTS.items():
        probe[key] = probe.get(key) or default
    if request := probe.get("httpGet"):
        request["path"] = request.get("path") or "/"
        request.setdefault("scheme", "HTTP")


def _drop_unset(fields: Body, *keys: str) -> None:
    """To the API server, 0 and the empty string mean that a field is not set."""
    for key in keys:
        if not fields.get(key):
            fields.pop(key, None)
