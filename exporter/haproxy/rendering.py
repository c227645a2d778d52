"""A balancer's HAProxy, nginx and keepalived files. `render` and the agent make the same ones."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import field, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.certificates import Certificates, find_certificates, sealed_in, without_certificates
from exporter.haproxy.filters import filter_lines
from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.logins import LoginNeeds, login_frontend, needs_of
from exporter.haproxy.maps import answer_of, only_backend
from exporter.haproxy.memo import once_for_each, united
from exporter.haproxy.merge import Merger
from exporter.haproxy.reader import ClusterRoute, Documents, Reader
from exporter.haproxy.sections import (
    BackendSection,
    FrontendSection,
    Room,
    Sections,
    Surroundings,
    Watching,
    haproxy_files,
    haproxy_maps,
    room_for,
)
from exporter.haproxy.table import BackendIndex, Frontend, Merged, Socket
from exporter.haproxy.templating import BlockFailed, Overrides, read_templates, render_template
from exporter.haproxy.udp import UdpRoutes, ports_by_object
from exporter.model.findings import listed
from exporter.model.values import INTERFACE, canonical_address

_SERVERS_WORTH_A_RELOAD = 10_000  # for the sake of longer intervals between checks

_NO_CERTIFICATE = "there is no usable certificate; put one in the certificate folder"
_NO_COUNTER = "the templates use both track-sc0 and track-sc1, so one client's connections have no limit; use only one"
_NO_COUNTER_FOR_LIMITS = "the templates leave no sticky counter, so routes with rate limits answer 503; use only one"
_NO_AGENT = "only a running agent checks passwords and client certificates, so routes that ask for them let nobody in"
_NOT_FOR_UDP = "template blocks cannot apply its attributes to UDP; give the UDP ports an object without attributes"


@frozen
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


@frozen
class Circumstances:
    """What only a running agent knows."""

    held: Collection[str] = ()  # keys of routes that are no longer published
    refused: Mapping[str, str] = field(default_factory=dict)  # keys of routes that get no servers, and why
    blocked: Mapping[Socket, str] = field(default_factory=dict)  # what cannot be bound, and why
    blocked_udp: Mapping[Socket, str] = field(default_factory=dict)
    down: Collection[tuple[str, str]] = ()  # the backend and name of each UDP server that fails its checks
    # A reload would leave one more behind, so what the last rendering has and this one does not need is kept.
    has_old_process: bool = False


@frozen
class Rendered:
    """HAProxy can change only `maps`, each section's `server_lines` and the certificates while it runs."""

    make_files: Callable[[], dict[str, str]]
    warnings: list[str]
    refused: dict[str, str]
    sockets: list[Socket]  # those that are bound
    addresses: list[str]
    backends: list[BackendSection]  # once for each route that uses it, so a name may repeat
    owners: dict[str, str]  # the route's key for each section that was made from a route's attributes
    head: str = ""  # what haproxy.cfg has before its frontends
    frontends: list[FrontendSection] = field(default_factory=list)
    around: Surroundings | None = None
    udp: UdpRoutes = field(default_factory=UdpRoutes)
    maps: dict[str, dict[str, str]] = field(default_factory=dict)  # add entries in this order, and delete in reverse
    sections: dict[str, BackendSection] = field(default_factory=dict)  # each backend once, by name
    tls_hosts: dict[str, list[ClusterRoute]] = field(default_factory=dict)  # who has rules there, the winner first
    reached: list[Frontend] = field(default_factory=list)  # the frontends whose rules get requests
    udp_sockets: list[Socket] = field(default_factory=list)
    sealed: dict[str, str] = field(default_factory=dict)  # the certificates to open for Gateways, with their labels
    logins: LoginNeeds = field(default_factory=LoginNeeds)
    merged: Merged = field(default_factory=lambda: Merged([], [], []))
    unbound: dict[Frontend, str] = field(default_factory=dict)  # those of `merged` whose port is left out, and why

    @cached_property
    def files(self) -> dict[str, str]:
        """Made when first needed, so that a change which HAProxy takes while it runs does not wait for them."""
        return self.make_files()

    @cached_property
    def shares(self) -> dict[str, int]:
        """The weight of each backend that gets traffic."""
        return united(_weights(slice_) for frontend in self.reached for slice_ in frontend.slices)

    @cached_property
    def closed(self) -> frozenset[str]:
        """The backends that only blocked or redirected rules name, so they get no traffic."""
        in_use = (_open_backends(slice_) for frontend in self.reached for slice_ in frontend.slices)
        return frozenset(self.sections).difference(*in_use)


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
        self._merger = Merger()
        self._served_backends = BackendIndex()  # for while some frontend cannot be served
        self._sections: Sections | None = None
        self._servers, self._room = 0, Room()

    def render(
        self, values: Mapping[str, str], overrides: Overrides, certificates: Certificates, known: Circumstances
    ) -> Rendered:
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
        merged = self._merger.merge(documents, known.held, known.refused, certificates.default_hosts)
        involved = list(filterfalse(_is_plain, merged.frontends))
        left_out, unbound, unserved = _unserved(
            merged.frontends if known.blocked else involved, overrides, certificates, known
        )
        served = list(filterfalse(left_out.__contains__, merged.frontends))
        udp = [frontend for frontend in involved if frontend.protocol == "udp" and frontend not in left_out]
        not_tcp = left_out.union(udp)
        tcp, involved_tcp = (list(filterfalse(not_tcp.__contains__, some)) for some in (served, involved))

        watching = Watching(options.runtime is not None, options.access_log, supervised=options.runtime == Path())
        room = room_for([frontend for frontend in involved_tcp if not frontend.exclusive], len(documents.configs))
        logins = needs_of(involved_tcp)
        room = room._replace(login_parts=logins.parts)
        self._room = room.with_margin(self._room, known.has_old_process) if watching.supervised else room
        around = Surroundings(
            room=self._room,
            has_certificates=bool(certificates.names),
            strict_sni=not certificates.has_default,
            watching=watching,
            proxies=merged.proxies,
            header_lines=tuple(filter_lines(merged.headers, 0).late),
            hsts=merged.hsts,
            keys=certificates.sealed_files,
            sticky_counters=overrides.sticky_counters,
        )
        others = {
            tcp_frontend.name: merged.other_scheme[tcp_frontend.name]
            for tcp_frontend in involved_tcp
            if tcp_frontend.name in merged.other_scheme
        }
        reached = list(dict.fromkeys([*served, *others.values()]))
        sections = Sections(overrides, around, self._sections)
        backends = merged.backends if not left_out else self._served_backends.update(reached)
        sections.add_backends(backends, merged.node_limit)
        self._sections = sections
        for frontend in tcp:
            sections.add_frontend(frontend, others.get(frontend.name))
        if sections.failed:
            # A route that fails in one section must lose its servers in all of them.
            refused = {**known.refused, **sections.failed}
            return self._render(documents, overrides, certificates, replace(known, refused=refused))

        servers = sum([len(section.servers) for section in sections.by_name.values()])
        if not known.has_old_process or servers > max(2 * self._servers, _SERVERS_WORTH_A_RELOAD):
            self._servers = servers
        asking = login_frontend(name, tuple(documents.configs.values()), options.runtime)
        head = sections.head(name, certificates, options.runtime, self._servers, asking)
        maps = haproxy_maps(sections, list(dict.fromkeys([*involved_tcp, *others.values()])))
        files = {"keepalived.conf": self._keepalived(merged.addresses)}
        if "lua" in self._room.login_parts:
            files |= logins.files
        if certificates.names:
            files["certificates.list"] = "".join(f"{file_name}\n" for file_name in certificates.names)
        ports = ports_by_object(udp, sections.by_name, known.down)
        datagrams = UdpRoutes(name, ports, bool(options.access_log), merged.proxies.naming_scheme)

        def make_files() -> dict[str, str]:
            nginx = {"nginx.conf": datagrams.file(datagrams.objects)} if udp else {}
            return haproxy_files(head, sections, maps) | files | nginx

        warnings = [*documents.warnings, *merged.warnings, *certificates.warnings, *unserved]
        warnings += [f"{key} has no servers: {reason}" for key, reason in sorted(known.refused.items())]
        warnings += [_NO_COUNTER] if overrides.sticky_counters.client is None else []
        if "limits" in logins.parts and overrides.sticky_counters.with_one_for_limits().limits is None:
            warnings.append(_NO_COUNTER_FOR_LIMITS)
        if logins.checks and not options.runtime:
            warnings.append(_NO_AGENT)
        return Rendered(
            make_files=make_files,
            warnings=list(dict.fromkeys([*warnings, *sections.attribute_warnings()])),
            refused=dict(known.refused),
            sockets=[frontend.socket for frontend in tcp],
            addresses=merged.addresses,
            backends=sections.uses,
            owners=sections.owners,
            head=head,
            frontends=sections.frontends,
            around=around,
            udp=datagrams,
            maps=maps,
            sections=sections.by_name,
            tls_hosts=_tls_hosts(involved),
            reached=reached,
            udp_sockets=[frontend.socket for frontend in udp],
            sealed=sealed_in(involved),
            logins=logins,
            merged=merged,
            unbound=unbound,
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


@once_for_each
def _is_plain(frontend: Frontend) -> bool:
    """Whether it is a TCP port that needs nothing beside its own sections. There may be thousands of those."""
    is_direct = frontend.exclusive and only_backend(frontend) is not None
    return is_direct and needs_of([frontend]) == LoginNeeds() and not sealed_in([frontend])


def _unserved(
    frontends: list[Frontend], overrides: Overrides, certificates: Certificates, known: Circumstances
) -> tuple[set[Frontend], dict[Frontend, str], list[str]]:
    """The frontends that cannot be served, those of them whose port cannot, and the warnings."""
    left_out, unbound, warnings = set(), {}, []
    for frontend in frontends:
        udp = frontend.protocol == "udp"
        reason = (known.blocked_udp if udp else known.blocked).get(frontend.socket)
        # An attribute may be an allow-list, which nginx would never apply.
        if udp and overrides.sees_attributes and any(source.route.attributes for source in frontend.sources):
            reason = _NOT_FOR_UDP
        lacks_certificate = frontend.protocol == "https" and not certificates.names
        if isinstance(frontend, GatewayFrontend):
            lacks_certificate = False
            warnings += without_certificates(frontend, dict(certificates.sealed_files))
        if reason:
            unbound[frontend] = reason
        if reason or (lacks_certificate and not frontend.passes_tls_through):
            left_out.add(frontend)
        if lacks_certificate and any(key.match != "passthrough" for key in frontend.targets):
            reason = _NO_CERTIFICATE
        if reason:
            warnings.append(f"{frontend.place} is not served{_for_whom(frontend)}: {reason}")
    return left_out, unbound, warnings


@once_for_each
def _weights(frontend: Frontend) -> dict[str, int]:
    return {part.name: part.source.config.weight or 1 for rule in frontend.targets.values() for part in rule.shares}


@once_for_each
def _open_backends(frontend: Frontend) -> set[str]:
    return {part.name for rule in frontend.targets.values() if not answer_of(rule) for part in rule.every_part}


def _tls_hosts(frontends: list[Frontend]) -> dict[str, list[ClusterRoute]]:
    by_host: dict[str, list[ClusterRoute]] = {}
    for frontend in frontends:
        if more := frontend.tls_hosts:
            by_host |= more | {
                host: list(dict.fromkeys(by_host[host] + more[host])) for host in more.keys() & by_host.keys()
            }
    return by_host


@once_for_each
def _for_whom(frontend: Frontend) -> str:
    objects = sorted({part.source.route.object for part in frontend.parts})
    return f" for {listed(objects, 3)}" if objects else ""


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
