"""HAProxy backends: one for each cluster that serves a rule, so that each has its own checks, TLS and share."""

import hashlib
from dataclasses import dataclass

from exporter.model.routes import Backend
from exporter.targets.haproxy.merge import Part
from exporter.targets.haproxy.reader import ClusterRoute
from exporter.targets.haproxy.servers import Server, servers_of, stable_ids
from exporter.targets.haproxy.template_blocks import Block, Overrides
from exporter.targets.haproxy.templating import render_template

_MAX_NAME = 160


@dataclass(frozen=True, eq=False)
class BackendSection:
    name: str
    source: ClusterRoute
    backend: Backend
    servers: list[Server]
    text: str
    used_attributes: frozenset[str]


def backend_section(part: Part, overrides: Overrides | None) -> BackendSection:
    """With no `overrides` the route is refused: it keeps its place and has no servers."""
    source, route = part.source, part.source.route
    backend = route.backends[part.backend]
    name = _name(part)
    servers = servers_of(source, backend) if overrides else []
    block = Block()
    if overrides:
        about = {"name": name, "mode": part.mode, "service": backend.service, "port": backend.service_port}
        block = overrides.render("backend", route.attributes, route=route_variables(source), backend=about)
    sni = backend.sni if backend.sni and not backend.sni.startswith("*") else None
    text = render_template(
        "backend.cfg.j2",
        name=name,
        mode=part.mode,
        backend=backend,
        check=backend.check,
        check_host=backend.check.host or sni or _first_host(part) or "localhost",
        sni=sni,
        source_ranges=route.source_ranges,
        redirect_hosts=sorted({host for listener in route.listeners for host in listener.redirect_hosts}),
        https_port=_https_port(source),
        operator_lines=block.lines,
    )
    return BackendSection(name, source, backend, servers, text + _server_lines(servers, backend), block.used)


def route_variables(source: ClusterRoute) -> dict[str, str]:
    route = source.route
    return {"kind": route.kind, "namespace": route.namespace, "name": route.name, "cluster": source.cluster}


def _name(part: Part) -> str:
    route = part.source.route
    name = ":".join([route.kind.lower(), route.namespace, route.name, part.backend, part.source.cluster, part.mode])
    if len(name) <= _MAX_NAME:
        return name
    return f"{name[: _MAX_NAME - 33]}:{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def _first_host(part: Part) -> str | None:
    rules = (rule for listener in part.source.route.listeners for rule in listener.rules)
    return next((each.host for each in rules if each.backend == part.backend and "*" not in (each.host or "*")), None)


def _https_port(source: ClusterRoute) -> int:
    ports = (listener.port for listener in source.route.listeners if listener.protocol == "https")
    return next(ports, None) or source.config.https_port


def _server_lines(servers: list[Server], backend: Backend) -> str:
    """Not in the template: there may be hundreds of thousands of them."""
    ids = stable_ids(servers) if backend.affinity else {}
    return "".join(
        f"    server {name} {f'[{address}]' if ':' in address else address}:{port}"
        f"{f' weight {weight}' if weight != 1 else ''}{f' id {ids[name]}' if ids else ''}\n"
        for name, address, port, weight in servers
    )
