"""One HAProxy process. It has a folder of its own, where this agent and the next can reach it for as long as it lives.

A process that is told to stop closes its admin socket. So one that is replaced only has its frontends shut down, and is
told to stop when its last connection has ended.
"""

import os
import re
import shutil
import signal
import socket
import struct
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from exporter.agent.programs import TIMEOUT_SECONDS, Adopted, Program, alerts_in, find_program
from exporter.agent.runtime_api import (
    FRONTENDS,
    Command,
    Contents,
    KnownBackend,
    Patcher,
    ServerStates,
    View,
    ask,
    connect,
    info_of,
    open_session,
    parse_stat,
    serving_pid,
    short_path,
)
from exporter.errors import ExporterError
from exporter.haproxy.maps import HEADERS
from exporter.haproxy.memo import united
from exporter.haproxy.placement import SPARES_MAP, Unit
from exporter.haproxy.sections import ADMIN_SOCKET, BackendSection
from exporter.haproxy.table import Socket
from exporter.model.published import written_keys

# Listening sockets pass from the running processes to a new one, so that no connection is refused meanwhile.
# HAProxy takes them from one process only. So the agent asks each with `_getsocks`, and answers that command itself.

_COUNT = struct.Struct("i")
_MOST_AT_ONCE = 250  # the kernel passes 253 in one message
_TIMEOUT_SECONDS = 10


class Listener(NamedTuple):
    handle: socket.socket
    description: bytes  # its network namespace and interface, as HAProxy wrote them

    @property
    def place(self) -> Socket | None:
        return None if self.handle.family == socket.AF_UNIX else self.handle.getsockname()[:2]

    @property
    def identity(self) -> int:
        """The same in every process that has the socket."""
        return os.fstat(self.handle.fileno()).st_ino

    def stop_listening(self) -> None:
        """HAProxy keeps the socket of a frontend that was shut down, and its clients would wait there for ever."""
        with suppress(OSError):
            self.handle.shutdown(socket.SHUT_RD)


@contextmanager
def listeners_of(folders: Iterable[Path]) -> Iterator[list[Listener]]:
    """Each once. A socket in the file system is left out, so that each process has an admin socket of its own."""
    with ExitStack() as held:
        by_identity: dict[int, Listener] = {}
        for folder in folders:
            with suppress(OSError), connect(folder) as connection:
                for listener in _receive(connection):
                    handle = held.enter_context(listener.handle)
                    if not _can_be_passed(handle) or by_identity.setdefault(listener.identity, listener) != listener:
                        handle.close()
        yield list(by_identity.values())


