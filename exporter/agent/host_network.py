"""What BGP needs of the kernel: the way to a peer, taking an address's packets, and holding back new connections."""

import ctypes
import json
import socket
import struct
import subprocess
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from exporter.agent.listeners import listeners_of
from exporter.agent.programs import find_program
from exporter.errors import ExporterError
from exporter.frozen import frozen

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
