"""What a change makes reachable by more clients than before, and whether an approval names it.

It merges the balancers' keys as an agent does, before and after, and asks two questions of the rules that differ:

1. Does a request that met one rule now meet a more open one?
2. Is an object or a Service now reached in a way that is more open than all that it had, or on another balancer?

Both are asked of the fleet, and again of this cluster alone. While another cluster still has a restricted rule, its
loss here opens nothing, but the same pull request is about to be applied there too.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import NamedTuple

from exporter.frozen import frozen
from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.lookup import ClientRequest, ServedBackend, ServedRule, find_rule, served_rule
from exporter.haproxy.memo import once_for_each
from exporter.haproxy.merge import Merger
from exporter.haproxy.reader import Documents, Reader
from exporter.haproxy.sites import Door
from exporter.haproxy.table import Frontend, Merged
from exporter.model.annotations import APPROVE_EXPOSURE
from exporter.model.codec import decode_claims
from exporter.model.findings import listed
from exporter.model.keys import parse_key
from exporter.model.match import RuleKey, gateway_names_for, gateway_sites_for, is_challenge, names_for
from exporter.model.objects import Ingress, Namespaced, Snapshot
from exporter.model.published import Entry
from exporter.model.settings import Settings
from exporter.pipeline import Run
from exporter.planner.guards import EXPOSURE, digest
from exporter.planner.hosts import applied
from exporter.planner.result import Plan
from exporter.report.access import (
    REFUSED,
    Access,
    access_to,
    added_networks,
    client_check_of,
    first_backends,
    openings,
    shortfalls,
)
from exporter.sources.registry import SOURCES

Values = Mapping[str, str]


class Widening(NamedTuple):
    object: str  # which gets the requests
    balancer: str
    change: str  # follows the URL
    url: str
    terms: tuple[str, ...]  # all that an approval is tied to, beside the object, the balancer and the URL
    former: str = ""  # the object that got the requests, if that was another


class _Lag(NamedTuple):
    """Another cluster serves a URL more openly than this one now does."""

    cluster: str
    balancer: str
    shortfall: str
    url: str


@frozen
class _Table:
    """One balancer, or one of the separate load balancers that a cloud builds for it."""

    balancer: str
    old: Merged
    new: Merged
    closed_doors: frozenset[Door]  # those that had a Gateway's closed listener

    @cached_property
    def frontends(self) -> list[tuple[Frontend, Frontend]]:
        """Each that there is now, after its old form, which may have no rules."""
        old = {frontend.name: frontend for frontend in self.old.frontends}
        return [(old.get(new.name) or Frontend(new.socket, new.protocol), new) for new in self.new.frontends]


class _Way(NamedTuple):
    """How requests reach one backend."""

    balancer: str
    rule: ServedRule
    backend: ServedBackend
    access: Access

    @property
    def object(self) -> str:
        return self.backend.source.route.object

    @property
    def service(self) -> tuple[str, str]:
        return self.backend.backend.service, self.backend.backend.service_port


def _compare(settings: Settings, before: Values, after: Values) -> tuple[list[Widening], list[_Lag]]:
    """`before` and `after` are every cluster's keys."""
    changed = (parse_key(settings.kv_prefix, key) for key, _ in before.items() ^ after.items())
    if not before or not any(place and place.part in ("routes", "config") for place in changed):
        return [], []
    alone = _tables(settings, before, after, with_others=False)
    has_others = any(
        place.cluster != settings.cluster_id for key in after if (place := parse_key(settings.kv_prefix, key))
    )
    fleet = _tables(settings, before, after, with_others=True) if has_others else alone
    widenings = {_identity(widening): widening for table in fleet for widening in _opened_requests(table)}
    for widening in (widening for table in alone if has_others for widening in _opened_requests(table)):
        later = widening._replace(change=f"{widening.change}, once the other clusters make the same change")
        widenings.setdefault(_identity(widening), later)
    told = {(widening.object, widening.balancer, widening.url) for widening in widenings.values()}
    new_ways = (way for way in _new_ways(alone) if (way.object, way.balancer, way.url) not in told)
    proxies = (widening for table in alone for widening in _new_proxies(table))
    lags = {lag for table in fleet if has_others for lag in _lags(table, settings.cluster_id)}
    return sorted({*widenings.values(), *new_ways, *proxies}), sorted(lags)


