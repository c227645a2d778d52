"""Takes a running HAProxy from one rendering to the next through its runtime API, where that is possible."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from exporter.agent.admin import AdminSession, Command
from exporter.agent.certificate_list import CERTIFICATE_LIST, ListedCertificate
from exporter.targets.haproxy.backend_sections import BackendSection
from exporter.targets.haproxy.rendering import Rendered

# A removed server is only put into maintenance at first, so that its requests can finish.
RETIRING_SECONDS = 5
_DELETIONS_AT_A_TIME = 200
_DEFAULT_SERVER = re.compile(r"^\s*default-server\s(.*)$", re.MULTILINE)


class NeedsReload(Exception):
    """The runtime API cannot make this change."""


@dataclass(frozen=True)
class Configuration:
    """Everything that one HAProxy serves."""

    rendered: Rendered
    certificates: Sequence[ListedCertificate]


@dataclass(frozen=True)
class _Retiring:
    line: str
    due: float


class Patcher:
    """Belongs to one HAProxy process, and remembers which of its servers are waiting to be deleted."""

    def __init__(self) -> None:
        self._retiring: dict[str, _Retiring] = {}  # by backend/server

    def commands(self, old: Configuration, new: Configuration) -> list[Command]:
        """Everything new is in place before anything old goes, so no request finds a gap."""
        was, now = old.rendered, new.rendered
        if was.skeleton != now.skeleton or was.maps.keys() != now.maps.keys():
            raise NeedsReload
        changed = [(was.sections[name], each) for name, each in now.sections.items() if each is not was.sections[name]]
        maps = [(name, was.maps[name], entries) for name, entries in now.maps.items() if entries != was.maps[name]]
        defaults = _DEFAULT_SERVER.findall(now.skeleton[0])
        return [
            *(command for pair in changed for command in self._put_servers(*pair, defaults)),
            *_change_certificates(old.certificates, new.certificates),
            *(command for each in maps for command in _put_entries(*each)),
            *(command for each in reversed(maps) for command in _remove_entries(*each)),
            *(command for pair in changed for command in self._retire_servers(*pair)),
        ]

    @property
    def has_servers_to_delete(self) -> bool:
        now = time.monotonic()
        return any(each.due <= now for each in self._retiring.values())

    def delete_retired(self, session: AdminSession) -> None:
        """HAProxy refuses to delete a server that still has connections. Such a one is tried again later."""
        now = time.monotonic()
        for server in [name for name, each in self._retiring.items() if each.due <= now][:_DELETIONS_AT_A_TIME]:
            line = self._retiring.pop(server).line
            if "Server deleted" not in session.send(Command(("del", "server", server))):
                self._retiring[server] = _Retiring(line, now + RETIRING_SECONDS)

    def _put_servers(self, old: BackendSection, new: BackendSection, defaults: list[str]) -> Iterator[Command]:
        for name, line in new.server_lines.items():
            server = f"{new.name}/{name}"
            if name in old.server_lines:
                yield from _change_server(server, old.server_lines[name], line)
                continue
            if retiring := self._retiring.pop(server, None):
                yield from _change_server(server, retiring.line, line)
            else:
                address, *own = line.split()
                inherited = _plain_words([*defaults, *_DEFAULT_SERVER.findall(new.head)])
                yield Command(("add", "server", server, address, *inherited, *own), "New server registered")
                if "check" in inherited:
                    yield Command(("enable", "health", server))
            if new.backend.all_nodes:
                # Only some nodes can answer, so this one gets nothing until it passes its check.
                yield Command(("set", "server", server, "state", "drain"))
                yield Command(("set", "server", server, "health", "down"))
            yield Command(("set", "server", server, "state", "ready"))

    def _retire_servers(self, old: BackendSection, new: BackendSection) -> Iterator[Command]:
        for name, line in old.server_lines.items():
            if name not in new.server_lines:
                self._retiring[f"{new.name}/{name}"] = _Retiring(line, time.monotonic() + RETIRING_SECONDS)
                yield Command(("set", "server", f"{new.name}/{name}", "state", "maint"))


def _plain_words(lines: Iterable[str]) -> list[str]:
    """`add server` inherits nothing from `default-server`, and does not read quotes, escapes or variables."""
    text = " ".join(lines)
    if re.search(r"""["'\\#$]""", text):
        raise NeedsReload
    return text.split()


def _change_server(server: str, old: str, new: str) -> Iterator[Command]:
    weight = re.compile(r" weight (\d+)")
    if weight.sub("", old) != weight.sub("", new):
        # A new address would keep the old one's health, and its idle connections.
        raise NeedsReload
    if old != new:
        yield Command(("set", "server", server, "weight", next(iter(weight.findall(new)), "1")))


def _put_entries(file: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Command]:
    for key, value in new.items():
        if old.get(key) != value:
            yield Command(("set" if key in old else "add", "map", file, key, value))


def _remove_entries(file: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Command]:
    return (Command(("del", "map", file, key)) for key in old if key not in new)


def _change_certificates(old: Sequence[ListedCertificate], new: Sequence[ListedCertificate]) -> Iterator[Command]:
    if old is new:
        return
    was, now = {each.path: each for each in old}, {each.path: each for each in new}
    for path, each in now.items():
        before = was.get(path)
        if before == each:
            continue
        if each.order_matters or (before and (before.order_matters or before.line != each.line)):
            raise NeedsReload
        if not before:
            yield Command(("new", "ssl", "cert", path), "New empty certificate store")
        yield Command(("set", "ssl", "cert", path), "Transaction", each.read())
        yield Command(("commit", "ssl", "cert", path), "Success!")
        if not before:
            yield Command(("add", "ssl", "crt-list", CERTIFICATE_LIST), "Success!", each.line)
    for path in sorted(was.keys() - now.keys()):
        yield Command(("del", "ssl", "crt-list", CERTIFICATE_LIST, path), "deleted in crtlist")
        yield Command(("del", "ssl", "cert", path), "deleted!")
