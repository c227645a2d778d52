"""Who may reach an object. What may restrict access and cannot be enforced closes the object to everyone."""

import ipaddress
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from exporter.frozen import frozen
from exporter.model import annotations
from exporter.model.features import Closed, ErrorPages, Feature, Redirect, Rewrite, StripPrefix
from exporter.model.findings import Broken, quoted
from exporter.model.objects import GatewayRoute, Ingress, Namespaced, Service
from exporter.model.route import Listener, Route, Rule, backends_of, login_backends, without_servers
from exporter.model.settings import Balancer
from exporter.model.values import canonical_network
from exporter.sources.annotation_table import OFF, ON, OTHERWISE, Need, Outcome, Row, row_of
from exporter.sources.backends import asks_for_backend_tls
from exporter.sources.base import route_attributes

# These read annotations on the Service behind an Ingress too.
_READ_ON_BACKENDS = ("service-exporter", "unprefixed", "HAProxy", "Traefik", "Kong", "Contour")
_BACKEND_CONFIG = "cloud.google.com/backend-config"
PRE_SHARED = "ingress.gcp.kubernetes.io/pre-shared-cert"
_REDIRECTS = ("permanent-redirect", "temporal-redirect")
_EVERYONE = {"0.0.0.0/0", "::/0"}
# How the names of ours end.
_PROTECTIONS = (
    "-source-range",
    "ssl-redirect",
    "ssl-passthrough",
    "proxy-ssl-verify",
    *annotations.LOGIN_NAMES,
    *annotations.LIMIT_NAMES,
)


@frozen
class Access:
    allowed: tuple[str, ...] = ()  # none: everyone
    denied: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()  # why it is closed, if it is
    warnings: tuple[str, ...] = ()
    has_login: bool = False

    @property
    def is_open(self) -> bool:
        return not (self.allowed or self.denied or self.refusals or self.has_login)

    def applied_to(self, route: Route, spared: Callable[[Rule], bool] = lambda rule: False) -> Route:
        """An older route keeps a list that its object has since dropped: holding never opens a route."""
        route = route.with_clients(self.allowed or route.source_ranges, self.denied or route.denied_ranges)
        return with_blocked(route, lambda _, rule: not spared(rule)) if self.refusals else route


def annotated_access(subject: Namespaced, balancer: Balancer) -> Access:
    """The findings for the annotations that we do not implement."""
    notes = subject.annotations
    access = _judged(notes, subject.kind, balancer, "", _needs_met(subject))
    return replace(access, refusals=(*access.refusals, *_attribute_refusals(notes, balancer)))


def ingress_access(ingress: Ingress, balancer: Balancer) -> Access:
    access = annotated_access(ingress, balancer)
    logins = (annotations.spelling(ingress.annotations, name) for name in ("auth-url", "auth-type", "auth-tls-secret"))
    if any(ingress.annotations.get(name, "") not in OFF and not is_ignored(name, balancer) for name in logins):
        access = replace(access, has_login=True)
    access = replace(access, refusals=(*access.refusals, *_unsupported_redirects(ingress.annotations, balancer)))
    has_tls = ingress.tls or balancer.support.takes_pre_shared
    if ingress.annotations.get(PRE_SHARED) and not (has_tls or is_ignored(PRE_SHARED, balancer)):
        refusal = f"annotation {PRE_SHARED} gives it no TLS here, so nobody is let in; use a Secret in spec.tls"
        access = replace(access, refusals=(*access.refusals, refusal))
    try:
        allowed = listed_clients(ingress.annotations, "allowlist-source-range", "whitelist-source-range")
        denied = listed_clients(ingress.annotations, "denylist-source-range")
    except Broken as problem:
        return replace(access, refusals=access.refusals + problem.reasons)
    return replace(access, allowed=_unless_everyone(allowed), denied=denied)


def _unsupported_redirects(notes: Mapping[str, str], balancer: Balancer) -> Iterator[str]:
    """The backend was not meant to get these requests."""
    for ending in () if Feature.REDIRECT_TO_URL in balancer.support.features else _REDIRECTS:
        if notes.get(name := annotations.spelling(notes, ending), "") not in OFF and not is_ignored(name, balancer):
            yield f"the target {balancer.target} cannot do annotation {name}, so nobody is let in; remove it"


def backend_access(service: Service, balancer: Balancer, sender: Namespaced | None = None) -> Access:
    """The same for a Service that another object sends its traffic to."""
    read = {
        name: value
        for name, value in service.annotations.items()
        if annotations.controller_of(name) in _READ_ON_BACKENDS or name.endswith(_BACKEND_CONFIG)
    }
    speaks_tls = all((port.app_protocol or "").lower() == "https" for port in service.ports)
    met = tuple(Need) if speaks_tls else _needs_met(sender or service)
    return _judged(read, service.kind, balancer, f"on {service.ref}, ", met)


