"""What this host can bind. One port that HAProxy cannot bind would stop it from starting at all."""

import errno
import socket
from collections.abc import Iterable

from exporter.targets.haproxy.merge import Socket

_IP_FREEBIND = 15


def unbindable(sockets: Iterable[Socket], supervised: bool) -> dict[Socket, str]:
    """Binds without listening, so no connection is taken from anyone."""
    found = {}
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
                found[address, port] = f"this host cannot bind it ({error.strerror}); use another port"
    return found


def bind_udp(place: Socket) -> socket.socket:
    bound = socket.socket(_family(place[0]), socket.SOCK_DGRAM)
    try:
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
