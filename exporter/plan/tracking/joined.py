"""Joins a narrow run's plan with what is at rest. The parts that grow with the cluster are built only when read."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from exporter.model.objects import Snapshot
from exporter.model.published import Entry
from exporter.plan.planner import Decided
from exporter.plan.result import Plan, Status, WriteBack
from exporter.plan.review import reviewed
from exporter.plan.tracking.layered import Layered
from exporter.plan.tracking.resting import RestingUnits

_DEFERRED = frozenset({"findings", "instances", "routes", "statuses", "write_backs", "reviews", "key_pairs"})


def joined(decided: Decided, resting: RestingUnits, snapshot: Snapshot) -> Plan:
    part, at_rest = decided.plan, resting.units.copy()
    entries = _JoinedEntries(part.entries, resting.entries.copy())
    expires = min([*resting.expiries.values(), *filter(None, [part.expires])], default=None)
    known = replace(part, entries=entries, expires=expires)

    def whole() -> Plan:
        units = at_rest.flat().values()
        feedback: list[Status | WriteBack] = [*part.statuses, *part.write_backs]
        feedback += (each for unit in units for each in unit.feedback)
        feedback.sort(key=lambda each: each.target.seniority)
        instances = [*part.instances.items(), *(each for unit in units for each in unit.instances.items())]
        routes = [*part.routes, *(each for unit in units for each in unit.routes)]
        foreign = [*decided.context.foreign_routes, *(unit.foreign for unit in units if unit.foreign)]
        plan = replace(
            known,
            findings=(*part.findings, *(each for unit in units for each in unit.findings)),
            instances=dict(sorted(instances)),
            routes=tuple(sorted(routes, key=lambda each: each.key)),
            statuses=tuple(each for each in feedback if isinstance(each, Status)),
            write_backs=tuple(each for each in feedback if isinstance(each, WriteBack)),
        )
        return reviewed(plan, snapshot, decided.context, sorted(foreign, key=lambda each: each.key))

    return _DeferredPlan.of(known, whole)


class _DeferredPlan(Plan):
    @classmethod
    def of(cls, known: Plan, whole: Callable[[], Plan]) -> Plan:
        plan = object.__new__(cls)
        vars(plan).update({name: value for name, value in vars(known).items() if name not in _DEFERRED}, _whole=whole)
        return plan

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFERRED:
            raise AttributeError(name)
        whole = vars(self)["_whole"]()
        vars(self).update({each: getattr(whole, each) for each in _DEFERRED})
        return vars(self)[name]

    def __eq__(self, other: object) -> bool:
        names = [each.name for each in fields(Plan)]
        return isinstance(other, Plan) and all(getattr(self, name) == getattr(other, name) for name in names)


class _JoinedEntries(Mapping[str, Entry]):
    def __init__(self, planned: Mapping[str, Entry], resting: Layered[Entry]) -> None:
        self._planned, self._resting = planned, resting

    @cached_property
    def _sorted(self) -> dict[str, Entry]:
        return dict(sorted([*self._planned.items(), *self._resting.flat().items()]))

    def __getitem__(self, key: str) -> Entry:
        return self._planned.get(key) or self._resting[key]

    def __len__(self) -> int:
        return len(self._planned) + len(self._resting)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sorted)

    def keys(self) -> KeysView[str]:
        return self._sorted.keys()

    def values(self) -> ValuesView[Entry]:
        return self._sorted.values()

    def items(self) -> ItemsView[str, Entry]:
        return self._sorted.items()