def _needs_met(subject: Namespaced) -> list[Need]:
    if isinstance(subject, GatewayRoute) and subject.kind in ("HTTPRoute", "GRPCRoute"):
        return []
    if not isinstance(subject, Ingress):
        return [Need.BACKEND_TLS]  # it is asked of an Ingress's traffic, and no other route ends a client's TLS for it
    notes = subject.annotations
    if annotations.BOOLEANS.get(notes.get(annotations.spelling(notes, "ssl-passthrough"), "")):
        return list(Need)
    met = {Need.BACKEND_TLS: asks_for_backend_tls(notes), Need.CERTIFICATE: bool(subject.tls)}
    return [need for need in Need if met[need]]


def is_ignored(name: str, balancer: Balancer) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in balancer.ignored_annotations)


def _judged(notes: Mapping[str, str], kind: str, balancer: Balancer, where: str, met: Collection[Need]) -> Access:
    refusals, warnings = [], []
    for name, row in _unimplemented(notes, kind, balancer):
        is_off = notes[name] in OFF or (row.unless and notes[name] in row.unless) or row.need in met
        # An option such as hsts-max-age asks for nothing while its own switch is off.
        is_off = is_off or ("/hsts-" in name and notes.get(name.partition("/hsts-")[0] + "/hsts", "on") in OFF)
        # A snippet or a login may hold a password, so no value is quoted.
        if row.outcome is Outcome.CLOSES and not is_off:
            refusals.append(
                f"{where}annotation {quoted(name)} may restrict access and is not enforced here, so nobody is let in; "
                f"{_snippet_advice(name, notes[name]) or row.text}. If it is not needed, remove it, or have it "
                "listed in the balancer's ignoredAnnotations"
            )
        elif annotations.is_ours(name):
            warnings.append(f"{where}annotation {name} has no effect on this kind of object; remove it")
        elif "exporter" not in name:  # which `misspellings` reports
            advice = (OTHERWISE if row.outcome is Outcome.CLOSES else row).text
            warnings.append(f"{where}annotation {quoted(name)} has no effect here; {advice}")
    return Access(refusals=tuple(refusals), warnings=tuple(warnings))


def _unimplemented(notes: Mapping[str, str], kind: str, balancer: Balancer) -> Iterator[tuple[str, Row]]:
    for name in notes:
        row = row_of(name, notes[name], kind)
        if (meant := annotations.intended_name(name)) and meant.endswith(_PROTECTIONS):
            row = Row(Outcome.CLOSES, (), name, f"spell it {meant}")
        if row and row.outcome in (Outcome.WARNING, Outcome.CLOSES) and not is_ignored(name, balancer):
            yield name, row


def with_protections_on(notes: Mapping[str, str]) -> dict[str, str]:
    """For a held route. A switch such as `force-ssl-redirect: "yes"` breaks its Ingress, but its meaning is plain."""
    plain = dict(notes)
    for name, value in notes.items():
        if name.endswith(("ssl-redirect", "ssl-passthrough")) and value in ON:
            plain[name] = "true"
        elif name.endswith("allow-http") and value in OFF:
            plain[name] = "false"
    return plain


def listed_clients(notes: Mapping[str, str], *names: str) -> tuple[str, ...]:
    """The addresses and CIDRs of a list, under any of its spellings. Raises Broken unless they all agree."""
    prefixes = (annotations.OURS, annotations.NGINX, annotations.UNPREFIXED)
    lists = {full: _networks(notes, full) for name in names for prefix in prefixes if (full := prefix + name) in notes}
    if len(set(lists.values())) > 1:
        raise Broken(f"annotations {' and '.join(lists)} list different clients, so nobody is let in; keep one")
    return next(iter(lists.values()), ())


def _networks(notes: Mapping[str, str], name: str) -> tuple[str, ...]:
    networks = set()
    for text in notes[name].replace(",", " ").split() or [""]:
        try:
            networks.add(canonical_network(text))
        except ValueError:
            raise Broken(
                f"annotation {name} lists {quoted(text)}, which is not an address or a CIDR, so nobody is let in; "
                'write a list such as "192.0.2.0/24, 198.51.100.7"'
            ) from None
    return tuple(sorted(networks))


def _unless_everyone(networks: tuple[str, ...]) -> tuple[str, ...]:
    """cert-manager gives each solver a list that allows everyone."""
    return () if _EVERYONE.issubset(networks) else networks


def is_within(network: str, limits: tuple[str, ...]) -> bool:
    inner = ipaddress.ip_network(network)
    outers = map(ipaddress.ip_network, limits)
    return any(inner.network_address in outer and inner.broadcast_address in outer for outer in outers)


