"""haproxy.cfg: its backends, its frontends and the files that it names."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from exporter.frozen import frozen
from exporter.haproxy.backends import ClusterPart, Proxies, Ranges, Server, digest, is_hashed, servers_for, stable_ids
from exporter.haproxy.certificates import Certificates, KeyFiles, bind_words, name_patterns, server_words
from exporter.haproxy.filters import log_format
from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.logins import LoginFrontend, limits_in
from exporter.haproxy.maps import HEADERS, map_text, maps_of, needs_lua, only_backend
from exporter.haproxy.memo import once_for_each, united
from exporter.haproxy.reader import ClusterRoute
from exporter.haproxy.slots import StickyCounters, maxconn_and_limits
from exporter.haproxy.table import Frontend
from exporter.haproxy.templating import Block, BlockFailed, Overrides, render_template, template_text
from exporter.model.claims import socket_text
from exporter.model.route import Backend, HealthCheck
from exporter.model.values import MAX_WILDCARD_LABELS, is_address

_KUBE_PROXY_PORT = 10256


class Watching(NamedTuple):
    """What a running agent wants to learn from HAProxy."""

    counters: bool = False
    access_log: str | None = None
    supervised: bool = False  # The agent runs HAProxy itself, and closes the streams that lose access.


@frozen(eq=False)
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
    hashed: bool = False
    relay: Mapping[str, str] | None = None  # the server that stands for all of them, if another process has the backend
    counter: str | None = None  # the route's key in the table `routes`, if the backend's own counters are not its alone
    check_host: str | None = None  # its entry in checks.map
    operator_lines: tuple[str, ...] = ()
    restrictions: frozenset[str] = frozenset()

    @cached_property
    def server_lines(self) -> Mapping[str, str]:
        """The words after `server NAME`. Only a backend that changes needs them."""
        return self.relay or _server_lines(self.servers, self.hashed)


def sections_of(
    parts: tuple[ClusterPart, ...], limit: int | None, overrides: Overrides, watching: Watching, keys: KeyFiles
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
    # A server may refuse a handshake that names no host. Without a path to ask for, it is enough that it listens.
    named_by_request = first.mode == "http" and not sni
    probed_host = mapped_host or check_host or first.first_host or "localhost"
    tls = server_words(first, keys)
    limits = limits_in(first.handling.filters)
    head = render_template(
        "udp-checks.cfg.j2" if first.mode == "udp" else "backend.cfg.j2",
        part=first,
        backend=backend,
        check=_udp_check(backend) if first.mode == "udp" else backend.check,
        check_host=None if mapped_host else probed_host,
        check_tls=backend.tls and not backend.check.plain and (backend.check.path or not named_by_request),
        check_sni=_server_name(probed_host) if named_by_request else sni,
        sni=sni,
        hashed=log_format(backend.hash_by) if backend.hash_by and first.mode == "http" and not backend.cookie else None,
        tls_words=tls.words if tls else " ssl verify none",
        refuses=backend.invalid or not tls,
        server_names=name_patterns(backend.verify, sni),
        watching=watching,
        sticky_counters=overrides.sticky_counters.with_one_for_limits() if limits.rate else overrides.sticky_counters,
        limits=limits,
        has_common_rules=overrides.allows_common_rules,
        operator_lines=block.lines,
    )
    servers = servers_for(parts, limit) if tls else []
    hashed = is_hashed(first)
    lines = _server_lines(servers, hashed)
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
            hashed=hashed,
            counter=f"{user.route.object}|{user.cluster}" if counted else None,
            check_host=mapped_host,
            operator_lines=block.lines,
            restrictions=first.restrictions,
        )
        for user, part in {part.source: part for part in parts}.items()
    ]


def route_variables(source: ClusterRoute) -> dict[str, str]:
    route = source.route
    return {"kind": route.kind, "namespace": route.namespace, "name": route.name, "cluster": source.cluster}


def _server_name(host_header: str) -> str | None:
    """TLS names a server without its port, and never by its address."""
    host = host_header.partition(":")[0].rstrip(".")
    return None if host.startswith("[") or is_address(host) else host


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


_CLIENT_TIMEOUT = re.compile(r"timeout\s+client\s+(\d+)(ms|s|m|h|d|)\b")
_MILLISECONDS = {"": 1, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_SPARE_CLUSTERS = 4
_QUIET_STEPS = (0, 3600, 86_400, 24 * 86_400)
_CONNECTION_RULE = re.compile(r"tcp-request\s+connection\b")
_FOR_CONNECTIONS = re.compile(rf"{_CONNECTION_RULE.pattern}|acl\s|stick-table\s")
_EXPECTS_HEADER = re.compile(rf"{_CONNECTION_RULE.pattern}\s+expect-")


class Room(NamedTuple):
    """What the frontends that objects share are ready for. Any change to it is a reload."""

    clusters: int = 0
    reading_sni: frozenset[str] = frozenset()  # the frontends that can pass TLS through
    quiet_seconds: int = 0  # how long the client of a stream may stay quiet, if that is more than a minute
    login_parts: frozenset[str] = frozenset()  # as in LoginNeeds
    scripted: bool = False  # whether they can match regular expressions, steer to canaries and fetch error pages
    resolving: bool = False  # whether backends can look a name up

    def with_margin(self, before: "Room", must_last: bool) -> "Room":
        """With `must_last` it only grows, and in few steps, so that no tenant can cause one reload after another."""
        clusters = before.clusters if self.clusters <= before.clusters else self.clusters + _SPARE_CLUSTERS
        quiet = next((step for step in _QUIET_STEPS if step >= self.quiet_seconds), self.quiet_seconds)
        kept = before if must_last else Room()
        quiet = max(quiet, kept.quiet_seconds)
        abilities = (
            self.login_parts | kept.login_parts,
            self.scripted or kept.scripted,
            self.resolving or kept.resolving,
        )
        return Room(clusters, self.reading_sni | kept.reading_sni, quiet, *abilities)


def room_for(shared: list[Frontend], clusters: int) -> Room:
    quiet = max((_longest_quiet(slice_) for frontend in shared for slice_ in frontend.slices), default=0)
    reading_sni = frozenset(frontend.name for frontend in shared if frontend.passes_tls_through)
    slices = [slice_ for frontend in shared if not isinstance(frontend, GatewayFrontend) for slice_ in frontend.slices]
    scripted, resolving = any(map(needs_lua, slices)), any(map(_resolves_names, slices))
    return Room(clusters, reading_sni, quiet if quiet > 60 else 0, scripted=scripted, resolving=resolving)


@once_for_each
def _resolves_names(frontend: Frontend) -> bool:
    return any(part.wanted.external for part in frontend.parts)


class FrontendSection(NamedTuple):
    text: str
    rules: tuple[Frontend, ...]  # its own, and then those of the other scheme


class Surroundings(NamedTuple):
    """What every frontend of a balancer has in common."""

    room: Room
    has_certificates: bool
    strict_sni: bool
    watching: Watching
    proxies: Proxies = Proxies()
    keys: KeyFiles = frozenset()
    sticky_counters: StickyCounters = StickyCounters()
    header_lines: tuple[str, ...] = ()
    hsts: str | None = None


def owner_of(frontend: Frontend) -> ClusterRoute | None:
    """The route whose attributes the operator's block gets."""
    parts = (part for key in frontend.keys for part in frontend.targets[key].parts) if frontend.exclusive else ()
    return next((part.source for part in parts if not part.refused), None)


