"""What becomes of each controller's annotations. The first row that fits applies. The docs' table is made from it."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import lru_cache

from exporter.frozen import frozen
from exporter.model import annotations
from exporter.model.annotations import LIMIT_NAMES, LOGIN_NAMES, OURS, controller_of, spelling
from exporter.model.features import FILTER_ANNOTATIONS


class Outcome(Enum):
    IMPLEMENTED = "implemented"
    PASSES = "passes"  # it asks for nothing
    WARNING = "warning"  # the object is served without it
    CLOSES = "closes"  # it may restrict access, so the object is not served without it


class Need(Enum):
    """A protection that an object can also get by our own means. Asking for it closes only an object that lacks it."""

    BACKEND_TLS = auto()
    CERTIFICATE = auto()


@frozen
class Values:
    """Some of an annotation's values, each read in lower case and without its spaces."""

    words: str  # for the docs
    pattern: str

    def __contains__(self, value: str) -> bool:
        return bool(re.fullmatch(self.pattern, "".join(value.lower().split())))


def one_of(*values: str) -> Values:
    return Values(", ".join(f"`{value}`" for value in values), "|".join(map(re.escape, values)))


@frozen
class Row:
    outcome: Outcome
    controllers: tuple[str, ...]  # none: all of them
    names: str  # patterns between spaces: for what follows the slash, or for the whole name if they have a slash
    text: str  # what it does if it is implemented, and otherwise what to do instead
    kinds: tuple[str, ...] = ()  # none: all of them
    only: Values | None = None  # any other value is left to the later rows
    unless: Values | None = None  # the values that restrict nothing, besides `OFF`
    need: Need | None = None
    means: tuple[str, str] | None = None  # the annotation of ours, and its value, that this one stands for


ON = one_of("true", "yes", "on", "enabled", "1", "t")
OFF = one_of("", "false", "no", "off", "none", "disabled")
_FALSE = one_of("false")
_FORCED, _REDIRECT = f"{OURS}force-ssl-redirect", f"{OURS}ssl-redirect"
_HTTPS_ONLY = "counts as force-ssl-redirect"
_PROTECTIVE_HEADERS = Values(
    "one that names a security header or a cookie's flag",
    ".*(security|secure|httponly|samesite|frame.options|content.type.options|xss|(referrer|permissions|feature).policy"
    "|cross-origin|no-store|drop_invalid_header_fields.enabled=true|strictest).*",
)

_SHARED = ("service-exporter", "ingress-nginx", "unprefixed")
_CLOUDS = ("Google Cloud", "other clouds")
_INGRESS, _SERVICE = ("Ingress",), ("Service",)
_GATEWAY = "in a gateway behind this balancer, which you publish as a LoadBalancer Service"
_BODY_SIZE = "set service-exporter/proxy-body-size on an Ingress, in its place"
_ALWAYS = "that is always so"
_IMPLEMENTED, _PASSES, _WARNING, _CLOSES = Outcome

