"""What the agent asks of its host's kernel: which ports it can bind, and how it takes an address's packets."""

import ctypes
import errno
import json
import logging
import math
import socket
import struct
import subprocess
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from exporter.agent.haproxy_process import listeners_of
from exporter.agent.programs import find_program
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.table import Frontend, Socket

# Which ports the host can bind. One that its own daemon uses is left to that, also while the daemon is restarting.
#
# A daemon that listens on every address cannot start while the balancer has its port on any one of them. So such a port
# is noted as an empty file, which outlasts the agent, and which an operator can delete.

log = logging.getLogger(__name__)

_IP_FREEBIND = 15
FORGET_SECONDS = 24 * 3600
_LOOK_SECONDS = 60
_REASON = "another program of that host listens on this port; use another port"
# No program names these, so only one that listens on every address is in the way of a bind there.
_UNUSED_IPV4, _UNUSED_IPV6 = "127.255.255.254", "100::1"

# Takes the sockets that are wanted, and says why some of them cannot be had.
Binder = Callable[[Collection[Socket]], dict[Socket, str]]


class HostPorts:
    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock = folder / "host-ports", clock
        self._unsaved: set[str] = set()  # while the disk is full
        self._seen_at: dict[str, float] = {}
        self._looked_at: dict[str, float] = {}

    def blocked(self, frontends: Iterable[Frontend], bind: Binder) -> dict[Socket, str]:
        """Which of these frontends cannot be bound, and why. They are all for TCP, or all for UDP."""
        wanted = {frontend.socket: frontend for frontend in frontends}
        noted = self._unsaved | {file.name for file in self._folder.glob("*")}
        kept = {
            place: _REASON
            for place, frontend in (wanted.items() if noted else ())
            if _name(frontend) in noted and _is_a_tenants(frontend) and self._keeps(frontend)
        }
        refused = bind(wanted.keys() - kept.keys())
        for place in refused:
            if _is_a_tenants(wanted[place]) and _is_taken_everywhere(wanted[place]):
                self._note(_name(wanted[place]))
                kept[place] = _REASON
        return refused | kept

    def _note(self, name: str) -> None:
        self._seen_at[name] = self._looked_at[name] = self._clock()
        try:
            self._folder.mkdir(exist_ok=True)
            (self._folder / name).touch()
        except OSError:
            self._unsaved.add(name)
        log.info("leaving a port to another program. If that is gone for good, delete %s", self._folder / name)

    def _keeps(self, frontend: Frontend) -> bool:
        """Only time in which this agent has been looking counts against the daemon."""
        name, now = _name(frontend), self._clock()
        since_look = now - self._looked_at.get(name, -math.inf)
        if since_look < _LOOK_SECONDS:
            return True
        self._looked_at[name] = now
        if since_look >= FORGET_SECONDS or _is_taken_everywhere(frontend):
            self._seen_at[name] = now
        if now - self._seen_at[name] < FORGET_SECONDS:
            return True
        self._unsaved.discard(name)
        with suppress(OSError):
            (self._folder / name).unlink()
        return False


def _name(frontend: Frontend) -> str:
    address, port = frontend.socket
    return f"{'udp' if frontend.protocol == 'udp' else 'tcp'}{6 if ':' in address else 4}-{port}"


def _is_a_tenants(frontend: Frontend) -> bool:
    """The operator chose the balancer's own ports, so a program there is one that the balancer is replacing."""
    if not (part := next(iter(frontend.parts), None)):
        return False
    config = part.source.config
    return frontend.protocol == "udp" or frontend.socket[1] not in (config.http_port, config.https_port)


def _is_taken_everywhere(frontend: Frontend) -> bool:
    address, port = frontend.socket
    kind = socket.SOCK_DGRAM if frontend.protocol == "udp" else socket.SOCK_STREAM
    try:
        bind_anywhere((_UNUSED_IPV6 if ":" in address else _UNUSED_IPV4, port), kind).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def unbindable(sockets: Iterable[Socket], supervised: bool) -> dict[Socket, str]:
    """Binds without listening, so no connection is taken from anyone."""
    reasons = {}
    for address, port in sockets:
        try:
            with socket.socket(_family(address)) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)
                # An HAProxy that someone else runs may hold the port already, and may have rights that we lack.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, not supervised)
                probe.bind((address, port))
        except OSError as error:
            if supervised or error.errno != errno.EACCES:
                reasons[address, port] = why_unbindable(error)
    return reasons


