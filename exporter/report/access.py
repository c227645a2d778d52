"""Whom a rule lets through to a backend, and how one such access is more open than another."""

import ipaddress
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from exporter.frozen import frozen
from exporter.haproxy.backends import Ranges
from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.lookup import ServedBackend, ServedRule
from exporter.haproxy.table import Frontend
from exporter.model.features import BodyLimit, ClientCertificate, Feature, Filter, Login, RateLimit, Redirect
from exporter.model.findings import listed
from exporter.model.logins import Rate
from exporter.model.route import ClientCheck
from exporter.model.values import RoutePart

REFUSED = "refused"
# Of a filter's fields, those that follow a Secret's contents, differ from run to run, or only word an answer.
_INCIDENTAL = ("sealed", "recipients", "fingerprint", "revoked", "realm", "error_page", "sign_in")

Span = tuple[int, int]  # of addresses, without its end. IPv6 comes after IPv4 and a gap.
_IPV6 = 2**33
_EVERYONE = [(0, 2**32), (_IPV6, _IPV6 + 2**128)]


class Check(NamedTuple):
    """Something other than its address that a client must pass."""

    words: str
    terms: str = ""


@frozen
class Access:
    answer: str = ""  # how the balancer answers every request itself, if it does
    lists: frozenset[Ranges] = frozenset()
    filters: frozenset[Filter] = frozenset()
    listener_checks: frozenset[Check] = frozenset()

    @cached_property
    def clients(self) -> list[Span]:
        spans = _EVERYONE
        for ranges in self.lists:
            outsiders = _without(_EVERYONE, map(_span, ranges.allowed)) if ranges.allowed else []
            spans = _without(spans, [*outsiders, *map(_span, ranges.denied)])
        return spans

    @cached_property
    def checks(self) -> frozenset[Check]:
        return self.listener_checks.union(map(_check_of, self.filters))

    @property
    def terms(self) -> str:
        """Equal in every run and cluster that has the same access."""
        return json.dumps([self.answer, self.clients, sorted(self.checks)])


def access_to(backend: ServedBackend, rule: ServedRule, frontend: Frontend) -> Access:
    """A canary, a mirror or a second backend is behind the restrictions of its cluster's first backend too."""
    first = first_backends(rule)[backend.cluster]
    # The merge has put HAProxy's names into a route's filters, and those differ between clusters.
    as_stored = {type(given): given for given in first.source.route.request_filters}
    filters = [as_stored.get(type(given), given) for given in first.part.handling.filters]
    filters += backend.source.route.request_filters if backend.canary else ()
    if rule.blocked:
        return Access(REFUSED)
    if rule.redirect_port:
        return Access("redirected to HTTPS")
    if any(isinstance(given, Redirect) for given in filters):
        return Access("redirected")
    return Access(
        lists=frozenset([*first.part.handling.ranges, *backend.part.handling.ranges]),
        filters=frozenset(given for given in filters if given.restricts and not _is_optional(given)),
        listener_checks=frozenset(_listener_checks(rule, frontend)),
    )


def first_backends(rule: ServedRule) -> dict[str, ServedBackend]:
    """By cluster."""
    return {backend.cluster: backend for backend in reversed(rule.backends)}


def client_check_of(frontend: Frontend) -> ClientCheck | None:
    return frontend.client_check if isinstance(frontend, GatewayFrontend) else None


def _is_optional(given: Filter) -> bool:
    return isinstance(given, ClientCertificate) and given.mode != "required"


def _listener_checks(rule: ServedRule, frontend: Frontend) -> Iterator[Check]:
    if (check := client_check_of(frontend)) and not check.optional:
        yield Check(Feature.CLIENT_CERTIFICATES.words, check.ca)
    if rule.match == "passthrough":  # Its server may be the one that checks clients.
        yield Check("TLS that only its server ends")


def _check_of(given: Filter) -> Check:
    return Check(given.feature.words, _terms(given))


def _terms(part: RoutePart) -> str:
    return json.dumps(_essentials(part.model_dump(by_alias=False, exclude_defaults=True)))