# fmt: off
ROWS = (
    Row(_IMPLEMENTED, _SHARED, "allowlist-source-range whitelist-source-range denylist-source-range",
        "lets in, or keeps out, the listed clients", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, "ssl-redirect force-ssl-redirect", "redirects to HTTPS", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, "backend-protocol", "speaks HTTPS or gRPC to the backends", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, "proxy-connect-timeout proxy-read-timeout proxy-send-timeout",
        "sets the backends' timeouts", (*_INGRESS, *_SERVICE)),
    Row(_IMPLEMENTED, _SHARED, "ssl-passthrough", "leaves TLS to the backend", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, "canary canary-weight canary-weight-total",
        "takes a share of another Ingress's requests", _INGRESS),
    Row(_IMPLEMENTED, _SHARED,
        "affinity session-cookie-name session-cookie-max-age session-cookie-expires session-cookie-samesite "
        "session-cookie-secure",
        "keeps a browser with one server", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, " ".join(LOGIN_NAMES), "asks for a login or a client certificate", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, " ".join(LIMIT_NAMES), "limits each client's requests, and their bodies", _INGRESS),
    Row(_IMPLEMENTED, ("service-exporter",), "approve-exposure", "approves an exposure in a strict review"),
    *(Row(_IMPLEMENTED, ("service-exporter",), name, text, _INGRESS) for name, text in FILTER_ANNOTATIONS.items()),
    Row(_IMPLEMENTED, _SHARED[:2], " ".join(annotations.REWRITE_NAMES), "matches and rewrites paths", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, " ".join((*annotations.HOST_NAMES, *annotations.REDIRECT_NAMES)),
        "adds hosts and redirects", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, " ".join((*annotations.FORWARDING_NAMES, *annotations.BACKEND_TLS_NAMES)),
        "says how backends are picked and addressed", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, " ".join(("enable-cors", *annotations.CORS_OPTIONS)), "answers for CORS", _INGRESS),
    Row(_IMPLEMENTED, _SHARED, " ".join((*annotations.STEERING_NAMES, *annotations.COOKIE_OPTIONS)),
        "chooses a canary, and scopes the cookie", _INGRESS),
    Row(_IMPLEMENTED, ("other clouds",), "kubernetes.io/ingress.class kubernetes.io/ingress.allow-http",
        "chooses the balancer, and turns HTTP off", _INGRESS),
    Row(_IMPLEMENTED, ("Google Cloud",), "pre-shared-cert", "names the certificates, on the target gce", _INGRESS),
    Row(_IMPLEMENTED, ("service-exporter",), "backends backend-selector", "chooses the backends", _SERVICE),
    Row(_IMPLEMENTED, _CLOUDS,
        "class service.beta.kubernetes.io/load-balancer-source-ranges backend-type "
        "alibaba-cloud-loadbalancer-backend-label alibaba-cloud-loadbalancer-remove-unscheduled-backend neg "
        "load-balancer-neg app-protocols",
        "chooses the controller, the clients and the backends", _SERVICE),
    Row(_IMPLEMENTED, ("MetalLB",), "loadBalancerIPs", "requests the addresses", _SERVICE),
    Row(_IMPLEMENTED, ("kube-vip",), "loadbalancerIPs", "requests the addresses", _SERVICE),
    Row(_IMPLEMENTED, ("MetalLB",), "address-pool allow-shared-ip",
        "chooses the balancer, and shares an address", _SERVICE),

    Row(_IMPLEMENTED, (), "haproxy.org/ssl-redirect haproxy.com/ssl-redirect force-ssl-redirect ssl-temporary-redirect "
        "redirect-to-https http-to-https force-https router.tls", _HTTPS_ONLY, _INGRESS, ON,
        means=(_FORCED, "true")),
    Row(_IMPLEMENTED, (), "alb.ingress.kubernetes.io/ssl-redirect", _HTTPS_ONLY, _INGRESS, one_of("443"),
        means=(_FORCED, "true")),
    Row(_IMPLEMENTED, (), "alb.ingress.kubernetes.io/listen-ports", _HTTPS_ONLY, _INGRESS, one_of('[{"https":443}]'),
        means=(_FORCED, "true")),
    Row(_IMPLEMENTED, (), "konghq.com/protocols router.entrypoints frontend-entry-points redirect-entry-point "
        "insecure-termination", _HTTPS_ONLY, _INGRESS, one_of("https", "websecure", "redirect", "disallow"),
        means=(_FORCED, "true")),
    Row(_IMPLEMENTED, (), "ingress.kubernetes.io/allow-http", _HTTPS_ONLY, _INGRESS, _FALSE, means=(_FORCED, "true")),
    Row(_IMPLEMENTED, (), "ssl-redirect", 'counts as ssl-redirect: "true"', _INGRESS, ON, means=(_REDIRECT, "true")),
    Row(_IMPLEMENTED, (), "ssl-redirect", 'counts as ssl-redirect: "false"', _INGRESS, _FALSE,
        means=(_REDIRECT, "false")),

    Row(_PASSES, ("MetalLB", "kube-vip"), "ip-allocated-from-pool viphost hwaddr requestedip active-endpoint* ignore",
        "it is that controller's own record, or turns it off"),
    Row(_PASSES, ("unprefixed", *_CLOUDS),
        "backends *forwarding-rule *target-proxy url-map ssl-cert static-ip neg-status backend-service healthcheck "
        "firewall-rule firewall-rule-for-hc instance-groups target-pool load-balancer-id",
        "it is a cloud controller's own record"),
    Row(_PASSES, ("ingress-nginx",), "auth-keepalive auth-keepalive-*", "it tunes nginx's connections to a login"),
    Row(_PASSES, ("ingress-nginx",),
        "proxy-buffering proxy-request-buffering proxy-buffers-number proxy-busy-buffers-size proxy-max-temp-file-size "
        "proxy-buffer-size client-body-buffer-size", "it tunes nginx's buffers"),
    Row(_PASSES, ("ingress-nginx",), "session-cookie-change-on-failure preserve-trailing-slash", _ALWAYS, only=ON),
    Row(_PASSES, ("ingress-nginx",), "affinity-mode affinity-canary-behavior proxy-http-version", _ALWAYS,
        only=one_of("balanced", "persistent", "sticky", "1.1")),
    Row(_PASSES, ("other clouds",), "topology-*", "it is for kube-proxy"),

    Row(_WARNING, (), "*cors*", 'set service-exporter/enable-cors: "true" on the Ingress'),
    Row(_WARNING, (), "canary-by-*", "set service-exporter/canary-by-header or canary-by-cookie on the Ingress"),
    Row(_WARNING, (), "server-alias*", "give each name a rule of its own"),
    Row(_WARNING, (), "strip-path", 'to strip the prefix, set service-exporter/strip-prefix: "true" on the Ingress'),
    Row(_WARNING, ("kube-vip",), "egress*", "a balancer carries only incoming traffic"),
    Row(_WARNING, (), "*tls-passthrough", "remove it, since TCP is passed on as it is", _SERVICE),
    # Each of these only adjusts what another annotation turns on, and that one is judged.
    Row(_WARNING, (),
        "*limit-whitelist *limit-allowlist *limit-ignored-cidrs limit-burst-multiplier limit-rate-after "
        "rate-limit-period rate-limit-size rate-limit-status-code limit-req-key limit-req-zone-size limit-req-burst "
        "limit-req-delay limit-req-no-delay limit-req-dry-run limit-req-log-level limit-req-reject-code "
        "limit-req-scale nginx.org/hsts-* *redirect-code *redirect-status-code ssl-redirect-port "
        "proxy-ssl-verify-depth tls-verify-depth",
        "remove it"),
    Row(_WARNING, (), "*ip-address-type *manage-backend-* *rewrite-log *alpn-policy ssl-prefer-server-ciphers",
        "remove it"),

    Row(_CLOSES, ("Contour",), "max-connections max-pending-requests max-requests", f"limit connections {_GATEWAY}",
        unless=Values("0, and Contour's own 1024 or more", r"0|102[4-9]|10[3-9]\d|1[1-9]\d\d|[2-9]\d{3}|[1-9]\d{4,}")),
    Row(_CLOSES, (),
        "limit-* *-limit-* *rate-limit* *ratelimit* *connection-limit *throttle* *maxconn* *max-conn* "
        "*concurrent-connections *ddos* shield-*",
        "limit an Ingress's clients with service-exporter/limit-rps, limit-rpm or limit-connections",
        unless=one_of("0", "-1")),
    Row(_CLOSES, ("ingress-nginx", "unprefixed", "NGINX"), "*body-size", _BODY_SIZE,
        unless=Values("0, and nginx's own `1m` or more", r"0[kmg]?|[1-9]\d*[mg]i?b?|[1-9]\d{3,}k|[1-9]\d{6,}")),
    Row(_CLOSES, (), "*body-size buffering", _BODY_SIZE, unless=one_of("0", "unlimited")),
    Row(_CLOSES, (),
        "*hsts* *nosniff *frame-options* custom-headers *hide-headers *-del-headers request-set-header* "
        "proxy-set-headers headers custom-request-headers *pass-*-cert",
        "set them in the application, or the balancer's hsts, requestHeaders or responseHeaders", unless=one_of("0")),
    Row(_CLOSES, (), "response-*-header* custom-response-headers proxy-cookie-* listener-attributes.* "
        "load-balancer-attributes", "have the application send those headers", only=_PROTECTIVE_HEADERS),
    Row(_CLOSES, (), "*cipher* *ssl-protocols ssl-options* tls-m*-version *tls-version* *ssl-policy "
        "*negotiation-policy *frontendconfig",
        "no route has TLS versions or ciphers of its own, so end TLS in the backend with "
        "service-exporter/ssl-passthrough",
        unless=one_of("1.1", "1.2", "elbsecuritypolicy-2016-08")),
    Row(_CLOSES, (),
        "proxy-ssl-verify server-ca secure-verify-* tls-verify ca-certificates* *trusted-root-certificate "
        "tls_custom_ca_secret *serverstransport serverssl",
        "verify the backends with service-exporter/proxy-ssl-verify on the Ingress"),
    Row(_CLOSES, (), "ssl-services server-ssl secure-backend* secure_upstream upstream-protocol.tls "
        "upstream-protocol.h2", "set service-exporter/backend-protocol to HTTPS or GRPCS on the Ingress",
        need=Need.BACKEND_TLS),
    Row(_CLOSES, (), "*backend-protocol protocol *serversscheme upstream-scheme",
        "set service-exporter/backend-protocol to HTTPS or GRPCS on the Ingress",
        only=one_of("https", "grpcs", "wss", "tls", "ssl", "h1-ssl", "h2-ssl"), need=Need.BACKEND_TLS),
    Row(_WARNING, (), "*serversscheme upstream-scheme", "remove it"),
    Row(_CLOSES, _CLOUDS, "*ssl-cert* *certificate* *cert-id* *tls-secret *tls-container-ref",
        "TLS is ended only for the hosts of an Ingress's spec.tls, so list them there, or end it in the backend",
        need=Need.CERTIFICATE),
    Row(_CLOSES, (), "*ssl-redirect *-to-https *redirect-http force-https router.tls redirect-entry-point",
        'set service-exporter/force-ssl-redirect: "true" on an Ingress, in its place'),
    Row(_CLOSES, (), "*auth* *jwt* *oidc* *apikey* *api-key* *mtls* *tls.options *tls-client* *clientssl*",
        "ask for a login with service-exporter/auth-url, auth-type or auth-tls-secret on an Ingress"),
    Row(_CLOSES, (),
        "*allowlist* *allow-list* *whitelist* *white-list* *denylist* *deny-* *blacklist* *blocklist* *source-range* "
        "*cidrs* acl* *-acl* *.acl* *security-group* *allowed?* *allow-rules* *firewall* *access-control* block-* "
        "http-block-* http-allow-*",
        "list the clients in service-exporter/allowlist-source-range or service-exporter/denylist-source-range on an "
        "Ingress, or in spec.loadBalancerSourceRanges on a Service"),
    Row(_CLOSES, (),
        "*snippet* config config-* *middleware* *plugin* *policy *policies *filter* skipper-* *backend-config override "
        "configuration.konghq.com actions.* mergeable-ingress-type *waf* *modsecurity* *owasp* app-protect-* "
        "*csrf",
        f"run scripts, plugins and firewalls {_GATEWAY}"),
    Row(_CLOSES, (),
        "*internal* *intranet* *scheme *private* *disable-public* *address-type *load-balancer-type *ip-type "
        "*loadbalancer-network serviceinterface servicevlan *entrypoints listen-ports* tcp-service-port",
        "choose the network by the balancer's class, then remove it",
        unless=one_of("external", "internet", "internet-facing", "public", "nlb", "nlb-ip", "web", "web,websecure",
                      "websecure,web", "http,https", '[{"http":80}]', '[{"http":80},{"https":443}]',
                      '[{"https":443},{"http":80}]')),
    Row(_CLOSES, ("Kong",), "methods headers.* snis protocols", f"match on anything but host and path {_GATEWAY}",
        unless=one_of("http,https", "https,http")),
    Row(_CLOSES, (), "conditions.* http-header-match* *path-regex *regex-path* *pathmatcher path-type rule-type",
        f"match on anything but a host and a plain path {_GATEWAY}"),
    Row(_CLOSES, (),
        "*rewrite* path backend-path-prefix transforms.* request-modifier permanent-redirect temporal-redirect "
        "redirect-to request-redirect",
        "use service-exporter/rewrite-target, strip-prefix or permanent-redirect on the Ingress",
        unless=one_of("/")),
    Row(_CLOSES, (), "*passthrough", 'set service-exporter/ssl-passthrough: "true" on the Ingress, in its place'),
)
OTHERWISE = Row(_WARNING, (), "*", "remove it")
# fmt: on