def _identity(widening: Widening) -> Hashable:
    return widening.object, widening.balancer, widening.url, widening.terms


def _tables(settings: Settings, before: Values, after: Values, with_others: bool) -> list[_Table]:
    old, new = (_by_table(settings, values, with_others) for values in (before, after))
    tables = []
    for name, route in sorted(old.keys() | new.keys()):
        # One merger for both, so that a rule that has not changed is the same object.
        reader, merger = Reader(settings.kv_prefix, name), Merger()
        documents = reader.read(old.get((name, route), {}))
        closed, then = _closed_doors(documents), merger.merge(documents)
        now = merger.merge(reader.read(new.get((name, route), {})))
        tables.append(_Table(settings.classes.get(name, name), then, now, closed))
    return tables


def _closed_doors(documents: Documents) -> frozenset[Door]:
    return frozenset(
        Door(source.config.endpoint_of(listener), listener.protocol)
        for source in documents.sources
        for listener in source.route.listeners
        if listener.closed
    )


def _by_table(settings: Settings, values: Values, with_others: bool) -> dict[tuple[str, str], dict[str, str]]:
    """By the balancer's name, and the key of the route for which a cloud builds a load balancer of its own."""
    tables: dict[tuple[str, str], dict[str, str]] = {}
    shared: dict[str, dict[str, str]] = {}
    for key, value in values.items():
        if not (place := parse_key(settings.kv_prefix, key)):
            continue
        balancer = settings.balancers.get(settings.classes.get(place.balancer, ""))
        is_shared = with_others and balancer and not balancer.support.one_cluster
        if place.cluster != settings.cluster_id and not is_shared:
            continue
        if place.part != "routes":
            shared.setdefault(place.balancer, {})[key] = value
        else:
            route = decode_claims(value) if not balancer or balancer.support.allocates_addresses else None
            tables.setdefault((place.balancer, key if route and route.leases else ""), {})[key] = value
    return {(name, key): shared.get(name, {}) | routes for (name, key), routes in tables.items()}


def _opened_requests(table: _Table) -> Iterator[Widening]:
    for old, new in table.frontends:
        yield from _opened_listeners(table, old, new)
        for host, then, now in _rule_changes(table, old, new) if old.targets and old is not new else ():
            formers = first_backends(then)
            for backend in first_backends(now).values():
                access = access_to(backend, now, new)
                compared = [formers[backend.cluster]] if backend.cluster in formers else formers.values()
                ways = [_Way(table.balancer, then, former, access_to(former, then, old)) for former in compared]
                nearest, changes = _nearest(ways, access)
                # The balancer's own page for unknown hosts is no loss of a redirect.
                is_harmless = backend.source.route.kind == "Default" and nearest.access.answer not in ("", REFUSED)
                if changes and not is_harmless and not _is_solver(now):
                    url = _url(now, host, max(then.path, now.path, key=len))
                    former = nearest.object if nearest.object != now.object else ""
                    cause = f", since it goes here in place of {former}" if former else ""
                    terms = (nearest.access.terms, access.terms)
                    yield Widening(now.object, table.balancer, " and ".join(changes) + cause, url, terms, former)


def _opened_listeners(table: _Table, old: Frontend, new: Frontend) -> Iterator[Widening]:
    """A Gateway's closed listener had no rules to compare with."""
    closed = Access(REFUSED)
    keys = (key for key in new.targets if key not in old.targets and _was_closed(table, old, key.host))
    for way in _ways(table, table.new, new, keys):
        for change in openings(closed, way.access):
            url = _url(way.rule, way.rule.host, way.rule.path)
            yield Widening(way.object, table.balancer, change, url, (closed.terms, way.access.terms))


def _was_closed(table: _Table, old: Frontend, host: str | None) -> bool:
    if not isinstance(old, GatewayFrontend):  # A closed TCP or UDP listener has no frontend.
        return Door(old.socket, old.protocol) in table.closed_doors
    sites = gateway_sites_for(old.listeners, host)
    return bool(sites) and old.listeners[sites[-1]].mode == "closed"


