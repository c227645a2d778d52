"""HAProxy backends. Each cluster has its own, so that each has its own checks, TLS and share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from exporter.model.claims import socket_text
from exporter.model.routes import Backend, HealthCheck
from exporter.targets.haproxy.cluster_parts import ClusterPart
from exporter.targets.haproxy.reader import ClusterRoute
from exporter.targets.haproxy.servers import Server, is_hashed, servers_for, stable_ids
from exporter.targets.haproxy.template_blocks import Block, Overrides
from exporter.targets.haproxy.templating import render_template

_KUBE_PROXY_PORT = 10256


class Watching(NamedTuple):
    """What a running agent wants to learn from HAProxy."""

    counters: bool = False
    access_log: str | None = None


@dataclass(frozen=True, eq=False)
class BackendSection:
    """A backend, as one route uses it."""

    name: str
    source: ClusterRoute
    backend: Backend
    servers: list[Server]
    text: str
    used_attributes: frozenset[str]
    key: str = ""  # its name within the route
    mode: str = "http"
    head: str = ""  # the text without its servers
    server_lines: Mapping[str, str] = field(default_factory=dict)  # the words after `server NAME`
    counter: str | None = None  # the route's key in the table `routes`, if the backend's own counters are not its alone
    check_host: str | None = None  # its entry in checks.map


def sections_of(
    parts: tuple[ClusterPart, ...], limit: int | None, overrides: Overrides, watching: Watching
) -> list[BackendSection]:
    """One backend, once for each route that uses it. A refused route keeps its place and has no servers."""
    first = parts[0]
    name, source, backend = first.name, first.source, first.wanted
    block = Block()
    if first.mode != "udp" and not first.refused:
        about = {"name": name, "mode": first.mode, "service": backend.service, "port": backend.service_port}
        block = overrides.render("backend", source.route.attributes, route=route_variables(source), backend=about)
    sni = backend.sni if backend.sni and not backend.sni.startswith("*") else None
    check_host = backend.check.host or sni
    mapped_host = None
    if backend.check.path and not check_host and first.shareable:
        mapped_host = next((part.first_host for part in parts if part.first_host), "localhost")
    head = render_template(
        "udp-checks.cfg.j2" if first.mode == "udp" else "backend.cfg.j2",
        part=first,
        backend=backend,
        check=_udp_check(backend) if first.mode == "udp" else backend.check,
        check_host=None if mapped_host else check_host or first.first_host or "localhost",
        sni=sni,
        watching=watching,
        operator_lines=block.lines,
    )
    servers = servers_for(parts, limit)
    lines = _server_lines(servers, is_hashed(first))
    # The template does not write these, because there may be hundreds of thousands of them.
    text = head + "".join([f"    server {server} {words}\n" for server, words in lines.items()])
    counted = watching.counters and first.shareable
    return [
        BackendSection(
            name=name,
            source=user,
            backend=part.wanted,
            servers=servers,
            text=text,
            used_attributes=block.used,
            key=part.backend,
            mode=first.mode,
            head=head,
            server_lines=lines,
            counter=f"{user.route.object}|{user.cluster}" if counted else None,
            check_host=mapped_host,
        )
        for user, part in {part.source: part for part in parts}.items()
    ]


def route_variables(source: ClusterRoute) -> dict[str, str]:
    route = source.route
    return {"kind": route.kind, "namespace": route.namespace, "name": route.name, "cluster": source.cluster}


def _udp_check(backend: Backend) -> HealthCheck | None:
    """UDP cannot be probed, so a TCP port stands in. Pods without one are trusted to be ready."""
    if (backend.check.port or 0) > 0:
        return backend.check
    return None if backend.pods else HealthCheck(port=_KUBE_PROXY_PORT)


def _server_lines(servers: list[Server], hashed: bool) -> dict[str, str]:
    ids = stable_ids(servers) if hashed else {}
    return {
        name: f"{socket_text(address, port)}{f' weight {weight}' if weight != 1 else ''}"
        f"{f' id {ids[name]}' if ids else ''}"
        for name, address, port, weight in servers
    }