def _essentials(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _essentials(content) for name, content in value.items() if name not in _INCIDENTAL}


def openings(old: Access, new: Access) -> list[str]:
    """What lets a request through `new` that `old` would stop. A check that differs may do so, and so it counts."""
    if new.answer or new == old:
        return []
    if old.answer:
        return [f"is no longer {old.answer}"]
    changes = []
    if gained := _without(new.clients, old.clients):
        changes.append(_nearly_everyone(new) or f"also admits {_networks_text(gained)}")
    kept = {check.words for check in new.checks}
    for words in _unmet(old, new):
        changes.append(f"loosens or replaces {words}" if words in kept else f"no longer has {words}")
    return changes


def shortfalls(ours: Access, theirs: Access) -> list[str]:
    """The same as `openings`, for a cluster that has not changed."""
    if ours.answer or theirs.answer:  # One cluster's refusal or redirect holds for all.
        return []
    lacks = [f"lacks {words}" for words in _unmet(ours, theirs)]
    if not (extra := _without(theirs.clients, ours.clients)):
        return lacks
    return [_nearly_everyone(theirs) or f"admits {_networks_text(extra)}", *lacks]


def _nearly_everyone(access: Access) -> str | None:
    """Without an allow list, it is shorter to say who is refused."""
    if not (refused := _without(_EVERYONE, access.clients)):
        return "admits everyone"
    return None if any(ranges.allowed for ranges in access.lists) else f"admits everyone but {_networks_text(refused)}"


def _unmet(old: Access, new: Access) -> list[str]:
    """The checks of `old` that `new` has neither as they were nor in a stricter form."""
    tightened = {_check_of(then) for then in old.filters for now in new.filters if _is_stricter(now, then)}
    return sorted({check.words for check in old.checks - new.checks - tightened})


def _is_stricter(new: Filter, old: Filter) -> bool:
    match new, old:
        case BodyLimit() as now, BodyLimit() as then:
            return now.most_bytes <= then.most_bytes
        case RateLimit() as now, RateLimit() as then:
            rates = _is_within(now.per_second, then.per_second) and _is_within(now.per_minute, then.per_minute)
            at_once = not then.at_once or (now.at_once or math.inf) <= then.at_once
            return rates and at_once and not added_networks(then.exempt, now.exempt)
        case Login() as now, Login() as then:
            needs = _means(now) <= _means(then) if then.either else not now.either and _means(now) >= _means(then)
            return needs and not added_networks(then.exempt, now.exempt)
    return False


def _is_within(new: Rate | None, old: Rate | None) -> bool:
    return not old or bool(new and new.requests <= old.requests and new.burst <= old.burst)


def _means(login: Login) -> set[str]:
    return {_terms(means) for means in (login.passwords, login.service) if means}


def _span(text: str) -> Span:
    network = ipaddress.ip_network(text)
    start = int(network.network_address) + (_IPV6 if network.version == 6 else 0)
    return start, start + network.num_addresses


def _without(spans: Iterable[Span], holes: Iterable[Span]) -> list[Span]:
    """`spans` are sorted and apart."""
    left, ahead = [], deque(sorted(holes))
    for start, end in spans:
        while ahead and ahead[0][0] < end:
            hole_start, hole_end = ahead[0]
            if hole_start > start:
                left.append((start, hole_start))
            start = max(start, hole_end)
            if hole_end > end:
                break
            ahead.popleft()
        if start < end:
            left.append((start, end))
    return left


def _networks_text(spans: Iterable[Span]) -> str:
    networks: list[str] = []
    for start, end in spans:
        address, offset = (ipaddress.IPv6Address, _IPV6) if start >= _IPV6 else (ipaddress.IPv4Address, 0)
        networks += map(str, ipaddress.summarize_address_range(address(start - offset), address(end - 1 - offset)))
    return listed(networks)


def added_networks(old: Iterable[str], new: Iterable[str]) -> str:
    """In words. It is empty if `old` covers `new`."""
    wanted = _without(_EVERYONE, _without(_EVERYONE, map(_span, new)))
    return _networks_text(_without(wanted, map(_span, old)))
