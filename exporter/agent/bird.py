"""BIRD: its configuration, its process, and what it says of its sessions."""

import fcntl
import ipaddress
import logging
import os
import re
import signal
import socket
import sys
import time
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from exporter.agent import bird_guard
from exporter.agent.health import LiveSession
from exporter.agent.host import LocalRoutes, PeerPath
from exporter.agent.programs import Program, find_program
from exporter.agent.runtime_api import short_path
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.sections import ADMIN_SOCKET
from exporter.haproxy.templating import render_template
from exporter.model.setting_types import Bgp, BgpPeer

log = logging.getLogger(__name__)

_CONTROL_SOCKET = "bird.ctl"
_RESTART_SECONDS = 1
_TIMEOUT_SECONDS = 5
_FAMILIES = ("ipv4", "ipv6")
# A reply's last line has a space after its code. Codes from 8000 on are errors.
_LAST_LINE = re.compile(r"(\d{4}) ")
_FIRST_ERROR = 8000


@frozen
class _Session:
    name: str
    peer: BgpPeer
    path: PeerPath
    router_id: str
    families: list[str]


def family_of(address: str) -> str:
    return "ipv6" if ":" in address else "ipv4"


def bird_config(bgp: Bgp, paths: Mapping[str, PeerPath], addresses: Collection[str], password: str | None) -> str:
    """A peer that is not in `paths` is left out."""
    # An IP version that has no peer of its own travels in the other's sessions.
    without_peer = set(_FAMILIES) - {family_of(peer.address) for peer in bgp.peers}
    sessions = [
        _Session(_name(peer), peer, path, _router_id(path.source), sorted({family_of(peer.address), *without_peer}))
        for peer in bgp.peers
        if (path := paths.get(peer.address))
    ]
    announced = {
        family: [ipaddress.ip_network(address) for address in sorted(addresses) if family_of(address) == family]
        for family in _FAMILIES
    }
    return render_template("bird.conf.j2", bgp=bgp, sessions=sessions, announced=announced, password=password)


def _name(peer: BgpPeer) -> str:
    return f"peer_{re.sub('[.:]', '_', peer.address)}"


def _router_id(source: str) -> str:
    return source if family_of(source) == "ipv4" else str(ipaddress.IPv4Address(zlib.crc32(source.encode()) or 1))


class Bird:
    """The BIRD of the agent's folder. One that an earlier agent left goes on, with its sessions."""

    def __init__(self, folder: Path, routes: LocalRoutes) -> None:
        self._folder, self._routes = folder, routes
        self._process: Program | None = None
        self._started_at = 0.0
        # Held for as long as the agent lives, which is how the guard knows that it does.
        fcntl.flock(os.open(folder / bird_guard.AGENT_LOCK, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)

    def pid(self) -> int | None:
        try:
            with self._connect() as control:
                return bird_guard.peer_pid(control)
        except OSError:
            return None

    def start(self) -> None:
        """It starts with no peer and no address, which is also what anyone else's `configure` gives it."""
        now = time.monotonic()
        if (self._process and self._process.alive) or now < self._started_at + _RESTART_SECONDS:
            return
        if self._process:
            log.warning("BIRD ended with status %s; starting it again", self._process.returncode)
        self._started_at = now
        empty = render_template("bird.conf.j2", sessions=[], announced={})
        with _in_memory(empty) as config:
            guard = [bird_guard.__file__, ADMIN_SOCKET, find_program("ip"), self._routes.selector]
            bird = [find_program("bird"), "-f", "-c", f"/proc/self/fd/{config}", "-s", _CONTROL_SOCKET]
            command = [sys.executable, "-I", "-S", *guard, *bird]
            self._process = Program(command, self._folder, handles=(config,), name="bird")

    def configure(self, text: str) -> None:
        with _in_memory(text) as config:
            self._ask(f'configure "/proc/{os.getpid()}/fd/{config}"')

    def sessions(self, bgp: Bgp) -> dict[str, LiveSession]:
        """Of the peers that BIRD has been given, by their addresses."""
        protocols = {text.split()[0]: text for text in re.split(r"\n(?=\S)", self._ask("show protocols all")) if text}
        known = [peer for peer in bgp.peers if _name(peer) in protocols]
        bfd = self._ask("show bfd sessions") if bgp.bfd and known else ""
        with_bfd = set(re.findall(r"^(\S+) +\S+ +Up ", bfd, re.MULTILINE))
        return {
            peer.address: _live_session(peer, protocols[_name(peer)], peer.address in with_bfd if bgp.bfd else None)
            for peer in known
        }

    def begin_drain(self) -> None:
        """BIRD now outlasts HAProxy's ports, but only for `DRAIN_SECONDS`."""
        self._signal_guard(bird_guard.DRAIN_SIGNAL)

    def withdraw(self) -> None:
        """BIRD tells its peers, which drop this host's routes at once. Any thread may call this."""
        self._signal_guard(signal.SIGTERM)

    def end(self) -> None:
        if self._process:
            self._process.end(_TIMEOUT_SECONDS)
            self._process = None
        self.withdraw()
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.pid() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _signal_guard(self, number: int) -> None:
        if pid := self.pid():
            with suppress(OSError):
                parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
                # If the guard has died, BIRD is ending, and its parent is some other process.
                if b"bird_guard" in Path(f"/proc/{parent}/cmdline").read_bytes():
                    os.kill(parent, number)

    @contextmanager
    def _connect(self) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as control:
            control.settimeout(_TIMEOUT_SECONDS)
            with short_path(self._folder, _CONTROL_SOCKET) as path:
                control.connect(path)
            yield control

    def _ask(self, command: str) -> str:
        with self._connect() as control, control.makefile(errors="replace") as replies:
            replies.readline()  # the greeting
            control.sendall(f"{command}\n".encode())
            text = ""
            for line in replies:
                text += re.sub(r"^(\d{4}[- ]| )", "", line)
                if last := _LAST_LINE.match(line):
                    if int(last[1]) >= _FIRST_ERROR:
                        raise ExporterError(f"BIRD refuses `{command.split()[0]}`: {line[5:].strip()}")
                    return text
        raise ConnectionResetError("BIRD closed its control socket")


def _live_session(peer: BgpPeer, text: str, bfd: bool | None) -> LiveSession:
    """`text` is one protocol of `show protocols all`."""
    general, *channels = re.split(r"^ +Channel ", text, flags=re.MULTILINE)
    state = _field(general, "BGP state").lower() or "down"
    families = [
        channel.split()[0]
        for channel in channels
        if _field(channel, "State") == "UP" and _field(channel, "BGP Next hop") not in ("", "::")
    ]
    error = None if state == "established" else _field(general, "Last error") or None
    return LiveSession(peer.address, peer.asn, state, error, bfd, families)


def _field(text: str, name: str) -> str:
    match = re.search(rf"^ +{name}: +(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""


@contextmanager
def _in_memory(text: str) -> Iterator[int]:
    """A file that no disk holds: a password must not reach one, and a full one must not stop a withdrawal."""
    with open(os.memfd_create("bird"), "wb") as file:
        file.write(text.encode())
        file.flush()
        yield file.fileno()
