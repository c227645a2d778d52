"""What a route can ask of a target, and what follows when the target cannot do it."""

from dataclasses import dataclass
from enum import Enum, auto

from exporter.model.routes import Route


class Effect(Enum):
    WARN = auto()  # the route is served without it
    HOLD = auto()  # the object is broken, and keeps its last good route
    CLOSE = auto()  # it is a restriction, so the route keeps its place and gets no servers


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


def features_of(route: Route, cloud_address: str | None = None) -> set[Feature]:
    """`cloud_address` is what stands for an address that the cloud allocates, on a target where it does."""
    used: list[tuple[Feature, object]] = [
        (Feature.DENIED_RANGES, route.denied_ranges),
        (Feature.CERTIFICATES, route.certificates),
    ]
    for listener in route.listeners:
        is_alone = listener.address or (listener.port and any(rule.host is None for rule in listener.rules))
        used += [
            (Feature.SOURCE_RANGES if is_alone else Feature.HOST_SOURCE_RANGES, route.source_ranges),
            (Feature.OWN_ADDRESS, listener.address),
            (Feature.REQUESTED_ADDRESS, cloud_address and listener.address not in (None, cloud_address)),
            (Feature.SHARED_ADDRESS_PORT, listener.port and not listener.address),
            (Feature.TCP, listener.protocol == "tcp"),
            (Feature.HTTP, listener.protocol in ("http", "https")),
            (Feature.REDIRECT, listener.redirect_hosts),
        ]
        for rule in listener.rules:
            used += [
                (Feature.PASSTHROUGH if rule.passthrough else Feature.HTTPS, listener.protocol == "https"),
                (Feature.FORBIDDEN, rule.blocked),
                (Feature.WILDCARD_HOSTS, rule.host and rule.host.startswith("*")),
                (Feature.STRIP_PREFIX, rule.strip_prefix),
                (Feature.CANARY, rule.canary is not None),
            ]
    for backend in route.backends.values():
        used += [
            (Feature.POD_BACKENDS, backend.pods),
            (Feature.BACKEND_TLS, backend.tls),
            (Feature.BACKEND_SNI, backend.sni),
            (Feature.BACKEND_HTTP2 if backend.tls else Feature.BACKEND_H2C, backend.http2),
            (Feature.PROXY_PROTOCOL, backend.proxy_protocol),
            (Feature.CLIENT_AFFINITY, backend.affinity),
            (Feature.COOKIE_AFFINITY, backend.cookie),
            (Feature.TIMEOUTS, backend.connect_timeout or backend.read_timeout),
        ]
    found = {feature for feature, value in used if value}
    # A balancer's default backend has an HTTPS listener only to catch what other routes' HTTPS leaves.
    return found - {Feature.HTTPS} if route.kind == "Default" else found
