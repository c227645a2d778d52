"""Announces a balancer's addresses with BIRD, each only while this host can serve it."""

import fcntl
import ipaddress
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from exporter.agent import bird_guard
from exporter.agent.health import LiveBgp, LiveSession
from exporter.agent.host import LocalRoutes, PeerPath, holding_back_connections, path_to
from exporter.agent.programs import Program, find_program
from exporter.agent.runtime_api import AdminSession, Command, CommandRefused, open_session, short_path
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.sections import ADMIN_SOCKET
from exporter.haproxy.table import Socket
from exporter.haproxy.templating import render_template
from exporter.model.setting_types import Bgp, BgpPeer, can_be_routed, checked_asn, checked_peer_address, checked_peers

# BIRD: its configuration, its process, and what it says of its sessions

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


# What is announced, and when

_POLL_SECONDS = 0.5
_REVIEW_SECONDS = 5  # how often the password, the ways to the peers and the local routes are read again
_IN_FLIGHT_SECONDS = 0.2  # for a handshake to finish, or for the kernel to send the end of an answer
_QUIET_SECONDS = 0.4  # without a request, after which a drain waits no longer
_QUIET_LOOK_SECONDS = 0.05
# In `show sess`. One that is older than five seconds is unlikely to end in the two that a drain can give it.
_RECENT_STREAM = re.compile(r" fe=(?!GLOBAL )\S+ .* age=[0-4]s ")
_CONVERGE_SECONDS = 0.5  # for the routers to act on a withdrawal
_MAX_PASSWORD_BYTES = 80  # of TCP's MD5 option


@frozen
class BgpOptions:
    settings: Bgp
    password_file: Path | None = None


def bgp_options(asn: str | None, peers: Sequence[str], password_file: Path | None, bfd: bool) -> BgpOptions | None:
    """From the agent's options. None if they do not ask for BGP."""
    if asn is None and not (peers or password_file or bfd):
        return None
    if asn is None or not peers:
        raise ExporterError("BGP needs --bgp-asn with this host's AS number, and a --bgp-peer for each router")
    try:
        own = checked_asn(asn)
    except ValueError as error:
        raise ExporterError(f"--bgp-asn: cannot use {asn!r}: {error}") from None
    try:
        return BgpOptions(Bgp(asn=own, peers=checked_peers(tuple(map(_parse_peer, peers))), bfd=bfd), password_file)
    except ValueError as error:
        raise ExporterError(f"--bgp-peer: {error}") from None


def _parse_peer(text: str) -> BgpPeer:
    address, comma, asn = text.partition(",")
    try:
        if not comma:
            raise ValueError("write ADDRESS,ASN, such as 192.0.2.1,64500")
        return BgpPeer(address=checked_peer_address(address.strip()), asn=checked_asn(asn))
    except ValueError as error:
        raise ValueError(f"cannot use {text!r}: {error}") from None


def check_bgp(options: BgpOptions, uses_vrrp: bool, runs_programs: bool) -> None:
    if uses_vrrp:
        raise ExporterError("--interface holds the addresses on one host, and BGP on every host; choose one")
    if not runs_programs:
        raise ExporterError("BGP needs the agent to run HAProxy itself; leave out --once and --reload-command")
    for program, package in (("bird", "bird2"), ("ip", "iproute2")):
        try:
            find_program(program)
        except ExporterError:
            raise ExporterError(f"BGP needs {program}; install the package {package}") from None
    read_password(options.password_file)