def why_unbindable(error: OSError) -> str:
    return f"this host cannot bind it ({error.strerror}); use another port"


def bind_udp(place: Socket) -> socket.socket:
    return bind_anywhere(place, socket.SOCK_DGRAM)


def bind_anywhere(place: Socket, kind: socket.SocketKind) -> socket.socket:
    """The host need not have the address."""
    bound = socket.socket(_family(place[0]), kind)
    try:
        # Only for TCP, where it passes over closed connections. For UDP it would share the port.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
        bound.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)
        bound.setblocking(False)
        bound.bind(place)
    except OSError:
        bound.close()
        raise
    return bound


def is_own_address(address: str) -> bool:
    """Asks the routing table. Nothing is sent."""
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return bool(probe.getsockname()[0] == probe.getpeername()[0])
    except OSError:
        return False


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


# What BGP needs of the kernel: the way to a peer, taking an address's packets, and holding back new connections.

_TIMEOUT_SECONDS = 10
_ROUTE_PROTOCOL = 201  # no routing daemon has this number

_SO_ATTACH_FILTER = 26
# Classic BPF, over the TCP header. Accepted connections inherit it, so it must pass all else.
_DROP_SYN = (
    (0x30, 0, 0, 13),  # load the flags
    (0x54, 0, 0, 0x12),  # keep SYN and ACK
    (0x15, 0, 1, 0x02),  # if only SYN is set,
    (0x06, 0, 0, 0),  # drop the packet,
    (0x06, 0, 0, 0xFFFFFFFF),  # or else pass it whole
)


@frozen
class PeerPath:
    source: str  # this host's address towards the peer
    is_direct: bool


def path_to(peer: str) -> PeerPath | None:
    """Asks the routing table. Nothing is sent."""
    try:
        route = json.loads(_ip("-json", "route", "get", peer))[0]
    except ExporterError:
        return None
    if route.get("type", "unicast") != "unicast" or "prefsrc" not in route:
        return None
    return PeerPath(route["prefsrc"], is_direct=route.keys().isdisjoint({"gateway", "via"}))


class LocalRoutes:
    """Makes the host take a balancer's packets.

    Unlike addresses on `lo`, routes are never chosen as a source or as a node's address. They also say whose they are,
    so the kernel is the only record, and two balancers can have one address.
    """

    def __init__(self, balancer: str) -> None:
        metric = 1 + zlib.crc32(balancer.encode()) // 2
        self.selector = f"table local proto {_ROUTE_PROTOCOL} metric {metric}"

    def present(self) -> set[str]:
        listings = (_ip("-json", family, "route", "show", *self.selector.split()) for family in ("-4", "-6"))
        return {route["dst"] for listing in listings for route in json.loads(listing or "[]")}

    def add(self, addresses: Collection[str]) -> None:
        self._change("add", addresses)

    def remove(self, addresses: Collection[str]) -> None:
        self._change("delete", addresses)

    def _change(self, verb: str, addresses: Collection[str]) -> None:
        if addresses:
            lines = (f"route {verb} local {address} dev lo {self.selector}\n" for address in addresses)
            _ip("-force", "-batch", "-", commands="".join(lines))


def _ip(*arguments: str, commands: str = "") -> str:
    command = [find_program("ip"), *arguments]
    try:
        done = subprocess.run(command, input=commands, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise ExporterError(f"ip did not finish in {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        reason = done.stderr.partition("\n")[0]
        remedy = "; give the agent the capability NET_ADMIN" if "not permitted" in reason else ""
        raise ExporterError(f"cannot change this host's routes: {reason}{remedy}")
    return done.stdout


@contextmanager
def holding_back_connections(folders: Collection[Path]) -> Iterator[None]:
    """HAProxy's ports ignore new connections, even after it has closed them, so that clients try again unharmed."""
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
    program = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(instructions))
    with listeners_of(folders) as listeners:
        for listener in listeners:
            if listener.place:
                listener.handle.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        yield
