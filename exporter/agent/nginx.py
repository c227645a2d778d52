"""Runs nginx's stream module for UDP routes, which HAProxy cannot serve, and only while there are any.

The agent binds the sockets and lends them to nginx. So a standby can bind addresses that it does not hold, and a new
nginx reads on where the old one stopped. An nginx that has sessions goes on while its own routes stay the same,
and other routes get another. One that must be replaced hands its sessions on.

nginx itself can neither change while it runs nor hand a session on. But to its two ends a session is only four
addresses. So the agent reads those from nginx's log, and the next nginx sends each client to the same server from the
same port.
"""

import logging
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from exporter.agent.host import bind_udp, why_unbindable
from exporter.agent.programs import PIPE_BYTES, Adopted, Program, find_program, lasting_pipe, printable
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.slots import CLIENTS
from exporter.haproxy.table import Socket
from exporter.haproxy.udp import UdpPort, UdpRoutes

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1
_START_SECONDS = 30
_SAVE_SECONDS = 10
_QUEUE_BYTES = 4 << 20  # for the datagrams that come while nginx is replaced

NGINX_CONF = "nginx.conf"
_STATE_FILE = "state.json"
_LOG_PIPE = "log.pipe"
_MOST_LINES = 20
_CONNECTED = re.compile(rb"\[info\] \S+ \*(\d+) udp (client|proxy) (\S+) connected to (\S+)")
_LIMITED = re.compile(rb'limiting connections by zone "(\w+)".*, udp client: (\S+), server: (\S+?),?(?: |$)')


@frozen
class Session:
    client: str  # each with its port
    listener: str
    source: str  # what the server sees
    server: str
    waits_until: float = 0  # set while it has been handed on, and its client has sent nothing since


@frozen
class _State:
    pid: int
    objects: list[str]
    sockets: list[Socket]
    sessions: list[Session]


_STATE = TypeAdapter(_State)


class Nginx:
    def __init__(self, folder: Path, text: str, objects: Collection[str], sockets: Collection[Socket]) -> None:
        self.folder, self.text, self.objects, self.sockets = folder, text, objects, sockets
        self.program: Program | Adopted | None = None
        self.log_pipe = lasting_pipe(folder / _LOG_PIPE)
        self.complaints: deque[str] = deque(maxlen=2)
        self.limited: deque[tuple[str, ...]] = deque(maxlen=_MOST_LINES)  # the zone, client and listener of refusals
        self._sessions: dict[str, Session] = {}  # by their source, so that there are no more than ports
        self._beginning: dict[bytes, tuple[str, str]] = {}
        self._reserved: list[socket.socket] = []
        self._unfinished = b""

    @classmethod
    def adopt(cls, folder: Path, running: Collection[int]) -> "Nginx | None":
        """The process that an earlier agent left in this folder."""
        try:
            state = _STATE.validate_json((folder / _STATE_FILE).read_bytes())
            if state.pid not in running:
                return None
            process = cls(folder, (folder / NGINX_CONF).read_text(), state.objects, state.sockets)
        except (OSError, ValidationError):
            return None
        process.program = Adopted(state.pid)
        process._sessions = {session.source: session for session in state.sessions}
        return process

    @property
    def alive(self) -> bool:
        return self.program is not None and self.program.alive

    def write_files(self, sessions: Iterable[Session], timeouts: Mapping[str, int]) -> None:
        """`sessions` are those that it resumes, and `timeouts` says how long each listener waits for a client."""
        now = time.time()
        self._sessions = {
            session.source: replace(session, waits_until=session.waits_until or now + timeouts[session.listener])
            for session in sessions
        }
        keyed = {
            "{} {} {} {}".format(*_split(session.listener), *_split(session.client)): session
            for session in self._sessions.values()
        }
        (self.folder / NGINX_CONF).write_text(self.text)
        for field in ("server", "source"):
            lines = (f'"{key}" "{getattr(session, field)}";\n' for key, session in keyed.items())
            (self.folder / f"resumed-{field}s.conf").write_text("".join(lines))
        self._reserved = list(filter(None, map(_reserve, self._sessions)))

    def read_log(self) -> None:
        with suppress(BlockingIOError):
            *lines, self._unfinished = (self._unfinished + os.read(self.log_pipe, PIPE_BYTES)).split(b"\n")
            for number, text in enumerate(line for line in lines if not self._note(line)):
                if number < _MOST_LINES:
                    self.complaints.append(printable(text))
                    log.info("nginx: %s", printable(text))

    def _note(self, line: bytes) -> bool:
        """Whether the line is only routine news. The client's side comes first, under the same number."""
        if limited := _LIMITED.search(line):
            self.limited.append(tuple(map(printable, limited.groups())))
            return True
        if not (connected := _CONNECTED.search(line)):
            return b"[info]" in line or b"using inherited sockets" in line
        number, side, start, end = connected.groups()
        if side == b"client":
            if len(self._beginning) > 1000:
                del self._beginning[next(iter(self._beginning))]  # A refused client never gets a server.
            self._beginning[number] = start.decode(), end.decode()
        elif ends := self._beginning.pop(number, None):
            self._sessions.pop(start.decode(), None)  # The newest comes last.
            self._sessions[start.decode()] = Session(*ends, start.decode(), end.decode())
        return True

    def sessions(self) -> list[Session]:
        """Forgets those that have ended."""
        self.read_log()
        in_use, now = _connected_ports() if self._sessions else set(), time.time()
        self._sessions = {
            source: session
            for source, session in self._sessions.items()
            if session.waits_until > now or (_split(source)[1], _split(session.server)[1]) in in_use
        }
        return list(self._sessions.values())

    def save(self) -> None:
        if self.program:
            state = _State(self.program.pid, list(self.objects), list(self.sockets), self.sessions())
            with suppress(OSError):
                (self.folder / f"{_STATE_FILE}.new").write_bytes(_STATE.dump_json(state))
                (self.folder / f"{_STATE_FILE}.new").replace(self.folder / _STATE_FILE)

    def end(self) -> list[Session]:
        """Gives the sessions that it had."""
        self.sessions()
        if self.program:
            self.program.end(2)
        self.read_log()
        os.close(self.log_pipe)
        for reserved in self._reserved:
            reserved.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        return list(self._sessions.values())


