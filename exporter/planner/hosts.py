"""Which namespace a request reaches, and the policy that keeps a host within one."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from exporter.frozen import frozen
from exporter.model.claims import Slot
from exporter.model.codec import UnreadableDocument, decode, decode_claims
from exporter.model.findings import Findings
from exporter.model.keys import config_key, parse_key
from exporter.model.match import RuleKey, broader_hosts, is_challenge, matching, normal_path, path_key
from exporter.model.published import Entry
from exporter.model.route import BalancerConfig, Listener, Route, Rule
from exporter.planner.contest import Clash, Contender, ForeignOwner, Holder
from exporter.planner.context import Context, StoredRoute, route_owner
from exporter.planner.result import Plan, ServedRoute

Site = tuple[str, int | None, str | None]  # an address, a port as in a Slot, and a host


class HostRule(NamedTuple):
    slot: Slot
    namespace: str
    holder: Holder
    is_challenge: bool  # an ACME challenge, which is answered beside the host's rules and makes it nobody's
    partial: bool = False  # as in a Rule

    @property
    def site(self) -> Site:
        return self.slot.address, self.slot.port, self.slot.host


def host_rules(route: Route, holder: Holder, config: BalancerConfig) -> list[HostRule]:
    """Canaries and the balancer's default backend take nothing from another namespace, and are left out."""
    rules = (
        HostRule(
            _slot_of(rule, listener, config),
            route.namespace,
            holder,
            is_challenge(rule.path),
            rule.partial,
        )
        for listener in route.listeners
        if listener.protocol in ("http", "https") and not listener.address
        for rule in listener.rules
        if rule.canary is None and rule.match != "fallback"
    )
    return list(dict.fromkeys(rules))


def _slot_of(rule: Rule, listener: Listener, config: BalancerConfig) -> Slot:
    return Slot(rule.match, config.address, listener.port, rule.host, normal_path(rule.path), regex=rule.path_regex)


def broader(site: Site) -> Site | None:
    """The site that has the requests for this one while it has no rules: a host's wildcard, or a wildcard's no host."""
    address, port, host = site
    return (address, port, broader_hosts(host)[0]) if host else None


class HostTable:
    def __init__(self, rules: Iterable[HostRule] = ()) -> None:
        self._rules: dict[tuple[str, int | None], dict[RuleKey, HostRule]] = {}  # by address and port
        self._tenants: dict[Site, dict[str, HostRule]] = {}  # each namespace's first rule
        self._owners: dict[tuple[str, str], dict[str, HostRule]] = {}  # the same by address and host, on any port
        for rule in rules:
            self.add(rule)

    def add(self, rule: HostRule) -> None:
        slot = rule.slot
        self._rules.setdefault((slot.address, slot.port), {}).setdefault(_key_of(slot), rule)
        if not rule.is_challenge:
            self._tenants.setdefault(rule.site, {}).setdefault(rule.namespace, rule)
            if rule.slot.host:
                self._owners.setdefault((rule.slot.address, rule.slot.host), {}).setdefault(rule.namespace, rule)

    def is_on(self, site: Site, namespace: str | None = None) -> bool:
        return site in self._tenants and (namespace is None or namespace in self._tenants[site])

    def owners(self, site: Site | None) -> Mapping[str, HostRule]:
        """A rule of each namespace that names the site's host. A browser sends a host's cookies to all its ports."""
        if site is None:
            return {}
        address, _, host = site
        return self._owners.get((address, host), {}) if host else self._tenants.get(site, {})

    def neighbour(self, site: Site | None, namespace: str) -> HostRule | None:
        """A rule that another namespace has on the site's host."""
        return next((rule for other, rule in self.owners(site).items() if other != namespace), None)

    def serving(self, slot: Slot) -> HostRule | None:
        """The rule that gets the requests which a rule at `slot` would."""
        rules, key = self._rules.get((slot.address, slot.port), {}), _key_of(slot)
        hosts = (slot.host, *broader_hosts(slot.host)) if slot.host else (None,)
        # No rule has a path with a "?", so this stands for any request that only a prefix or a default can match.
        path = key.path if key.match == "exact" else f"{key.path}/?"
        for host in hosts:
            if key in rules or self.is_on((slot.address, slot.port, host)):
                return next(matching(rules, host, path), None)
        return None

    def beside(self, rule: HostRule) -> HostRule | None:
        """The rule that gets /apple, unless the rule for /app is partial."""
        slot = rule.slot
        others = matching(self._rules.get((slot.address, slot.port), {}), slot.host, f"{slot.path}?")
        return next((other for other in others if other.slot != slot), None)