def _can_be_passed(handle: socket.socket) -> bool:
    is_file = handle.family == socket.AF_UNIX and isinstance(handle.getsockname(), str)
    return not is_file and bool(handle.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _receive(connection: socket.socket) -> Iterator[Listener]:
    connection.sendall(b"_getsocks\n")
    count = connection.recv(_COUNT.size)
    left = _COUNT.unpack(count)[0] if len(count) == _COUNT.size else 0
    while left > 0:
        data, handles, _, _ = socket.recv_fds(connection, 1 << 20, 256, socket.MSG_CMSG_CLOEXEC)
        if not handles:
            return
        left -= len(handles)
        with suppress(OSError):  # Older releases do not wait for the last receipt.
            connection.sendall(_COUNT.pack(left))
        for handle in handles:
            # Two names, each after its length, and four bytes that are no longer used.
            interface_at = 1 + data[0]
            end = interface_at + 1 + data[interface_at] + 4
            yield Listener(socket.socket(fileno=handle), data[:end])
            data = data[end:]


def hand_over(connection: socket.socket, listeners: Sequence[Listener]) -> None:
    """`connection` comes from an HAProxy that was started with -x."""
    connection.settimeout(_TIMEOUT_SECONDS)
    connection.recv(64)
    connection.sendall(_COUNT.pack(len(listeners)))
    for start in range(0, len(listeners), _MOST_AT_ONCE):
        batch = listeners[start : start + _MOST_AT_ONCE]
        descriptions = b"".join(listener.description for listener in batch)
        socket.send_fds(connection, [descriptions], [listener.handle.fileno() for listener in batch])
        connection.recv(_COUNT.size)


# The process itself.

_HANDOVER_SOCKET = "handover.sock"
_BACKENDS_FILE = "backends.json"
_KNOWN = TypeAdapter(dict[str, KnownBackend])
_COMMANDS_ON_A_LINE = 40


class Haproxy:
    def __init__(self, folder: Path, program: Program | Adopted, config: str = "", is_annex: bool = False) -> None:
        """`config` is all that it has read, if this agent started it."""
        self.folder, self.program, self.is_annex = folder, program, is_annex
        self.units: dict[str, Unit] = {}  # what it takes new connections for
        self.leaving: dict[str, Unit] = {}  # what it no longer does, and may still have connections for
        self.left_at: dict[str, float] = {}
        self.contents = Contents()
        self.view = View(folder, {}, frozenset())
        self.patcher = Patcher()
        self.retired_at: float | None = None
        self.has_certificates = "certificates.list" in config
        self.map_files = {file for file in (*HEADERS, SPARES_MAP) if file in config}
        self._heads: dict[str, str] = {}
        self._saved = self.view.backends
        self._checks_servers = True

    @classmethod
    def adopt(cls, folder: Path) -> "Haproxy | None":
        """The process that an earlier agent left in this folder."""
        if not (pid := serving_pid(folder)):
            return None
        process = cls(folder, Adopted(pid))
        process.view = View(folder)
        with suppress(OSError, ValidationError):
            process.view = View(folder, _KNOWN.validate_json((folder / _BACKENDS_FILE).read_bytes()))
        return process

    @property
    def number(self) -> int:
        """Later processes have higher ones."""
        return int(self.folder.name) if self.folder.parent.name == "processes" else 0

    def begin(self, head: str, units: Mapping[str, Unit], contents: Contents) -> None:
        """Notes what its files held."""
        self.units, self.patcher = dict(units), Patcher(head)
        self._heads = {name: section.head for name, section in contents.backends.items()}
        self._note(self._loadable(contents))

    def lacking(self, backends: Mapping[str, BackendSection]) -> list[str]:
        """Those that it has not, or only with another text."""
        unknown = written_keys(self.contents.backends, backends)
        return [name for name in unknown if self._heads.get(name) != backends[name].head]

    def can_serve(self, unit: Unit) -> bool:
        """Whether it has the unit, and all that differs can be changed while it runs."""
        present = self.units.get(unit.name)
        return present is not None and present.text == unit.text and not self.lacking(unit.backends)

    def keep_only(self, units: dict[str, Unit]) -> dict[str, Unit]:
        """Gives those that it no longer serves."""
        departed = {name: unit for name, unit in self.units.items() if name not in units}
        self.units = units
        self.leaving |= {name: unit for name, unit in departed.items() if unit.text}
        self.left_at |= dict.fromkeys(departed.keys() & self.leaving.keys(), time.monotonic())
        return departed

    def change(self, contents: Contents, states: ServerStates) -> bool:
        """Whether there was anything to change."""
        contents = self._loadable(contents)
        commands = self.patcher.commands(self.contents, contents, states)
        self._note(contents)
        if commands:
            with open_session(self.folder, self.program.pid) as session:
                for command in commands:
                    session.run(command)
        return bool(commands)

    def _loadable(self, contents: Contents) -> Contents:
        """HAProxy knows a map, or the certificates, only if a section names them."""
        files = (SPARES_MAP, *HEADERS)
        maps = {file: contents.maps.get(file, {}) for file in files if file in self.map_files}
        return Contents(contents.backends, maps, contents.certificates if self.has_certificates else ())

    def _note(self, contents: Contents) -> None:
        before, known = self.contents.backends, self.view.backends or {}
        sections = ((name, contents.backends[name]) for name in written_keys(before, contents.backends))
        changed = {name: KnownBackend(use.name, use.backend.service, use.restrictions) for name, use in sections}
        if not changed.items() <= known.items():
            known = {**known, **changed}
        current = united([unit.backends for unit in self.units.values()])
        serving = frozenset([name for name, section in contents.backends.items() if section.name in current])
        self.contents, self.view = contents, View(self.folder, known, serving)

    def save(self) -> None:
        """For the next agent."""
        if (known := self.view.backends) is not self._saved and known:
            with suppress(OSError):
                (self.folder / f"{_BACKENDS_FILE}.new").write_bytes(_KNOWN.dump_json(dict(known)))
                (self.folder / f"{_BACKENDS_FILE}.new").replace(self.folder / _BACKENDS_FILE)
                self._saved = known

    def connections(self) -> int | None:
        """None if it does not answer."""
        count = info_of(self.folder).get("CurrConns")
        return None if count is None else int(count)

    def connections_by_frontend(self) -> dict[str, int]:
        rows = parse_stat(ask(self.folder, f"show stat -1 {FRONTENDS} -1") or "", ("pxname", "scur"))
        return {row["pxname"]: int(row["scur"]) for row in rows}

    def shut_down(self, frontends: Iterable[str]) -> None:
        """Their open connections stay. An HTTP client is told to reconnect with its next response."""
        self.tell(f"shutdown frontend {name}" for name in frontends)

    def retire(self) -> None:
        """A relay goes on listening, for the last requests of the main process that it belongs to."""
        self.shut_down(name for name in self.connections_by_frontend() if not name.startswith("relayed:"))
        # Units hold whole routes, and only an annex's are looked at again.
        self.leaving = self.leaving | self.units if self.is_annex else {}
        self.units, self.contents, self.retired_at = {}, Contents(), time.monotonic()
        self.view = View(self.folder, self.view.backends, frozenset(), is_old=True)

    def stop_checking(self) -> None:
        """Or else each old process would probe every server again."""
        if self._checks_servers:
            self._checks_servers = False
            rows = (line.split(" ", 4) for line in (ask(self.folder, "show servers state") or "").splitlines()[2:])
            self.tell(f"disable health {row[1]}/{row[3]}" for row in rows if len(row) > 4)

    def tell(self, commands: Iterable[str]) -> None:
        """For commands whose answers do not matter."""
        lines = list(commands)
        for start in range(0, len(lines), _COMMANDS_ON_A_LINE):
            ask(self.folder, ";".join(lines[start : start + _COMMANDS_ON_A_LINE]))

    def delete_retired_servers(self) -> None:
        if self.patcher.has_servers_to_delete:
            with open_session(self.folder, self.program.pid) as session:
                self.patcher.delete_retired(session)

    def close_connections(self, backends: Collection[str]) -> None:
        with suppress(OSError), open_session(self.folder) as session:
            streams = session.send(Command(("show", "sess")))
            for stream, backend in re.findall(r"^(0x\w+): .* be=(\S+)", streams, re.MULTILINE):
                if backend in backends:
                    session.send(Command(("shutdown", "session", stream)))

    def let_finish(self) -> None:
        self.program.send_signal(signal.SIGUSR1)

    def remove_folder(self) -> None:
        if self.number:
            shutil.rmtree(self.folder, ignore_errors=True)


def start_haproxy(arguments: Sequence[str], folder: Path, listeners: Sequence[Listener], log: int | None) -> Program:
    """Returns once it answers on the admin socket in `folder`. It takes those of `listeners` that it has a use for."""
    # Not -sf: a process that cannot bind would pause the old one's listeners while it tried again.
    command = [find_program("haproxy"), "-db", *arguments, *(["-x", _HANDOVER_SOCKET] if listeners else [])]
    with ExitStack() as starting:
        door = starting.enter_context(socket.socket(socket.AF_UNIX))
        if listeners:
            (folder / _HANDOVER_SOCKET).unlink(missing_ok=True)
            with short_path(folder, _HANDOVER_SOCKET) as path:
                door.bind(path)
            starting.callback(os.unlink, folder / _HANDOVER_SOCKET)
            os.chmod(folder / _HANDOVER_SOCKET, 0o600)
            door.listen()
            door.setblocking(False)
        new, deadline = Program(command, folder, output=log), time.monotonic() + TIMEOUT_SECONDS
        while True:
            with suppress(OSError), door.accept()[0] as connection:
                hand_over(connection, listeners)
            if serving_pid(folder) == new.pid:
                return new
            if not new.alive or time.monotonic() > deadline:
                new.end(0)
                alerts = " ".join(alerts_in(new.last_words())[:3])
                raise ExporterError(f"HAProxy did not start: {alerts or f'status {new.returncode}'}")
            time.sleep(0.003)


def link_admin_socket(source: Path, target: Path) -> None:
    """A second name reaches the same process, also after a later one has taken the first."""
    new = target / f"{ADMIN_SOCKET}.new"
    new.unlink(missing_ok=True)
    os.link(source / ADMIN_SOCKET, new)
    new.replace(target / ADMIN_SOCKET)
    new.unlink(missing_ok=True)  # A rename between two names of one file leaves both.
