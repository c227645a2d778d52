"""Ports and HTTP on loopback."""

import json
import random
import socket

import urllib3

# Below the node ports and the ephemeral range, so that no outgoing connection takes a port before its server does.
_PORTS = range(10000, 20000)
_reservations = []


def free_port():
    """A port that is free for TCP and UDP, and that no other running test process has been given."""
    for port in random.SystemRandom().sample(_PORTS, 2000):
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0service-exporter-port-{port}")
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                with socket.socket(type=kind) as probe:
                    probe.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return port
    raise RuntimeError(f"no free port in {_PORTS}")


class HttpError(OSError):
    def __init__(self, request, status, body):
        super().__init__(f"{request}: {status} {body}")
        self.status = status
        self.body = body


def send(pool, method, url, body, headers):
    """Sends text and bytes as they are and anything else as JSON. Returns the answer, decoded if it is JSON."""
    if body is not None and not isinstance(body, bytes):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
    try:
        response = pool.request(method, url, body=body, headers=headers, retries=False, timeout=120)
    except urllib3.exceptions.HTTPError as error:
        raise ConnectionError(f"{method} {url}: {error}") from error
    if response.status >= 300:
        raise HttpError(f"{method} {url}", response.status, response.data.decode(errors="replace"))
    if response.data and "json" in response.headers.get("Content-Type", ""):
        return json.loads(response.data)
    return response.data.decode()