def _key_of(slot: Slot) -> RuleKey:
    return path_key(slot.host, slot.kind, slot.path)


def stored_rules(stored: StoredRoute, context: Context) -> list[HostRule]:
    route, config = context.kept.get(stored.key) or stored.occupant, context.config_of(stored)
    is_ours = stored.cluster == context.settings.cluster_id
    holder = stored.owner if is_ours else ForeignOwner(stored.owner, stored.cluster)
    return host_rules(route, holder, config) if route and config else []


class Bars:
    """The rules that the policy refuses. Each refusal changes the contest, which runs again until none changes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._guarded = {
            name for name, balancer in context.settings.balancers.items() if balancer.host_sharing == "namespace"
        }
        self._victims: dict[str, dict[Hashable, HostRule]] = {}  # by owner and slot: whose requests it would take
        self._lifted: set[tuple[str, Hashable]] = set()

    def on(self, contender: Contender) -> Contender:
        if not (victims := self._victims.get(contender.owner)):
            return contender
        refused = (claim for claim in contender.claims if claim.resource in victims)
        clashes = {claim: Clash(claim.resource, victims[claim.resource].holder, by_policy=True) for claim in refused}
        return replace(contender, barred={**contender.barred, **clashes})

    def revise(self, served: Sequence[ServedRoute], keeping: Collection[str]) -> bool:
        """Whether a bar came or went. `keeping` are the keys of this cluster's routes that stay as they are."""
        if not self._guarded:
            return False
        table, intrusions = _judge(self._context, self._guarded, served, keeping)
        new = [(owner, slot, victim) for owner, slot, victim in intrusions if slot not in self._victims.get(owner, ())]
        for owner, slot, victim in new:
            self._victims.setdefault(owner, {})[slot] = victim
        return bool(new) or self._lift_idle(table)

    def _lift_idle(self, table: HostTable) -> bool:
        """A victim may have left its host in a later round. No bar is lifted twice, so the rounds end."""
        idle = {
            (owner, slot)
            for owner, victims in self._victims.items()
            for slot, victim in victims.items()
            if victim.namespace not in table.owners(victim.site) and (owner, slot) not in self._lifted
        }
        for owner, slot in idle:
            del self._victims[owner][slot]
        self._lifted |= idle
        return bool(idle)


def _judge(
    context: Context, guarded: Collection[str], served: Sequence[ServedRoute], keeping: Collection[str]
) -> tuple[HostTable, list[tuple[str, Slot, HostRule]]]:
    """The rules that stand, and the owner, slot and victim of each that does not. The first of `served` wins."""
    before, table, intrusions = HostTable(), HostTable(), []
    published: dict[tuple[str, Slot], HostRule] = {}
    for stored in context.stored_routes:
        for rule in stored_rules(stored, context):
            published[rule.namespace, rule.slot] = rule
            before.add(rule)
            if stored.key in keeping or stored.cluster != context.settings.cluster_id:
                table.add(rule)
    new = []
    for winner in served:
        for rule in host_rules(winner.route, winner.owner, context.claim_configs[winner.balancer]):
            old = published.get((rule.namespace, rule.slot))
            # Whether it may become partial is settled last, by `within_own_paths`.
            rule = rule._replace(partial=bool(rule.partial and old and old.partial))
            if winner.balancer in guarded and not old:
                new.append((winner.owner, rule, rule.namespace in before.owners(rule.site)))
            else:
                table.add(rule)
    # A namespace that moves its paths about on a host is still that host's incumbent.
    for owner, rule, had_host in sorted(new, key=lambda ranked: not ranked[2]):
        if victim := _victim(rule, table, had_host):
            intrusions.append((owner, rule.slot, victim))
        else:
            table.add(rule)
    return table, intrusions


def _victim(rule: HostRule, table: HostTable, had_host: bool) -> HostRule | None:
    if had_host or rule.namespace in table.owners(rule.site):
        # Namespaces that already share the host each stay within their own paths, and can renew its certificate.
        serving = table.serving(rule.slot) if table.is_on(rule.site) and not rule.is_challenge else None
        return serving if serving and serving.namespace != rule.namespace else None
    if table.owners(rule.site):
        return table.neighbour(rule.site, rule.namespace)
    wider = table.neighbour(broader(rule.site), rule.namespace)
    # Every defaultBackend is a rule without a host, and one of those must not bar all wildcards.
    return None if wider and (wider.slot.kind, wider.slot.host) == ("default", None) else wider


