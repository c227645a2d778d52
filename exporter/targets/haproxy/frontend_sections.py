"""HAProxy frontends."""

import re
from typing import NamedTuple

from exporter.model.claims import socket_text
from exporter.targets.haproxy.backend_sections import Watching, route_variables
from exporter.targets.haproxy.escaping import digest
from exporter.targets.haproxy.maps import only_backend
from exporter.targets.haproxy.memo import once_for_each
from exporter.targets.haproxy.merged import Frontend
from exporter.targets.haproxy.ranges import Ranges
from exporter.targets.haproxy.reader import ClusterRoute
from exporter.targets.haproxy.template_blocks import Block, Overrides
from exporter.targets.haproxy.templating import render_template

_CLIENT_TIMEOUT = 60
_CONNECTION_RULE = re.compile(r"tcp-request\s+connection\b")
_FOR_CONNECTIONS = re.compile(rf"{_CONNECTION_RULE.pattern}|acl\s|stick-table\s")
_EXPECTS_HEADER = re.compile(rf"{_CONNECTION_RULE.pattern}\s+expect-")


class Surroundings(NamedTuple):
    """What every frontend of a balancer has in common."""

    clusters: int
    has_certificates: bool
    strict_sni: bool
    watching: Watching


def owner_of(frontend: Frontend) -> ClusterRoute | None:
    """The route whose attributes the operator's block gets."""
    parts = (part for key in frontend.keys for part in frontend.targets[key].parts) if frontend.exclusive else ()
    return next((part.source for part in parts if not part.refused), None)


def section_of(
    frontend: Frontend, owner: ClusterRoute | None, overrides: Overrides, around: Surroundings
) -> tuple[str, frozenset[str]]:
    """The text, and the owner's attributes that the operator's block used."""
    return frontend_text(frontend, owner, overrides, around, _common_ranges(frontend), only_backend(frontend))


def frontend_text(
    frontend: Frontend,
    owner: ClusterRoute | None,
    overrides: Overrides,
    around: Surroundings,
    ranges: tuple[Ranges, ...],
    only: str | None,
) -> tuple[str, frozenset[str]]:
    (address, port), protocol = frontend.socket, frontend.protocol
    block = Block()
    if owner or not frontend.exclusive:
        mode = "tcp" if protocol == "tcp" else "http"
        about = {"name": frontend.name, "mode": mode, "protocol": protocol, "address": address, "port": port}
        attributes, route = (owner.route.attributes, route_variables(owner)) if owner else ({}, None)
        block = overrides.render("frontend", attributes, route=route, frontend=about)
    variables = {
        "name": frontend.name,
        "socket": socket_text(address, port),
        "port": port,
        "protocol": protocol,
        "around": around,
        "ranges": ranges,
        # A shared frontend is ready for every cluster, so that a rule can gain one without a reload.
        "width": max(len(rule.parts) for rule in frontend.targets.values()) if frontend.exclusive else around.clusters,
        "operator_lines": block.lines,
    }
    if protocol == "tcp":
        return render_template("tcp.cfg.j2", **variables, only=only), block.used
    variables |= {"client_timeout": _client_timeout(frontend), "inner": None}
    if not frontend.passes_tls_through:
        return render_template("http.cfg.j2", **variables), block.used
    # Behind the frontend that reads the SNI, connection rules would see its address and not the client's.
    outer_lines = [line for line in block.lines if _FOR_CONNECTIONS.match(line)]
    inner_lines = [
        _CONNECTION_RULE.sub("tcp-request session", line, 1) if _CONNECTION_RULE.match(line) else line
        for line in block.lines
        if not _EXPECTS_HEADER.match(line)
    ]
    variables["inner"] = f"abns@service-exporter-{digest(frontend.name)}"
    text = render_template("passthrough.cfg.j2", **variables | {"operator_lines": outer_lines})
    if around.has_certificates:
        text += "\n" + render_template("http.cfg.j2", **variables | {"operator_lines": inner_lines, "ranges": ()})
    return text, block.used


def _common_ranges(frontend: Frontend) -> tuple[Ranges, ...]:
    """A port that belongs to one object closes other clients' connections at once."""
    lists = {part.handling.ranges for part in frontend.parts} if frontend.exclusive else set()
    return lists.pop() if len(lists) == 1 else ()


def _client_timeout(frontend: Frontend) -> int | None:
    """A gRPC stream keeps its request open, so its client must be allowed to stay quiet too.

    HAProxy 2.6 can set that only for a whole frontend.
    """
    longest = max(map(_longest_quiet, frontend.slices))
    return max(longest, _CLIENT_TIMEOUT) if longest else None


@once_for_each
def _longest_quiet(frontend: Frontend) -> int:
    return max((part.quiet_client_seconds for part in frontend.parts), default=0)