def read_password(file: Path | None) -> str | None:
    """No message quotes it."""
    if file is None:
        return None
    try:
        with file.open("rb") as opened:
            data = opened.read(4096)
        password = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").strip()
    except OSError as error:
        raise ExporterError(f"--bgp-password-file: cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise ExporterError(f"--bgp-password-file: {file} is not text; save it as UTF-8") from None
    if not 0 < len(password.encode()) <= _MAX_PASSWORD_BYTES or not password.isprintable() or '"' in password:
        raise ExporterError(
            f"--bgp-password-file: {file} must hold one line of 1 to {_MAX_PASSWORD_BYTES} bytes, "
            "without a double quote, which BIRD cannot take"
        )
    return password


def servable_addresses(sockets: Iterable[Socket]) -> set[str]:
    """One port is enough. Otherwise a port that cannot be bound would take its neighbours off every host."""
    return set(filter(can_be_routed, {address for address, _ in sockets}))


class Announcer:
    """An agent that exits without `draining` leaves BIRD to the next one, and to its guard if none comes."""

    def __init__(self, balancer: str, folder: Path, options: BgpOptions) -> None:
        self._folder, self._bgp, self._password_file = folder, options.settings, options.password_file
        self._routes = LocalRoutes(balancer)
        self._bird = Bird(folder, self._routes)
        self._password = read_password(self._password_file)
        self._password_problem: str | None = None
        self._paths: dict[str, PeerPath] = {}
        self._loaded: tuple[int, str] | None = None  # the process, and the configuration that it has
        self._addresses: Collection[str] = ()
        self._poll_at = self._review_at = 0.0
        self.live = self._without_sessions("BIRD is not running")

    @property
    def unhealthy(self) -> str | None:
        """A rolling update must not stop the next host before this one gets traffic."""
        if not any(session.is_up for session in self.live.sessions):
            return "no BGP session is established"
        return None if self.live.announced else "no address is announced"

    def warnings(self) -> list[str]:
        live = self.live
        lines = [f"the last good BGP password stays in use: {self._password_problem}"] if self._password_problem else []
        if any(session.is_up for session in live.sessions):
            lines += [
                f"no BGP session carries {address}; enable its IP version on a router, or add a peer of that version"
                for address in sorted(set(self._addresses) - set(live.announced))
            ]
        return lines

    def tend(self, serving: bool, addresses: Collection[str] | None) -> None:
        """`addresses` is None while it is not known what HAProxy serves."""
        now = time.monotonic()
        if not serving:
            self._bird.end()
            self._show(self._without_sessions("HAProxy is not running"))
        elif addresses is not None and (now >= self._poll_at or addresses != self._addresses):
            self._poll_at = now + _POLL_SECONDS
            if not (pid := self._bird.pid()):
                self._show(self._without_sessions("BIRD is not running"))
                self._bird.start()
                return
            try:
                self._announce(pid, addresses)
            except (ExporterError, OSError) as error:
                self._loaded = None
                self._show(self._without_sessions(str(error)))
                raise

    @contextmanager
    def draining(self, haproxy_folders: Collection[Path]) -> Iterator[None]:
        """Stop HAProxy gracefully within this.

        A withdrawal sends the packets of open connections to another host, which resets them. So the routes stay until
        requests have finished, while new connections are held back, to be taken by another host when they try again.
        """
        with ExitStack() as held:
            if announcing := self._bird.pid() is not None:
                self._bird.begin_drain()
                try:
                    held.enter_context(holding_back_connections(haproxy_folders))
                except OSError as error:
                    log.warning("withdrawing at once, as new connections cannot be held back: %s", error)
                    self._bird.end()
                time.sleep(_IN_FLIGHT_SECONDS)
                self._withdraw_when_quiet(haproxy_folders)
            try:
                yield
            finally:
                time.sleep(_IN_FLIGHT_SECONDS if announcing else 0)
                self._bird.end()
                time.sleep(_CONVERGE_SECONDS if announcing else 0)
                self._routes.remove(self._routes.present())

    def _withdraw_when_quiet(self, haproxy_folders: Collection[Path]) -> None:
        """Returns at once. A stopping HAProxy takes no new admin session, so those are opened beforehand."""
        sessions: dict[AdminSession, ExitStack] = {}
        for folder in haproxy_folders:
            with suppress(OSError, CommandRefused), ExitStack() as opened:
                session = opened.enter_context(open_session(folder))
                sessions[session] = opened.pop_all()

        def wait_and_withdraw() -> None:
            if _wait_until_quiet(sessions):
                log.info("withdrawing, as only connections that are idle or last long are left")
            self._bird.withdraw()

        threading.Thread(target=wait_and_withdraw, name="drain", daemon=True).start()

    def _announce(self, pid: int, addresses: Collection[str]) -> None:
        is_new = self._loaded is None or self._loaded[0] != pid
        if is_new or addresses != self._addresses or time.monotonic() >= self._review_at:
            self._review_at = time.monotonic() + _REVIEW_SECONDS
            self._look_at_host()
            present = self._routes.present()
            self._routes.add(set(addresses) - present)
            config = bird_config(self._bgp, self._paths, addresses, self._password)
            if (pid, config) != self._loaded:
                self._bird.configure(config)
            self._loaded, self._addresses = (pid, config), addresses
            self._routes.remove(present - set(addresses))
        known = self._bird.sessions(self._bgp)
        if known.keys() != self._paths.keys():
            self._loaded = None  # Someone else has configured it.
        sessions = [
            known.get(peer.address) or self._down(peer, "this host has no route to it") for peer in self._bgp.peers
        ]
        carried = {family for session in sessions if session.is_up for family in session.families}
        self._show(LiveBgp(sessions, sorted(address for address in addresses if family_of(address) in carried)))

    def _look_at_host(self) -> None:
        working = {session.peer for session in self.live.sessions if session.is_up}
        # A new source address would end a session that works.
        paths = {
            peer.address: self._paths.get(peer.address) if peer.address in working else path_to(peer.address)
            for peer in self._bgp.peers
        }
        self._paths = {peer: path for peer, path in paths.items() if path}
        try:
            self._password, self._password_problem = read_password(self._password_file), None
        except ExporterError as error:
            self._password_problem = str(error)

    def _without_sessions(self, why: str) -> LiveBgp:
        return LiveBgp([self._down(peer, why) for peer in self._bgp.peers], [])

    def _down(self, peer: BgpPeer, why: str) -> LiveSession:
        return LiveSession(peer.address, peer.asn, "down", why, False if self._bgp.bfd else None, [])

    def _show(self, live: LiveBgp) -> None:
        for before, session in zip(self.live.sessions, live.sessions, strict=True):
            if session.is_up != before.is_up or session.error not in (None, before.error):
                level = logging.INFO if session.is_up else logging.WARNING
                log.log(level, "BGP peer %s: %s", session.peer, session.summary)
        self.live = live


def _wait_until_quiet(sessions: dict[AdminSession, ExitStack]) -> bool:
    """Whether any connection is left then. Closes each session as soon as it can, since it keeps its HAProxy alive."""
    busy_at = time.monotonic()
    while time.monotonic() < busy_at + _QUIET_SECONDS:
        time.sleep(_QUIET_LOOK_SECONDS)
        for session in list(sessions):
            with suppress(OSError):
                if _RECENT_STREAM.search(session.send(Command(("show", "sess")))):
                    busy_at = time.monotonic()
                if "\nCurrConns: 0\n" not in session.send(Command(("show", "info"))):
                    continue
            sessions.pop(session).close()
    for opened in sessions.values():
        opened.close()
    return bool(sessions)