def within_own_paths(context: Context, served: Sequence[ServedRoute], findings: Findings) -> list[ServedRoute]:
    """On a host that namespaces share, a path does not become partial where that would take another's requests."""
    candidates = {
        served_route.key
        for served_route in served
        if context.settings.balancers[served_route.balancer].host_sharing == "namespace"
        and any(rule.partial for listener in served_route.route.listeners for rule in listener.rules)
    }
    if not candidates:
        return list(served)
    planned = {
        served_route.key: host_rules(
            served_route.route, served_route.owner, context.claim_configs[served_route.balancer]
        )
        for served_route in served
    }
    stored = {stored.key: stored_rules(stored, context) for stored in context.stored_routes}
    published = {(rule.namespace, rule.slot) for rules in stored.values() for rule in rules if rule.partial}
    table = HostTable(
        rule._replace(partial=(rule.namespace, rule.slot) in published)
        for rules in (stored | planned).values()
        for rule in rules
    )

    def narrowed(served_route: ServedRoute) -> ServedRoute:
        whole = set()
        for rule in planned[served_route.key]:
            other = table.beside(rule) if rule.partial and (rule.namespace, rule.slot) not in published else None
            if other and other.namespace != rule.namespace:
                whole.add(rule.slot)
                findings.warn(
                    served_route.owner,
                    f"its path {rule.slot.path} matches only whole segments, since {other.holder} has the other paths "
                    "that start so; make its pathType Prefix",
                )
        return (
            replace(served_route, route=_whole(served_route.route, whole, context.claim_configs[served_route.balancer]))
            if whole
            else served_route
        )

    return [narrowed(served_route) if served_route.key in candidates else served_route for served_route in served]


def _whole(route: Route, slots: Collection[Slot], config: BalancerConfig) -> Route:
    def narrowed(listener: Listener) -> Listener:
        rules = (
            rule.model_copy(update={"partial": False}) if _slot_of(rule, listener, config) in slots else rule
            for rule in listener.rules
        )
        return listener.model_copy(update={"rules": tuple(rules)})

    return route.model_copy(update={"listeners": tuple(map(narrowed, route.listeners))})


@frozen
class Move:
    balancer: str
    host: str | None  # as a rule names it, so it may be a wildcard. None: any host that no rule names.
    path: str
    before: Holder  # the object that gets these requests now. Its `str` names it, with its cluster if that is another.
    after: Holder


def moved_requests(plan: Plan, published: Mapping[str, Entry], baseline: Plan | None = None) -> list[Move]:
    """`published` is every cluster's keys. With `baseline`, only what the plan moves beyond that one."""
    before = applied(baseline, published) if baseline else published
    after = applied(plan, published)
    changed = {key for key, _ in before.items() ^ after.items()}
    places = filter(None, (parse_key(plan.settings.kv_prefix, key) for key in changed))
    moves, read = [], cache(decode_claims)
    for balancer in sorted({place.balancer for place in places if place.part == "routes"}):
        old = list(_rules(plan, balancer, before, read))
        new = list(_rules(plan, balancer, after, read)) if old else []
        then, now = HostTable(old), HostTable(new)
        for slot in {rule.slot for rule in set(old) ^ set(new)}:
            one, other = (table.serving(slot) for table in (then, now))
            if one and other and one.namespace != other.namespace:
                moves.append(Move(balancer, slot.host, slot.path, one.holder, other.holder))
    return sorted(set(moves), key=lambda move: (move.balancer, move.host or "", move.path, str(move)))


def applied(plan: Plan, published: Mapping[str, Entry]) -> dict[str, Entry]:
    """Every cluster's keys once the plan is carried out."""
    deleted = {change.key for change in plan.changes if change.action == "delete"}
    return {key: entry for key, entry in published.items() if key not in deleted} | dict(plan.entries)


def _rules(
    plan: Plan, balancer: str, entries: Mapping[str, Entry], read: Callable[[str], Route | None]
) -> Iterator[HostRule]:
    prefix, configs = plan.settings.kv_prefix, {}
    for key in sorted(entries):
        place = parse_key(prefix, key)
        if not place or (place.balancer, place.part) != (balancer, "routes"):
            continue
        if place.cluster not in configs:
            configs[place.cluster] = _config(entries.get(config_key(prefix, balancer, place.cluster)))
        if (config := configs[place.cluster]) and (route := read(entries[key].value)):
            is_ours, owner = place.cluster == plan.settings.cluster_id, route_owner(place)
            wanted = plan.settings.balancers.get(balancer)
            if is_ours or not (wanted and wanted.support.one_cluster):
                yield from host_rules(route, owner if is_ours else ForeignOwner(owner, place.cluster), config)


def _config(entry: Entry | None) -> BalancerConfig | None:
    try:
        return decode(BalancerConfig, entry.value) if entry else None
    except UnreadableDocument:
        return None