def _nearest(ways: Iterable[_Way], access: Access) -> tuple[_Way, list[str]]:
    """The old way that is most like `access`, and how that is more open."""
    compared = ((way, openings(way.access, access)) for way in ways)
    return min(compared, key=lambda pair: (bool(pair[1]), bool(pair[0].access.answer), len(pair[1]), pair[1]))


def _rule_changes(table: _Table, old: Frontend, new: Frontend) -> Iterator[tuple[str | None, ServedRule, ServedRule]]:
    """For requests that may fare otherwise: their host as a rule names it, the rule that they met, and the new one."""
    for key in [*_changed_keys(old, new), *(old.targets.keys() - new.targets.keys())]:
        # No plain request meets a rule with conditions, so such a rule is compared with what lies behind it.
        if key.when or (key in old.targets and key in new.targets):
            then, now = _at(table.old, old, key), _at(table.new, new, key)
            if then and now:
                yield key.host, then, now
    # A host that gains or loses a rule may also hand over, or take, any path of its own or of a broader host.
    paths: dict[str | None, set[str]] = {}
    for key in old.targets.keys() | new.targets.keys():
        paths.setdefault(key.host, set()).update(_samples(key))
    for host in {key.host for key in _reshaped(old, new)} | (old.fenced ^ new.fenced):
        for path in {path for name in gateway_names_for(host) for path in paths.get(name, ())}:
            if (then := _met(table.old, old, host, path)) and (now := _met(table.new, new, host, path)):
                yield host, then, now


def _changed_keys(old: Frontend, new: Frontend) -> list[RuleKey]:
    """Of the rules that there are now. A port's check of its clients bears on all of them."""
    is_rechecked = client_check_of(old) != client_check_of(new)
    return [key for key, rule in new.targets.items() if is_rechecked or old.targets.get(key) is not rule]


def _reshaped(old: Frontend, new: Frontend) -> set[RuleKey]:
    """The rules that come, go, or take other paths than they did."""
    then, now = ({(key, rule.partial) for key, rule in side.targets.items()} for side in (old, new))
    return {key for key, _ in then ^ now}


def _samples(key: RuleKey) -> list[str]:
    """The paths that tell the rule from its neighbours. The first is one that it matches."""
    return [key.path] if key.match == "exact" else [f"{key.path}/~", key.path or "/", f"{key.path or '/'}~"]


def _at(merged: Merged, frontend: Frontend, key: RuleKey) -> ServedRule | None:
    if rule := frontend.targets.get(key):
        return served_rule(merged, frontend, rule)
    return _met(merged, frontend, key.host, _samples(key)[0])


def _met(merged: Merged, frontend: Frontend, host: str | None, path: str) -> ServedRule | None:
    return find_rule(merged, ClientRequest(*frontend.socket, frontend.protocol, host or "", path)).rule


def _is_solver(rule: ServedRule) -> bool:
    return is_challenge(f"{rule.path}/")


def _url(rule: ServedRule, host: str | None, path: str) -> str:
    """Without the address, which may differ between the clusters that one approval is for."""
    port = rule.socket[1]
    if rule.protocol in ("tcp", "udp"):
        return f"{rule.protocol.upper()} port {port}"
    suffix = "" if (rule.protocol, port) in (("http", 80), ("https", 443)) else f":{port}"
    return f"{rule.protocol}://{host or '*'}{suffix}{path or '/'}"


def _ways(table: _Table, merged: Merged, frontend: Frontend, keys: Iterable[RuleKey]) -> Iterator[_Way]:
    for key in keys:
        rule = served_rule(merged, frontend, frontend.targets[key])
        for backend in rule.backends if not _is_solver(rule) else ():
            is_asked_only = backend.part in frontend.targets[key].logins
            if not (backend.backend.invalid or is_asked_only or backend.source.route.kind == "Default"):
                yield _Way(table.balancer, rule, backend, access_to(backend, rule, frontend))


def _changed_ways(table: _Table) -> Iterator[_Way]:
    for old, new in table.frontends:
        yield from _ways(table, table.new, new, _changed_keys(old, new))


