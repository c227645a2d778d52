"""The annotations that tune an Ingress, as filters of the route model and as fields of its backends."""

import re
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

from pydantic import ValidationError

from exporter.frozen import frozen
from exporter.model.annotations import BACKEND_TLS_NAMES, BOOLEANS, COOKIE_OPTIONS, CORS_OPTIONS, describe, spelling
from exporter.model.features import (
    AnyFilter,
    Cors,
    ErrorPages,
    Feature,
    Header,
    Redirect,
    RequestHeaders,
    Rewrite,
)
from exporter.model.findings import Broken, quoted
from exporter.model.match import is_challenge
from exporter.model.objects import Ingress, IngressBackend, Service
from exporter.model.pools import networks_of
from exporter.model.route import (
    Backend,
    Certificate,
    Conditions,
    Cookie,
    Endpoint,
    External,
    Route,
    Rule,
    ServerCheck,
    Steering,
    ValueMatch,
)
from exporter.model.values import (
    COOKIE_PATH_PATTERN,
    HOST_PATTERN,
    KEY_TEMPLATE,
    MAX_PATH_LENGTH,
    ORIGIN_PATTERN,
    URL_TEMPLATE,
    checked_pattern,
    parts_in,
)
from exporter.sources.annotation_table import OFF
from exporter.sources.backends import BackendMaker, asks_for_backend_tls, plain_address
from exporter.sources.base import checked_host, is_secret_name
from exporter.sources.restrictions import is_ignored
from exporter.sources.tls import read_authority, sealed_secret

# The annotations that change requests and answers. One that only adds something is left out, with a warning, if its
# value is bad or the target cannot do it.

# No Service or port has an underscore in its name.
STANDBY, PAGES, NO_SERVERS = "default_backend", "error_pages", "redirect_blocked"

_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|([0-9]|[A-Za-z_]\w*))", re.ASCII)
_SYNONYMS = {"query_string": "args", "document_uri": "uri", "binary_remote_addr": "remote_addr"}
_SYNONYMS |= {"best_http_host": "http_host", "server_name": "host", "pass_access_scheme": "scheme"}
_URL_STARTS = ("http://", "https://", "${scheme}")
_REDIRECTS = {"temporal-redirect": (302, (301, 302, 303, 307)), "permanent-redirect": (301, (301, 302, 303, 307, 308))}
_CORS_LISTS = {
    "methods": ("cors-allow-methods", "GET, PUT, POST, DELETE, PATCH, OPTIONS"),
    "headers": (
        "cors-allow-headers",
        "DNT,Keep-Alive,User-Agent,X-Requested-With,If-Modified-Since,Cache-Control,Content-Type,Range,Authorization",
    ),
    "expose": ("cors-expose-headers", ""),
}
_CORS_SECONDS = 1_728_000
_MOST_LISTED = 100


@frozen
class Asked:
    """One Ingress's annotations, by the names that follow a prefix."""

    notes: Mapping[str, str]
    maker: BackendMaker

    def text(self, ending: str) -> str:
        return self.notes.get(spelling(self.notes, ending), "").strip()

    def items(self, ending: str, default: str = "") -> list[str]:
        return list(dict.fromkeys((self.text(ending) or default).replace(",", " ").split()))

    def usable(self, ending: str, feature: Feature) -> str:
        """Its text, if the balancer's target can do what it asks."""
        if self.text(ending) and feature not in self.maker.support.features:
            self.warn(ending, f"which has no effect on the target {self.maker.balancer.target}; remove it")
            return ""
        return self.text(ending)

    def is_on(self, ending: str, default: bool = False) -> bool:
        if self.text(ending) not in ("", *BOOLEANS):
            self.warn(ending, f'which counts as "{str(default).lower()}"; write "true" or "false"')
        return BOOLEANS.get(self.text(ending), default)

    def warn(self, ending: str, problem: str) -> None:
        self.maker.findings.warn(self.maker.owner, f"{describe(self.notes, spelling(self.notes, ending))}, {problem}")

    def warn_unused(self, endings: tuple[str, ...], needed: str) -> None:
        for ending in filter(self.text, endings):
            self.warn(ending, f"which has no effect without {needed}")


def _template_of(text: str) -> str:
    """With nginx's variables in the stored spelling."""
    return _VARIABLE.sub(lambda name: f"${{{_SYNONYMS.get(name[1] or name[2], name[1] or name[2])}}}", text)


