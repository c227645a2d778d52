"""Which objects a run plans. A full run plans them all. An incremental one leaves out those that are at rest."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from exporter.model.objects import Snapshot

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Tenant = tuple[str, str]  # a balancer and a namespace


@dataclass
class Rest:
    """What the objects that are left out add up to. Each of them is published just as it would be planned."""

    flags: set[int] = field(default_factory=set)  # of those that the deletion guard counts
    groups: Counter[tuple[str, str]] = field(default_factory=Counter)  # by balancer and name: how many routes use it
    leases: Counter[str] = field(default_factory=Counter)  # by address, in any cluster
    addresses: dict[Tenant, Counter[str]] = field(default_factory=dict)
    ports: Counter[Tenant] = field(default_factory=Counter)
    rules: Counter[Tenant] = field(default_factory=Counter)


class Scope:
    """That of a full run. The planner reports what it reads and decides to it, and only a narrower scope listens."""

    def __init__(self, part: Snapshot, rest: Rest | None = None, from_nodes: dict[Hashable, Any] | None = None) -> None:
        self.part = part  # the objects to plan. Those that they point to are looked up in the whole snapshot.
        self.rest = rest or Rest()
        self._from_nodes = {} if from_nodes is None else from_nodes
        self._indexes: dict[object, Any] = {}

    def of_nodes(self, name: Hashable, make: Callable[[], T]) -> T:
        """Makes something once for as long as the nodes and the settings stay the same."""
        if name not in self._from_nodes:
            self._from_nodes[name] = make()
        found: T = self._from_nodes[name]
        return found

    def index(self, build: Callable[[Snapshot], Mapping[K, T]]) -> Mapping[K, T]:
        """An index of the whole cluster."""
        if build not in self._indexes:
            self._indexes[build] = build(self.part)
        found: Mapping[K, T] = self._indexes[build]
        return found

    def turn_to(self, owner: str | None) -> None:
        """What is read from now on is read for this owner."""

    def reads_nodes(self) -> None:
        """Any change to the nodes may change the plan for that owner."""

    def unsettle(self, *owners: str) -> None:
        """The plan for these owners hangs on what others do, so they cannot be left out of a later run."""
