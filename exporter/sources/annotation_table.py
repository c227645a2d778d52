"""What becomes of each controller's annotations. The first row that fits applies. The docs' table is made from it."""

from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from functools import lru_cache

from exporter.model.annotations import controller_of


class Outcome(Enum):
    IMPLEMENTED = "implemented"
    PASSES = "passes"  # it asks for nothing
    WARNING = "warning"  # the object is served without it
    CLOSES = "closes"  # it may restrict access, so the object is not served without it


@dataclass(frozen=True)
class Row:
    outcome: Outcome
    controllers: tuple[str, ...]  # none: all of them
    names: str  # patterns for what follows the slash, between spaces
    text: str  # what it does if it is implemented, and otherwise what to do instead
    kinds: tuple[str, ...] = ()  # none: all of them
    unless: tuple[str, ...] = ()  # the values that restrict nothing, besides `OFF`


OFF = ("", "false", "off", "none")

_SHARED = ("service-exporter", "ingress-nginx", "unprefixed")
_CLOUDS = ("Google Cloud", "other clouds")
_INGRESS, _SERVICE = ("Ingress",), ("Service",)
_GATEWAY = "in a gateway behind this balancer, which you publish as a LoadBalancer Service"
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
    Row(_IMPLEMENTED, _SHARED, "affinity session-cookie-name session-cookie-max-age session-cookie-expires",
        "keeps a browser with one server", _INGRESS),
    Row(_IMPLEMENTED, ("service-exporter",), "strip-prefix", "strips the path's prefix", _INGRESS),
    Row(_IMPLEMENTED, ("ingress-nginx",), "rewrite-target use-regex",
        "strips the path's prefix, and refuses any other regular expression", _INGRESS),
    Row(_IMPLEMENTED, ("other clouds",), "ingress.class ingress.allow-http",
        "chooses the balancer, and turns HTTP off", _INGRESS),
    Row(_IMPLEMENTED, ("Google Cloud",), "pre-shared-cert", "names the certificates, on the target gce", _INGRESS),
    Row(_IMPLEMENTED, ("service-exporter",), "backends backend-selector", "chooses the backends", _SERVICE),
    Row(_IMPLEMENTED, _CLOUDS,
        "class load-balancer-source-ranges backend-type alibaba-cloud-loadbalancer-backend-label "
        "alibaba-cloud-loadbalancer-remove-unscheduled-backend neg load-balancer-neg app-protocols",
        "chooses the controller, the clients and the backends", _SERVICE),
    Row(_IMPLEMENTED, ("MetalLB", "kube-vip"), "loadbalancerips", "requests the addresses", _SERVICE),
    Row(_IMPLEMENTED, ("MetalLB",), "address-pool allow-shared-ip",
        "chooses the balancer, and shares an address", _SERVICE),

    Row(_PASSES, ("MetalLB", "kube-vip"), "ip-allocated-from-pool viphost hwaddr requestedip active-endpoint* ignore",
        "it is that controller's own record, or turns it off"),
    Row(_PASSES, ("unprefixed", *_CLOUDS),
        "backends *forwarding-rule *target-proxy url-map ssl-cert static-ip neg-status backend-service healthcheck "
        "firewall-rule firewall-rule-for-hc instance-groups target-pool load-balancer-id",
        "it is a cloud controller's own record"),
    Row(_PASSES, ("other clouds",), "topology-*", "it is for kube-proxy"),

    Row(_WARNING, (), "limit-* *rate-limit*", f"limit rates {_GATEWAY}"),
    Row(_WARNING, (), "*cors* hsts*", "have the application send those headers"),
    Row(_WARNING, (), "*body-size", "requests of any size pass, so set a limit in the application"),
    Row(_WARNING, (), "canary-by-*", "a canary gets only the share that canary-weight gives it"),
    Row(_WARNING, (), "server-alias*", "give each name a rule of its own"),
    Row(_WARNING, (), "*ssl-redirect* redirect-to-https https-redirect-* *frontendconfig",
        'to redirect to HTTPS, set service-exporter/ssl-redirect: "true" on the Ingress'),
    Row(_WARNING, (), "strip-path", 'to strip the prefix, set service-exporter/strip-prefix: "true" on the Ingress'),
    Row(_WARNING, ("kube-vip",), "egress*", "a balancer carries only incoming traffic"),
    Row(_WARNING, (), "*ip-address-type *-manage-backend-* *rewrite-log proxy-ssl-* *ssl-policy *negotiation-policy "
        "*alpn-policy", "remove it"),

    Row(_CLOSES, (), "*auth* *jwt* *oidc* *apikey* *api-key* *mtls* *tls.options *tls-client* *clientssl*",
        f"check logins and client certificates in the application, or {_GATEWAY}"),
    Row(_CLOSES, (),
        "*allowlist* *allow-list* *whitelist* *white-list* *denylist* *deny-* *blacklist* *blocklist* *source-range* "
        "*cidrs* acl* *-acl* *.acl* *security-group* *allowed?* *allow-rules* *firewall* *access-control*",
        "list the clients in service-exporter/allowlist-source-range or service-exporter/denylist-source-range on an "
        "Ingress, or in spec.loadBalancerSourceRanges on a Service"),
    Row(_CLOSES, (),
        "*snippet* config config-* *middleware* *plugin* *policy *policies *filter* skipper-* *backend-config override "
        "configuration.konghq.com actions.* mergeable-ingress-type *waf* *modsecurity* *owasp* app-protect-*",
        f"run scripts, plugins and firewalls {_GATEWAY}"),
    Row(_CLOSES, (),
        "*internal* *intranet* *scheme *private* *disable-public* *address-type *load-balancer-type *ip-type "
        "*loadbalancer-network serviceinterface servicevlan *entrypoints listen-ports* tcp-service-port",
        "choose the network by the balancer's class, then remove it",
        unless=("external", "internet", "internet-facing", "public", "nlb", "nlb-ip", "web", "websecure",
                "web,websecure", "websecure,web", "http,https")),
    Row(_CLOSES, ("Kong",), "methods headers.* snis protocols", f"match on anything but host and path {_GATEWAY}",
        unless=("http,https", "https,http")),
    Row(_CLOSES, (), "conditions.* http-header-match* *path-regex *regex-path* *pathmatcher path-type rule-type",
        f"match on anything but a host and a plain path {_GATEWAY}"),
    Row(_CLOSES, (),
        "*rewrite* path request-modifier permanent-redirect temporal-redirect redirect-to request-redirect",
        f"strip a prefix with service-exporter/strip-prefix, and rewrite or redirect in other ways {_GATEWAY}",
        unless=("/",)),
    Row(_CLOSES, (), "*passthrough", 'set service-exporter/ssl-passthrough: "true" on the Ingress, in its place'),
)
OTHERWISE = Row(_WARNING, (), "*", "remove it")
# fmt: on


@lru_cache(maxsize=4096)
def row_of(name: str, kind: str) -> Row | None:
    """None for an annotation that is no balancer's, such as those of cert-manager, external-dns and Helm."""
    if (controller := controller_of(name)) is None:
        return None
    ending = name.rpartition("/")[2].lower()
    for row in ROWS:
        applies = controller in (row.controllers or (controller,)) and kind in (row.kinds or (kind,))
        if applies and any(fnmatchcase(ending, pattern) for pattern in row.names.split()):
            return row
    return OTHERWISE