def section_of(
    frontend: Frontend, owner: ClusterRoute | None, overrides: Overrides, around: Surroundings, other_scheme: str | None
) -> tuple[str, frozenset[str]]:
    """The text, and the owner's attributes that the operator's block used."""
    ranges, only = _common_ranges(frontend), only_backend(frontend)
    return frontend_text(frontend, owner, overrides, around, ranges, only, other_scheme)


def frontend_text(
    frontend: Frontend,
    owner: ClusterRoute | None,
    overrides: Overrides,
    around: Surroundings,
    ranges: tuple[Ranges, ...],
    only: str | None,
    other_scheme: str | None,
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
        "exclusive": frontend.exclusive,
        # A shared frontend is ready for every cluster, so that a rule can gain one without a reload.
        "width": _most_clusters(frontend) if frontend.exclusive else around.room.clusters,
        # Connection rules would see the sender of a PROXY header, and not its client.
        "operator_lines": _after_header(block.lines) if around.proxies.sending_header else block.lines,
    }
    if protocol == "tcp":
        served = min(part.source.route.object for part in frontend.parts)
        return render_template("tcp.cfg.j2", **variables, only=only, object=served), block.used
    patience = _patience(frontend, overrides, block, around)
    variables |= {"patience": patience, "inner": None, "other_scheme": other_scheme, "gateway": False}
    if isinstance(frontend, GatewayFrontend):
        return _gateway_text(frontend, around, block, variables), block.used
    for_pages = (
        "\n" + render_template("mirror.cfg.j2", name=frontend.name)
        if around.room.scripted and not frontend.exclusive
        else ""
    )
    if not frontend.passes_tls_through and frontend.name not in around.room.reading_sni:
        return render_template("http.cfg.j2", **variables) + for_pages, block.used
    outer_lines, inner_lines = _outer_and_inner(block, around)
    variables["inner"] = f"abns@service-exporter-{digest(frontend.name)}"
    text = render_template("passthrough.cfg.j2", **variables | {"operator_lines": outer_lines})
    if around.has_certificates:
        text += "\n" + render_template("http.cfg.j2", **variables | {"operator_lines": inner_lines, "ranges": ()})
    return text + for_pages, block.used


