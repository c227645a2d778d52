"""Who may reach an object. What may restrict access and cannot be enforced closes the object to everyone."""

import ipaddress
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from exporter.model import annotations
from exporter.model.fields import canonical_network
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Namespaced, Service
from exporter.model.routes import Listener, Route, Rule, without_servers
from exporter.model.settings import Balancer
from exporter.sources.annotation_table import OFF, OTHERWISE, Outcome, Row, row_of

# These read annotations on the Service behind an Ingress too.
_READ_ON_BACKENDS = ("service-exporter", "unprefixed", "HAProxy", "Traefik", "Kong", "Contour")
_BACKEND_CONFIG = "cloud.google.com/backend-config"
_EVERYONE = {"0.0.0.0/0", "::/0"}
_LIKE_A_RESTRICTION = re.compile(
    r'(?i:allow|deny|white_?-?list|black_?-?list|block|acl|auth|cidr|source|restrict)[^"]{0,64}":|[.:][0-9a-f]*/\d{1,3}"'
)


@dataclass(frozen=True)
class Access:
    allowed: tuple[str, ...] = ()  # none: everyone
    denied: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()  # why it is closed, if it is
    warnings: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        return not (self.allowed or self.denied or self.refusals)

    def applied_to(self, route: Route, spared: Callable[[Rule], bool] = lambda rule: False) -> Route:
        """An older route keeps a list that its object has since dropped: holding never opens a route."""
        lists = {"source_ranges": self.allowed or route.source_ranges}
        route = route.model_copy(update=lists | {"denied_ranges": self.denied or route.denied_ranges})
        return with_blocked(route, lambda _, rule: not spared(rule)) if self.refusals else route


def annotated_access(found: Namespaced, balancer: Balancer) -> Access:
    """The findings for the annotations that we do not implement."""
    return _judged(found.annotations, found.kind, balancer, "")


def backend_access(service: Service, balancer: Balancer) -> Access:
    """The same for a Service that another object sends its traffic to."""
    read = {
        name: value
        for name, value in service.annotations.items()
        if annotations.controller_of(name) in _READ_ON_BACKENDS or name.endswith(_BACKEND_CONFIG)
    }
    return _judged(read, service.kind, balancer, f"on {service.ref}, ")


def is_ignored(name: str, balancer: Balancer) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in balancer.ignored_annotations)


def _judged(notes: Mapping[str, str], kind: str, balancer: Balancer, where: str) -> Access:
    refusals, warnings = [], []
    for name, row in _unimplemented(notes, kind, balancer):
        is_off = "".join(notes[name].lower().split()) in (*OFF, *row.unless)
        # A snippet or a login may hold a password, so no value is quoted.
        if row.outcome is Outcome.CLOSES and not is_off:
            refusals.append(
                f"{where}annotation {quoted(name)} may restrict access and is not enforced here, so nobody is let in; "
                f"{row.text}. If it is not needed, remove it, or have it listed in the balancer's ignoredAnnotations"
            )
        elif annotations.is_ours(name):
            warnings.append(f"{where}annotation {name} has no effect on this kind of object; remove it")
        elif not name.startswith(annotations.OURS):  # which `misspellings` reports
            advice = (OTHERWISE if row.outcome is Outcome.CLOSES else row).text
            warnings.append(f"{where}annotation {quoted(name)} has no effect here; {advice}")
    return Access(refusals=tuple(refusals), warnings=tuple(warnings))


def _unimplemented(notes: Mapping[str, str], kind: str, balancer: Balancer) -> Iterator[tuple[str, Row]]:
    for name in notes:
        row = row_of(name, kind)
        if row and row.outcome in (Outcome.WARNING, Outcome.CLOSES) and not is_ignored(name, balancer):
            yield name, row


def listed_clients(notes: Mapping[str, str], *names: str) -> tuple[str, ...]:
    """The addresses and CIDRs of a list, under any of its spellings. Raises Broken unless they all agree."""
    prefixes = (annotations.OURS, annotations.NGINX, annotations.UNPREFIXED)
    lists = {full: _networks(notes, full) for name in names for prefix in prefixes if (full := prefix + name) in notes}
    if len(set(lists.values())) > 1:
        raise Broken(f"annotations {' and '.join(lists)} list different clients, so nobody is let in; keep one")
    return next(iter(lists.values()), ())


def _networks(notes: Mapping[str, str], name: str) -> tuple[str, ...]:
    found = set()
    for text in notes[name].replace(",", " ").split() or [""]:
        try:
            found.add(canonical_network(text))
        except ValueError:
            raise Broken(
                f"annotation {name} lists {quoted(text)}, which is not an address or a CIDR, so nobody is let in; "
                'write a list such as "192.0.2.0/24, 198.51.100.7"'
            ) from None
    return tuple(sorted(found))


def unless_everyone(networks: tuple[str, ...]) -> tuple[str, ...]:
    """cert-manager gives each solver a list that allows everyone."""
    return () if _EVERYONE.issubset(networks) else networks


def is_within(network: str, limits: tuple[str, ...]) -> bool:
    inner = ipaddress.ip_network(network)
    outers = map(ipaddress.ip_network, limits)
    return any(inner.network_address in each and inner.broadcast_address in each for each in outers)


def attribute_warnings(attributes: Mapping[str, Any] | None, balancer: Balancer) -> list[str]:
    """Only the agent knows whether a template acts on an attribute, but a plan is read before the traffic moves."""
    if not attributes or is_ignored(annotations.CUSTOM_ATTRS, balancer):
        return []
    names = [name for name, value in attributes.items() if _LIKE_A_RESTRICTION.search(json.dumps({name: value}))]
    return [
        f"its custom attribute {quoted(name)} looks like a restriction, and protects nothing unless a template of the "
        "balancer enforces it; use source ranges, or once a template does, have "
        f"{annotations.CUSTOM_ATTRS} listed in the balancer's ignoredAnnotations"
        for name in names[:1]
    ]


def with_blocked(route: Route, should_block: Callable[[Listener, Rule], bool]) -> Route:
    """A blocked rule keeps its place, or a broader rule would serve its requests."""
    backends = dict(route.backends)

    def blocked(rule: Rule) -> Rule:
        backends[blocked_name(rule.backend)] = without_servers(route.backends[rule.backend])
        return blocked_rule(rule)

    listeners = [
        each.model_copy(
            update={"rules": tuple(blocked(r) if not r.blocked and should_block(each, r) else r for r in each.rules)}
        )
        for each in route.listeners
    ]
    used = sorted({rule.backend for each in listeners for rule in each.rules})
    if set(used) == route.backends.keys():
        return route.model_copy(update={"listeners": tuple(listeners)})
    return route.model_copy(update={"listeners": tuple(listeners), "backends": {name: backends[name] for name in used}})


def blocked_rule(rule: Rule) -> Rule:
    """A canary answers no request of its own, so it gives up its share instead."""
    change = {"blocked": True} if rule.canary is None else {"canary": 0}
    return rule.model_copy(
        update=change | {"backend": blocked_name(rule.backend), "passthrough": False, "strip_prefix": False}
    )


def blocked_name(backend: str) -> str:
    # No Service or port has an underscore in its name.
    return backend if backend.endswith("_blocked") else f"{backend}_blocked"
