"""What a route can ask of a target, filters included, and what follows when the target cannot do it."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from exporter.frozen import frozen
from exporter.model.findings import listed
from exporter.model.logins import MAX_RATE, LoginService, Passwords, Ranges, Rate, RevocationLists
from exporter.model.values import (
    CaBundle,
    Milliseconds,
    Name,
    Network,
    ObjectName,
    Origin,
    PathPattern,
    PlainHost,
    Port,
    Regex,
    RoutePart,
    Text,
    Token,
    UrlPath,
    UrlTemplate,
)


class Effect(Enum):
    WARN = auto()  # the route is served without it
    HOLD = auto()  # the object is broken, and keeps its last good route
    CLOSE = auto()  # it is a restriction, so the route keeps its place and gets no servers


@frozen
class Objection:
    message: str  # what is wrong, and what to do instead
    effect: Effect = Effect.HOLD


class Feature(Enum):
    """Each is its name in a finding, and the effect of a target's lack of it."""

    SOURCE_RANGES = "source ranges on a port of its own", Effect.CLOSE
    HOST_SOURCE_RANGES = "source ranges on a port that hosts share", Effect.CLOSE
    DENIED_RANGES = "a list of denied clients", Effect.CLOSE
    FORBIDDEN = "paths that answer 403", Effect.CLOSE
    REDIRECT = "a redirect to HTTPS", Effect.CLOSE
    OWN_ADDRESS = "an address of its own", Effect.HOLD
    REQUESTED_ADDRESS = "a particular address", Effect.HOLD
    SHARED_ADDRESS_PORT = "a port of its own on the balancer's address", Effect.HOLD
    TCP = "a TCP listener", Effect.HOLD
    HTTP = "HTTP routing", Effect.HOLD
    HTTPS = "TLS termination", Effect.HOLD
    PASSTHROUGH = "TLS passthrough", Effect.HOLD
    WILDCARD_HOSTS = "a wildcard host", Effect.HOLD
    STRIP_PREFIX = "stripping a path prefix", Effect.HOLD
    CANARY = "a canary", Effect.HOLD
    WEIGHTED_BACKENDS = "several backends for one rule", Effect.HOLD
    POD_BACKENDS = "pods as backends", Effect.HOLD
    BACKEND_TLS = "TLS to its backends", Effect.HOLD
    BACKEND_SNI = "a server name in TLS to its backends", Effect.HOLD
    BACKEND_HTTP2 = "HTTP/2 over TLS to its backends", Effect.HOLD
    BACKEND_H2C = "HTTP/2 without TLS to its backends", Effect.HOLD
    PROXY_PROTOCOL = "the PROXY protocol", Effect.HOLD
    PROXY_VERSION_2 = "version 2 of the PROXY protocol", Effect.HOLD
    GATEWAY = "a Gateway's listener", Effect.HOLD
    REQUEST_MATCHES = "a match on a regular expression, a method, a header or a query parameter", Effect.HOLD
    HEADER_CHANGES = "changes to headers", Effect.HOLD
    REDIRECT_TO_URL = "a redirect to another URL", Effect.HOLD
    REWRITE = "rewriting a host or a path", Effect.HOLD
    CORS = "CORS", Effect.HOLD
    MIRROR = "mirroring requests", Effect.HOLD
    REQUEST_TIMEOUTS = "timeouts for one rule", Effect.HOLD
    RETRIES = "retries", Effect.HOLD
    ERROR_PAGES = "error pages or a default backend of its own", Effect.HOLD
    EXTERNAL_NAMES = "a backend that is an ExternalName", Effect.HOLD
    CLIENT_CERTIFICATES = "a check of clients' certificates", Effect.CLOSE
    BACKEND_VERIFICATION = "a check of its backends' certificates", Effect.CLOSE
    LOGINS = "a login", Effect.CLOSE
    RATE_LIMITS = "limits on each client's requests", Effect.CLOSE
    BODY_LIMITS = "a limit on the size of a request's body", Effect.CLOSE
    CERTIFICATES = "certificates from Secrets", Effect.WARN
    CLIENT_AFFINITY = "affinity by client address", Effect.WARN
    HASHING = "picking servers by a hash of the request", Effect.WARN
    COOKIE_SCOPE = "a path or a domain for its cookie", Effect.WARN
    COOKIE_AFFINITY = "affinity by cookie", Effect.WARN
    TIMEOUTS = "timeouts of its own", Effect.WARN

    def __init__(self, words: str, effect: Effect) -> None:
        self.words, self.effect = words, effect