def _after_header(lines: Iterable[str]) -> list[str]:
    """The same rules, for when the client is known."""
    return [
        _CONNECTION_RULE.sub("tcp-request session", line, 1)
        if _CONNECTION_RULE.match(line) and not _EXPECTS_HEADER.match(line)
        else line
        for line in lines
    ]


def _most_clusters(frontend: Frontend) -> int:
    return max(len(rule.parts) for rule in frontend.targets.values())


def _outer_and_inner(block: Block, around: Surroundings) -> tuple[list[str], list[str]]:
    """Behind the frontend that reads the SNI, connection rules would see its address and not the client's."""
    outer_lines = [line for line in block.lines if _FOR_CONNECTIONS.match(line)]
    outer_lines = _after_header(outer_lines) if around.proxies.sending_header else outer_lines
    inner_lines = _after_header(line for line in block.lines if not _EXPECTS_HEADER.match(line))
    return outer_lines, inner_lines


def _gateway_text(frontend: GatewayFrontend, around: Surroundings, block: Block, variables: dict[str, Any]) -> str:
    """Only a port that has more than HTTPS pays for a frontend that reads the SNI."""
    https, streams = bind_words(frontend, "http", around.keys), bind_words(frontend, "terminate", around.keys)
    variables |= {"gateway": True, "wildcard_labels": MAX_WILDCARD_LABELS, "tls_words": https.words if https else ""}
    texts = []
    if frontend.protocol == "https" and (streams or frontend.passes_tls_through or not https):
        modes = [mode for mode, is_served in (("http", https), ("terminate", streams)) if is_served]
        inward = {mode: f"abns@service-exporter-{digest(frontend.name, mode)}" for mode in modes}
        outer_lines, inner_lines = _outer_and_inner(block, around)
        outer = {"operator_lines": outer_lines, "inward": inward, "stream_words": streams and streams.words}
        texts.append(render_template("gateway-tls.cfg.j2", **variables | outer))
        variables |= {"operator_lines": inner_lines, "inner": inward.get("http")}
    if https or frontend.protocol == "http":
        texts.append(render_template("http.cfg.j2", **variables))
    if any(map(_has_mirrors, frontend.divided)):
        texts.append(render_template("mirror.cfg.j2", name=frontend.name))
    return "\n".join(texts)


@once_for_each
def _has_mirrors(frontend: Frontend) -> bool:
    return any(rule.mirrors for rule in frontend.targets.values())


