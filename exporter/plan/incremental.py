"""Plans one cluster again and again, at a cost that follows the size of each change.

An object comes to rest once its keys are published as planned and it contests nothing. A later run is the ordinary
planner on only the others. It first wakes each resting object that has changed, whose keys have, or that read
something which has. If what it then plans is tied to a resting object, it wakes that one too, and runs again.

A change that can touch everything wakes everything: the settings, a balancer's config, or a guard's verdict.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from typing import cast

from exporter.model.balancer_keys import parse_key
from exporter.model.claims import Claim
from exporter.model.keys import is_service_key
from exporter.model.objects import Namespaced, Snapshot
from exporter.model.published import Entry
from exporter.model.routes import Group
from exporter.plan.guards.verdicts import stray_keys
from exporter.plan.planner import Decided, Inputs, decide, make_plan
from exporter.plan.result import Plan
from exporter.plan.routing.stored import route_owner
from exporter.plan.tracking.deltas import KeyTracker, replaced
from exporter.plan.tracking.joined import joined
from exporter.plan.tracking.reads import NODES, KnownCluster, NarrowScope, NotedSnapshot
from exporter.plan.tracking.resting import RestingUnits
from exporter.plan.tracking.settling import settled_units
from exporter.plan.tracking.ties import ties_of, wider_hosts
from exporter.sources.registry import SOURCES


class IncrementalPlanner:
    """For one thread. Each plan equals that of `make_plan`, and stays as it is whatever is planned later."""

    def __init__(self) -> None:
        self._memory: _Memory | None = None
        self.planned = 0  # how many objects the last run planned

    def plan(self, inputs: Inputs) -> Plan:
        # If this run fails halfway, the next one must start afresh.
        memory, self._memory = self._memory, None
        plan = memory.plan() if memory and memory.follow(inputs) else None
        if not (memory and plan):
            memory = _Memory(inputs)
            plan = memory.plan()
        if not plan:
            self.planned = len(inputs.snapshot.objects)
            return make_plan(inputs)
        self._memory, self.planned = memory, memory.planned
        return plan


class _Memory:
    def __init__(self, inputs: Inputs) -> None:
        self.planned = 0
        self._inputs, self._cluster, self._resting = inputs, KnownCluster(inputs.snapshot), RestingUnits()
        self._entries, self._instances = KeyTracker(inputs.published.entries), KeyTracker(inputs.published.instances)
        # What the next run looks at.
        self._owners, self._keys = set(self._cluster.objects), set(inputs.published.entries)
        self._instance_ids = set(inputs.published.instances)
        self._ties: set[Claim] = set()  # of the units that were woken, or never rested
        self._last: Decided | None = None
        self._nodes_changed = False
        self._strays = stray_keys(inputs.settings, inputs.stack.keys or ())  # of the keys in the stack's state

    def follow(self, inputs: Inputs) -> bool:
        """Wakes what differs from the last inputs. False if that may be everything."""
        last, self._inputs = self._inputs, inputs
        if _surroundings(last) != _surroundings(inputs) or inputs.now < last.now:
            return False
        if (in_state := inputs.stack.keys or frozenset()) is not last.stack.keys:
            added = in_state - (last.stack.keys or frozenset())
            self._strays = (self._strays & in_state) | stray_keys(inputs.settings, added)
        owners, reads = self._cluster.update(*replaced(last.snapshot.objects, inputs.snapshot.objects))
        if not self._follow_nodes(reads):
            return False
        self._wake({*owners, *self._resting.readers(reads)})
        self._wake([owner for owner, moment in self._resting.expiries.items() if moment <= inputs.now])
        for name in self._instances.changed_in(inputs.published.instances):
            self._instance_ids.add(name)
            found = (each.published.instances.get(name) for each in (last, inputs))
            self._wake([each.owner for each in found if each])
        return all(self._follow_key(key) for key in self._entries.changed_in(inputs.published.entries))

    def plan(self) -> Plan | None:
        """None if a run of only the objects that are awake may differ from a full one."""
        if len(self._cluster.objects) != len(self._inputs.snapshot.objects):
            return None  # two objects have one name
        self._wake_tied(self._ties)
        while True:
            decided, scope = self._run()
            ties = ties_of(decided)
            if not self._wake_tied(self._sought(decided, ties)):
                break
        if self._resting.units and not self._is_exact(decided):
            return None
        plan = joined(decided, self._resting, self._inputs.snapshot)
        self._last, self._nodes_changed = decided, False
        self._owners &= decided.context.objects.keys()
        for unit in () if plan.verdicts else settled_units(decided, scope, ties):
            self._resting.add(unit)
            self._owners.discard(unit.name)
            self._keys.difference_update(unit.keys)
            self._instance_ids.difference_update(unit.instances)
        self._ties = {claim for unit, claims in ties.items() if unit not in self._resting.units for claim in claims}
        return plan

    def _run(self) -> tuple[Decided, NarrowScope]:
        inputs, published = self._inputs, self._inputs.published
        found = (self._cluster.objects.get(owner) for owner in self._owners)
        part = Snapshot(tuple(each for each in found if isinstance(each, Namespaced) and each.kind in SOURCES))
        scope = NarrowScope(part, self._resting.totals, self._cluster)
        entries = {key: published.entries[key] for key in self._keys if key in published.entries}
        instances = {name: published.instances[name] for name in self._instance_ids if name in published.instances}
        self._keys, self._instance_ids, self.planned = set(entries), set(instances), len(part.objects)
        snapshot = cast(Snapshot, NotedSnapshot(inputs.snapshot, scope))
        published, stack = replace(published, entries=entries, instances=instances), inputs.stack
        if stack.keys is not None:
            stack = replace(stack, keys=stack.keys & self._keys | self._strays)
        return decide(replace(inputs, snapshot=snapshot, published=published, stack=stack), scope), scope

    def _sought(self, decided: Decided, ties: dict[str, set[Claim]]) -> set[Claim]:
        if not self._resting.units:
            return set()
        sought = {claim for claims in ties.values() for claim in claims}
        awake = {claim.resource for claim in sought}
        for wider, whole_host in list(wider_hosts(decided)):
            if wider.resource in awake or any(self._resting.tied_to([wider])):
                sought |= {wider, whole_host}
        return sought

    def _is_exact(self, decided: Decided) -> bool:
        """A verdict describes the whole cluster. Every route reads the stray leases, and whether its group is empty."""
        strays = [each.context.own_addresses.stray_leases for each in (decided, self._last or decided)]
        groups = (each for each in self._cluster.from_nodes.values() if isinstance(each, Group))
        has_emptied = self._nodes_changed and not all(group.nodes for group in groups)
        return not (decided.plan.verdicts or strays[0] != strays[1] or has_emptied)

    def _follow_nodes(self, reads: set[Hashable]) -> bool:
        pretending = self._last.context.pretending.values() if self._last else ()
        if any(until <= self._inputs.now for until in pretending):
            reads.add(NODES)
        if NODES in reads:
            self._cluster.from_nodes, self._nodes_changed = {}, True
        return not (NODES in reads and self._inputs.settings.catalog)

    def _follow_key(self, key: str) -> bool:
        settings, entry = self._inputs.settings, self._inputs.published.entries.get(key)
        place = parse_key(settings.kv_prefix, key)
        is_ours = bool(place and place.cluster == settings.cluster_id)
        self._keys.add(key)
        owners = [self._resting.by_key.get(key)]
        if place and place.part == "routes":
            owners.append(route_owner(place) if is_ours else None)
        elif place:
            return place.part == "groups" and (not is_ours or self._is_as_planned(key, entry))
        elif entry and is_service_key(settings.kv_prefix, settings.cluster_id, key):
            if not entry.flags:
                return False
            owners.append(self._resting.by_flags.get(entry.flags))
        self._wake([owner for owner in owners if owner])
        return True

    def _is_as_planned(self, key: str, entry: Entry | None) -> bool:
        """A resting route's group is defined by nothing but what is published for it."""
        if entry and self._last and key not in self._last.before:
            self._wake(self._resting.readers([NODES]))
        return bool(self._last and self._last.plan.entries.get(key) == entry)

    def _wake(self, names: Iterable[str]) -> None:
        for name in names:
            self._owners.add(name)
            if name in self._resting.units:
                unit = self._resting.remove(name)
                self._keys.update(unit.keys)
                self._instance_ids.update(unit.instances)
                self._ties.update(unit.ties)

    def _wake_tied(self, claims: Collection[Claim]) -> bool:
        """And whatever is tied to those in turn. False if there was none."""
        has_woken = False
        while tied := set(self._resting.tied_to(claims)):
            claims = {claim for name in tied for claim in self._resting.units[name].ties}
            self._wake(tied)
            has_woken = True
        return has_woken


def _surroundings(inputs: Inputs) -> tuple[object, ...]:
    snapshot = inputs.snapshot
    return inputs.settings, inputs.datacenter, snapshot.live, snapshot.cluster_uid, snapshot.forbidden
