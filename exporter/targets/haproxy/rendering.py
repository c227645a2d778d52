"""A balancer's HAProxy and keepalived files. `render` and the agent both come through here."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from exporter.errors import ExporterError
from exporter.model.claims import socket_text
from exporter.model.fields import INTERFACE, canonical_address
from exporter.targets.haproxy.backend_sections import BackendSection, backend_section
from exporter.targets.haproxy.certificates import Certificates, find_certificates
from exporter.targets.haproxy.frontend_sections import (
    HOSTS_HEADER,
    PATHS_HEADER,
    frontend_section,
    map_entries,
    map_text,
    shares_of,
)
from exporter.targets.haproxy.memo import Memo
from exporter.targets.haproxy.merge import Frontend, Part, Socket, merge
from exporter.targets.haproxy.reader import ClusterRoute, Reader
from exporter.targets.haproxy.template_blocks import BlockFailed, Overrides, read_templates
from exporter.targets.haproxy.templating import render_template

ADMIN_SOCKET = "admin.sock"
SERVER_STATE = "server-state"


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


@dataclass(frozen=True)
class Circumstances:
    """What only a running agent knows."""

    held: Collection[str] = ()  # keys of routes that are no longer published
    refused: Mapping[str, str] = field(default_factory=dict)  # keys of routes that get no servers, and why
    blocked: Mapping[Socket, str] = field(default_factory=dict)  # what cannot be bound, and why


@dataclass(frozen=True)
class Rendered:
    files: dict[str, str]
    warnings: list[str]
    refused: dict[str, str]
    sockets: list[Socket]  # those that are bound
    wanted: list[Socket]  # and those that are left out
    addresses: list[str]
    backends: list[BackendSection]
    shares: dict[str, int]  # the weight of each backend that gets traffic
    owners: dict[str, str]  # the route's key for each section that was made from a route's attributes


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

    def render(
        self, values: Mapping[str, str], overrides: Overrides, certificates: Certificates, known: Circumstances
    ) -> Rendered:
        self._memo.next_round()
        self.reader.memo.next_round()
        documents = self.reader.read(values)
        if not documents.configs:
            raise ExporterError(
                *documents.warnings,
                f"no cluster has published balancer {self.reader.name} under {self.reader.prefix}; "
                "check its name and kvPrefix, and run pulumi up",
            )
        merged = merge(documents, known.held, self._memo)
        warnings = [*documents.warnings, *merged.warnings, *certificates.warnings]
        frontends = []
        for frontend in merged.frontends:
            reason = known.blocked.get(frontend.socket)
            if frontend.protocol == "https" and not certificates.names:
                reason = "there is no usable certificate; put one in the certificate folder"
            if reason:
                warnings.append(f"{socket_text(*frontend.socket)} is not served{_for_whom(frontend)}: {reason}")
            else:
                frontends.append(frontend)

        haproxy = _HaproxyFiles(self._memo, overrides, certificates, dict(known.refused))
        try:
            files = haproxy.render(frontends, self.reader.name, self.options.runtime)
        except BlockFailed as error:
            raise ExporterError(f"cannot render {error}") from None
        files["keepalived.conf"] = self._keepalived(merged.addresses)
        warnings += [f"{key} has no servers: {reason}" for key, reason in sorted(haproxy.refused.items())]
        warnings += haproxy.attribute_warnings(frontends)
        return Rendered(
            files=files,
            warnings=list(dict.fromkeys(warnings)),
            refused=haproxy.refused,
            sockets=[frontend.socket for frontend in frontends],
            wanted=[frontend.socket for frontend in merged.frontends],
            addresses=merged.addresses,
            backends=list(haproxy.sections.values()),
            shares=haproxy.shares,
            owners=haproxy.owners,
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


class _HaproxyFiles:
    """One rendering of haproxy.cfg and its maps."""

    def __init__(self, memo: Memo, overrides: Overrides, certificates: Certificates, refused: dict[str, str]) -> None:
        self.memo, self.overrides, self.certificates, self.refused = memo, overrides, certificates, refused
        self.sections: dict[Part, BackendSection] = {}
        self.shares: dict[str, int] = {}
        self.owners: dict[str, str] = {}
        self.used: dict[ClusterRoute, frozenset[str]] = {}

    def render(self, frontends: list[Frontend], name: str, runtime: Path | None) -> dict[str, str]:
        # A route that fails in one section must lose its servers in all of them.
        refusals = -1
        while refusals != len(self.refused):
            refusals = len(self.refused)
            self.sections, self.shares, self.owners, self.used = {}, {}, {}, {}
            hosts: dict[str, str] = {}
            paths: dict[str, str] = {}
            texts = [self._frontend(frontend, hosts, paths) for frontend in frontends]
        head = render_template(
            "haproxy.cfg.j2",
            name=name,
            admin_socket=runtime and str(runtime / ADMIN_SOCKET),
            server_state=runtime and str(runtime / SERVER_STATE),
            certificates=self.certificates,
            servers=sum(len(section.servers) for section in self.sections.values()),
            global_lines=self.overrides.render("global", {}).lines,
            defaults_lines=self.overrides.render("defaults", {}).lines,
        )
        texts += [section.text for section in sorted(self.sections.values(), key=lambda section: section.name)]
        files = {
            "haproxy.cfg": "\n".join([head, *texts]),
            "hosts.map": map_text(HOSTS_HEADER, hosts),
            "paths.map": map_text(PATHS_HEADER, paths),
        }
        if self.certificates.names:
            files["certificates.list"] = "".join(f"{each}\n" for each in self.certificates.names)
        return files

    def attribute_warnings(self, frontends: list[Frontend]) -> list[str]:
        warnings = []
        for source, used in self.used.items():
            if source.key not in self.refused and (unused := sorted(source.route.attributes.keys() - used)):
                names = ", ".join(f"{name!r:.60}" for name in unused)
                warnings.append(f"{source} has attributes that no template uses, so they have no effect: {names}")
        for frontend in frontends:
            for first, *others in (target.parts for target in frontend.targets.values()):
                warnings += [
                    f"{other.source} has other attributes than in cluster {first.source.cluster}; make them equal"
                    for other in others
                    if other.source.route.attributes != first.source.route.attributes
                ]
        return warnings

    def _frontend(self, frontend: Frontend, hosts: dict[str, str], paths: dict[str, str]) -> str:
        for target in frontend.targets.values():
            for part in target.parts:
                if part not in self.sections:
                    self._add_backend(part)
        shares = [shares_of(target, self.sections) for target in frontend.targets.values()]
        for share in shares:
            self.shares.update(share.weights)
        if frontend.protocol != "tcp":
            more_hosts, more_paths = map_entries(frontend, shares)
            hosts.update(more_hosts)
            paths.update(more_paths)
        sources = frontend.sources if frontend.exclusive else []
        owner = next((source for source in sources if source.key not in self.refused), None)
        try:
            text, used = self.memo.call(
                frontend_section,
                frontend.name,
                frontend.socket,
                frontend.protocol,
                sources[0].route.source_ranges if sources else (),
                shares[0] if frontend.protocol == "tcp" and shares else None,
                max((len(share.weights) for share in shares), default=1),
                not self.certificates.has_default,
                owner,
                None if frontend.exclusive and not owner else self.overrides,
            )
        except BlockFailed as error:
            if not owner:
                raise
            self.refused[owner.key] = str(error)
            return ""
        if owner:
            self.owners[frontend.name] = owner.key
            self.used.update({source: self.used[source] | used for source in sources})
        return text

    def _add_backend(self, part: Part) -> None:
        source = part.source
        try:
            section = self.memo.call(backend_section, part, None if source.key in self.refused else self.overrides)
        except BlockFailed as error:
            self.refused[source.key] = str(error)
            section = self.memo.call(backend_section, part, None)
        self.sections[part] = section
        self.owners[section.name] = source.key
        self.used[source] = self.used.get(source, frozenset()) | section.used_attributes


def _for_whom(frontend: Frontend) -> str:
    objects = list(dict.fromkeys(source.route.object for source in frontend.sources))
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
