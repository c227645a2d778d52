"""What an agent says at /health.json, and the client that `routes` and `explain` use to ask it."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Literal
from urllib.parse import urlencode

import urllib3
from pydantic import TypeAdapter, ValidationError

from exporter.errors import ExporterError
from exporter.frozen import frozen

HEALTH_PATH = "/health.json"
_DEFAULT_PORT = 9180
_TIMEOUT = urllib3.Timeout(connect=5, read=60)


@frozen
class LiveServer:
    name: str
    address: str  # with its port
    state: Literal["up", "down", "unknown"]
    failure: str | None  # why its last check failed, if it did


@frozen
class LiveBackend:
    key: str  # its name within the route
    name: str  # its name in HAProxy
    service: str
    weight: int  # 0 if it gets no traffic
    check: str
    servers: list[LiveServer]
    some_nodes_only: bool = False  # the Service's policy is Local, so the nodes without a pod fail their check
    closed: bool = False  # only blocked or redirected rules name it, so it needs no servers
    tls_unusable: bool = False  # its CA or client certificate is, so it answers its share with an error

    @property
    def up(self) -> int:
        return sum(server.state == "up" for server in self.servers)

    @property
    def summary(self) -> str:
        """Such as "0 of 6 servers pass GET /healthz: connection refused"."""
        if not self.servers:
            return "no servers"
        failures = Counter(server.failure for server in self.servers if server.state != "up" and server.failure)
        reasons = ", ".join(why if len(failures) == 1 else f"{why} ({count})" for why, count in failures.most_common(3))
        return f"{self.up} of {len(self.servers)} servers pass {self.check}{': ' if reasons else ''}{reasons}"


@frozen
class LiveRoute:
    """One object's route in one cluster."""

    object: str
    cluster: str
    key: str
    held: bool  # served although it is gone from Consul
    refused: str | None  # why the agent gives it no servers
    matches: list[str]  # its hosts and paths, and its ports
    backends: list[LiveBackend]
    drained: bool = False  # its cluster is, so it gets traffic only if no other can serve the route


@frozen
class LiveCertificate:
    """What a client gets when it asks for one TLS host."""

    host: str
    objects: list[str]
    certificate: str | None  # a Secret, or a file of the certificate folder
    expires: datetime | None
    problem: str | None

    @property
    def warning(self) -> str | None:
        return self.problem and f"TLS host {self.host} of {self.objects[0]} {self.problem}"


@frozen
class LiveSession:
    """The BGP session with one peer."""

    peer: str
    asn: int
    state: str  # BGP's own word, such as established or active, or else down
    error: str | None  # why it is not established, if that is known
    bfd: bool | None  # whether BFD is up. None without --bfd
    families: list[str]  # ipv4 and ipv6, as far as it carries them

    @property
    def is_up(self) -> bool:
        return self.state == "established"

    @property
    def summary(self) -> str:
        if not self.is_up:
            return f"not established: {self.error or 'waiting for the peer to answer'}"
        return {None: "established", True: "established, with BFD", False: "established, but BFD is not up"}[self.bfd]


@frozen
class LiveBgp:
    sessions: list[LiveSession]
    announced: list[str]  # the addresses that some established session carries


@frozen
class LiveHealth:
    balancer: str
    healthy: bool
    problem: str | None  # why it is not healthy, cannot read Consul, or cannot apply a change
    warnings: list[str]
    listeners: list[str]
    routes: list[LiveRoute]
    tls: list[LiveCertificate]
    bgp: LiveBgp | None = None


HEALTH_JSON = TypeAdapter(LiveHealth)


def fetch_health(agent: str, objects: Sequence[str] = ()) -> LiveHealth:
    """`agent` is a host, a host and port, or a URL. With `objects`, the answer covers only those."""
    try:
        url = urllib3.util.parse_url(agent if "://" in agent else f"http://{agent}")
        base = str(url if url.port or "://" in agent else url._replace(port=_DEFAULT_PORT)).rstrip("/")
        query = urlencode([("object", name) for name in objects])
        response = urllib3.request("GET", f"{base}{HEALTH_PATH}?{query}", timeout=_TIMEOUT, retries=False)
    except urllib3.exceptions.HTTPError as error:
        raise ExporterError(
            f"the agent at {agent} did not answer: {error.__cause__ or error}. Give the address of its --listen."
        ) from None
    try:
        return HEALTH_JSON.validate_json(response.data)
    except ValidationError:
        raise ExporterError(
            f"{agent} answered {HEALTH_PATH} with status {response.status} and no report of its health. "
            "Give the --listen address of an agent of this release, on one of its host's own addresses. "
            "Off loopback, the agent needs --public-status."
        ) from None