def _attribute_refusals(notes: Mapping[str, str], balancer: Balancer) -> list[str]:
    if annotations.CUSTOM_ATTRS not in notes:
        return []
    try:
        return _unenforced(annotations.custom_attributes(notes) or {}, balancer)
    except Broken:
        return [
            f"its custom attribute {quoted(name)} may restrict access and cannot be read, so nobody is let in; "
            "correct the JSON"
            for name in _restricting_in_text(notes[annotations.CUSTOM_ATTRS])[:1]
        ]


def _unenforced(attributes: Mapping[str, object], balancer: Balancer) -> list[str]:
    """Only the agent has the templates, so the operator has to say that one acts on the attributes."""
    return [
        f"its custom attribute {quoted(name)} may restrict access and no template is known to enforce it, so nobody "
        "is let in; use source ranges, or once a template enforces it, have "
        f"{annotations.CUSTOM_ATTRS} listed in the balancer's ignoredAnnotations"
        for name in ([] if is_ignored(annotations.CUSTOM_ATTRS, balancer) else _restricting(attributes)[:1])
    ]


def with_restricting_attributes(subject: Namespaced, route: Route, balancer: Balancer) -> Route:
    """An older route, with the attributes by which its object now restricts it, or closed if nothing enforces them."""
    try:
        asked = annotations.custom_attributes(subject.annotations) or {}
    except Broken:
        return with_blocked(route, lambda *_: True) if _unenforced(route.attributes, balancer) else route
    restrictions = {name: asked[name] for name in _restricting(asked)}
    return route.model_copy(update={"attributes": route.attributes | route_attributes(restrictions)})


def with_blocked(route: Route, should_block: Callable[[Listener, Rule], bool]) -> Route:
    """A blocked rule keeps its place, or a broader rule would serve its requests."""
    backends = dict(route.backends)

    def blocked(rule: Rule) -> Rule:
        backends[blocked_name(rule.backend)] = without_servers(route.backends[rule.backend])
        return blocked_rule(rule)

    listeners = [
        listener.model_copy(
            update={
                "rules": tuple(blocked(r) if not r.blocked and should_block(listener, r) else r for r in listener.rules)
            }
        )
        for listener in route.listeners
    ]
    used = sorted(backends_of(listeners) | login_backends(route.filters))
    if set(used) == route.backends.keys():
        return route.model_copy(update={"listeners": tuple(listeners)})
    return route.model_copy(update={"listeners": tuple(listeners), "backends": {name: backends[name] for name in used}})


def blocked_rule(rule: Rule) -> Rule:
    """A canary answers no request of its own, so it gives up its share instead."""
    kept = tuple(
        given for given in rule.filters if not isinstance(given, StripPrefix | Rewrite | Redirect | ErrorPages)
    )
    bare = rule.sent_to(blocked_name(rule.backend)).model_copy(
        update={"filters": kept, "standby": None, "steering": ()}
    )
    if rule.canary is not None:
        return bare.model_copy(update={"canary": 0})
    return bare.model_copy(update={"passthrough": False}).with_filter(Closed())


def blocked_name(backend: str) -> str:
    # No Service or port has an underscore in its name.
    return backend if backend.endswith("_blocked") else f"{backend}_blocked"


# Which custom attributes ask for a restriction. They are free JSON, so their names and values have to tell.

_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")
_KEY = re.compile(r"""(\w[-\w.]{0,99})["']?\s{0,9}:""")
_LISTS = re.compile(
    r"\b((ip)?(allow|white|deny|black|block) ?list(s|ed)?|acls?|source (range|cidr)s?|rate ?limits?|ip ?filters?)\b"
)
# A name restricts if it has one of the first words, and nothing but the second ones besides. So `allowed_ips` and
# `basicAuth` do, and `allow_websockets`, `block_size` and `author` do not.
_VERBS = re.compile(
    "allow|allowed|permit|permitted|deny|denied|block|blocked|ban|banned|restrict|restricted|trusted|only|auth|authn|authz"
    "|authentication|authorization|authorized|basicauth|oauth|oidc|jwt|mtls|sso|htpasswd"
)
_SUBJECTS = re.compile(
    "(ip|ipv|cidr|range|net|network|subnet|source|src|client|addr|host|user|group|role|method|path|key|secret|token)s?"
    "|address(es)?|country|countries|from|to|by|access|internal|office|vpn|basic|forward|external|require|requires|required"
    "|enable|enabled|type|url|issuer"
)
# Under these, even one address is a list of clients.
_CLIENTS = re.compile(
    r"\b(allow\w*|permit\w*|deny|denied|block(ed)?|restrict\w*|only|access|sources?|clients?)\b|^(cidrs?|ranges?)$"
)
_GRANTS = re.compile(r"(allow|permit)(t?ed)?\b(?! list)")
_ADMITS = re.compile(r"\b(allow|permit|white|acl|source|only)")
_OFF = (None, 0, "", "false", "off", "no", "none", "disabled")
_WORDS_FOR_EVERYONE = ("true", "*", "all", "any", "0.0.0.0/0", "::/0")


