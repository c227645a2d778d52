"""Routes, node groups and balancer settings, as stored under `<kvPrefix>/balancers/<name>/<clusterId>/`.

This is a stored format. Fields at their default are left out, so a default can never change. A new field that an
older agent must not ignore needs a new version.
"""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from exporter.model.fields import Address, CheckPath, Host, HostHeader, Name, Network, NodePort, Port, Seconds, UrlPath

VERSION = 1

RouteKind = Annotated[str, Field(pattern=r"^[A-Z][A-Za-z0-9]{0,62}$")]  # a source's kind, or Default
Protocol = Literal["tcp", "http", "https"]
Match = Literal["exact", "prefix", "default", "fallback"]


class _Model(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, populate_by_name=True, strict=True, defer_build=True
    )


class Document(_Model):
    """The value of one key."""

    version: int


class HealthCheck(_Model):
    """A TCP connect, or with `path` an HTTP GET that must answer 2xx or 3xx."""

    path: CheckPath | None = None
    host: HostHeader | None = None
    port: NodePort | None = None  # None: the port that takes the traffic
    plain: bool = False  # without the backend's TLS and PROXY protocol, as kube-proxy's probe needs
    interval: Seconds | None = None
    timeout: Seconds | None = None


class Endpoint(_Model):
    """A pod, or a node that holds pods."""

    address: Address
    port: NodePort
    weight: Annotated[int, Field(ge=1)] = 1


class Backend(_Model):
    """One port of one Service: `node_port` on each node of `group`, or else `endpoints`.

    With neither, nothing can answer: HTTP gets a 503.
    """

    service: str  # namespace/name
    service_port: str = ""  # its name, or its number if it has none
    group: Name | None = None
    node_port: NodePort | None = None
    family: Literal["IPv4", "IPv6"] | None = None  # which of a dual-stack node's addresses to prefer
    all_nodes: bool = False  # only some nodes can answer, so `maxBackends` must not pick among them
    endpoints: tuple[Endpoint, ...] = ()
    pods: bool = False  # the endpoints are pods
    tls: bool = False
    sni: Host | None = None
    http2: bool = False  # the servers speak HTTP/2: by prior knowledge, or by ALPN with `tls`
    proxy_protocol: bool = False
    affinity: Seconds | None = None  # how long a client address stays with its server
    check: HealthCheck = HealthCheck()


class Rule(_Model):
    """Which requests go to a backend.

    A request picks its host first: the exact one, else `*.` and its parent domain, else the rules with no host.
    Among that host's rules an `exact` path wins, then the longest `prefix` of whole segments, then `default`.
    It never moves on to another host's rules. What is left goes to the listener's `fallback` rule, or gets a 404.
    """

    backend: Name
    host: Host | None = None
    path: UrlPath = "/"  # a prefix has no final slash, unless it is "/"
    match: Match = "prefix"


class Listener(_Model):
    """An address and port. A `tcp` listener has one rule, which takes every connection."""

    protocol: Protocol
    address: Address | None = None  # None: the balancer's own
    port: Port | None = None  # None: the balancer's httpPort or httpsPort
    rules: tuple[Rule, ...]
    redirect_hosts: tuple[Host, ...] = ()  # on these hosts, this listener's rules redirect to HTTPS


class Route(Document):
    kind: RouteKind
    namespace: Name
    name: Name
    shared: bool = False  # becomes one backend with the same object's route in other clusters
    source_ranges: tuple[Network, ...] = ()  # none: everyone
    listeners: tuple[Listener, ...]
    backends: dict[Name, Backend]
    attributes: dict[str, Any] = {}  # the tenant's own JSON, unchecked

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for listener in self.listeners:
            if listener.protocol == "tcp" and (listener.port is None or len(listener.rules) != 1):
                raise ValueError("a tcp listener needs a port and exactly one rule")
            for rule in listener.rules:
                if rule.backend not in self.backends:
                    raise ValueError(f"a rule names the backend {rule.backend}, which is not defined")
        return self

    @property
    def object(self) -> str:
        return f"{self.kind}/{self.namespace}/{self.name}"

    @property
    def leases(self) -> tuple[str, ...]:
        """The pool addresses that this route holds."""
        return tuple(dict.fromkeys(each.address for each in self.listeners if each.address))


class Member(_Model):
    name: Name
    addresses: tuple[Address, ...]


class Group(Document):
    selector: str = ""
    ready_only: bool = False
    nodes: tuple[Member, ...]


class InClusterAgent(_Model):
    """Stands for the agent's DaemonSet, so that a plan, which has no state, shows it come, change and go."""

    namespace: str
    image: str
    digest: str  # of all its settings


class BalancerConfig(Document):
    """A balancer's settings as one cluster sees them. That cluster's routes are resolved against them."""

    address: Address
    http_port: Port
    https_port: Port
    weight: Annotated[int, Field(ge=0)]
    max_backends: Annotated[int, Field(ge=1)] | None = None  # for each backend of each cluster
    pool: tuple[str, ...] = ()
    shared_pool: tuple[str, ...] = ()
    agent: InClusterAgent | None = None

    def endpoint_of(self, listener: Listener) -> tuple[str, int]:
        default_port = self.https_port if listener.protocol == "https" else self.http_port
        return listener.address or self.address, listener.port or default_port


class UnreadableDocument(ValueError):
    """Junk, or a version that this release does not know."""


D = TypeVar("D", bound=Document)


def encode(document: Document) -> str:
    return document.model_dump_json(by_alias=True, exclude_defaults=True)


def decode(kind: type[D], value: str | bytes) -> D:
    try:
        document = kind.model_validate_json(value)
    except ValidationError as error:
        version = _version_of(value)
        if version in (None, VERSION):
            raise UnreadableDocument(first_problem(error)) from None
    else:
        version = document.version
        if version == VERSION:
            return document
    raise UnreadableDocument(f"it has format version {version}, and this release reads version {VERSION}")


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    return f"{place!r}: {problem['msg']}" if place else problem["msg"]


def _version_of(value: str | bytes) -> int | None:
    try:
        version = json.loads(value)["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return version if isinstance(version, int) else None
