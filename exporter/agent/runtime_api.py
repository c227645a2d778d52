"""HAProxy's runtime API: which process serves, what its checks have found, and the commands that change it."""

import csv
import os
import re
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field
from functools import cached_property
from itertools import count, filterfalse
from pathlib import Path
from typing import NamedTuple

from exporter.agent.certificates import CERTIFICATE_LIST, ListedCertificate
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.placement import Maps, NeedsReload
from exporter.haproxy.rendering import Rendered
from exporter.haproxy.sections import ADMIN_SOCKET, BackendSection
from exporter.model.published import written_keys

_TIMEOUT_SECONDS = 10
_FEW_BACKENDS = 500  # for more, asking about all is quicker
_PROMPT = b"\n> "
# The kinds of row in `show stat`.
FRONTENDS, BACKENDS, _SERVERS = 1, 2, 4

StatRow = dict[str, str]

# What ends the name of a server that has taken the place of one with another address.
MOVED = ".moved-"
_MOVED = re.compile(rf"{re.escape(MOVED)}\d+$")


class Command(NamedTuple):
    """HAProxy's replies have no status, so each command says what success looks like."""

    words: tuple[str, ...]
    success: str = ""  # a part of the reply; "" means that there is no reply
    payload: str = ""  # it may hold a private key, and is never shown

    def __bytes__(self) -> bytes:
        line = " ".join(re.sub(r"[\\; \t]", r"\\\g<0>", word) for word in self.words)
        # An empty line would end the payload, and the rest of it would be read as commands.
        payload = "".join(f"{row}\n" for row in self.payload.splitlines() if row.strip())
        return (f"{line} <<\n{payload}\n" if payload else f"{line}\n").encode()


class CommandRefused(ExporterError):
    """HAProxy did not carry a command out."""


class AdminSession:
    """One connection, so that every command goes to the same process."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.send(Command(("prompt",)))
        self.info = _fields_of(self.send(Command(("show", "info"))))
        self.pid = int(self.info["Pid"])

    def send(self, command: Command) -> str:
        self._connection.sendall(bytes(command))
        reply = bytearray()
        while not reply.endswith(_PROMPT):
            if not (data := self._connection.recv(1 << 16)):
                raise ConnectionResetError("HAProxy closed its admin socket")
            reply += data
        # Each line of a payload is answered with a prompt of its own.
        return reply.removesuffix(_PROMPT).decode(errors="replace").lstrip("+ \n").strip()

    def run(self, command: Command) -> None:
        reply = self.send(command)
        if command.success not in reply or (reply and not command.success):
            raise CommandRefused(f"HAProxy answers `{' '.join(command.words):.200}` with {reply!r:.200}")


@contextmanager
def open_session(folder: Path, pid: int | None = None) -> Iterator[AdminSession]:
    """`pid` insists on one process: for a moment after a reload, the old one also answers on the socket."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with connect(folder) as connection:
            session = AdminSession(connection)
            if pid in (None, session.pid):
                yield session
                return
    raise CommandRefused(f"another process than HAProxy {pid} answers on {folder / ADMIN_SOCKET}")


def ask(folder: Path, command: str) -> str | None:
    """None if no HAProxy answers."""
    try:
        with connect(folder) as connection:
            connection.sendall(f"{command}\n".encode())
            return b"".join(iter(lambda: connection.recv(1 << 20), b"")).decode(errors="replace")
    except OSError:
        return None


def serving_pid(folder: Path) -> int | None:
    return int(info_of(folder).get("Pid", 0)) or None


def info_of(folder: Path) -> dict[str, str]:
    """Empty if no HAProxy answers."""
    return _fields_of(ask(folder, "show info") or "")


def server_rows(folder: Path, columns: Sequence[str], backends: Collection[str] | None = None) -> Iterator[StatRow]:
    """The servers of `backends`, or of all. There are none while no HAProxy answers."""
    names = ["-1"] if backends is None or len(backends) > _FEW_BACKENDS else backends
    with suppress(OSError), open_session(folder) as session:
        for name in names:
            rows = parse_stat(session.send(Command(("show", "stat", name, str(_SERVERS), "-1"))), ["pxname", *columns])
            yield from (row for row in rows if backends is None or row["pxname"] in backends)


def parse_stat(text: str, columns: Iterable[str]) -> Iterator[StatRow]:
    """Only the given columns, of some two hundred."""
    if text.startswith("# "):
        header = next(rows := csv.reader(text.removeprefix("# ").splitlines()))
        places = {name: header.index(name) for name in columns}
        last = max(places.values())
        yield from ({name: row[place] for name, place in places.items()} for row in rows if len(row) > last)