def row_of(name: str, value: str, kind: str) -> Row | None:
    """None for an annotation that is no balancer's, such as those of cert-manager, external-dns and Helm."""
    return next((row for row in _rows_named(name, kind) if row.only is None or value in row.only), None)


def in_our_spelling(notes: Mapping[str, str]) -> dict[str, str]:
    """The annotations of ours that an Ingress's others stand for. Of two that disagree, "true" counts."""
    rows = (row_of(name, value, "Ingress") for name, value in notes.items())
    meant = dict(sorted(row.means for row in rows if row and row.means))
    if meant.get(_REDIRECT) == "false" and spelling(notes, "ssl-redirect") in notes:
        del meant[_REDIRECT]
    return meant


@lru_cache(maxsize=4096)
def _rows_named(name: str, kind: str) -> tuple[Row, ...]:
    if (controller := controller_of(name)) is None:
        return ()
    rows = (row for row in ROWS if controller in (row.controllers or (controller,)) and kind in (row.kinds or (kind,)))
    return (*(row for row in rows if _names(row, name)), OTHERWISE)


def _names(row: Row, name: str) -> bool:
    # What is implemented is read under its exact name, so another letter case must not pass for it.
    name = name if row.outcome is Outcome.IMPLEMENTED else name.lower()
    ending = name.rpartition("/")[2]
    return any(fnmatchcase(name if "/" in pattern else ending, pattern) for pattern in row.names.split())
