"""The annotations that we read, parsed as kube-service-exporter parses them."""

import difflib
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from exporter.frozen import frozen
from exporter.model import go_formats
from exporter.model.features import FILTER_ANNOTATIONS
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Service

KSE = "kube-service-exporter.github.com/"
EXPORTED = f"{KSE}exported"
CLASS = f"{KSE}load-balancer-class"
DNS_NAME = f"{KSE}load-balancer-dns-name"
LISTEN_PORT = f"{KSE}load-balancer-listen-port"
BACKEND_PROTOCOL = f"{KSE}load-balancer-backend-protocol"
PROXY_PROTOCOL = f"{KSE}load-balancer-proxy-protocol"
PROXY_VERSION_2 = "v2"  # for routes alone: a record can only say whether the value is "*"
HEALTH_CHECK_PATH = f"{KSE}load-balancer-health-check-path"
HEALTH_CHECK_PORT = f"{KSE}load-balancer-health-check-port"
PER_CLUSTER = f"{KSE}load-balancer-service-per-cluster"
CUSTOM_ATTRS = f"{KSE}custom-attrs"
ID_PREFIX = f"{KSE}id-prefix"
INGRESS_PARTS = tuple(f"{KSE}ingress-service-{part}" for part in ("namespace", "name", "port-name"))
PRETEND_READY = f"{KSE}pretend-ready-until"

OURS = "service-exporter/"
NGINX = "nginx.ingress.kubernetes.io/"
UNPREFIXED = "ingress.kubernetes.io/"  # what controllers shared before each took a prefix of its own
METALLB = ("metallb.io/", "metallb.universe.tf/")

BACKENDS = f"{OURS}backends"
BACKEND_SELECTOR = f"{OURS}backend-selector"
STRIP_PREFIX = f"{OURS}strip-prefix"
APPROVE_EXPOSURE = f"{OURS}approve-exposure"  # on any kind. Only the review reads it.
LOGIN_NAMES = (
    *("auth-url", "auth-method", "auth-signin", "auth-signin-redirect-param", "auth-response-headers"),
    *("auth-request-redirect", "auth-proxy-set-headers", "auth-snippet", "auth-always-set-cookie"),
    *("auth-cache-key", "auth-cache-duration", "auth-type", "auth-secret", "auth-secret-type", "auth-realm", "satisfy"),
    *("auth-tls-secret", "auth-tls-verify-client", "auth-tls-verify-depth", "auth-tls-match-cn", "auth-tls-error-page"),
    "auth-tls-pass-certificate-to-upstream",
)
LIMIT_NAMES = (
    *("limit-rps", "limit-rpm", "limit-connections", "limit-burst-multiplier", "limit-allowlist", "limit-whitelist"),
    "proxy-body-size",
)
REWRITE_NAMES = ("rewrite-target", "use-regex")
HOST_NAMES = ("server-alias", "app-root", "from-to-www-redirect")  # each speaks for a whole host
REDIRECT_NAMES = ("permanent-redirect", "permanent-redirect-code", "temporal-redirect", "temporal-redirect-code")
FORWARDING_NAMES = ("upstream-vhost", "x-forwarded-prefix", "upstream-hash-by", "default-backend", "custom-http-errors")
CORS_OPTIONS = (
    *("cors-allow-origin", "cors-allow-methods", "cors-allow-headers", "cors-expose-headers"),
    *("cors-allow-credentials", "cors-max-age"),
)
STEERING_NAMES = ("canary-by-header", "canary-by-header-value", "canary-by-header-pattern", "canary-by-cookie")
COOKIE_OPTIONS = ("session-cookie-path", "session-cookie-domain", "session-cookie-conditional-samesite-none")
BACKEND_TLS_NAMES = ("proxy-ssl-secret", "proxy-ssl-verify", "proxy-ssl-name", "proxy-ssl-server-name")
# Each of these means the same after our prefix as after ingress-nginx's.
SHARED_NAMES = (
    *(
        "allowlist-source-range",
        "whitelist-source-range",
        "denylist-source-range",
        "ssl-redirect",
        "force-ssl-redirect",
    ),
    *("backend-protocol", "proxy-connect-timeout", "proxy-read-timeout", "proxy-send-timeout", "ssl-passthrough"),
    *("canary", "canary-weight", "canary-weight-total"),
    *("affinity", "session-cookie-name", "session-cookie-max-age", "session-cookie-expires"),
    *("session-cookie-samesite", "session-cookie-secure"),
    *(*REWRITE_NAMES, *HOST_NAMES, *REDIRECT_NAMES, *FORWARDING_NAMES, "enable-cors", *CORS_OPTIONS),
    *(*STEERING_NAMES, *COOKIE_OPTIONS, *BACKEND_TLS_NAMES),
    *LOGIN_NAMES,
    *LIMIT_NAMES,
)

