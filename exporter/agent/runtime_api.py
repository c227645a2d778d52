"""HAProxy's runtime API: which process serves, and what its checks have found."""

import csv
import os
import re
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.sections import ADMIN_SOCKET, BackendSection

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