def _gateway_files(frontend: GatewayFrontend, keys: KeyFiles) -> dict[str, str]:
    files = united(tls.files for mode in ("http", "terminate") if (tls := bind_words(frontend, mode, keys)))
    return files | {"gateway.lua": template_text("gateway.lua")}


def _common_ranges(frontend: Frontend) -> tuple[Ranges, ...]:
    """A port that belongs to one object closes other clients' connections at once."""
    lists = {part.handling.ranges for part in frontend.parts} if frontend.exclusive else set()
    return lists.pop() if len(lists) == 1 else ()


class _Patience(NamedTuple):
    """In milliseconds, how long a client may stay quiet."""

    longest: int
    usual: int


def _patience(frontend: Frontend, overrides: Overrides, block: Block, around: Surroundings) -> _Patience | None:
    """A gRPC stream keeps its request open, so its client must be allowed to stay as quiet as its server."""
    rounded = around.room.quiet_seconds if around.watching.supervised and not frontend.exclusive else 0
    longest = 1000 * max(rounded, *map(_longest_quiet, frontend.slices))
    if not longest or any(map(_CLIENT_TIMEOUT.match, block.lines)):
        return None
    *_, last = filter(None, map(_CLIENT_TIMEOUT.match, ["timeout client 60s", *overrides.render("defaults", {}).lines]))
    usual = int(last[1]) * _MILLISECONDS[last[2]]
    return _Patience(longest, usual) if 0 < usual < longest else None


@once_for_each
def _longest_quiet(frontend: Frontend) -> int:
    return max((part.quiet_client_seconds for part in frontend.parts), default=0)


ADMIN_SOCKET = "admin.sock"
SERVER_STATE = "server-state"


class _RenderedBackend(NamedTuple):
    parts: tuple[ClusterPart, ...]
    uses: list[BackendSection]
    first: BackendSection
    owner: str
    side_files: dict[str, str]
    has_attributes: bool


def _render_backend(
    parts: tuple[ClusterPart, ...], limit: int | None, overrides: Overrides, around: Surroundings
) -> _RenderedBackend:
    uses, first = sections_of(parts, limit, overrides, around.watching, around.keys), parts[0]
    side_files = united(ranges.files for ranges in first.handling.ranges if first.mode != "udp")
    if tls := server_words(first, around.keys):
        side_files |= tls.files
    has_attributes = bool(first.source.route.attributes) and not first.refused
    return _RenderedBackend(parts, uses, uses[0], first.source.key, side_files, has_attributes)


class _RenderedFrontend(NamedTuple):
    section: FrontendSection
    owner: ClusterRoute | None
    used_attributes: frozenset[str]