def _split(text: str) -> Socket:
    address, _, port = text.rpartition(":")
    return address.strip("[]"), int(port)


def _reserve(source: str) -> socket.socket | None:
    """Keeps other sessions off the port, and keeps the server from being told that nothing is there."""
    address, port = _split(source)
    reserved = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    try:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        reserved.bind((address, port))
    except OSError:
        reserved.close()
        return None
    return reserved


def _connected_ports() -> set[tuple[int, int]]:
    """The two ports of each UDP socket of this host."""
    ports: set[tuple[int, int]] = set()
    for table in ("udp", "udp6"):
        with suppress(FileNotFoundError):
            rows = re.findall(r"^ *\d+: \w+:(\w+) \w+:(\w+) ", Path("/proc/thread-self/net", table).read_text(), re.M)
            ports.update((int(own, 16), int(other, 16)) for own, other in rows)
    return ports


class UdpProxy:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sockets: dict[Socket, socket.socket] = {}
        self._command: list[str] = []
        self._routes: UdpRoutes | None = None  # what should be running
        self._running: list[Nginx] = []
        self._started_at = self._save_at = 0.0
        self.problem: str | None = None
        alive = {pid for pid, _ in self._processes()}
        for own in (folder / "udp").glob("*"):
            if process := Nginx.adopt(own, alive):
                self._running.append(process)
            else:
                shutil.rmtree(own, ignore_errors=True)
        self._end_strays()

    @property
    def sockets(self) -> list[Socket]:
        """Those of an nginx that has ended count until it fails to start again."""
        return [place for process in self._running for place in process.sockets]

    def reserve(self, wanted: Collection[Socket]) -> dict[Socket, str]:
        """Binds what is wanted. Returns what cannot be served, and why."""
        try:
            self._command = self._command or (_nginx_command() if wanted else [])
        except ExporterError as error:
            return dict.fromkeys(wanted, str(error))
        blocked = {}
        # An earlier agent's nginx has sockets of which this agent has no copy.
        for place in set(wanted).difference(*(process.sockets for process in self._running)):
            try:
                self._socket(place)
            except OSError as error:
                blocked[place] = why_unbindable(error)
        return blocked

    def serve(self, routes: UdpRoutes) -> None:
        if routes != self._routes:
            before, self._routes = self._routes, routes
            self._arrange(routes, before)
        for place in self._sockets.keys() - {port.place for port in routes.ports}:
            self._sockets.pop(place).close()

    def shut(self, objects: Collection[str]) -> None:
        """Until `serve` is given them again."""
        if self._routes:
            others = {name: ports for name, ports in self._routes.objects.items() if name not in objects}
            self.serve(replace(self._routes, objects=others))

    def tend(self) -> None:
        now = time.monotonic()
        for process in self._running:
            process.read_log()
        if now > self._save_at:
            self._save_at = now + _SAVE_SECONDS
            self.leave()
        has_died = not all(process.alive for process in self._running)
        if self._routes and (has_died or self.problem) and now > self._started_at + _RESTART_SECONDS:
            self._arrange(self._routes, self._routes)

    def take_limited(self) -> set[str]:
        """The clients and namespaces that have met their limit on sessions since the last call."""
        refusals = [process.limited.pop() for process in self._running for _ in range(len(process.limited))]
        objects = {port.socket: port.object for port in self._routes.ports} if self._routes and refusals else {}
        return {
            f"client {client}" if zone == CLIENTS else f"namespace {objects[listener].split('/')[1]}"
            for zone, client, listener in refusals
            if listener in objects
        }

    def leave(self) -> None:
        """The processes go on, for the next agent."""
        for process in self._running:
            process.save()

    def stop(self) -> None:
        while self._running:
            self._running.pop().end()

    def _arrange(self, routes: UdpRoutes, before: UdpRoutes | None) -> None:
        """An outdated nginx goes even if the new one fails, because it may serve what is now restricted."""
        if not all(process.alive for process in self._running):
            log.warning("nginx has ended; starting it again")
        kept = [nginx for nginx in self._running if nginx.alive and nginx.text == routes.file(nginx.objects, True)]
        if routes.objects.keys() - {name for process in kept for name in process.objects}:
            kept = [process for process in kept if process.sessions()]  # The others' routes can share the new one.
        ending, self._running, self.problem = [nginx for nginx in self._running if nginx not in kept], kept, None
        sessions = [session for process in ending for session in process.end()]
        if ending:
            self._end_strays()
        homeless = routes.objects.keys() - {name for process in kept for name in process.objects}
        # Routes that are in use part from one that has changed, since that may change again.
        in_use = {session.listener for session in sessions}
        bystanders = {
            name
            for name in homeless
            if before and before.objects.get(name) == routes.objects[name]
            if any(port.socket in in_use for port in routes.objects[name])
        }
        for objects in filter(None, (bystanders, homeless - bystanders)):
            try:
                self._start(routes, sorted(objects), sessions)
            except (ExporterError, OSError) as error:
                self.problem = f"UDP is not served: {error}"

    def _start(self, routes: UdpRoutes, objects: list[str], sessions: list[Session]) -> None:
        self._started_at = time.monotonic()
        ports = {port.socket: port for name in objects for port in routes.objects[name]}
        handles = [self._socket(port.place).fileno() for port in ports.values()]
        (self._folder / "udp").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._folder / "udp"))
        process = Nginx(folder, routes.file(objects, True), objects, [port.place for port in ports.values()])
        try:
            resumed = [session for session in sessions if _has_server(ports.get(session.listener), session.server)]
            process.write_files(resumed, {listener: port.timeout for listener, port in ports.items()})
            self._launch(process, handles)
        except (ExporterError, OSError):
            process.end()
            raise
        self._running.append(process)
        process.save()

    def _launch(self, process: Nginx, handles: list[int]) -> None:
        command = [*self._command, "-p", str(process.folder), "-c", str(process.folder / NGINX_CONF)]
        # This variable is how nginx hands its sockets to a new binary.
        variables = {"NGINX": "".join(f"{handle};" for handle in handles)}
        new = process.program = Program(command, self._folder, variables, handles, errors=process.log_pipe)
        while not any(parent == new.pid for _, parent in self._processes()):
            if not new.alive or time.monotonic() > self._started_at + _START_SECONDS:
                process.read_log()
                raise ExporterError(f"nginx did not start: {' '.join(process.complaints)}")
            time.sleep(0.005)

    def _socket(self, place: Socket) -> socket.socket:
        if place not in self._sockets:
            self._sockets[place] = bind_udp(place)
            self._sockets[place].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _QUEUE_BYTES)
        return self._sockets[place]

    def _end_strays(self) -> None:
        """The worker of a killed nginx, or an nginx that is not known, would go on serving its old routes."""
        masters = {process.program.pid for process in self._running if process.program}
        for stray in [Adopted(pid) for pid, parent in self._processes() if masters.isdisjoint((pid, parent))]:
            stray.end(0)

    def _processes(self) -> Iterator[tuple[int, int]]:
        """The id and parent of each nginx that runs in the agent's folder."""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                stat = re.match(rb"\d+ \(nginx\) [^Z] (\d+)", Path("/proc", pid, "stat").read_bytes())
                if stat and self._folder.samefile(f"/proc/{pid}/cwd"):
                    yield int(pid), int(stat[1])


def _has_server(port: UdpPort | None, server: str) -> bool:
    return port is not None and server in port.servers


def _nginx_command() -> list[str]:
    try:
        program = find_program("nginx")
    except ExporterError:
        raise ExporterError("UDP needs nginx; install the packages nginx and libnginx-mod-stream") from None
    built = subprocess.run([program, "-V"], capture_output=True, text=True, timeout=_START_SECONDS).stderr
    settings = ""
    if "--with-stream=dynamic" in built:
        modules = next(iter(re.findall(r"--modules-path=(\S+)", built)), "/usr/lib/nginx/modules")
        if not (module := Path(modules, "ngx_stream_module.so")).exists():
            raise ExporterError(f"UDP needs {module}; install the package libnginx-mod-stream")
        settings += f"load_module {module};"
    if os.geteuid() == 0:
        settings += "user root;"  # The DaemonSet's container may not change its user.
    return [program, "-e", "stderr", "-g", settings]