# The prefixes of each controller's annotations. One that starts with a dot stands for every subdomain.
CONTROLLERS = {
    "service-exporter": (OURS,),
    "ingress-nginx": (NGINX,),
    "unprefixed": (UNPREFIXED,),
    "NGINX": ("nginx.org/", "nginx.com/", "custom.nginx.org/", "appprotect.f5.com/", "appprotectdos.f5.com/"),
    "HAProxy": ("haproxy.org/", "haproxy.com/", "haproxy-ingress.github.io/", "haproxy.router.openshift.io/"),
    "Traefik": ("traefik.ingress.kubernetes.io/", "traefik.frontend.", "traefik.backend.", "traefik.io/"),
    "Kong": ("konghq.com/", "plugins.konghq.com", "configuration.konghq.com"),
    "Contour": ("projectcontour.io/", "contour.heptio.com/"),
    "MetalLB": METALLB,
    "kube-vip": ("kube-vip.io/",),
    "Google Cloud": ("cloud.google.com/", ".cloud.google.com/", "networking.gke.io/", "ingress.gcp.kubernetes.io/"),
    "other clouds": (
        *("service.beta.kubernetes.io/", "service.alpha.kubernetes.io/", "service.kubernetes.io/"),
        *("kubernetes.io/ingress.", "kubernetes.io/elb.", ".ingress.kubernetes.io/", "service.k8s.alibaba/"),
        *("loadbalancer.openstack.org/", "load-balancer.hetzner.cloud/", "kubernetes.digitalocean.com/"),
        *("oci.oraclecloud.com/", "oci-network-load-balancer.oraclecloud.com/", "ingress.bluemix.net/"),
    ),
    "other controllers": (
        *("k8s.apisix.apache.org/", "ingress.cilium.io/", "lbipam.cilium.io/", "io.cilium/lb-ipam-", "higress.io/"),
        *("ingress.pomerium.io/", "zalando.org/skipper-", "ingress.citrix.com/", "virtual-server.f5.com/"),
        *("ingress.appscode.com/", "getambassador.io/"),
    ),
}

_KNOWN = (
    *(EXPORTED, CLASS, DNS_NAME, LISTEN_PORT, BACKEND_PROTOCOL, PROXY_PROTOCOL, HEALTH_CHECK_PATH, HEALTH_CHECK_PORT),
    *(PER_CLUSTER, CUSTOM_ATTRS, ID_PREFIX, *INGRESS_PARTS, PRETEND_READY, BACKENDS, BACKEND_SELECTOR),
    *(OURS + name for name in (*FILTER_ANNOTATIONS, *SHARED_NAMES)),
    APPROVE_EXPOSURE,
)
BOOLEANS = dict.fromkeys(("1", "t", "T", "TRUE", "true", "True"), True)
BOOLEANS |= dict.fromkeys(("0", "f", "F", "FALSE", "false", "False"), False)
_INTEGER = re.compile(r"([-+]?)0*([0-9]{1,10})")


@frozen
class Options:
    """What a Service's annotations ask for."""

    balancer_class: str
    dns_name: str
    listen_port: int
    protocol: str
    proxy_protocol: bool
    health_check_path: str
    health_check_port: int | None
    per_cluster: bool
    attributes: dict[str, Any] | None
    id_prefix: str


def is_read(name: str) -> bool:
    """Whether an annotation can change a plan. The others change often and can be large, so they are not kept."""
    # "exporter" also catches misspellings of our own prefixes.
    return "exporter" in name or controller_of(name) is not None


def is_ours(name: str) -> bool:
    return name in _KNOWN


@lru_cache(maxsize=4096)
def controller_of(name: str) -> str | None:
    dotted = "." + name.partition(".")[2]
    for controller, prefixes in CONTROLLERS.items():
        if name.startswith(prefixes) or dotted.startswith(prefixes):
            return controller
    return None


def spelling(annotations: Mapping[str, str], name: str) -> str:
    """The full name under which one of `SHARED_NAMES` is set. Ours comes first, and is the answer if it is not set."""
    return next(
        (spelt for spelt in (OURS + name, NGINX + name, UNPREFIXED + name) if spelt in annotations), OURS + name
    )


def is_exported(service: Service) -> bool:
    """Raises Broken for a value that is not a boolean: reading it as "no" would delete the Service's keys."""
    return boolean(service.annotations, EXPORTED, False) and service.type in ("NodePort", "LoadBalancer")


