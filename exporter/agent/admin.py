"""HAProxy's admin socket: which process serves, its counters, and commands that change it."""

import csv
import os
import re
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from exporter.errors import ExporterError
from exporter.targets.haproxy.backend_sections import BackendSection
from exporter.targets.haproxy.rendering import ADMIN_SOCKET

_TIMEOUT_SECONDS = 10
_FEW_BACKENDS = 500  # for more, asking about all is quicker
_PROMPT = b"\n> "
# The kinds of row in `show stat`.
BACKENDS, SERVERS = 2, 4

StatRow = dict[str, str]


class Command(NamedTuple):
    """HAProxy's replies have no status, so each command says what success looks like."""

    words: tuple[str, ...]
    success: str = ""  # a part of the reply; "" means that there is no reply
    payload: str = ""  # it may hold a private key, and is never shown

    def __bytes__(self) -> bytes:
        line = " ".join(re.sub(r"[\\; \t]", r"\\\g<0>", word) for word in self.words)
        # An empty line would end the payload, and the rest of it would be read as commands.
        payload = "".join(f"{each}\n" for each in self.payload.splitlines() if each.strip())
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
        with _connect(folder) as connection:
            session = AdminSession(connection)
            if pid in (None, session.pid):
                yield session
                return
    raise CommandRefused(f"another process than HAProxy {pid} answers on {folder / ADMIN_SOCKET}")


def ask(folder: Path, command: str) -> str | None:
    """None if no HAProxy answers."""
    try:
        with _connect(folder) as connection:
            connection.sendall(f"{command}\n".encode())
            return b"".join(iter(lambda: connection.recv(1 << 20), b"")).decode(errors="replace")
    except OSError:
        return None


def serving_pid(folder: Path) -> int | None:
    return int(_fields_of(ask(folder, "show info") or "").get("Pid", 0)) or None


def server_rows(folder: Path, columns: Sequence[str], backends: Collection[str] | None = None) -> Iterator[StatRow]:
    """The servers of `backends`, or of all. There are none while no HAProxy answers."""
    names = ["-1"] if backends is None or len(backends) > _FEW_BACKENDS else backends
    with suppress(OSError), open_session(folder) as session:
        for name in names:
            rows = parse_stat(session.send(Command(("show", "stat", name, str(SERVERS), "-1"))), ["pxname", *columns])
            yield from (row for row in rows if backends is None or row["pxname"] in backends)


def parse_stat(text: str, columns: Iterable[str]) -> Iterator[StatRow]:
    """Only the given columns, of some two hundred."""
    if text.startswith("# "):
        header = next(rows := csv.reader(text.removeprefix("# ").splitlines()))
        places = {name: header.index(name) for name in columns}
        last = max(places.values())
        yield from ({name: row[place] for name, place in places.items()} for row in rows if len(row) > last)


def server_health(folder: Path, backends: Collection[str] | None = None) -> dict[tuple[str, str], tuple[str, str]]:
    """The state and last check of each server, by backend and name."""
    rows = server_rows(folder, ("svname", "status", "check_status"), backends)
    return {(row["pxname"], row["svname"]): (row["status"], row["check_status"]) for row in rows}


def starting_state(folder: Path, backends: Iterable[BackendSection]) -> str:
    """A server-state file that names the servers which start down. HAProxy takes every other to be up.

    They are those that are down now, and new ones in a backend where only some nodes can answer.
    """
    down_at: dict[tuple[str, str], str | None] = {}  # how many checks a server that is down has passed
    up: set[str] = set()
    for line in (ask(folder, "show servers state") or "").splitlines()[2:]:
        # One in maintenance was removed, and is waiting for its connections to end.
        if len(fields := line.split(" ", 13)) > 13 and not int(fields[6]) & 1:
            down_at[fields[1], fields[3]] = fields[12] if fields[5] == "0" else None
            if fields[5] != "0":
                up.add(fields[3])
    lines = ["1\n"]
    for section in {each.name: each for each in backends}.values():
        for name, address, port, weight in section.servers:
            # A count of 1 is one passed check away from up. A server's name holds its node and port, so one that is
            # up in another backend is the same Service under a route's new name, and must not wait.
            if_new = "1" if section.backend.all_nodes and name not in up else None
            if passed := down_at.get((section.name, name), if_new):
                lines.append(
                    f"1 {section.name} 1 {name} {address} 0 0 {weight} {weight} 0 1 0 {passed} 6 0 0 0 - {port} -\n"
                )
    return "".join(lines)


def _fields_of(info: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+): (.*)$", info, re.MULTILINE))


@contextmanager
def _connect(folder: Path) -> Iterator[socket.socket]:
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
