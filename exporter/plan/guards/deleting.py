"""The deletion guard: which deletions are losses, and which of those wait for a person."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from exporter.model.findings import Findings
from exporter.model.go_json import without_decomposed
from exporter.model.keys import cluster_owner
from exporter.model.published import Entry, Instance, json_object
from exporter.model.routes import Route, encode
from exporter.plan.guards.losses import Deletions, catalog_name, count_deletions, object_of
from exporter.plan.guards.marker import Marker
from exporter.plan.guards.verdicts import FEW_OBJECTS
from exporter.plan.records.ownership import UNKNOWN_OWNER, ingress_services, owner_named_in, reassigned_port
from exporter.plan.result import Verdict
from exporter.plan.routing.balancing import Balancing
from exporter.plan.routing.context import Context
from exporter.plan.routing.holding import kept_by_guard
from exporter.plan.routing.stored import StoredRoute, is_solver, namespace_of
from exporter.plan.routing.succession import Succession

Contents = tuple[Mapping[str, Entry], Mapping[str, Instance]]  # a cluster's keys, and its catalog


@dataclass
class Kept:
    """What a hold keeps of some deletions."""

    entries: dict[str, Entry] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)  # of those keys that are routes
    catalog_names: set[str] = field(default_factory=set)
    given_up: set[int] = field(default_factory=set)  # the objects that keep nothing, as it is all someone else's now
    findings: Findings = field(default_factory=Findings)


@dataclass(frozen=True)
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
        gone = {each for each in renamed if self._owner_of(each) not in self.context.objects}
        return counted.only({key for key in lost if object_of(going[key]) not in gone})

    @cached_property
    def baseline(self) -> int:
        """How many objects were published when the hold began, or are now if that is fewer."""
        now = len(self._deletions.published) + len(self.context.scope.rest.flags) + self.marker.given_up
        return min(now, self.marker.held_of or now)

    @cached_property
    def waiting(self) -> Deletions | None:
        """The losses that need an approval. Namespaces that are not the cause are judged without those that are."""
        losses = self.losses
        if not self._measure(losses, self.baseline, self.marker.given_up):
            return None
        namespaces = {each: namespace_of(self._owner_of(each)) for each in losses.published}
        lose, have = Counter(namespaces[each] for each in losses.losing), Counter(namespaces.values())
        percent = self.context.settings.max_delete_percent
        causes = {"", *(name for name in lose if lose[name] > FEW_OBJECTS and lose[name] * 100 > percent * have[name])}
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
        solvers = {each.key for each in balancing.routes if is_solver(each.route)}
        counted = ({key: entry for key, entry in contents[0].items() if key not in solvers}, contents[1])
        return len(count_deletions(self.context.settings.cluster_id, counted, counted).published)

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
        return {stored.key: stored for found in self.context.own_routes.values() for stored in found}

    @cached_property
    def _succession(self) -> Succession:
        going = [stored for key, stored in self._routes.items() if key not in self.after[0]]
        return Succession(self.context, self.balancing.routes, self.balancing.allocated, going)

    def _renamed_records(self, going: Mapping[str, Entry]) -> Iterator[int]:
        """The objects whose DNS name a new record of the same namespace has."""
        created = (entry for key, entry in self.after[0].items() if key not in self.before[0])
        gained = {(each.owner, _dns_name(each)) for each in (created if going else ())}
        spare = Counter((namespace_of(owner), name) for owner, name in gained if name)
        for flags, name in sorted({(object_of(each), _dns_name(each)) for each in going.values()} if spare else ()):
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
        found: dict[int, list[str]] = {}
        for key, entry in self._deletions.entries.items():
            found.setdefault(object_of(entry), []).append(key)
        return found


def kept_instances(before: Mapping[str, Instance], names: Collection[str]) -> dict[str, Instance]:
    return {name: each for name, each in before.items() if catalog_name(each) in names}


def _dns_name(record: Entry) -> str:
    name = json_object(record.value).get("dns_name") if '"dns_name"' in record.value else None
    return name if isinstance(name, str) else ""


def _without_pods(route: Route | None, value: str) -> str:
    if not route or not any(each.pods for each in route.backends.values()):
        return value
    backends = {name: each.model_copy(update={"endpoints": ()}) for name, each in route.backends.items()}
    return encode(route.model_copy(update={"backends": backends}))