@frozen
class Support:
    """What a target can serve. The planner turns anything else that an object asks for into a finding."""

    transports: frozenset[str] = frozenset({"TCP"})
    # No restriction is assumed, so that a target which says nothing never serves a route more openly than it asks.
    features: frozenset[Feature] = frozenset({Feature.HTTP, Feature.TCP, Feature.OWN_ADDRESS})
    most_ports: int | None = None  # of one route
    most_rules: int | None = None  # of one route
    most_source_ranges: int | None = None  # of one route
    allocates_addresses: bool = False  # so it takes no pools, and needs no `address`
    one_cluster: bool = False  # each stack builds its own balancer: nothing is shared, and there is no agent
    needs_instances: bool = False  # its backends name a node's instance and zone, not only its address
    weighs_local: bool = False  # with the Local policy, it takes the nodes that hold pods, weighted by how many
    takes_certificates: bool = False  # it is given the keys of TLS Secrets as Pulumi secrets
    takes_ed25519: bool = True  # as a certificate's key
    takes_pre_shared: bool = False  # it takes the names of certificates that the cloud already holds
    trusts_proxies: bool = False  # it can take a request's client and scheme from the balancer's `trustedProxies`


class Filter(RoutePart):
    """Something that is done to a request on its way to a backend. A new one is also listed in `AnyFilter`."""

    feature: ClassVar[Feature]
    only_on: ClassVar[Literal["route", "rule"] | None] = None
    # The annotations with which an Ingress asks for it, without our prefix, and what each does.
    asked_by: ClassVar[Mapping[str, str]] = {}

    type: str  # its stored name

    @classmethod
    def name(cls) -> str:
        return str(cls.model_fields["type"].default)

    @property
    def restricts(self) -> bool:
        return self.feature.effect is Effect.CLOSE

    @property
    def demand(self) -> str | None:
        """What it asks of a request, for reports. It follows the word "needs"."""
        return None

    @property
    def own_status(self) -> int | None:
        """The status with which it answers every request itself, for `explain`."""
        return None

    @model_serializer(mode="wrap")
    def _with_type(self, fields_of: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The type is stored although it is a default."""
        return {"type": self.type, **fields_of(self)}


class ClientList(Filter):
    """It stands once for the whole route, since it may be long, and since it acts on connections too."""

    only_on = "route"

    ranges: Annotated[tuple[Network, ...], Field(min_length=1)]


class AllowClients(ClientList):
    feature = Feature.SOURCE_RANGES  # HOST_SOURCE_RANGES on a port that hosts share

    type: Literal["allowClients"] = "allowClients"


class DenyClients(ClientList):
    """These are refused even if they are also allowed."""

    feature = Feature.DENIED_RANGES

    type: Literal["denyClients"] = "denyClients"


class Closed(Filter):
    """HTTP answers 403, and anything else is refused, before any other filter."""

    feature = Feature.FORBIDDEN
    only_on = "rule"

    type: Literal["closed"] = "closed"


class RedirectToHttps(Filter):
    """On an `http` listener. It answers before any filter but `Closed`, and never for an ACME solver's path."""

    feature = Feature.REDIRECT
    only_on = "rule"

    type: Literal["redirectToHttps"] = "redirectToHttps"


class StripPrefix(Filter):
    """The backend gets what follows the rule's path, starting with a slash."""

    feature = Feature.STRIP_PREFIX
    only_on = "rule"
    asked_by: ClassVar = {"strip-prefix": "strips the path's prefix"}

    type: Literal["stripPrefix"] = "stripPrefix"


def _changeable(name: str) -> str:
    if name.lower() in ("connection", "content-length", "te", "transfer-encoding", "upgrade"):
        raise ValueError(f"the header {name} says where a message ends, so it cannot be changed")
    return name


HeaderName = Annotated[Token, AfterValidator(_changeable)]


class Header(RoutePart):
    name: HeaderName
    value: Text


class HeaderChanges(Filter):
    """It removes, then sets, then adds."""

    feature = Feature.HEADER_CHANGES

    set: tuple[Header, ...] = ()
    add: tuple[Header, ...] = ()
    remove: tuple[HeaderName, ...] = ()


class RequestHeaders(HeaderChanges):
    type: Literal["requestHeaders"] = "requestHeaders"


class ResponseHeaders(HeaderChanges):
    """Also of the answers that the rule's other filters give."""

    type: Literal["responseHeaders"] = "responseHeaders"


class UrlChange(Filter):
    """What it leaves out stays as in the request, and so does the query."""

    only_on = "rule"

    host: PlainHost | None = None
    path: UrlPath | None = None  # in the place of the whole path
    prefix: UrlPath | None = None  # in the place of the segments that the rule's prefix matches
    target: UrlTemplate | None = None  # in the place of the path and the query, or of a redirect's whole URL
    pattern: PathPattern | None = None  # gives `target` its groups

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path and self.prefix:
            raise ValueError("either the whole path is replaced, or its prefix")
        if (self.target and (self.host or self.path or self.prefix)) or (self.pattern and not self.target):
            raise ValueError("a target stands alone, and a pattern needs one")
        return self


class Rewrite(UrlChange):
    feature = Feature.REWRITE

    type: Literal["rewrite"] = "rewrite"
    forwarded_prefix: UrlTemplate | None = None  # X-Forwarded-Prefix, where that has the groups of `pattern`


class Redirect(UrlChange):
    """It answers by itself, so its backend needs no servers."""

    feature = Feature.REDIRECT_TO_URL

    type: Literal["redirect"] = "redirect"
    scheme: Literal["http", "https"] | None = None
    port: Port | None = None  # None: the usual one of `scheme`, or without that the listener's
    status: Literal[301, 302, 303, 307, 308] = 302

    @property
    def own_status(self) -> int:
        return self.status


class Cors(Filter):
    """It answers preflight requests itself. In each list, "*" stands for anything."""

    feature = Feature.CORS

    type: Literal["cors"] = "cors"
    origins: tuple[Origin, ...] = ()
    methods: tuple[Token, ...] = ()
    headers: tuple[Token, ...] = ()
    expose: tuple[Token, ...] = ()
    credentials: bool = False
    max_age: Annotated[int, Field(ge=0, le=2**31 - 1)] = 5


class Mirror(Filter):
    """Sends a copy of the request, as the filters before it have left it, and drops the answer."""

    feature = Feature.MIRROR
    only_on = "rule"

    type: Literal["mirror"] = "mirror"
    backend: Name  # one of the route's
    per_million: Annotated[int, Field(ge=0, le=1_000_000)] = 1_000_000


class Timeouts(Filter):
    """How long a server may keep the client waiting, before the answer is 504. Zero is no limit."""

    feature = Feature.REQUEST_TIMEOUTS

    type: Literal["timeouts"] = "timeouts"
    request_ms: Milliseconds | None = None  # for all attempts together
    backend_ms: Milliseconds | None = None  # for each attempt


class Retry(Filter):
    """After a connection that fails, an attempt that times out, or one of the `statuses`."""

    feature = Feature.RETRIES

    type: Literal["retry"] = "retry"
    attempts: Annotated[int, Field(ge=0, le=10)] = 1  # after the first
    statuses: tuple[Literal[401, 403, 404, 408, 425, 500, 501, 502, 503, 504], ...] = ()


class Login(Filter):
    feature = Feature.LOGINS
    only_on = "route"

    type: Literal["login"] = "login"
    passwords: Passwords | None = None
    service: LoginService | None = None
    either: bool = False  # one of the two is enough
    exempt: Ranges = ()  # these clients need neither

    @model_validator(mode="after")
    def _check_means(self) -> Self:
        if not (self.passwords or self.service):
            raise ValueError("a login needs passwords or a service")
        return self

    @property
    def demand(self) -> str:
        means = [f"a password of Secret {self.passwords.secret}"] if self.passwords else []
        means += [f"a login at {self.service.url}"] if self.service else []
        return (" or " if self.either else " and ").join(means) + _sparing(self.exempt)


class ClientCertificate(Filter):
    """It also holds for its namespace's other routes on the same hosts, unless they have one of their own."""

    feature = Feature.CLIENT_CERTIFICATES
    only_on = "route"

    type: Literal["clientCertificate"] = "clientCertificate"
    secret: ObjectName | None = None
    ca: CaBundle | None = None  # None: it could not be read, so nobody is let in
    revoked: RevocationLists | None = None
    mode: Literal["required", "optional", "anyIssuer"] = "required"  # with the last two, a client may show none
    depth: Annotated[int, Field(ge=1, le=100)] = 1  # the most CAs between the client's certificate and the root
    subject_regex: Regex | None = None  # must match some part of the subject's name
    error_page: Text | None = None  # a URL, in the place of the answer 400
    passes_certificate: bool = False

    @property
    def demand(self) -> str:
        issuer = f"a CA of Secret {self.secret}" if self.ca else "a CA that cannot be read"
        subject = f" whose subject matches {self.subject_regex!r}" if self.subject_regex else ""
        return f"a client certificate{subject} from {issuer}{'' if self.mode == 'required' else ', or none'}"


class Limit(Filter):
    """It bounds what a client may do, and not who may come. So a change to one leaves open connections alone."""

    only_on = "route"


class RateLimit(Limit):
    """For each client's address, on each balancer host. A request beyond it gets 503."""

    feature = Feature.RATE_LIMITS

    type: Literal["rateLimit"] = "rateLimit"
    per_second: Rate | None = None
    per_minute: Rate | None = None
    at_once: Annotated[int, Field(ge=1, le=MAX_RATE)] | None = None
    exempt: Ranges = ()

    @property
    def demand(self) -> str:
        rates = ((self.per_second, "second"), (self.per_minute, "minute"))
        limits = [f"{rate.requests} a {period} (burst {rate.burst})" for rate, period in rates if rate]
        limits += [f"{self.at_once} at once"] if self.at_once else []
        return f"each client's requests to stay within {' and '.join(limits)}{_sparing(self.exempt)}"


class BodyLimit(Limit):
    """A request beyond it gets 413."""

    feature = Feature.BODY_LIMITS

    type: Literal["bodyLimit"] = "bodyLimit"
    most_bytes: Annotated[int, Field(ge=1, le=2**53)]

    @property
    def demand(self) -> str:
        return f"a body of at most {self.most_bytes} bytes"


def _sparing(networks: tuple[str, ...]) -> str:
    return f", apart from clients in {listed(networks)}" if networks else ""


class ErrorPages(Filter):
    """A server's answer with one of the statuses is replaced by what `backend` answers for "/"."""

    feature = Feature.ERROR_PAGES
    only_on = "rule"

    type: Literal["errorPages"] = "errorPages"
    backend: Name | None = None  # one of the route's. None: the page is only the status.
    statuses: Annotated[tuple[Annotated[int, Field(ge=300, le=599)], ...], Field(min_length=1, max_length=50)]


AnyFilter = Annotated[
    AllowClients
    | DenyClients
    | Closed
    | RedirectToHttps
    | StripPrefix
    | RequestHeaders
    | ResponseHeaders
    | Rewrite
    | Redirect
    | Cors
    | Mirror
    | ErrorPages
    | Timeouts
    | Login
    | ClientCertificate
    | RateLimit
    | BodyLimit
    | Retry,
    Field(discriminator="type"),
]
_FILTERS: tuple[type[Filter], ...] = get_args(get_args(AnyFilter)[0])
FILTER_ANNOTATIONS = {name: text for kind in _FILTERS for name, text in kind.asked_by.items()}


def client_lists(allowed: tuple[str, ...] = (), denied: tuple[str, ...] = ()) -> tuple[AnyFilter, ...]:
    """The filters for the lists that are not empty."""
    allow = (AllowClients(ranges=allowed),) if allowed else ()
    return (*allow, DenyClients(ranges=denied)) if denied else allow