def _new_ways(tables: list[_Table]) -> Iterator[Widening]:
    balancers: dict[Hashable, set[str]] = {}  # of each object and Service
    ways: dict[Hashable, dict[Access, _Way]] = {}  # by Service and balancer
    for table in tables:
        for frontend in table.old.frontends:
            for way in _ways(table, table.old, frontend, frontend.targets):
                balancers.setdefault(way.object, set()).add(way.balancer)
                balancers.setdefault(way.service, set()).add(way.balancer)
                ways.setdefault((way.service, way.balancer), {}).setdefault(way.access, way)
    for way in (way for table in tables for way in _changed_ways(table) if not way.access.answer):
        url, service = _url(way.rule, way.rule.host, way.rule.path), f"Service {way.service[0]}"
        for subject, name in ((way.object, "it"), (way.service, service)):
            if way.balancer not in (had := balancers.get(subject, {way.balancer})):
                change = f"is new on this balancer: {name} was only on {', '.join(sorted(had))}"
                yield Widening(way.object, way.balancer, change, url, (*sorted(had), way.access.terms))
                break
        if known := ways.get((way.service, way.balancer)):
            nearest, changes = _nearest(known.values(), way.access)
            if changes:
                change = f"{' and '.join(changes)}, unlike the routes that {service} had"
                yield Widening(way.object, way.balancer, change, url, (nearest.access.terms, way.access.terms))


def _new_proxies(table: _Table) -> Iterator[Widening]:
    """A proxy can name any client, and so pass any list."""
    old, new = ((*side.proxies.naming_client, *side.proxies.sending_header) for side in (table.old, table.new))
    parts = (part for frontend in table.old.frontends for part in frontend.parts)
    if (added := added_networks(old, new)) and any(part.handling.ranges for part in parts):
        change = f"takes the word of {added} on a client's address"
        yield Widening(f"Balancer/{table.balancer}", table.balancer, change, "every list of clients", new)


def _lags(table: _Table, cluster_id: str) -> Iterator[_Lag]:
    for old, new in table.frontends:
        for key in _changed_keys(old, new):
            rule = served_rule(table.new, new, new.targets[key])
            accesses = {cluster: access_to(first, rule, new) for cluster, first in first_backends(rule).items()}
            for cluster, theirs in accesses.items() if cluster_id in accesses else ():
                if lacking := shortfalls(accesses[cluster_id], theirs):
                    yield _Lag(cluster, table.balancer, " and ".join(lacking), _url(rule, rule.host, rule.path))


# What a strict run needs approved: each object's exposure, and whether an approval names it.


@frozen
class Exposure:
    """All that a change opens of one object. One approval covers just that."""

    object: str
    widenings: tuple[Widening, ...]
    digest: str  # as the annotation must have it
    approved_by: str | None  # an object, or the setting

    @property
    def changes(self) -> list[str]:
        urls: dict[tuple[str, str], list[str]] = {}
        for widening in self.widenings:
            urls.setdefault((widening.balancer, widening.change), []).append(widening.url)
        return [f"{listed(sorted(set(where)))} on {balancer} {change}" for (balancer, change), where in urls.items()]

    @property
    def verdict(self) -> str:
        if self.approved_by:
            return f"Approved ({self.digest}) by {self.approved_by}."
        if self.object.startswith("Balancer/"):
            return f"If that is intended, add {self.digest} to the stack's setting `approve`."
        return f"If that is intended, give it the annotation {APPROVE_EXPOSURE}: {self.digest}"


@frozen
class Review:
    exposures: tuple[Exposure, ...]  # those that wait come first
    notes: tuple[str, ...]

    @property
    def waiting(self) -> list[Exposure]:
        return [exposure for exposure in self.exposures if not exposure.approved_by]


