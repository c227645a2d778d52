"""Routes, node groups and balancer settings, as stored under `<kvPrefix>/balancers/<name>/<clusterId>/`.

This is a stored format. Fields at their default are left out, so a default can never change.

An agent keeps a route's last good form when it cannot read the new one, so an unreadable value would leave a route
open that has just been restricted. Every route is therefore stored as a valid version 1 route that is safe to serve.
One that needs more has the field `newer`, which holds its version and the fields that replace those of version 1.
"""

import json
from collections.abc import Hashable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from exporter.model.fields import (
    MAX_COOKIE_SECONDS,
    Address,
    Base64,
    CheckPath,
    CookieName,
    Fingerprint,
    Host,
    HostHeader,
    Name,
    Network,
    NodePort,
    Percent,
    Port,
    ProviderId,
    PublicKey,
    Seconds,
    UrlPath,
    Zone,
)
from exporter.model.route_versions import first_version_form, route_version

VERSION = 1  # of every document's outer form. `route_version` gives the version that a route needs.
LATEST_ROUTE_VERSION = 2
_NEWER = "newer"
_IDENTITY = ("kind", "namespace", "name", "shared", "sourceRanges", "deniedRanges")

RouteKind = Annotated[str, Field(pattern=r"^[A-Z][A-Za-z0-9]{0,62}$")]  # a source's kind, or Default
Protocol = Literal["tcp", "http", "https", "udp"]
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
    provider_id: ProviderId = ""  # this and `zone` are its node's, and only for a target that asks
    zone: Zone = ""


class Cookie(_Model):
    """Keeps a browser with one server."""

    name: CookieName
    max_age: Annotated[int, Field(ge=1, le=MAX_COOKIE_SECONDS)] | None = None  # None: until the browser closes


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
    check: HealthCheck = HealthCheck()  # behind a `udp` listener, only `port`: a TCP port that shows a node is alive
    connect_timeout: Seconds | None = None
    read_timeout: Seconds | None = None  # how long a response, a stream or a tunnel may stay quiet
    cookie: Cookie | None = None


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
    blocked: bool = False  # HTTP answers 403, and anything else is refused. Its backend has no servers.
    passthrough: bool = False  # on `https`, with a host and the path "/": the backend ends TLS, chosen by SNI
    strip_prefix: bool = False  # the backend gets what follows `path`, starting with a slash
    canary: Percent | None = None  # takes this share of its namespace's rule for the same path, and nothing alone


class Listener(_Model):
    """An address and port. A `tcp` or `udp` listener has one rule, which takes every connection."""

    protocol: Protocol
    address: Address | None = None  # None: the balancer's own
    port: Port | None = None  # None: the balancer's httpPort or httpsPort
    rules: tuple[Rule, ...]
    redirect_hosts: tuple[Host, ...] = ()  # on these hosts, this listener's rules redirect to HTTPS


class Certificate(_Model):
    """The certificate of a TLS Secret in the route's namespace."""

    secret: Name
    hosts: tuple[Host, ...]  # all that it may serve. Each is the host of one of the route's `https` rules.
    names: tuple[Host, ...]  # the certificate's own names that cover `hosts`
    fingerprint: Fingerprint  # SHA-256 of the chain's certificates, in DER
    expires: AwareDatetime
    recipients: tuple[PublicKey, ...] = ()
    sealed: Base64 = ""  # the chain and key, encrypted to `recipients`. Empty for a target that takes them itself.


class Route(Document):
    kind: RouteKind
    namespace: Name
    name: Name
    shared: bool = False  # becomes one backend with the same object's route in other clusters
    source_ranges: tuple[Network, ...] = ()  # none: everyone
    listeners: tuple[Listener, ...]
    backends: dict[Name, Backend]
    attributes: dict[str, Any] = {}  # the tenant's own JSON, unchecked
    denied_ranges: tuple[Network, ...] = ()  # refused even if they are within `source_ranges`
    certificates: tuple[Certificate, ...] = ()
    pre_shared_certificates: tuple[Name, ...] = ()  # the names of certificates that the cloud already holds

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for listener in self.listeners:
            if listener.protocol in ("tcp", "udp") and (listener.port is None or len(listener.rules) != 1):
                raise ValueError(f"a {listener.protocol} listener needs a port and exactly one rule")
            for rule in listener.rules:
                if rule.backend not in self.backends:
                    raise ValueError(f"a rule names the backend {rule.backend}, which is not defined")
                if rule.passthrough and not (rule.host and listener.protocol == "https"):
                    raise ValueError("a passthrough rule needs a host and an https listener")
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
    provider_id: ProviderId = ""  # this and `zone` only for a target that asks
    zone: Zone = ""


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