class KnownBackend(NamedTuple):
    name: str  # in the rendered files. It is empty for a relay, whose backend is in another process.
    service: str
    restrictions: frozenset[str]


@frozen
class View:
    """What another thread needs in order to read one process, whose spares have names of their own."""

    folder: Path
    backends: Mapping[str, KnownBackend] | None = None  # all that it has had. None: it has the rendered files' names.
    serving: frozenset[str] | None = None  # those that get new connections. None: all.
    is_old: bool = False

    def name_of(self, backend: str) -> str | None:
        if self.backends is None:
            return backend
        return known.name or None if (known := self.backends.get(backend)) else None

    def serves(self, backend: str) -> bool:
        return self.serving is None or backend in self.serving


def served_rows(views: Iterable[View], columns: Sequence[str], backends: Collection[str] | None) -> Iterator[StatRow]:
    """As `server_rows`, from whichever process has each backend, and under the names of the rendered files."""
    for view in views:
        own = backends if view.serving is None else view.serving
        if backends is not None and view.serving is not None:
            own = {name for name in view.serving if view.name_of(name) in backends}
        for row in server_rows(view.folder, ["svname", *columns], own) if own is None or own else ():
            yield row | {"pxname": view.name_of(row["pxname"]) or "", "svname": _MOVED.sub("", row["svname"])}


def served_health(
    views: Iterable[View], backends: Collection[str] | None = None
) -> dict[tuple[str, str], tuple[str, str]]:
    rows = served_rows(views, ("status", "check_status"), backends)
    return {(row["pxname"], row["svname"]): (row["status"], row["check_status"]) for row in rows}


class ServerStates:
    """Which servers start down in a process, or a spare, that is new to them. HAProxy takes every other to be up.

    They are those that are down now, and new ones in a backend where only some nodes can answer.
    """

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views  # Where two have a server, the first counts.

    def file_for(self, backends: Iterable[BackendSection]) -> str:
        lines = ["1\n"]
        for section in backends:
            for name, address, port, weight in section.servers:
                if passed := self._checks_passed(section, name):
                    state = f"0 0 {weight} {weight} 0 1 0 {passed} 6 0 0 0"
                    lines.append(f"1 {section.name} 1 {name} {address} {state} - {port} -\n")
        return "".join(lines)

    def starts_down(self, section: BackendSection, server: str) -> bool:
        # A new Service must not wait for the list of every server.
        can_be_down = section.backend.all_nodes or section.name in self._backends
        return can_be_down and self._checks_passed(section, server) is not None

    def _checks_passed(self, section: BackendSection, server: str) -> str | None:
        down_at, up = self._states
        # A count of 1 is one passed check away from up. A server's name holds its node and port, so one that is
        # up in another backend is the same Service under a route's new name, and must not wait.
        if_new = "1" if section.backend.all_nodes and server not in up else None
        return down_at.get((section.name, server), if_new)

    @cached_property
    def _backends(self) -> set[str | None]:
        return {view.name_of(backend) for view in self._views for backend in view.serving or ()}

    @cached_property
    def _states(self) -> tuple[dict[tuple[str | None, str], str | None], set[str]]:
        """How many checks each server that is down has passed, and the names of those that are up."""
        down_at: dict[tuple[str | None, str], str | None] = {}
        up: set[str] = set()
        for view in self._views:
            for line in (ask(view.folder, "show servers state") or "").splitlines()[2:]:
                # One in maintenance was removed, and is waiting for its connections to end.
                if len(fields := line.split(" ", 13)) > 13 and not int(fields[6]) & 1 and view.serves(fields[1]):
                    server = _MOVED.sub("", fields[3])
                    down_at.setdefault((view.name_of(fields[1]), server), fields[12] if fields[5] == "0" else None)
                    if fields[5] != "0":
                        up.add(server)
        return down_at, up


def _fields_of(info: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+): (.*)$", info, re.MULTILINE))


@contextmanager
def connect(folder: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_SECONDS)
        with short_path(folder, ADMIN_SOCKET) as path:
            connection.connect(path)
        yield connection


@contextmanager
def short_path(folder: Path, name: str) -> Iterator[str]:
    """A socket's path is limited to about 100 bytes, and the folder's may be longer."""
    handle = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{handle}/{name}"
    finally:
        os.close(handle)


# Changing a running HAProxy's servers, maps and certificates.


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
        # `defaults plain-http` comes earlier, and repeats the built-in line.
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
