"""The commands that change a running HAProxy's servers, maps and certificates."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from itertools import count, filterfalse

from exporter.agent.certificates import CERTIFICATE_LIST, ListedCertificate
from exporter.agent.runtime_api import MOVED, AdminSession, Command, ServerStates
from exporter.frozen import frozen
from exporter.haproxy.placement import Maps, NeedsReload
from exporter.haproxy.rendering import Rendered
from exporter.haproxy.sections import BackendSection
from exporter.model.published import written_keys

# A removed server is only put into maintenance at first, so that its requests can finish.
_RETIRING_SECONDS = 5
_DELETIONS_AT_A_TIME = 200
_DEFAULT_SERVER = re.compile(r"^\s*default-server\s(.*)$", re.MULTILINE)
_WEIGHT = re.compile(r" weight (\d+)")
_ID = re.compile(r" id \d+")


@frozen
class Configuration:
    """Everything that one agent serves."""

    rendered: Rendered
    certificates: Sequence[ListedCertificate]


@frozen
class Contents:
    """What one process has, of all that can change while it runs."""

    backends: Mapping[str, BackendSection] = field(default_factory=dict)  # by the names that it has for them
    maps: Maps = field(default_factory=dict)  # add entries in this order, and delete in reverse
    certificates: Sequence[ListedCertificate] = ()


@frozen
class _Retiring:
    line: str
    due: float


class Patcher:
    """Belongs to one HAProxy process, and remembers which of its servers are waiting to be deleted."""

    def __init__(self, head: str = "") -> None:
        self._defaults = _DEFAULT_SERVER.findall(head.partition("\ndefaults\n")[2])
        self._retiring: dict[str, _Retiring] = {}  # by backend/server
        self._moved: dict[str, str] = {}  # the backend/server in HAProxy, where it is not that of the files
        self._numbers = count(1)

    def commands(self, old: Contents, new: Contents, states: ServerStates) -> list[Command]:
        """Everything new is in place before anything old goes, so no request finds a gap."""
        was, now = old.backends, new.backends
        changed = {name: now[name] for name in written_keys(was, now)}
        maps = [(name, old.maps[name], entries) for name, entries in new.maps.items() if entries != old.maps[name]]
        return [
            *(command for name, use in changed.items() for command in self._put(name, was.get(name), use, states)),
            *_change_certificates(old.certificates, new.certificates),
            *(command for change in maps for command in _put_entries(*change)),
            *(command for change in reversed(maps) for command in _remove_entries(*change)),
            *(
                self._retire(f"{name}/{server}", line)
                for name in (changed.keys() & was.keys()) | (was.keys() - now.keys())
                for server, line in was[name].server_lines.items()
                if name not in now or server not in now[name].server_lines
            ),
        ]

    @property
    def has_servers_to_delete(self) -> bool:
        now = time.monotonic()
        return any(retiring.due <= now for retiring in self._retiring.values())

    def backends_with_retiring_servers(self) -> set[str]:
        return {server.partition("/")[0] for server in self._retiring}

    def delete_retired(self, session: AdminSession) -> None:
        """HAProxy refuses to delete a server that still has connections. Such a one is tried again later."""
        now = time.monotonic()
        for server in [name for name, retiring in self._retiring.items() if retiring.due <= now][:_DELETIONS_AT_A_TIME]:
            line = self._retiring.pop(server).line
            if "Server deleted" not in session.send(Command(("del", "server", server))):
                self._retiring[server] = _Retiring(line, now + _RETIRING_SECONDS)

    def _put(
        self, backend: str, old: BackendSection | None, new: BackendSection, states: ServerStates
    ) -> Iterator[Command]:
        for name, line in new.server_lines.items():
            server, present = f"{backend}/{name}", old.server_lines.get(name) if old else None
            if present and _differs_only_in_weight(present, line):
                yield from _set_weight(self._moved.get(server, server), present, line)
                continue
            # A new address would keep the old one's health and its idle connections, so it gets a new server.
            last = [self._retire(server, present)] if present else []
            retiring = self._retiring.get(server)
            if retiring and _differs_only_in_weight(retiring.line, line):
                yield from _set_weight(server, self._retiring.pop(server).line, line)
            elif retiring:
                self._moved[server] = f"{server}{MOVED}{next(self._numbers)}"
                server = self._moved[server]
                yield from self._add(server, _ID.sub("", line), new)
            else:
                yield from self._add(server, _ID.sub("", line) if present else line, new)
            # Where only some nodes can answer, a new one gets nothing until it passes its check.
            if new.name and (new.backend.all_nodes if old else states.starts_down(new, name)):
                yield Command(("set", "server", server, "state", "drain"))
                yield Command(("set", "server", server, "health", "down"))
            yield Command(("set", "server", server, "state", "ready"))
            yield from last

    def _add(self, server: str, line: str, section: BackendSection) -> Iterator[Command]:
        address, *own = line.split()
        is_relay = not section.name
        inherited = [] if is_relay else _plain_words([*self._defaults, *_DEFAULT_SERVER.findall(section.head)])
        yield Command(("add", "server", server, address, *inherited, *own), "New server registered")
        if "check" in inherited:
            yield Command(("enable", "health", server))

    def _retire(self, server: str, line: str) -> Command:
        server = self._moved.pop(server, server)
        self._retiring[server] = _Retiring(line, time.monotonic() + _RETIRING_SECONDS)
        return Command(("set", "server", server, "state", "maint"))


def _plain_words(lines: Iterable[str]) -> list[str]:
    """`add server` inherits nothing from `default-server`, and does not read quotes, escapes or variables."""
    text = " ".join(lines)
    if re.search(r"""["'\\#$]""", text):
        raise NeedsReload
    return text.split()


def _differs_only_in_weight(old: str, new: str) -> bool:
    return old == new or _WEIGHT.sub("", old) == _WEIGHT.sub("", new)


def _set_weight(server: str, old: str, new: str) -> Iterator[Command]:
    if old != new:
        yield Command(("set", "server", server, "weight", next(iter(_WEIGHT.findall(new)), "1")))


def _put_entries(file: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Command]:
    return (Command(("set" if key in old else "add", "map", file, key, new[key])) for key in written_keys(old, new))


def _remove_entries(file: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Command]:
    return (Command(("del", "map", file, key)) for key in filterfalse(new.__contains__, old))


def _change_certificates(old: Sequence[ListedCertificate], new: Sequence[ListedCertificate]) -> Iterator[Command]:
    if old is new:
        return
    # Such a line needs a CA file too, and may share its certificate's file with another line.
    if [listed for listed in old if listed.asks_clients] != [listed for listed in new if listed.asks_clients]:
        raise NeedsReload
    was, now = {listed.path: listed for listed in reversed(old)}, {listed.path: listed for listed in reversed(new)}
    for path, certificate in reversed(now.items()):
        before = was.get(path)
        if before == certificate:
            continue
        if certificate.order_matters or (before and (before.order_matters or before.line != certificate.line)):
            raise NeedsReload
        if not before:
            yield Command(("new", "ssl", "cert", path), "New empty certificate store")
        yield Command(("set", "ssl", "cert", path), "Transaction", certificate.read())
        yield Command(("commit", "ssl", "cert", path), "Success!")
        if not before:
            yield Command(("add", "ssl", "crt-list", CERTIFICATE_LIST), "Success!", certificate.line)
    for path in sorted(was.keys() - now.keys()):
        yield Command(("del", "ssl", "crt-list", CERTIFICATE_LIST, path), "deleted in crtlist")
        yield Command(("del", "ssl", "cert", path), "deleted!")