def parse_options(annotations: Mapping[str, str]) -> Options:
    """Raises Broken with every reason."""
    reasons: list[str] = []

    def attempt(parse: Any, *arguments: Any) -> Any:
        try:
            return parse(annotations, *arguments)
        except Broken as broken:
            reasons.extend(broken.reasons)

    options = Options(
        balancer_class=annotations.get(CLASS, ""),
        dns_name=annotations.get(DNS_NAME, ""),
        listen_port=attempt(_integer, LISTEN_PORT) or 0,
        protocol="tcp" if annotations.get(BACKEND_PROTOCOL) == "tcp" else "http",
        proxy_protocol=annotations.get(PROXY_PROTOCOL) == "*",
        health_check_path=annotations.get(HEALTH_CHECK_PATH, ""),
        health_check_port=attempt(_integer, HEALTH_CHECK_PORT),
        per_cluster=attempt(boolean, PER_CLUSTER, True),
        attributes=attempt(custom_attributes),
        id_prefix=annotations.get(ID_PREFIX, ""),
    )
    if reasons:
        raise Broken(*reasons)
    return options


def boolean(annotations: Mapping[str, str], name: str, default: bool) -> bool:
    if name not in annotations:
        return default
    if annotations[name] not in BOOLEANS:
        raise Broken(f'{describe(annotations, name)}, which is not a boolean; write "true" or "false"')
    return BOOLEANS[annotations[name]]


def custom_attributes(annotations: Mapping[str, str]) -> dict[str, Any] | None:
    try:
        attributes = go_formats.loads(annotations[CUSTOM_ATTRS]) if CUSTOM_ATTRS in annotations else {}
    except ValueError as error:
        problem = f"is not valid JSON ({error})"
    else:
        if attributes is None or isinstance(attributes, dict):
            return attributes
        problem = "is not a JSON object"
    raise Broken(f'{describe(annotations, CUSTOM_ATTRS)}, which {problem}; write an object such as {{"tier":"gold"}}')


def ingress_reference(service: Service) -> tuple[str, str] | None:
    """The namespace/name and port name of the ingress Service that takes this one's traffic."""
    namespace, name, port = (service.annotations.get(part, "") for part in INGRESS_PARTS)
    return (f"{namespace}/{name}", port) if namespace and name and port else None


def describe(annotations: Mapping[str, str], name: str) -> str:
    return f"annotation {name} is {quoted(annotations[name])}"


def misspellings(annotations: Mapping[str, str]) -> Iterator[str]:
    for name in annotations:
        if (meant := intended_name(name)) or (name not in _KNOWN and name.startswith((KSE, OURS))):
            advice = f"did you mean {meant}?" if meant else "remove it"
            yield f"annotation {quoted(name)} is unknown and has no effect; {advice}"


@lru_cache(maxsize=4096)
def intended_name(name: str) -> str | None:
    """The annotation of ours that this one is a misspelling of."""
    if name in _KNOWN or "exporter" not in name:
        return None
    by_ending = {known.rpartition("/")[2]: known for known in _KNOWN}
    near = [by_ending[ending] for ending in difflib.get_close_matches(name.rpartition("/")[2], by_ending, n=1)]
    is_meant = near and (name.startswith((KSE, OURS)) or difflib.get_close_matches(name, near, cutoff=0.75))
    return near[0] if is_meant else None


def oddities(annotations: Mapping[str, str], options: Options) -> Iterator[str]:
    """Values that are written as they are, but look wrong."""
    for name, port in ((LISTEN_PORT, options.listen_port), (HEALTH_CHECK_PORT, options.health_check_port)):
        if name in annotations and not 1 <= (port or 0) <= 65535:
            yield f"{describe(annotations, name)}, which is not a port; use 1 to 65535"
    if annotations.get(BACKEND_PROTOCOL, "") not in ("", "http", "tcp"):
        yield f'{describe(annotations, BACKEND_PROTOCOL)}, which counts as http; write "http" or "tcp" in lower case'
    if annotations.get(PROXY_PROTOCOL, "") not in ("", "*", PROXY_VERSION_2):
        yield f'{describe(annotations, PROXY_PROTOCOL)}, which leaves it off; write "*" to turn it on, or "v2"'
    if options.health_check_path and not options.health_check_path.startswith("/"):
        yield f"{describe(annotations, HEALTH_CHECK_PATH)}; start it with /"
    missing = [name for name in INGRESS_PARTS if not annotations.get(name)]
    if 0 < len(missing) < len(INGRESS_PARTS):
        yield f"no ingress Service is used without {' and '.join(missing)}; set all three annotations or none"


def _integer(annotations: Mapping[str, str], name: str) -> int | None:
    if name not in annotations:
        return None
    parsed = _INTEGER.fullmatch(annotations[name])
    if not parsed or not -(2**31) <= (number := int(parsed[1] + parsed[2])) < 2**31:
        raise Broken(
            f'{describe(annotations, name)}, which is not a 32-bit decimal integer; write a port such as "8080"'
        )
    return number
