"""The backend behind an Ingress path: its protocol, and a health check taken from its pods."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from exporter.model import annotations
from exporter.model.exported_service import missing_service
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Ingress, IngressBackend, Service, ServicePort
from exporter.model.published import json_object
from exporter.model.routes import Backend, HealthCheck
from exporter.sources.backends import BackendMaker
from exporter.sources.tuning import backend_protocol, cookie, timeouts

APP_PROTOCOLS = ("service.alpha.kubernetes.io/app-protocols", "cloud.google.com/app-protocols")
# Whether each is TLS, and whether it is HTTP/2.
_ANNOTATED = {"HTTP": (False, False), "HTTPS": (True, False), "HTTP2": (True, True)}
_APP_PROTOCOL = {
    "https": (True, False),
    "kubernetes.io/wss": (True, False),
    "kubernetes.io/h2c": (False, True),
    "h2c": (False, True),
    "grpc": (False, True),
}


@dataclass(frozen=True)
class Tuning:
    """What an Ingress's annotations ask of all its backends."""

    protocol: tuple[bool, bool] | None = None  # None: as each Service says
    fields: Mapping[str, Any] = field(default_factory=dict)  # of a Backend
    passthrough: bool = False


def tuning_of(ingress: Ingress, passthrough: bool, maker: BackendMaker) -> Tuning:
    notes = ingress.annotations
    if not notes:
        return Tuning()
    fields, affinity = timeouts(notes, maker), cookie(notes, maker)
    if not passthrough:
        return Tuning(backend_protocol(notes), fields | {"cookie": affinity})
    if affinity:
        maker.findings.warn(
            ingress.owner, "no cookie can be set through TLS passthrough; use the Service's sessionAffinity"
        )
    return Tuning(None, fields, passthrough=True)


def http_backend(namespace: str, wanted: IngressBackend, maker: BackendMaker, tuning: Tuning | None = None) -> Backend:
    """A backend that cannot be found has no servers, so only its own paths answer 503."""
    name = f"{namespace}/{wanted.service}"
    service = maker.snapshot.services.get(name)
    port = service.find_port(wanted.port) if service else None
    if not wanted.service:
        problem = "a backend is not a Service; point it at one"
    elif not service:
        problem = missing_service("the backend Service", name, maker.snapshot)
    elif service.type == "ExternalName":
        problem = f"the backend Service {name} is an ExternalName; point it at a Service with endpoints"
    elif not port or port.protocol != "TCP":
        known = ", ".join(each.label for each in service.ports if each.protocol == "TCP") or "none"
        problem = f"the backend Service {name} has no TCP port {quoted(wanted.port)}; it has {known}"
    else:
        return _tuned(service, port, tuning or Tuning(), maker)
    maker.findings.error(maker.owner, f"{problem}. Its paths answer 503")
    return Backend(service=name, service_port=wanted.port)


def _tuned(service: Service, port: ServicePort, tuning: Tuning, maker: BackendMaker) -> Backend:
    if tuning.passthrough:
        return maker.make(service, port, HealthCheck(), for_ingress=True, **tuning.fields)
    tls, http2 = tuning.protocol or _protocol(service, port)
    check = _probe_check(service, port, tls, maker)
    backend = maker.make(service, port, check, for_ingress=True, tls=tls, http2=http2, **tuning.fields)
    if backend.cookie and not backend.pods:
        maker.findings.warn(
            maker.owner,
            f"its cookie keeps a browser with one node, which may still pick any pod of {service.ref}; "
            f"set {annotations.BACKENDS}: pods on that Service",
        )
    return backend


def _protocol(service: Service, port: ServicePort) -> tuple[bool, bool]:
    if port.app_protocol:
        return _APP_PROTOCOL.get(port.app_protocol.lower(), (False, False))
    name = next((name for name in APP_PROTOCOLS if name in service.annotations), None)
    if name is None:
        return False, False
    text = service.annotations[name]
    by_port = json_object(text)
    if (not by_port and "".join(text.split()) != "{}") or any(str(each) not in _ANNOTATED for each in by_port.values()):
        raise Broken(
            f"on {service.ref}, {annotations.describe(service.annotations, name)}; "
            'write JSON from port names to HTTP, HTTPS or HTTP2, such as {"web":"HTTPS"}'
        )
    return _ANNOTATED[by_port.get(port.name, "HTTP")]


def _probe_check(service: Service, port: ServicePort, tls: bool, maker: BackendMaker) -> HealthCheck:
    """From the oldest running pod whose readiness probe asks the port that takes the traffic. Else a TCP check."""
    by_label = (maker.snapshot.probed_pods.get((service.namespace, *label), []) for label in service.selector.items())
    for pod in min(by_label, key=len, default=[]):
        if not service.selector.items() <= pod.labels.items():
            continue
        for probe in pod.probes:
            if port.target_port in (probe.port, *probe.port_names) and probe.scheme == ("HTTPS" if tls else "HTTP"):
                try:
                    host = probe.host_header or None
                    return HealthCheck(path=probe.path, host=host, interval=probe.period, timeout=probe.timeout)
                except ValidationError:
                    maker.findings.warn(
                        maker.owner,
                        f"the readiness probe of {service.ref}, {quoted(probe.path)}, cannot be repeated, so a TCP "
                        "check is used; percent-encode its path and give it a plain Host",
                    )
                    return HealthCheck()
    return HealthCheck()
