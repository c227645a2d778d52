"""Routes for balancers that a ConfigMap defines."""

import difflib
import re

from exporter.model.exported_service import missing_service
from exporter.model.findings import Broken, quoted
from exporter.model.objects import ConfigMap, Service, ServicePort
from exporter.model.routes import VERSION, HealthCheck, Listener, Route, Rule
from exporter.model.settings import Settings
from exporter.sources.backends import BackendMaker
from exporter.sources.draft import AddressWish, Draft, checked_port
from exporter.sources.service import source_ranges, tcp_ports

ADDRESS_KEY = "bind-ip"
STATUS_KEY = "status"
_KEYS = ("target-service-name", "namespace", "bind-port", "target-port-name", "class", ADDRESS_KEY, STATUS_KEY)


def target_of(config_map: ConfigMap, settings: Settings) -> str:
    """The namespace/name of its Service."""
    name, namespace = _value(config_map, "target-service-name"), _value(config_map, "namespace") or config_map.namespace
    if not name:
        raise Broken("it has the balancer label but no target-service-name; add the key, or remove the label")
    if namespace != config_map.namespace and not settings.config_map_cross_namespace:
        raise Broken(
            f"its target is in another namespace, {quoted(namespace)}; move the ConfigMap there, "
            "or set configMapCrossNamespace"
        )
    return f"{namespace}/{name}"


def config_map_draft(config_map: ConfigMap, settings: Settings, maker: BackendMaker) -> Draft:
    for key in config_map.data.keys() - _KEYS:
        if near := difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.8):
            maker.findings.warn(config_map.owner, f"the key {quoted(key)} has no effect; did you mean {near[0]}?")
    name = target_of(config_map, settings)
    service = maker.snapshot.services.get(name)
    if service is None:
        raise Broken(missing_service("its target Service", name, maker.snapshot))
    bind_port = _bind_port(config_map)
    ports = _ports(config_map, service, maker)
    route = Route(
        version=VERSION,
        kind="ConfigMap",
        namespace=config_map.namespace,
        name=config_map.name,
        source_ranges=source_ranges(service),
        listeners=tuple(
            Listener(protocol="tcp", port=bind_port or port.port, rules=(Rule(backend=port.label),)) for port in ports
        ),
        backends={port.label: maker.make(service, port, HealthCheck()) for port in ports},
    )
    return Draft(config_map.owner, maker.balancer_name, route, AddressWish(versions=(4,)))


def _value(config_map: ConfigMap, key: str) -> str:
    return config_map.data.get(key, "").strip()


def _bind_port(config_map: ConfigMap) -> int | None:
    text = _value(config_map, "bind-port")
    if text and not re.fullmatch("[0-9]{1,9}", text):
        raise Broken(f'bind-port is {quoted(text)}, which is not a number; write a port such as "8080"')
    return checked_port(int(text), "bind-port") if text else None


def _ports(config_map: ConfigMap, service: Service, maker: BackendMaker) -> list[ServicePort]:
    if name := _value(config_map, "target-port-name"):
        port = service.find_port(name)
        if port is None:
            known = ", ".join(each.label for each in service.ports) or "none"
            raise Broken(f"target-port-name is {quoted(name)}, but the ports of {service.ref} are {known}; name one")
        return tcp_ports(service, [port], maker)
    return tcp_ports(service, service.ports[: 1 if _value(config_map, "bind-port") else None], maker)
