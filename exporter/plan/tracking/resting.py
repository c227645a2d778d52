"""The objects whose keys are published just as they were planned, with what was planned for them."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

from exporter.model.claims import Claim
from exporter.model.findings import Finding
from exporter.model.keys import owner_flags
from exporter.model.published import Entry, Instance
from exporter.plan.result import ServedRoute, Status, WriteBack
from exporter.plan.routing.balancing import groups_of
from exporter.plan.routing.quotas import usage_of
from exporter.plan.routing.stored import StoredRoute, is_solver
from exporter.plan.scope import Rest
from exporter.plan.tracking.layered import Layered

K = TypeVar("K", bound=Hashable)


@dataclass(slots=True)
class Unit:
    """An object with its part of a plan, or one route of another cluster. It is not changed once it rests."""

    name: str  # the owner, or that route's key
    keys: list[str] = field(default_factory=list)  # the published ones that a run leaves out with it
    entries: dict[str, Entry] = field(default_factory=dict)
    instances: dict[str, Instance] = field(default_factory=dict)
    routes: list[ServedRoute] = field(default_factory=list)
    feedback: list[Status | WriteBack] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    foreign: StoredRoute | None = None
    ties: Collection[Claim] = ()
    reads: Collection[Hashable] = ()
    expires: datetime | None = None


class RestingUnits:
    def __init__(self) -> None:
        self.units: Layered[Unit] = Layered()
        self.entries: Layered[Entry] = Layered()
        self.expiries: dict[str, datetime] = {}
        self.totals = Rest()
        self.by_key: dict[str, str] = {}
        self.by_flags: dict[int, str] = {}
        self._by_read: dict[Hashable, set[str]] = {}
        self._by_tie: dict[Hashable, dict[Hashable, set[str]]] = {}

    def readers(self, reads: Iterable[Hashable]) -> set[str]:
        return {name for read in reads for name in self._by_read.get(read, ())}

    def tied_to(self, claims: Iterable[Claim]) -> Iterator[str]:
        for resource, terms in claims if self._by_tie else ():
            for theirs, names in self._by_tie.get(resource, {}).items():
                if theirs != terms:
                    yield from names

    def add(self, unit: Unit) -> None:
        name = unit.name
        self.units.put(name, unit)
        for key, entry in unit.entries.items():
            self.entries.put(key, entry)
        self.by_key.update(dict.fromkeys(unit.keys, name))
        self.by_flags[owner_flags(name)] = name
        if unit.expires:
            self.expiries[name] = unit.expires
        for read in unit.reads:
            self._by_read.setdefault(read, set()).add(name)
        for resource, terms in unit.ties:
            self._by_tie.setdefault(resource, {}).setdefault(terms, set()).add(name)
        self._count(unit, 1)

    def remove(self, name: str) -> Unit:
        unit = self.units[name]
        self.units.put(name, None)
        for key in unit.keys:
            self.entries.put(key, None)
            del self.by_key[key]
        del self.by_flags[owner_flags(name)]
        self.expiries.pop(name, None)
        for read in unit.reads:
            _discard(self._by_read, read, name)
        for resource, terms in unit.ties:
            _discard(self._by_tie[resource], terms, name)
            if not self._by_tie[resource]:
                del self._by_tie[resource]
        self._count(unit, -1)
        return unit

    def _count(self, unit: Unit, sign: int) -> None:
        totals = self.totals
        if unit.instances or len(unit.entries) > sum(is_solver(each.route) for each in unit.routes):
            (totals.flags.add if sign > 0 else totals.flags.remove)(owner_flags(unit.name))
        if unit.foreign and unit.foreign.occupant:
            _tally(totals.leases, unit.foreign.occupant.leases, sign)
        for each in unit.routes:
            tenant, usage = (each.balancer, each.route.namespace), usage_of(each.route)
            _tally(totals.leases, each.route.leases, sign)
            _tally(totals.groups, groups_of(each.balancer, each.route), sign)
            _tally(totals.addresses.setdefault(tenant, Counter()), usage.addresses, sign)
            totals.ports[tenant] += sign * usage.ports
            totals.rules[tenant] += sign * usage.rules


def _tally(counts: Counter[K], items: Iterable[K], sign: int) -> None:
    """Leaves no count of zero, so that `in` and `len` tell the truth."""
    for item in items:
        counts[item] += sign
        if not counts[item]:
            del counts[item]


def _discard(sets: dict[Hashable, set[str]], key: Hashable, name: str) -> None:
    sets[key].remove(name)
    if not sets[key]:
        del sets[key]
