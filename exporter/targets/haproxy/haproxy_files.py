"""haproxy.cfg and the files that it names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from exporter.targets.haproxy.backend_sections import BackendSection, Watching, sections_of
from exporter.targets.haproxy.certificates import Certificates
from exporter.targets.haproxy.cluster_parts import ClusterPart
from exporter.targets.haproxy.frontend_sections import Surroundings, owner_of, section_of
from exporter.targets.haproxy.maps import HEADERS, map_text, maps_of
from exporter.targets.haproxy.memo import Memo, once_for_each, united
from exporter.targets.haproxy.merged import Frontend
from exporter.targets.haproxy.reader import ClusterRoute
from exporter.targets.haproxy.template_blocks import BlockFailed, Overrides
from exporter.targets.haproxy.templating import render_template

ADMIN_SOCKET = "admin.sock"
SERVER_STATE = "server-state"


class _RenderedBackend(NamedTuple):
    parts: tuple[ClusterPart, ...]
    uses: list[BackendSection]
    first: BackendSection
    owner: str
    range_files: dict[str, str]
    has_attributes: bool


def _render_backend(
    parts: tuple[ClusterPart, ...], limit: int | None, overrides: Overrides, watching: Watching
) -> _RenderedBackend:
    uses, first = sections_of(parts, limit, overrides, watching), parts[0]
    range_files = united(ranges.files for ranges in first.handling.ranges if first.mode != "udp")
    has_attributes = bool(first.source.route.attributes) and not first.refused
    return _RenderedBackend(parts, uses, uses[0], first.source.key, range_files, has_attributes)


class Sections:
    """The frontends and backends of one rendering. `failed` says for which routes an operator's block fails."""

    def __init__(self, memo: Memo, overrides: Overrides, around: Surroundings) -> None:
        self._memo, self._overrides, self._around = memo, overrides, around
        self.frontends: list[str] = []
        self.by_name: dict[str, BackendSection] = {}
        self.uses: list[BackendSection] = []
        self.owners: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.range_files: dict[str, str] = {}
        self._used: dict[ClusterRoute, frozenset[str]] = {}
        self._backends: dict[str, _RenderedBackend] = {}
        self._inputs: object = None  # what they were made from, beside their parts

    def add_backends(
        self, backends: Mapping[str, tuple[ClusterPart, ...]], limit: int | None, before: "Sections | None"
    ) -> None:
        """Takes from the rendering `before` each backend that has the same parts."""
        self._inputs = limit, self._overrides, self._around.watching
        known = before._backends if before and before._inputs == self._inputs else {}
        for name, parts in backends.items():
            if (found := known.get(name)) and found.parts == parts:
                self._backends[name] = found
                continue
            try:
                self._backends[name] = _render_backend(parts, limit, self._overrides, self._around.watching)
            except BlockFailed as error:
                self.failed |= {part.source.key: str(error) for part in parts}
        rendered = self._backends
        self.by_name = {name: each.first for name, each in rendered.items()}
        self.owners = {name: each.owner for name, each in rendered.items()}
        self.uses = [use for each in rendered.values() for use in each.uses]
        self.range_files = united(each.range_files for each in rendered.values() if each.range_files)
        for each in rendered.values():
            if each.has_attributes:
                self._note_use(each.first.source, each.first.used_attributes)

    def add_frontend(self, frontend: Frontend) -> None:
        """Call it after the backends are added."""
        owner = self._memo.call(owner_of, frontend)
        try:
            text, used = self._memo.call(section_of, frontend, owner, self._overrides, self._around)
        except BlockFailed as error:
            if not owner:
                raise
            self.failed[owner.key] = str(error)
            return
        self.frontends.append(text)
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

    def head(self, name: str, certificates: Certificates, runtime: Path | None, https_ports: Collection[int]) -> str:
        global_lines = self._overrides.render("global", {}).lines
        return render_template(
            "haproxy.cfg.j2",
            name=name,
            admin_socket=runtime and str(runtime / ADMIN_SOCKET),
            server_state=runtime and str(runtime / SERVER_STATE),
            certificates=certificates,
            servers=sum([len(section.servers) for section in self.by_name.values()]),
            watching=self._around.watching,
            redirect_ports=sorted(https_ports),
            global_lines=global_lines,
            sets_maxconn=any(line.split()[0] == "maxconn" for line in global_lines),
            defaults_lines=self._overrides.render("defaults", {}).lines,
        )

    def _note_use(self, source: ClusterRoute, used: frozenset[str]) -> None:
        self._used[source] = self._used.get(source, frozenset()) | used


@dataclass(frozen=True)
class HaproxyFiles:
    files: dict[str, str]
    skeleton: tuple[str, ...]
    maps: dict[str, dict[str, str]]


def haproxy_files(head: str, sections: Sections, frontends: list[Frontend]) -> HaproxyFiles:
    backends = sections.by_name
    maps = maps_of(frontends, {name: each.check_host for name, each in backends.items() if each.check_host})
    files = {"haproxy.cfg": "\n".join([head, *sections.frontends, *[each.text for each in backends.values()]])}
    files |= {file: map_text(HEADERS[file], entries) for file, entries in maps.items()} | sections.range_files
    return HaproxyFiles(files, (head, *sections.frontends, *[each.head for each in backends.values()]), maps)


@once_for_each
def redirect_ports(frontend: Frontend) -> frozenset[int]:
    return frozenset(rule.redirect_port for rule in frontend.targets.values() if rule.redirect_port)
