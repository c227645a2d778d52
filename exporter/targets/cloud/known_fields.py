"""The fields of the route format that the cloud targets were written for. A later one could be a restriction."""

from collections.abc import Iterator

from pydantic import BaseModel

from exporter.model.routes import Backend, HealthCheck, Listener, Route, Rule

KNOWN: dict[type[BaseModel], str] = {
    Route: "version kind namespace name shared source_ranges denied_ranges listeners backends attributes certificates "
    "pre_shared_certificates",
    Listener: "protocol address port rules redirect_hosts",
    Rule: "backend host path match blocked passthrough strip_prefix canary",
    Backend: "service service_port group node_port family all_nodes endpoints pods tls sni http2 proxy_protocol "
    "affinity check connect_timeout read_timeout cookie",
    HealthCheck: "path host port plain interval timeout",
}


def unknown_fields(route: Route) -> list[str]:
    """Those that the route sets, and that are not listed above."""
    rules = (rule for listener in route.listeners for rule in listener.rules)
    checks = (backend.check for backend in route.backends.values())
    parts = (route, *route.listeners, *rules, *route.backends.values(), *checks)
    return sorted({name for part in parts for name in _unknown_in(part)})


def _unknown_in(part: BaseModel) -> Iterator[str]:
    known = next(names.split() for kind, names in KNOWN.items() if isinstance(part, kind))
    fields = type(part).model_fields
    return (name for name in part.model_fields_set.difference(known) if getattr(part, name) != fields[name].default)