class Sections:
    """The frontends and backends of one rendering. `failed` says for which routes an operator's block fails."""

    def __init__(self, overrides: Overrides, around: Surroundings, before: "Sections | None") -> None:
        """Takes from the rendering `before` each frontend that is the same, and each backend with the same parts."""
        self._overrides, self._around = overrides, around
        is_alike = before and (before._overrides, before._around) == (overrides, around)
        self._known_frontends = before._frontends if before and is_alike else {}
        self._frontends: dict[Frontend, _RenderedFrontend] = {}
        self._known_backends = (before._inputs, before._backends) if before else (None, {})
        self.frontends: list[FrontendSection] = []
        self.by_name: dict[str, BackendSection] = {}
        self.uses: list[BackendSection] = []
        self.owners: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.side_files: dict[str, str] = {}
        self._gateways: list[GatewayFrontend] = []
        self._used: dict[ClusterRoute, frozenset[str]] = {}
        self._backends: dict[str, _RenderedBackend] = {}
        self._inputs: object = None  # what they were made from, beside their parts

    def add_backends(self, backends: Mapping[str, tuple[ClusterPart, ...]], limit: int | None) -> None:
        self._inputs = limit, self._overrides, self._around.watching, self._around.keys
        known = self._known_backends[1] if self._known_backends[0] == self._inputs else {}
        for name, parts in backends.items():
            if (cached := known.get(name)) and cached.parts == parts:
                self._backends[name] = cached
                continue
            try:
                self._backends[name] = _render_backend(parts, limit, self._overrides, self._around)
            except BlockFailed as error:
                self.failed |= {part.source.key: str(error) for part in parts}
        rendered = self._backends
        self.by_name = {name: section.first for name, section in rendered.items()}
        self.owners = {name: section.owner for name, section in rendered.items()}
        self.uses = [use for section in rendered.values() for use in section.uses]
        self.side_files = united(section.side_files for section in rendered.values() if section.side_files)
        self.side_files |= self._around.proxies.files
        for section in rendered.values():
            if section.has_attributes:
                self._note_use(section.first.source, section.first.used_attributes)

    def add_frontend(self, frontend: Frontend, other: Frontend | None = None) -> None:
        """Call it after the backends are added. `other` has the rules of the other scheme."""
        rules, rendered = (frontend, other) if other else (frontend,), self._known_frontends.get(frontend)
        if not rendered or rendered.section.rules != rules:
            owner = owner_of(frontend)
            try:
                text, used = section_of(frontend, owner, self._overrides, self._around, other.name if other else None)
            except BlockFailed as error:
                if not owner:
                    raise
                self.failed[owner.key] = str(error)
                return
            rendered = _RenderedFrontend(FrontendSection(text, rules), owner, used)
        section, owner, used = self._frontends[frontend] = rendered
        if self._around.room.scripted:
            self.side_files["gateway.lua"] = template_text("gateway.lua")
        self.frontends.append(section)
        if isinstance(frontend, GatewayFrontend):
            self._gateways.append(frontend)
            self.side_files |= _gateway_files(frontend, self._around.keys)
        if owner:
            self.owners[frontend.name] = owner.key
            for source in frontend.sources if used else ():
                if source in self._used:
                    self._note_use(source, used)

    def attribute_warnings(self) -> list[str]:
        warnings = []
        for source, used in self._used.items():
            if unused := sorted(source.route.attributes.keys() - used):
                names = ", ".join(f"{name!r:.60}" for name in unused)
                warnings.append(f"{source} has attributes that no template uses, so they have no effect: {names}")
        return warnings

    def head(
        self, name: str, certificates: Certificates, runtime: Path | None, servers: int, logins: LoginFrontend
    ) -> str:
        global_lines = self._overrides.render("global", {}).lines
        maxconn, limits = maxconn_and_limits(global_lines, servers)
        return render_template(
            "haproxy.cfg.j2",
            name=name,
            admin_socket=runtime and str(runtime / ADMIN_SOCKET),
            server_state=runtime and str(runtime / SERVER_STATE),
            certificates=certificates,
            around=self._around,
            login_frontend=logins,
            has_gateways=bool(self._gateways),
            has_lua=bool(self._gateways) or self._around.room.scripted,
            resolving=self._around.room.resolving,
            checks_clients=any(gateway.client_check for gateway in self._gateways),
            servers=servers,
            watching=self._around.watching,
            global_lines=global_lines,
            maxconn=maxconn,
            limits=limits,
            has_common_rules=self._overrides.allows_common_rules,
            defaults_lines=self._overrides.render("defaults", {}).lines,
        )

    def _note_use(self, source: ClusterRoute, used: frozenset[str]) -> None:
        self._used[source] = self._used.get(source, frozenset()) | used


def haproxy_maps(sections: Sections, frontends: list[Frontend]) -> dict[str, dict[str, str]]:
    hosts = {name: backend.check_host for name, backend in sections.by_name.items() if backend.check_host}
    maps = maps_of(frontends, hosts)
    if any("sni.map" in text for text, rules in sections.frontends if rules[0].protocol != "tcp"):
        maps.setdefault("sni.map", {})
    if "gateway.lua" in sections.side_files:
        maps.setdefault("conditions.map", {})
    return maps


def haproxy_files(head: str, sections: Sections, maps: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    texts = [frontend.text for frontend in sections.frontends] + [backend.text for backend in sections.by_name.values()]
    files = {"haproxy.cfg": "\n".join([head, *texts])}
    return files | {file: map_text(HEADERS[file], entries) for file, entries in maps.items()} | sections.side_files