def restriction(route: Route) -> Hashable:
    """Everything that limits who reaches the route. It is empty for an open route."""
    rules = frozenset(
        (listener.protocol, listener.port, rule.host, rule.path, rule.match, rule.blocked, rule.passthrough)
        for listener in route.listeners
        for rule in listener.rules
        if rule.blocked or rule.passthrough
    )
    redirects = frozenset(host for listener in route.listeners for host in listener.redirect_hosts)
    limits = (frozenset(route.source_ranges), frozenset(route.denied_ranges), rules, redirects)
    return limits if any(limits) else ()


def without_servers(backend: Backend) -> Backend:
    return Backend(service=backend.service, service_port=backend.service_port)


class UnreadableDocument(ValueError):
    """Junk, or a version that this release does not know."""


D = TypeVar("D", bound=Document)


def encode(document: Document) -> str:
    if not isinstance(document, Route) or (version := route_version(document)) == VERSION:
        return _dump(document)
    older = first_version_form(document)
    changed = {name for name, value in document if value != getattr(older, name)}
    newer = _dump(document.model_copy(update={"version": version}), {"version", *changed})
    return f'{_dump(older).removesuffix("}")},"{_NEWER}":{newer}}}'


def decode(kind: type[D], value: str | bytes) -> D:
    """A route whose `newer` part is too new for this release is read in its version 1 form."""
    try:
        document = kind.model_validate_json(_with_newer_fields(value) if kind is Route else value)
    except ValidationError as error:
        version = _version_of(value)
        if version in (None, VERSION):
            raise UnreadableDocument(first_problem(error)) from None
    else:
        version = document.version
        if version == VERSION:
            return document
    raise UnreadableDocument(f"it has format version {version}, and no version {VERSION} form that this release reads")


def is_too_new(value: str | bytes) -> bool:
    """Whether `decode` gives only the version 1 form of this route."""
    return bool(_newer_part(value).get("version", LATEST_ROUTE_VERSION) != LATEST_ROUTE_VERSION)


def decode_claims(value: str | bytes) -> Route | None:
    """What a route of any version occupies, or None for junk. The result is for its claims, and is never served."""
    with suppress(UnreadableDocument):
        if not is_too_new(value):
            return decode(Route, value)
    found = _fields(value) | _newer_part(value)
    try:
        listeners = [_known_part(each) for each in found["listeners"]]
        backends = {rule["backend"]: {"service": ""} for each in listeners for rule in each["rules"]}
        known = {name: found[name] for name in _IDENTITY if name in found}
        return decode(Route, json.dumps(known | {"version": VERSION, "listeners": listeners, "backends": backends}))
    except (UnreadableDocument, KeyError, TypeError, AttributeError, RecursionError):
        return None


def _known_part(listener: dict[str, Any]) -> dict[str, Any]:
    """A listener of an unknown protocol still holds its address and its port."""
    if listener["protocol"] in get_args(Protocol):
        rules = [rule for rule in listener["rules"] if rule.get("match", "prefix") in get_args(Match)]
        return listener | {"rules": rules}
    if listener.get("port"):
        return listener | {"protocol": "tcp", "rules": [{"backend": "unknown"}]}
    return listener | {"protocol": "http", "rules": []}


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    return f"{place!r}: {problem['msg']}" if place else problem["msg"]


def _dump(document: Document, include: set[str] | None = None) -> str:
    return document.model_dump_json(by_alias=True, exclude_defaults=True, include=include)


def _with_newer_fields(value: str | bytes) -> str | bytes:
    newer = _newer_part(value)
    if newer.get("version") != LATEST_ROUTE_VERSION:
        return value
    older = _fields(value)
    return json.dumps(older | newer | {"version": older.get("version"), _NEWER: None})


def _newer_part(value: str | bytes) -> dict[str, Any]:
    # Most routes have none, and are parsed only once.
    mentioned = _NEWER in value if isinstance(value, str) else _NEWER.encode() in value
    newer = _fields(value).get(_NEWER) if mentioned else None
    return newer if isinstance(newer, dict) else {}


def _version_of(value: str | bytes) -> int | None:
    version = _fields(value).get("version")
    return version if isinstance(version, int) else None


def _fields(value: str | bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(value), dict):
            return found
    return {}