def _restricting(attributes: Mapping[str, Any]) -> list[str]:
    return [name for name, value in attributes.items() if _restricts(name, value)]


def _restricting_in_text(text: str) -> list[str]:
    """For an annotation that is not valid JSON."""
    return [name for name in _KEY.findall(text) if _is_restriction(_words(name))]


def _restricts(name: str, value: Any, about_clients: bool = False) -> bool:
    words = _words(name)
    if {"cors", "proxies"} & set(words.split()):  # CORS only opens, and proxies are no clients
        return False
    if _is_restriction(words):
        return not _asks_nothing(words, value)
    about_clients = about_clients or bool(_CLIENTS.search(words))
    if isinstance(value, dict):
        return any(_restricts(key, item, about_clients) for key, item in value.items())
    if any(_restricts("", item, about_clients) for item in _as_list(value) if isinstance(item, dict | list)):
        return True
    networks = list(_networks_named(value))
    is_range_list = (isinstance(value, list) or len(networks) > 1) and any("/" in network for network in networks)
    return (about_clients or is_range_list) and any(network not in _WORDS_FOR_EVERYONE for network in networks)


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _is_restriction(words: str) -> bool:
    others = [word for word in words.split() if not _SUBJECTS.fullmatch(word)]
    return bool(_LISTS.search(words) or (others and all(map(_VERBS.fullmatch, others))))


def _asks_nothing(words: str, value: Any) -> bool:
    items = [item.lower() if isinstance(item, str) else item for item in _as_list(value)]
    if isinstance(value, dict):
        return not value or value.get("enabled") in (False, "false")
    if isinstance(value, bool):
        return value == bool(_GRANTS.match(words))  # `"allow_external": true`, or `"allowlist": false`
    if value is not None and _ADMITS.search(words):  # so an empty list admits nobody
        return bool(items) and all(item in _WORDS_FOR_EVERYONE for item in items)
    return all(item in _OFF for item in items)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _networks_named(value: Any) -> Iterator[str]:
    for item in _as_list(value):
        for text in item.replace(",", " ").split() if isinstance(item, str) else ():
            try:
                canonical_network(text)
            except ValueError:
                continue
            yield text


# What to use in the place of an nginx snippet. Its text may hold a password, so none of it is repeated.

_MOST_READ = 65_536
_JOBS = {
    r"access-control-allow": "enable-cors",
    r"strict-transport-security": "the balancer's hsts",
    r"\b(more_set_headers|add_header|more_clear_headers|proxy_hide_header)\b": "the balancer's responseHeaders",
    r"\bproxy_set_header\s+host\b": "upstream-vhost",
    r"\bproxy_set_header\s+x-forwarded-prefix\b": "x-forwarded-prefix",
    r"\bproxy_set_header\s+(upgrade|connection)\b": "nothing, for WebSockets",
    r"\bproxy_set_header\s+(?!host\b|upgrade\b|connection\b|x-forwarded-prefix\b)\w": "the balancer's requestHeaders",
    r"\brewrite\s": "rewrite-target",
    r"\breturn\s+30[18]\b": "permanent-redirect or from-to-www-redirect",
    r"\breturn\s+30[237]\b": "temporal-redirect or app-root",
    r"\ballow\s+[0-9a-f:.]+[/;]|\bdeny\s+all\b": "allowlist-source-range",
    r"\bdeny\s+[0-9a-f:.]+[/;]": "denylist-source-range",
    r"\bauth_request\b": "auth-url",
    r"\bauth_request_set\b": "auth-response-headers",
    r"\bauth_basic\b": "auth-type",
    r"\bssl_(verify_client|client_)": "auth-tls-secret",
    r"\blimit_req\b": "limit-rps",
    r"\blimit_conn\b": "limit-connections",
    r"\bclient_max_body_size\b": "proxy-body-size",
    r"\b(proxy|grpc)_(read|send)_timeout\b": "proxy-read-timeout",
    r"\bproxy_ssl_": "proxy-ssl-secret and proxy-ssl-name",
    r"\berror_page\b": "custom-http-errors",
    r"\bserver_name\s": "server-alias",
}


def _snippet_advice(name: str, value: str) -> str | None:
    """None for an annotation that is no snippet, or does nothing that another one does."""
    text = value[:_MOST_READ].lower() if "snippet" in name.lower() else ""
    replacements = [replacement for directive, replacement in _JOBS.items() if re.search(directive, text)]
    return f"no snippet is run, so in its place use {', and '.join(replacements)}" if replacements else None
