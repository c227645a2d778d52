"""The deletion guard: which deletions are losses, which of those wait for a person, and what is published meanwhile."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from exporter.frozen import frozen
from exporter.model.claims import listener_claims, rule_claims
from exporter.model.codec import encode
from exporter.model.findings import Findings, listed
from exporter.model.go_formats import without_decomposed
from exporter.model.keys import cluster_owner, owner_flags
from exporter.model.match import is_challenge
from exporter.model.objects import WithStatus
from exporter.model.published import UNKNOWN_OWNER, Change, Entry, Instance, changes, json_object
from exporter.model.route import Route, backends_of, login_backends, mirrors_in
from exporter.model.settings import Settings
from exporter.planner.contest import ForeignOwner, Ledger
from exporter.planner.context import Context, StoredRoute, is_solver, namespace_of
from exporter.planner.guards import FEW_OBJECTS, Deletions, Marker, catalog_name, count_deletions, object_of
from exporter.planner.last_good import is_serverless, kept_by_guard
from exporter.planner.records import ingress_services, owner_named_in, reassigned_port
from exporter.planner.result import ServedRoute, Verdict
from exporter.planner.routes import Balancing, plan_balancers

_KEYS_NAMED = 5


def warn_of_leftovers(settings: Settings, keys: Sequence[str], findings: Findings) -> None:
    if keys:
        findings.warn(
            cluster_owner(settings.cluster_id),
            f"leftover (written by something else, and claimed by no object): {listed(keys, _KEYS_NAMED)}; "
            "`service-exporter prune` lists and removes them",
        )


_Host = tuple[str, str, str | None]  # a balancer, a namespace, and a host on the listeners that are shared


class Succession:
    """An object that is gone is no incumbent against a live one of its own namespace, nor against a live status."""

    def __init__(
        self, context: Context, served: Sequence[ServedRoute], allocated: Collection[str], going: Sequence[StoredRoute]
    ) -> None:
        """`served` was planned as if `going` had gone. A route in `allocated` has its address only by chance."""
        self._context, self._going = context, going
        self._served = [candidate for candidate in served if not candidate.held and candidate.owner not in allocated]

    def is_loss(self, stored: StoredRoute) -> bool:
        """False for a finished ACME solver, and for a route whose hosts and ports its namespace still serves."""
        if stored.occupant is None or stored.balancer not in self._context.configs:
            return True
        if is_solver(stored.occupant):
            return False
        left = self._without(stored, stored.occupant, [self._by_namespace.get(stored.namespace, Ledger())])
        if left is None:
            return False
        if any(listener.address or listener.protocol in ("tcp", "udp") for listener in left.listeners):
            return True
        # Its paths may have changed with its name. One new route on a host stands in for one that goes.
        hosts = _hosts(stored.balancer, left)
        return not all(self._hosts_gained[host] >= self._hosts_going[host] > 0 for host in hosts)

    def remainder(self, stored: StoredRoute, route: Route) -> Route | None:
        """What a guard can keep of it."""
        if stored.balancer not in self._context.configs:
            return route
        heirs = (ledgers.get(stored.namespace, Ledger()) for ledgers in (self._by_namespace, self._in_other_clusters))
        return self._without(stored, route, [*heirs, self._by_status])

    @cached_property
    def _by_namespace(self) -> dict[str, Ledger]:
        ledgers: dict[str, Ledger] = {}
        wanted = {stored.namespace for stored in self._going}
        for served in (candidate for candidate in self._served if candidate.route.namespace in wanted):
            ledger = ledgers.setdefault(served.route.namespace, Ledger())
            for claim in self._context.claims_of(served.balancer, served.route):
                ledger.grant(served.owner, claim)
        return ledgers

    @cached_property
    def _in_other_clusters(self) -> dict[str, Ledger]:
        """By namespace. Agents may prefer a kept route to its heir in another cluster, although it leads nowhere."""
        ledgers: dict[str, Ledger] = {}
        wanted = {stored.namespace for stored in self._going}
        for foreign in (foreign for foreign in self._context.foreign_routes if foreign.namespace in wanted):
            ledger = ledgers.setdefault(foreign.namespace, Ledger())
            for claim in self._context.stored_claims(foreign):
                ledger.grant(ForeignOwner(foreign.owner, foreign.cluster), claim)
        return ledgers

    @cached_property
    def _by_status(self) -> Ledger:
        """The claims of routes whose status shows that they were served after what Consul now holds."""
        context, ledger = self._context, Ledger()
        for served in self._served:
            subject = context.objects.get(served.owner)
            if not (isinstance(subject, WithStatus) and subject.status.ours and subject.status.addresses):
                continue
            is_new = served.owner not in context.own_routes
            if set(served.route.leases) <= set(subject.status.addresses) if served.route.leases else is_new:
                for claim in context.claims_of(served.balancer, served.route):
                    ledger.grant(served.owner, claim)
        return ledger

    @cached_property
    def _hosts_going(self) -> Counter[_Host]:
        return Counter(
            host for stored in self._going if stored.occupant for host in _hosts(stored.balancer, stored.occupant)
        )

    @cached_property
    def _hosts_gained(self) -> Counter[_Host]:
        new = (served for served in self._served if served.key not in self._context.published.entries)
        return Counter(host for served in new for host in _hosts(served.balancer, served.route))

    def _without(self, stored: StoredRoute, route: Route, takers: Sequence[Ledger]) -> Route | None:
        context = self._context
        if stored.balancer in context.allocating and route.leases:
            claims = context.claims_of(stored.balancer, route)
            return None if any(taker.clash(stored.owner, claim) for taker in takers for claim in claims) else route
        where, listeners = (stored.cluster, context.claim_configs[stored.balancer]), []
        for listener in route.listeners:
            needs = listener_claims(route, listener, *where)
            rules = tuple(
                rule
                for rule in listener.rules
                for claims in [(*needs, *rule_claims(route, listener, rule, *where))]
                if not any(taker.clash(stored.owner, claim) for taker in takers for claim in claims)
            )
            opens = not listener.rules and not any(t.clash(stored.owner, claim) for t in takers for claim in needs)
            if rules or opens:
                listeners.append(listener.model_copy(update={"rules": rules}))
        used = backends_of(listeners) | login_backends(route.filters)
        used.update(*(mirrors_in(route.backends[name].filters) for name in used))
        backends = {name: backend for name, backend in route.backends.items() if name in used}
        return route.model_copy(update={"listeners": tuple(listeners), "backends": backends}) if listeners else None


def _hosts(balancer: str, route: Route) -> set[_Host]:
    rules = (rule for listener in route.listeners if not listener.address for rule in listener.rules)
    return {(balancer, route.namespace, rule.host) for rule in rules if not is_challenge(rule.path)}


Contents = tuple[Mapping[str, Entry], Mapping[str, Instance]]  # a cluster's keys, and its catalog


@dataclass
class Kept:
    """What a hold keeps of some deletions."""

    entries: dict[str, Entry] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)  # of those keys that are routes
    catalog_names: set[str] = field(default_factory=set)
    given_up: set[int] = field(default_factory=set)  # the objects that keep nothing, as it is all someone else's now
    findings: Findings = field(default_factory=Findings)


@frozen
class DeletionGuard:
    context: Context
    balancing: Balancing
    before: Contents
    after: Contents
    marker: Marker  # as it is published
    recent: frozenset[int]  # the objects that were lost shortly before

    @cached_property
    def losses(self) -> Deletions:
        """The deletions that a user would call a loss. A rename is none, and neither is a finished ACME solver."""
        counted = self._deletions
        going = {key: counted.entries[key] for key in counted.values}
        lost = {key for key in going if key not in self._routes or self._succession.is_loss(self._routes[key])}
        # An object's record goes with its routes, or with its DNS name, if the object itself is gone.
        with_routes = {object_of(going[key]) for key in going if key in self._routes}
        renamed = with_routes - {object_of(going[key]) for key in lost if key in self._routes}
        renamed |= set(self._renamed_records({key: going[key] for key in lost})) - with_routes
        gone = {flags for flags in renamed if self._owner_of(flags) not in self.context.objects}
        return counted.only({key for key in lost if object_of(going[key]) not in gone})

    @cached_property
    def baseline(self) -> int:
        """How many objects were published when the hold began, or are now if that is fewer."""
        now = len(self._deletions.published) + len(self.context.scope.rest.flags) + self.marker.given_up
        return min(now, self.marker.held_of or now)

    @cached_property
    def waiting(self) -> Deletions | None:
        """The losses that need an approval. Namespaces that are not the cause are judged without those that are.

        A namespace that waits already counts as a cause, since the hold's own writes have changed the numbers.
        """
        losses = self.losses
        if not self._measure(losses, self.baseline, self.marker.given_up):
            return None
        namespaces = {flags: self.namespace_of(flags) for flags in losses.published}
        lose, have = Counter(namespaces[flags] for flags in losses.losing), Counter(namespaces.values())
        percent = self.context.settings.max_delete_percent
        causes = {"", *(name for name in lose if lose[name] > FEW_OBJECTS and lose[name] * 100 > percent * have[name])}
        causes.update(filter(self.marker.is_waiting, lose))
        theirs = losses.only({key for key in losses.values if namespaces[object_of(losses.entries[key])] in causes})
        others = losses.only(losses.values.keys() - theirs.values.keys())
        left = self.baseline - self.marker.given_up - sum(have[name] for name in causes)
        is_confined = len(others.losing) < left and not self._measure(others, left, 0)
        return theirs if is_confined and self._measure(theirs, self.baseline, self.marker.given_up) else losses

    def verdicts(self) -> Iterator[Verdict]:
        if not (waiting := self.waiting):
            return
        kept = self.keep(waiting.values)
        # Approving must not depend on what the hold itself changes, nor on pods that come and go meanwhile.
        subject = {
            key: _without_pods(kept.routes.get(key), kept.entries[key].value) if key in kept.entries else value
            for key, value in waiting.values.items()
            if key in kept.entries or key in kept.catalog_names
        }
        measure = self._measure(waiting, self.baseline, self.marker.given_up)
        reason = f"{len(waiting.values)} keys of {measure} would be deleted."
        if len(waiting.values) < len(self.losses.values):
            reason += " The deletions in other namespaces go ahead."
        yield self.context.guards.verdict("delete", "hold", reason, subject, list(waiting.values))

    def keep(self, keys: Collection[str]) -> Kept:
        """Nothing that is kept points at a node port or a pod that has gone to another namespace."""
        context, counted, kept = self.context, self._deletions.entries, Kept()
        moved_ports = set()
        for key in (key for key in keys if key in self.before[0]):
            entry, stored = counted[key], self._routes.get(key)
            if stored and stored.route:
                if left := self._succession.remainder(stored, stored.route):
                    route = kept.routes[key] = kept_by_guard(stored, left, context, kept.findings)
                    value = entry.value if route == stored.route else without_decomposed(encode(route))
                    kept.entries[key] = replace(entry, value=value, held=True)
            elif not stored and (taken := self._reassigned(entry)):
                kept.findings.warn(cluster_owner(context.settings.cluster_id), f"the hold gives up {key}: {taken}")
                moved_ports.add((object_of(entry), str(json_object(entry.value).get("port"))))
            else:
                kept.entries[key] = replace(entry, held=True)
        names = (key for key in keys if key not in self.before[0])
        kept.catalog_names = {key for key in names if (object_of(counted[key]), counted[key].value) not in moved_ports}
        keeping = {object_of(counted[key]) for key in (*kept.entries, *kept.catalog_names)}
        kept.given_up = {object_of(counted[key]) for key in keys} - keeping
        return kept

    def count(self, contents: Contents, balancing: Balancing) -> int:
        """How many objects the next run will find published."""
        solvers = {served.key for served in balancing.routes if is_solver(served.route)}
        counted = ({key: entry for key, entry in contents[0].items() if key not in solvers}, contents[1])
        return len(count_deletions(self.context.settings.cluster_id, counted, counted).published)

    def namespace_of(self, flags: int) -> str:
        return namespace_of(self._owner_of(flags))

    def _measure(self, losses: Deletions, total: int, given_up: int) -> str | None:
        """What an earlier run of the hold gave up counts like a recent loss, under flags that no object has."""
        earlier = self.recent | frozenset(range(-given_up, 0))
        return self.context.guards.too_many(losses, total - given_up, earlier, self.context.scope.rest.flags)

    @cached_property
    def _deletions(self) -> Deletions:
        solvers = {key for key, stored in self._routes.items() if is_solver(stored.occupant)}
        before = {key: entry for key, entry in self.before[0].items() if key not in solvers}
        return count_deletions(self.context.settings.cluster_id, (before, self.before[1]), self.after)

    @cached_property
    def _routes(self) -> dict[str, StoredRoute]:
        return {stored.key: stored for routes in self.context.own_routes.values() for stored in routes}

    @cached_property
    def _succession(self) -> Succession:
        going = [stored for key, stored in self._routes.items() if key not in self.after[0]]
        return Succession(self.context, self.balancing.routes, self.balancing.allocated, going)

    def _renamed_records(self, going: Mapping[str, Entry]) -> Iterator[int]:
        """The objects whose DNS name a new record of the same namespace has."""
        created = (entry for key, entry in self.after[0].items() if key not in self.before[0])
        gained = {(entry.owner, _dns_name(entry)) for entry in (created if going else ())}
        spare = Counter((namespace_of(owner), name) for owner, name in gained if name)
        for flags, name in sorted({(object_of(entry), _dns_name(entry)) for entry in going.values()} if spare else ()):
            if name and spare[place := (namespace_of(self._owner_of(flags)), name)] > 0:
                spare[place] -= 1
                yield flags

    def _reassigned(self, entry: Entry) -> str | None:
        owner = self._owner_of(object_of(entry))
        return reassigned_port(entry, owner, self.context.settings, self.context.snapshot, self._ingress_services)

    @cached_property
    def _ingress_services(self) -> set[str]:
        return ingress_services(self.context.snapshot)

    def _owner_of(self, flags: int) -> str:
        """Empty if its object is gone, and none of its keys spells out its name."""
        if flags not in self._owners:
            keys = self._keys_by_object[flags]
            known = (self._deletions.entries[key].owner for key in keys)
            named = next((owner for owner in known if not owner.startswith(UNKNOWN_OWNER)), None)
            self._owners[flags] = named or owner_named_in(keys[0], flags, self.context.settings)
        return self._owners[flags]

    @cached_property
    def _owners(self) -> dict[int, str]:
        return {}

    @cached_property
    def _keys_by_object(self) -> dict[int, list[str]]:
        keys: dict[int, list[str]] = {}
        for key, entry in self._deletions.entries.items():
            keys.setdefault(object_of(entry), []).append(key)
        return keys


def _kept_instances(before: Mapping[str, Instance], names: Collection[str]) -> dict[str, Instance]:
    return {name: instance for name, instance in before.items() if catalog_name(instance) in names}


def _dns_name(record: Entry) -> str:
    name = json_object(record.value).get("dns_name") if '"dns_name"' in record.value else None
    return name if isinstance(name, str) else ""


def _without_pods(route: Route | None, value: str) -> str:
    if not route or not any(backend.pods for backend in route.backends.values()):
        return value
    backends = {name: backend.model_copy(update={"endpoints": ()}) for name, backend in route.backends.items()}
    return encode(route.model_copy(update={"backends": backends}))


@frozen
class Wanted:
    """What is to be published."""

    common: dict[str, Entry]  # the keys that `balancing` does not give
    instances: dict[str, Instance]
    balancing: Balancing
    withheld: tuple[Change, ...] = ()

    @property
    def entries(self) -> dict[str, Entry]:
        return self.common | self.balancing.entries


def while_waiting(
    wanted: Wanted, holds: list[Verdict], deleting: DeletionGuard, marker: Marker, findings: Findings
) -> Wanted:
    """Keeps what `holds` do not let go, and plans the routes again, since what is kept still has its claims."""
    context, (before, instances) = deleting.context, deleting.before
    is_general = any(hold.guard != "delete" for hold in holds)
    kept = deleting.keep((deleting.losses if is_general else deleting.waiting or deleting.losses).values)
    findings.update(kept.findings)

    # Configs and groups stay for the routes that stay, and so does a node list that would become empty.
    cluster = cluster_owner(context.settings.cluster_id)
    emptied = {key for hold in holds if hold.guard == "nodes" for key in hold.keys}
    unwanted = {key for key in before.keys() - deleting.after[0].keys() if before[key].owner == cluster}
    as_published = {key: replace(before[key], held=True) for key in (*unwanted, *emptied)}
    staying = kept.entries.keys() | as_published.keys()

    balancing = plan_balancers(replace(context, kept=kept.routes), staying=kept.entries.keys())
    entries = as_published | kept.entries | balancing.entries | {key: as_published[key] for key in emptied}
    # While a node list is held, so are the instances on its nodes, of every name that stays.
    names = kept.catalog_names.union(map(catalog_name, wanted.instances.values()) if emptied else ())
    waiting = Wanted(
        wanted.common,
        _kept_instances(instances, names) | wanted.instances,
        replace(balancing, entries=entries),
        tuple(change for change in changes(before, deleting.after[0]) if change.key in staying),
    )

    marker = _telling_of_hold(marker, deleting, kept, waiting)
    return replace(waiting, common=wanted.common | marker.entry(context.settings))


def _telling_of_hold(marker: Marker, deleting: DeletionGuard, kept: Kept, meanwhile: Wanted) -> Marker:
    """The marker tells the next run, and the other clusters, about the hold."""
    context = deleting.context
    given_up = deleting.marker.given_up + len(kept.given_up) if deleting.waiting else 0
    count = deleting.count((meanwhile.entries, meanwhile.instances), meanwhile.balancing) + given_up
    held_of = deleting.baseline if deleting.losses.losing and deleting.baseline < count else None
    has_neighbours = any(place.cluster != context.settings.cluster_id for place in context.stored_keys.values())
    gone = {kept.entries[key].owner for key in kept.routes} if has_neighbours else ()
    losing = deleting.waiting.losing - kept.given_up if deleting.waiting else ()
    namespaces = set(map(deleting.namespace_of, losing))
    serverless = (kept.entries[key].owner for key, route in kept.routes.items() if is_serverless(route))
    return replace(
        marker,
        freed=meanwhile.balancing.freed,
        held_of=held_of,
        given_up=given_up,
        gone=tuple(sorted(gone)),
        # One namespace that has all the losses trips the guard by itself, whoever else is judged with it.
        waiting=tuple(sorted(namespaces - {""})) if len(namespaces) > 1 or given_up else (),
        serverless=tuple(sorted({str(owner_flags(owner)) for owner in serverless if owner in context.objects})),
    )