def url_template(text: str) -> str:
    """Raises ValueError."""
    template = _template_of(text)
    if len(text) > MAX_PATH_LENGTH or not re.fullmatch(URL_TEMPLATE, template):
        raise ValueError(
            "percent-encode spaces, quotes and the like, and use no variables but $1 to $9, $scheme, $host, "
            "$http_host, $request_uri, $uri, $args and $is_args"
        )
    return template


def has_groups(text: str) -> bool:
    return any(name.isdigit() for name in parts_in(_template_of(text)))


def target_filter(target: str, pattern: str | None, forwarded_prefix: str) -> Rewrite | Redirect:
    """As nginx's `rewrite`: the query is added unless the target ends with "?". Raises ValueError."""
    template = url_template(target)
    if template.endswith("?"):
        template = template.removesuffix("?")
    elif "${request_uri}" not in template and "${args}" not in template:
        template, mark, fragment = template.partition("#")
        template += ("${and_args}" if "?" in template else "${is_args}") + "${args}" + mark + fragment
    if template.startswith(_URL_STARTS):
        return Redirect(pattern=pattern, target=template)
    if "#" in template:
        raise ValueError("only a URL can have a fragment")
    prefix = url_template(forwarded_prefix) if has_groups(forwarded_prefix) else None
    return Rewrite(pattern=pattern, target=template, forwarded_prefix=prefix)


def _redirect_of(asked: Asked) -> Redirect | None:
    """Raises Broken for a bad URL, since the backend was not meant to get these requests."""
    ending = next((name for name in _REDIRECTS if asked.text(name) not in OFF), None)
    asked.warn_unused(tuple(f"{name}-code" for name in _REDIRECTS if not asked.text(name)), "its redirect")
    if ending is None or Feature.REDIRECT_TO_URL not in asked.maker.support.features:
        return None
    named = describe(asked.notes, spelling(asked.notes, ending))
    try:
        target = url_template(asked.text(ending))
    except ValueError as error:
        raise Broken(f"{named}; {error}") from None
    if not target.startswith((*_URL_STARTS, "/")):
        raise Broken(f"{named}, which is not a URL; write one such as https://shop.example.net/")
    usual, allowed = _REDIRECTS[ending]
    status: Any = next((code for code in allowed if str(code) == asked.text(f"{ending}-code")), usual)
    if asked.text(f"{ending}-code") not in ("", str(status)):
        asked.warn(f"{ending}-code", f"so {usual} is sent; write one of {', '.join(map(str, allowed))}")
    return Redirect(target=target, status=status)


def cors_of(asked: Asked) -> tuple[Cors, ...]:
    if not (asked.is_on("enable-cors") and asked.usable("enable-cors", Feature.CORS)):
        asked.warn_unused(CORS_OPTIONS if not asked.text("enable-cors") else (), 'enable-cors: "true"')
        return ()
    listed = asked.items("cors-allow-origin", "*")
    origins = [origin for origin in listed if len(origin) < 300 and re.fullmatch(ORIGIN_PATTERN, origin)]
    if wrong := next((origin for origin in listed if origin not in origins[:_MOST_LISTED]), None):
        advice = f"list up to {_MOST_LISTED} origins such as https://shop.example.net, with no path"
        asked.warn("cors-allow-origin", f"of which {quoted(wrong)} is left out; {advice}")
    lists: dict[str, Any] = {}
    for part, (ending, default) in _CORS_LISTS.items():
        names = asked.items(ending, default)
        if len(names) > _MOST_LISTED or not all(re.fullmatch(r"[-A-Za-z0-9_.*]{1,100}", name) for name in names):
            asked.warn(ending, f"so the default is used; write up to {_MOST_LISTED} names, joined by commas")
            names = default.replace(",", " ").split()
        lists[part] = tuple(names)
    seconds = asked.text("cors-max-age") or str(_CORS_SECONDS)
    if not re.fullmatch("[0-9]{1,9}", seconds):
        asked.warn("cors-max-age", 'so the default is used; write seconds, such as "600"')
        seconds = str(_CORS_SECONDS)
    # ingress-nginx answers "*", with which a browser sends no credentials. Naming the origin must not change that.
    credentials = asked.is_on("cors-allow-credentials", True) and "*" not in origins
    allowed = ("*",) if "*" in origins else tuple(origins[:_MOST_LISTED])
    return (Cors(origins=allowed, credentials=credentials, max_age=int(seconds), **lists),)