@once_for_each
def review_of(run: Run) -> Review:
    """With an overlay, of what the overlay itself changes."""
    settings, published = run.plan.settings, run.inputs.published.entries
    before = applied(run.baseline, published) if run.baseline else published
    widenings, lags = _compare(settings, _values(before), _values(applied(run.plan, published)))
    secrets = set(_doubtful_secrets(run.plan, run.inputs.snapshot))
    if run.baseline and run.baseline_snapshot:
        secrets -= set(_doubtful_secrets(run.baseline, run.baseline_snapshot))
    by_object: dict[str, list[Widening]] = {}
    for widening in [*widenings, *sorted(secrets)]:
        by_object.setdefault(widening.object, []).append(widening)
    given, spent = _approvals(run.inputs.snapshot), _approvals(run.baseline_snapshot or Snapshot())
    exposures = [_judged(name, own, settings.approve, given, spent) for name, own in sorted(by_object.items())]
    used = {exposure.digest for exposure in exposures}
    stale = [
        f"The approval {code} matches no change; remove it, or it may pass the same one later."
        for code in settings.approve
        if code.startswith(f"{EXPOSURE}-") and code not in used and not run.baseline
    ]
    exposures.sort(key=lambda exposure: bool(exposure.approved_by))
    return Review(tuple(exposures), (*_lag_notes(lags), *stale))


def _values(entries: Mapping[str, Entry]) -> dict[str, str]:
    return {key: entry.value for key, entry in entries.items()}


_Approvals = Mapping[tuple[str, str], str]  # by namespace and digest: the object that bears it


def _approvals(snapshot: Snapshot) -> _Approvals:
    return {
        (subject.namespace, code): subject.owner
        for subject in snapshot.objects
        if isinstance(subject, Namespaced)
        for code in subject.annotations.get(APPROVE_EXPOSURE, "").replace(",", " ").split()
    }


def _judged(
    name: str, widenings: list[Widening], in_settings: Iterable[str], given: _Approvals, spent: _Approvals
) -> Exposure:
    """An annotation that was there before the pull request is not in its diff, so a repeat needs a numbered digest."""
    code = digest(EXPOSURE, name, sorted({(one.balancer, one.url, one.terms) for one in widenings}))
    if code in in_settings:
        return Exposure(name, tuple(widenings), code, "the setting `approve`")
    # The object that lost the requests may be gone, and then another of its namespace speaks for it.
    owners = {name, *(widening.former for widening in widenings)}
    namespaces = {owner.split("/")[1] for owner in owners if owner.count("/") == 2}
    for (namespace, written), bearer in given.items():
        if namespace in namespaces and written.partition(".")[0] == code and (namespace, written) not in spent:
            return Exposure(name, tuple(widenings), written, bearer)
    numbered = (f"{code}.{number}" if number > 1 else code for number in count(1))
    fresh = next(text for text in numbered if all((namespace, text) not in spent for namespace in namespaces))
    return Exposure(name, tuple(widenings), fresh, None)


def _lag_notes(lags: Iterable[_Lag]) -> Iterator[str]:
    urls: dict[tuple[str, str, str], list[str]] = {}
    for lag in lags:
        urls.setdefault((lag.cluster, lag.balancer, lag.shortfall), []).append(lag.url)
    for (cluster, balancer, shortfall), where in urls.items():
        yield f"Cluster {cluster} still {shortfall} for its share of {listed(where)} on {balancer}."


def _doubtful_secrets(plan: Plan, snapshot: Snapshot) -> Iterator[Widening]:
    """A Secret that gives no certificate may be on its way, but not likely if another already has the host's.

    This also tells a mistyped name in a run that may not read Secrets.
    """
    known: dict[tuple[str, str], set[str]] = {}  # by namespace and a certificate's name: the Secrets that have it
    for served in plan.routes:
        for certificate in served.route.certificates:
            for covered in certificate.names:
                known.setdefault((served.route.namespace, covered), set()).add(certificate.secret)
    balancers = {served.owner: served.balancer for served in plan.routes}
    for ingress in snapshot.objects if known else ():
        if not isinstance(ingress, Ingress) or ingress.owner not in balancers:
            continue
        for entry in SOURCES[ingress.kind].tls_entries(ingress):
            if f"{ingress.namespace}/{entry.secret}" in snapshot.secrets:
                continue
            for host in entry.hosts or ingress.hosts:
                others = {secret for name in names_for(host) for secret in known.get((ingress.namespace, name), ())}
                if others and entry.secret not in others:
                    change = f"names the Secret {entry.secret}, which is missing or unreadable, and not {min(others)}"
                    url = f"https://{host}/"
                    yield Widening(ingress.owner, balancers[ingress.owner], change, url, (entry.secret,))
