"""A balancer's HAProxy, nginx and keepalived files. `render` and the agent both come through here."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from exporter.errors import ExporterError
from exporter.model.claims import socket_text
from exporter.model.fields import INTERFACE, canonical_address
from exporter.targets.haproxy.backend_sections import BackendSection, Watching
from exporter.targets.haproxy.certificates import Certificates, find_certificates
from exporter.targets.haproxy.frontend_sections import Surroundings
from exporter.targets.haproxy.haproxy_files import ADMIN_SOCKET as ADMIN_SOCKET
from exporter.targets.haproxy.haproxy_files import SERVER_STATE as SERVER_STATE
from exporter.targets.haproxy.haproxy_files import Sections, haproxy_files, redirect_ports
from exporter.targets.haproxy.maps import answer_of
from exporter.targets.haproxy.memo import Memo, once_for_each, united
from exporter.targets.haproxy.merge import Merger
from exporter.targets.haproxy.merged import BackendIndex, Frontend, Merged, Socket
from exporter.targets.haproxy.reader import ClusterRoute, Documents, Reader
from exporter.targets.haproxy.template_blocks import BlockFailed, Overrides, read_templates
from exporter.targets.haproxy.templating import render_template
from exporter.targets.haproxy.udp import nginx_file

_NO_CERTIFICATE = "there is no usable certificate; put one in the certificate folder"
_NOT_FOR_UDP = "template blocks cannot apply its attributes to UDP; give the UDP ports an object without attributes"


@dataclass(frozen=True)
class RenderOptions:
    templates: Path | None = None
    certificates: Path | None = None  # on the balancer host; haproxy.cfg names it by its absolute path
    interface: str | None = None  # None: eth0
    router_id: int = 51
    peers: tuple[str, ...] = ()  # none: multicast
    priority: int = 100
    own_address: str | None = None  # the source of unicast advertisements
    runtime: Path | None = None  # the agent's folder, for HAProxy's admin socket and saved health
    access_log: str | None = None  # a target of HAProxy's `log`, which gets one JSON object for each request


@dataclass(frozen=True)
class Circumstances:
    """What only a running agent knows."""

    held: Collection[str] = ()  # keys of routes that are no longer published
    refused: Mapping[str, str] = field(default_factory=dict)  # keys of routes that get no servers, and why
    blocked: Mapping[Socket, str] = field(default_factory=dict)  # what cannot be bound, and why
    blocked_udp: Mapping[Socket, str] = field(default_factory=dict)
    down: Collection[tuple[str, str]] = ()  # the backend and name of each UDP server that fails its checks


@dataclass(frozen=True)
class Rendered:
    """Two of these with equal skeletons differ only in what HAProxy can change while it runs.

    That is `maps`, each section's `server_lines`, and the certificates.
    """

    files: dict[str, str]
    warnings: list[str]
    refused: dict[str, str]
    sockets: list[Socket]  # those that are bound
    wanted: list[Socket]  # and those that are left out
    addresses: list[str]
    backends: list[BackendSection]  # once for each route that uses it, so a name may repeat
    shares: dict[str, int]  # the weight of each backend that gets traffic
    owners: dict[str, str]  # the route's key for each section that was made from a route's attributes
    skeleton: tuple[str, ...] = ()  # haproxy.cfg without its servers
    maps: dict[str, dict[str, str]] = field(default_factory=dict)  # add entries in this order, and delete in reverse
    sections: dict[str, BackendSection] = field(default_factory=dict)  # each backend once, by name
    tls_hosts: dict[str, list[ClusterRoute]] = field(default_factory=dict)  # who has rules there, the winner first
    closed: frozenset[str] = frozenset()  # backends that only blocked or redirected rules name, so they get no traffic
    udp_sockets: list[Socket] = field(default_factory=list)
    udp_wanted: list[Socket] = field(default_factory=list)
    merged: Merged = field(default_factory=lambda: Merged([], [], []))


def render_balancer(
    kv_prefix: str,
    name: str,
    values: Mapping[str, str],
    options: RenderOptions = RenderOptions(),
) -> Rendered:
    """`values` maps Consul keys to values, for every cluster. Keys of other balancers are ignored."""
    renderer = Renderer(Reader(kv_prefix, name), options)
    overrides = Overrides(read_templates(options.templates))
    return renderer.render(values, overrides, find_certificates(options.certificates), Circumstances())


class Renderer:
    """Renders again only the routes that have changed since the last call."""

    def __init__(self, reader: Reader, options: RenderOptions) -> None:
        check_options(options)
        self.reader, self.options = reader, options
        self._memo = Memo()
        self._merger = Merger()
        self._served_backends = BackendIndex()  # for while some frontend cannot be served
        self._sections: Sections | None = None

    def render(
        self, values: Mapping[str, str], overrides: Overrides, certificates: Certificates, known: Circumstances
    ) -> Rendered:
        self._memo.next_round()
        documents = self.reader.read(values)
        if not documents.configs:
            raise ExporterError(
                *documents.warnings,
                f"no cluster has published balancer {self.reader.name} under {self.reader.prefix}; "
                "check its name and kvPrefix, and run pulumi up",
            )
        try:
            return self._render(documents, overrides, certificates, known)
        except BlockFailed as error:
            raise ExporterError(f"cannot render {error}") from None

    def _render(
        self, documents: Documents, overrides: Overrides, certificates: Certificates, known: Circumstances
    ) -> Rendered:
        name, options = self.reader.name, self.options
        if self._merger.may_share != overrides.allows_sharing:
            self._merger = Merger(overrides.allows_sharing)
        merged = self._merger.merge(documents, known.held, known.refused)
        served, unserved = _served(merged, overrides, certificates, known)
        tcp = [frontend for frontend in served if frontend.protocol != "udp"]
        udp = [frontend for frontend in served if frontend.protocol == "udp"]

        watching = Watching(options.runtime is not None, options.access_log)
        around = Surroundings(len(documents.configs), bool(certificates.names), not certificates.has_default, watching)
        sections = Sections(self._memo, overrides, around)
        backends = merged.backends if len(served) == len(merged.frontends) else self._served_backends.update(served)
        sections.add_backends(backends, merged.node_limit, self._sections)
        self._sections = sections
        for frontend in tcp:
            sections.add_frontend(frontend)
        if sections.failed:
            # A route that fails in one section must lose its servers in all of them.
            refused = {**known.refused, **sections.failed}
            return self._render(documents, overrides, certificates, replace(known, refused=refused))

        https_ports = {config.https_port for config in documents.configs.values()}
        slices = [each for frontend in served for each in frontend.slices]
        https_ports.update(*(redirect_ports(each) for each in slices if each.protocol == "http"))
        haproxy = haproxy_files(sections.head(name, certificates, options.runtime, https_ports), sections, tcp)
        files = haproxy.files | {"keepalived.conf": self._keepalived(merged.addresses)}
        if certificates.names:
            files["certificates.list"] = "".join(f"{each}\n" for each in certificates.names)
        if udp:
            files["nginx.conf"] = nginx_file(name, udp, sections.by_name, known.down, bool(options.access_log))
        warnings = [*documents.warnings, *merged.warnings, *certificates.warnings, *unserved]
        warnings += [f"{key} has no servers: {reason}" for key, reason in sorted(known.refused.items())]
        return Rendered(
            files=files,
            warnings=list(dict.fromkeys([*warnings, *sections.attribute_warnings()])),
            refused=dict(known.refused),
            sockets=[frontend.socket for frontend in tcp],
            wanted=[frontend.socket for frontend in merged.frontends if frontend.protocol != "udp"],
            addresses=merged.addresses,
            backends=sections.uses,
            shares=united(map(_weights, slices)),
            owners=sections.owners,
            skeleton=haproxy.skeleton,
            maps=haproxy.maps,
            sections=sections.by_name,
            tls_hosts=_tls_hosts(merged),
            closed=frozenset(backends).difference(*map(_open_backends, slices)),
            udp_sockets=[frontend.socket for frontend in udp],
            udp_wanted=[frontend.socket for frontend in merged.frontends if frontend.protocol == "udp"],
            merged=merged,
        )

    def _keepalived(self, addresses: list[str]) -> str:
        options = self.options
        peers = sorted({canonical_address(peer) for peer in options.peers})
        if strangers := [peer for peer in peers if (":" in peer) != (":" in addresses[0])]:
            raise ExporterError(
                f"the peer {strangers[0]} and the balancer's address {addresses[0]} are of different IP versions; "
                "give the peer's other address"
            )
        return render_template(
            "keepalived.conf.j2", name=self.reader.name, options=options, peers=peers, addresses=addresses
        )


def _served(
    merged: Merged, overrides: Overrides, certificates: Certificates, known: Circumstances
) -> tuple[list[Frontend], list[str]]:
    """The frontends that can be served, and a warning for each that cannot."""
    served, warnings = [], []
    for frontend in merged.frontends:
        udp = frontend.protocol == "udp"
        reason = (known.blocked_udp if udp else known.blocked).get(frontend.socket)
        # An attribute may be an allow-list, which nginx would never apply.
        if udp and overrides.sees_attributes and any(source.route.attributes for source in frontend.sources):
            reason = _NOT_FOR_UDP
        lacks_certificate = frontend.protocol == "https" and not certificates.names
        if not reason and (frontend.passes_tls_through or not lacks_certificate):
            served.append(frontend)
        if lacks_certificate and any(key.match != "passthrough" for key in frontend.targets):
            reason = _NO_CERTIFICATE
        if reason:
            where = f"{'UDP ' if udp else ''}{socket_text(*frontend.socket)}"
            warnings.append(f"{where} is not served{_for_whom(frontend)}: {reason}")
    return served, warnings


@once_for_each
def _weights(frontend: Frontend) -> dict[str, int]:
    return {part.name: part.source.config.weight or 1 for rule in frontend.targets.values() for part in rule.shares}


@once_for_each
def _open_backends(frontend: Frontend) -> set[str]:
    return {part.name for rule in frontend.targets.values() if not answer_of(rule) for part in rule.every_part}


def _tls_hosts(merged: Merged) -> dict[str, list[ClusterRoute]]:
    found: dict[str, list[ClusterRoute]] = {}
    for frontend in merged.frontends:
        if more := frontend.tls_hosts:
            found |= more | {host: list(dict.fromkeys(found[host] + more[host])) for host in more.keys() & found.keys()}
    return found


@once_for_each
def _for_whom(frontend: Frontend) -> str:
    objects = sorted({part.source.route.object for part in frontend.parts})
    more = f" and {len(objects) - 3} more" if len(objects) > 3 else ""
    return f" for {', '.join(objects[:3])}{more}" if objects else ""


def check_options(options: RenderOptions) -> None:
    problems = []
    if options.interface is not None and not re.fullmatch(INTERFACE, options.interface):
        problems.append(f"cannot use the interface {options.interface!r}; give a name such as eth0")
    if not 1 <= options.router_id <= 255:
        problems.append(f"cannot use the router id {options.router_id}; give a number from 1 to 255")
    if not 1 <= options.priority <= 254:
        problems.append(f"cannot use the priority {options.priority}; give a number from 1 to 254")
    for peer in options.peers:
        try:
            canonical_address(peer)
        except ValueError:
            problems.append(f"cannot use the peer {peer!r}; give one IPv4 or IPv6 address")
    if problems:
        raise ExporterError(*problems)