def default_service(ingress: Ingress) -> str:
    """The namespace/name of the Service of `default-backend`, if there is one."""
    name = ingress.annotations.get(spelling(ingress.annotations, "default-backend"), "").strip()
    return f"{ingress.namespace}/{name}" if re.fullmatch("[a-z0-9][-a-z0-9]{0,62}", name) else ""


def default_backend(ingress: Ingress, asked: Asked) -> IngressBackend | None:
    """As in ingress-nginx, it is the Service's first port."""
    if not asked.usable("default-backend", Feature.ERROR_PAGES):
        return None
    service = asked.maker.snapshot.services.get(default_service(ingress))
    if not (service and service.ports):
        asked.warn("default-backend", "which is no Service of its namespace with a port, so it has no effect; name one")
        return None
    return IngressBackend(service.name, str(service.ports[0].port))


def _error_statuses(asked: Asked) -> tuple[int, ...]:
    codes = asked.items("custom-http-errors") if asked.usable("custom-http-errors", Feature.ERROR_PAGES) else []
    if len(codes) > 50 or not all(re.fullmatch("[345][0-9][0-9]", code) for code in codes):
        asked.warn("custom-http-errors", 'which has no effect; list up to 50 statuses, such as "404,503"')
        return ()
    return tuple(sorted(map(int, codes)))


def _host_header(ingress: Ingress, rule: Rule, asked: Asked) -> list[Header]:
    if not (text := asked.usable("upstream-vhost", Feature.HEADER_CHANGES)):
        return []
    service, _, port = rule.backend.partition(".")
    known = {"service_name": service, "service_port": port, "namespace": ingress.namespace}
    known |= {"ingress_name": ingress.name}
    host = _VARIABLE.sub(lambda name: known.get(name[1] or name[2], name[0]), text)
    if _template_of(host) in ("${host}", "${http_host}"):
        return []
    if not re.fullmatch(r"[-A-Za-z0-9_.:\[\]]{1,260}", host):
        asked.warn("upstream-vhost", "which has no effect; write a host, such as web.internal:8080")
        return []
    return [Header(name="Host", value=host)]


def _prefix_header(rule: Rule, asked: Asked) -> list[Header]:
    text = asked.usable("x-forwarded-prefix", Feature.HEADER_CHANGES)
    if not text or any(isinstance(given, Rewrite) and given.forwarded_prefix for given in rule.filters):
        return []
    if not re.fullmatch(r"[-A-Za-z0-9._~:@%/]{1,1024}", text):
        asked.warn("x-forwarded-prefix", "which has no effect; write a path, such as /shop")
        return []
    return [Header(name="X-Forwarded-Prefix", value=text)]


def with_filters(ingress: Ingress, rules: list[Rule], asked: Asked, has_standby: bool) -> list[Rule]:
    """A solver's rules and the closed ones stay as they are."""
    redirect, statuses = _redirect_of(asked), _error_statuses(asked)
    source = STANDBY if has_standby else PAGES if asked.maker.balancer.default_backend else None

    if redirect:  # It needs no path, and a host without any is redirected whole.
        ruled = {rule.host for rule in rules if not is_challenge(rule.path)}
        bare = dict.fromkeys(checked_host(host, "a rule's host") for host in ingress.hosts)
        rules = [*rules, *(Rule(backend=NO_SERVERS, host=host, match="default") for host in bare if host not in ruled)]

    def filtered(rule: Rule) -> Rule:
        if redirect:
            rule = rule.model_copy(update={"filters": (redirect,)})
        if rule.has(Redirect):
            return rule.sent_to(NO_SERVERS)
        headers = (*_host_header(ingress, rule, asked), *_prefix_header(rule, asked))
        added: list[AnyFilter] = [RequestHeaders(set=headers)] if headers else []
        added += [ErrorPages(backend=source, statuses=statuses)] if statuses else []
        update: dict[str, Any] = {"filters": (*rule.filters, *added)} if added else {}
        update |= {"standby": STANDBY} if has_standby else {}
        return rule.model_copy(update=update) if update else rule

    return [rule if rule.blocked or is_challenge(rule.path) else filtered(rule) for rule in rules]


