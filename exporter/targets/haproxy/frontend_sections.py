"""HAProxy frontends, and the maps that take a request to its clusters' backends."""

from collections.abc import Mapping
from typing import NamedTuple

from exporter.model.claims import socket_text
from exporter.model.routes import Protocol, Rule
from exporter.targets.haproxy.backend_sections import BackendSection, route_variables
from exporter.targets.haproxy.merge import Frontend, MergedRule, Part, Socket
from exporter.targets.haproxy.reader import ClusterRoute
from exporter.targets.haproxy.template_blocks import Block, Overrides
from exporter.targets.haproxy.templating import render_template

HOSTS_HEADER = "# FRONTEND|HOST, for each host that has rules.\n"
PATHS_HEADER = (
    "# FRONTEND|HOST|/PATH/ (and ? if exact), then how to choose a cluster, then each one's backend and weight.\n"
    "# The longest key that starts a request's own wins.\n"
)


class Shares(NamedTuple):
    """The backends that share a rule's traffic."""

    sticky: bool
    weights: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        pairs = (f"{name};{weight}" for name, weight in self.weights)
        return ";".join(["by-client" if self.sticky else "random", *pairs])


def shares_of(target: MergedRule, sections: Mapping[Part, BackendSection]) -> Shares:
    """A drained cluster gets traffic only when no other has servers for the rule."""
    every = [sections[part] for part in target.parts]
    able = [each for each in every if each.servers] or every[:1]
    chosen = [each for each in able if each.source.config.weight] or able
    weights = tuple((each.name, each.source.config.weight or 1) for each in chosen)
    return Shares(any(each.backend.affinity for each in chosen), weights)


def map_entries(frontend: Frontend, shares: list[Shares]) -> tuple[dict[str, str], dict[str, str]]:
    """The lines of hosts.map and paths.map. `shares` follows the order of the frontend's targets."""
    hosts: dict[str, str] = {}
    paths: dict[str, str] = {}
    name = frontend.name
    for target, share in zip(frontend.targets.values(), shares, strict=True):
        rule = target.rule
        if rule.host and rule.match != "fallback":
            hosts[f"{name}|{rule.host}"] = rule.host
        paths.setdefault(f"{name}|{_path_key(rule)}", str(share))
    return hosts, paths


def _path_key(rule: Rule) -> str:
    """A request's key is its host and path and `/?`. No path holds a `?`, so only an exact rule reaches the end."""
    host = f"{rule.host or '*'}|"
    match rule.match:
        case "exact":
            return f"{host}{rule.path}/?"
        case "prefix":
            return f"{host}{rule.path.rstrip('/')}/"
        case "default":
            return host
        case "fallback":
            return ""


def map_text(header: str, entries: Mapping[str, str]) -> str:
    return header + "".join(f"{key} {value}\n" for key, value in sorted(entries.items()))


def frontend_section(
    name: str,
    socket: Socket,
    protocol: Protocol,
    source_ranges: tuple[str, ...],
    only: Shares | None,
    width: int,
    strict_sni: bool,
    owner: ClusterRoute | None,
    overrides: Overrides | None,
) -> tuple[str, frozenset[str]]:
    """The text, and the owner's attributes that the operator's block used.

    `only` is where a TCP frontend sends everything. `width` is the most clusters that any rule has.
    """
    block = Block()
    if overrides:
        mode = "tcp" if protocol == "tcp" else "http"
        about = {"name": name, "mode": mode, "protocol": protocol, "address": socket[0], "port": socket[1]}
        attributes, route = (owner.route.attributes, route_variables(owner)) if owner else ({}, None)
        block = overrides.render("frontend", attributes, route=route, frontend=about)
    text = render_template(
        "frontend.cfg.j2",
        name=name,
        socket=socket_text(*socket),
        port=socket[1],
        protocol=protocol,
        restricted=bool(source_ranges),
        allowed=[each for each in source_ranges if (":" in each) == (":" in socket[0])],
        only=only,
        width=width,
        strict_sni=strict_sni,
        operator_lines=block.lines,
    )
    return text, block.used
