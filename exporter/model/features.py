"""What a route can ask of a target, and what follows when the target cannot do it."""

from dataclasses import dataclass
from enum import Enum, auto


class Effect(Enum):
    WARN = auto()  # the route is served without it
    HOLD = auto()  # the object is broken, and keeps its last good route
    CLOSE = auto()  # it is a restriction, so neither this route nor the last good one is served


@dataclass(frozen=True)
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
    POD_BACKENDS = "pods as backends", Effect.HOLD
    BACKEND_TLS = "TLS to its backends", Effect.HOLD
    BACKEND_SNI = "a server name in TLS to its backends", Effect.HOLD
    BACKEND_HTTP2 = "HTTP/2 over TLS to its backends", Effect.HOLD
    BACKEND_H2C = "HTTP/2 without TLS to its backends", Effect.HOLD
    PROXY_PROTOCOL = "the PROXY protocol", Effect.HOLD
    CERTIFICATES = "certificates from Secrets", Effect.WARN
    CLIENT_AFFINITY = "affinity by client address", Effect.WARN
    COOKIE_AFFINITY = "affinity by cookie", Effect.WARN
    TIMEOUTS = "timeouts of its own", Effect.WARN

    def __init__(self, words: str, effect: Effect) -> None:
        self.words, self.effect = words, effect