def steering_of(asked: Asked) -> tuple[Steering, ...]:
    """The header comes before the cookie."""
    header, cookie = (asked.usable(f"canary-by-{what}", Feature.REQUEST_MATCHES) for what in ("header", "cookie"))
    value, pattern = asked.text("canary-by-header-value"), asked.text("canary-by-header-pattern")
    if not asked.text("canary-by-header"):
        asked.warn_unused(("canary-by-header-value", "canary-by-header-pattern"), "canary-by-header")
    words = {"always": True, "never": False}
    wanted = [("headers", header, text, False, chosen) for text, chosen in ({value: True} if value else words).items()]
    if pattern and not value:
        wanted = [("headers", header, pattern, True, True)]
    wanted += [("cookies", cookie, text, False, chosen) for text, chosen in words.items()]
    steering = []
    for part, name, text, is_regex, chosen in (choice for choice in wanted if choice[1]):
        try:
            match = ValueMatch(
                name=name, value=f".*?(?:{checked_pattern(text)}).*" if is_regex else text, regex=is_regex
            )
            steering.append(Steering(when=Conditions.model_validate({part: (match,)}), to_canary=chosen))
        except (ValidationError, ValueError):
            advice = "write a plain name, and a plain value or a regular expression in RE2's syntax"
            asked.warn(f"canary-by-{part.removesuffix('s')}", f"and no request can be matched so; {advice}")
    return tuple(steering)


# The annotations that say how servers are picked and trusted.

_MAX_CA_BYTES = 128 * 1024


def _is_plain_host(text: str) -> bool:
    return len(text) <= 253 and "*" not in text and bool(re.fullmatch(HOST_PATTERN, text))


def with_cookie_options(cookie: Cookie | None, asked: Asked) -> Cookie | None:
    if cookie is None:
        asked.warn_unused(COOKIE_OPTIONS, 'affinity: "cookie"')
        return None
    update: dict[str, Any] = {}
    if path := asked.text("session-cookie-path"):
        if re.fullmatch(COOKIE_PATH_PATTERN, path):
            update["path"] = path
        else:
            asked.warn("session-cookie-path", "so / is used; write a plain path, such as /shop")
    if domain := asked.text("session-cookie-domain").lower().removeprefix("."):
        if _is_plain_host(domain):
            update["domain"] = domain
        else:
            asked.warn("session-cookie-domain", "which has no effect; write a domain, such as example.net")
    if asked.is_on("session-cookie-conditional-samesite-none") and cookie.same_site == "None":
        update["spares_old_browsers"] = True
    return cookie.model_copy(update=update)


def hash_fields(asked: Asked) -> dict[str, Any]:
    if not (text := asked.text("upstream-hash-by")):
        return {}
    key = _template_of(text)
    if len(key) > MAX_PATH_LENGTH or not (re.fullmatch(KEY_TEMPLATE, key) and 0 < len(parts_in(key)) <= 16):
        variables = "$request_uri, $uri, $args, $host, $remote_addr, $http_NAME, $cookie_NAME or $arg_NAME"
        asked.warn("upstream-hash-by", f"which has no effect; use {variables}")
        return {}
    return {"hash_by": key}


def asks_for_verification(notes: Mapping[str, str]) -> bool:
    return notes.get(spelling(notes, "proxy-ssl-verify"), "") not in OFF


def tls_secret(ingress: Ingress) -> str | None:
    """The namespace/name that `proxy-ssl-secret` gives, if that is in the Ingress's own namespace."""
    text = ingress.annotations.get(spelling(ingress.annotations, "proxy-ssl-secret"), "").strip()
    name = text.removeprefix(f"{ingress.namespace}/")
    return f"{ingress.namespace}/{name}" if is_secret_name(name) else None


def named_secrets(ingress: Ingress) -> list[str]:
    """What must be read for its backends, as Kind/namespace/name."""
    return [f"Secret/{ref}"] if (ref := tls_secret(ingress)) else []


@frozen
class BackendTls:
    fields: Mapping[str, Any] = field(default_factory=dict)  # of a Backend
    certificates: tuple[Certificate, ...] = ()
    refusal: str = ""


def backend_tls(ingress: Ingress, asked: Asked, last: Callable[[], Route | None]) -> BackendTls:
    """The published route, which `last` gives, stands in for a Secret that this run cannot see."""
    if not ingress.annotations:
        return BackendTls()
    maker, verifies = asked.maker, asks_for_verification(ingress.annotations)
    if not asks_for_backend_tls(ingress.annotations) or Feature.BACKEND_VERIFICATION not in maker.support.features:
        needed = "backend-protocol HTTPS or GRPCS, on the target haproxy"
        asked.warn_unused(() if verifies else BACKEND_TLS_NAMES, needed)
        return _refused(asked, f"it needs {needed}") if verifies else BackendTls()
    fields: dict[str, Any] = {}
    if _is_plain_host(name := asked.text("proxy-ssl-name").lower()):
        fields["sni"] = name
    elif verifies:
        return _refused(asked, "set proxy-ssl-name to the name in the backend's certificate")
    elif name not in ("", "$host"):
        asked.warn("proxy-ssl-name", "so the request's host is sent; write a host name")
    if not (verifies or asked.text("proxy-ssl-secret")):
        return BackendTls(fields)
    ref, published = tls_secret(ingress), last()
    secret = maker.snapshot.secrets.get(ref or "")
    if verifies:
        is_unseen = ref and not secret and (f"Secret/{ref}" in maker.snapshot.forbidden or not maker.snapshot.live)
        checks = (backend.verify for backend in (published.backends.values() if published and is_unseen else ()))
        bundle = secret.data.get("ca.crt", b"") if secret else b""
        authority = read_authority(bundle) if 0 < len(bundle) <= _MAX_CA_BYTES else None
        if not (check := ServerCheck(ca=authority.certificates) if authority else next(filter(None, checks), None)):
            return _refused(
                asked,
                "set proxy-ssl-secret to a Secret of its namespace that has a ca.crt in PEM, and that this run can "
                "read, which takes a publicKey on the balancer",
            )
        fields["verify"] = check
    if not ref:
        asked.warn("proxy-ssl-secret", "which has no effect; name a Secret of the Ingress's own namespace")
    if not ref or (secret and not secret.chain):
        return BackendTls(fields)
    lookup = sealed_secret(ref, maker.balancer_name, maker.balancer, maker.snapshot, published)
    if lookup.problem:
        asked.warn("proxy-ssl-secret", f"and {lookup.problem}")
    if not lookup.certificate:
        return BackendTls(fields)
    return BackendTls(fields | {"client_certificate": lookup.certificate.fingerprint}, (lookup.certificate,))


def _refused(asked: Asked, advice: str) -> BackendTls:
    name = spelling(asked.notes, "proxy-ssl-verify")
    if is_ignored(name, asked.maker.balancer):
        return BackendTls()
    return BackendTls(refusal=f"annotation {name} cannot be enforced, so nobody is let in; {advice}")


def external_backend(service: Service, port: str, maker: BackendMaker, fields: Mapping[str, Any]) -> Backend:
    """For an ExternalName. The balancer resolves it, and dials only what `externalBackends` allows. Raises Broken."""
    what, host = f"the backend Service {service.ref} is an ExternalName", service.external_name.lower().rstrip(".")
    ranges = maker.balancer.external_ranges(service.namespace)
    if Feature.EXTERNAL_NAMES not in maker.support.features:
        raise Broken(f"{what}; point it at a Service with endpoints")
    address = plain_address(host)
    if not ranges or (address and not maker.balancer.admits_external(service.namespace, address)):
        setting = f"balancers.{maker.balancer_name}.externalBackends"
        raise Broken(f"{what}; use a Service with endpoints, or have an operator add its addresses to {setting}")
    listed = service.find_port(port)
    target = listed.target_port if listed and isinstance(listed.target_port, int) else listed.port if listed else port
    if not (
        re.fullmatch("[0-9]{1,5}", str(target)) and 1 <= int(target) <= 65535 and (address or _is_plain_host(host))
    ):
        raise Broken(f"{what} for {quoted(host)}, port {quoted(port)}; give it a host name, and a port's number")
    if reason := maker.pod_policy.objection(address, int(target)):
        raise Broken(f"{what} for {host}, which {reason}; correct it")
    if address:
        endpoints = (Endpoint(address=address, port=int(target)),)
        return Backend(service=service.ref, service_port=port, endpoints=endpoints, **fields)
    barred = maker.pod_policy.barred_networks()
    external = External(host=host, port=int(target), allowed=networks_of(ranges), barred=barred)
    return Backend(service=service.ref, service_port=port, external=external, **fields)
