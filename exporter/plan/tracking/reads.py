"""Lets the planner look things up in a cluster that is kept current, and notes which object needed what."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from exporter.model.objects import ClusterObject, Namespaced, Node, Snapshot
from exporter.plan.scope import Rest, Scope

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Build = Callable[[Snapshot], Mapping[Any, Any]]
NODES = "nodes"  # a read of all the nodes. Any other read is an index's `Build` and a key.


class _Index:
    """One of a snapshot's indexes. The value at a key is built anew from only the objects that give that key."""

    def __init__(self, build: Build, whole: Snapshot) -> None:
        self._build, self.values = build, dict(build(whole))
        self._givers: dict[Hashable, dict[str, ClusterObject]] = {}
        sample = next(iter(self.values.values()), None)
        sample = sample[0] if isinstance(sample, list) else sample
        kind = type(sample) if isinstance(sample, Namespaced | Node) else object
        for each in whole.objects if self.values else ():
            for key in build(Snapshot((each,))) if isinstance(each, kind) else ():
                self._givers.setdefault(key, {})[each.owner] = each

    def update(self, went: Iterable[ClusterObject], came: Iterable[ClusterObject]) -> set[Hashable]:
        """Returns the keys whose values may have changed."""
        touched = set()
        for each in went:
            for key in self._build(Snapshot((each,))):
                del self._givers[key][each.owner]
                touched.add(key)
        for each in came:
            for key in self._build(Snapshot((each,))):
                self._givers.setdefault(key, {})[each.owner] = each
                touched.add(key)
        for key in touched:
            if givers := self._givers[key]:
                self.values[key] = self._build(Snapshot(tuple(givers.values())))[key]
            else:
                del self._givers[key], self.values[key]
        return touched


class KnownCluster:
    def __init__(self, snapshot: Snapshot) -> None:
        self.objects = {each.owner: each for each in snapshot.objects}
        self.from_nodes: dict[Hashable, Any] = {}
        self._whole: Snapshot | None = None
        self._indexes: dict[Build, _Index] = {}

    @property
    def whole(self) -> Snapshot:
        self._whole = self._whole or Snapshot(tuple(self.objects.values()))
        return self._whole

    def values(self, build: Build) -> Mapping[Any, Any]:
        if build not in self._indexes:
            self._indexes[build] = _Index(build, self.whole)
        return self._indexes[build].values

    def update(self, went: Iterable[ClusterObject], came: Iterable[ClusterObject]) -> tuple[set[str], set[Hashable]]:
        """Returns the owners whose objects changed, and the reads that this outdates."""
        new = {each.owner: each for each in came}
        owners = {each for each in {*new, *(each.owner for each in went)} if self.objects.get(each) != new.get(each)}
        old = [self.objects.pop(owner) for owner in owners if owner in self.objects]
        new = {owner: new[owner] for owner in owners if owner in new}
        self.objects |= new
        self._whole = None if owners else self._whole
        reads: set[Hashable] = {
            (build, key) for build, index in self._indexes.items() for key in index.update(old, new.values())
        }
        if any(isinstance(each, Node) for each in (*old, *new.values())):
            reads.add(NODES)
        return owners, reads


class NarrowScope(Scope):
    def __init__(self, part: Snapshot, rest: Rest, cluster: KnownCluster) -> None:
        super().__init__(part, rest, cluster.from_nodes)
        self.cluster = cluster
        self.reads: dict[str, set[Hashable]] = {}  # by owner
        self.unsettled: set[str] = set()
        self._owner: str | None = None

    def index(self, build: Callable[[Snapshot], Mapping[K, T]]) -> Mapping[K, T]:
        if build not in self._indexes:
            self._indexes[build] = _NotedIndex(build, self)
        found: Mapping[K, T] = self._indexes[build]
        return found

    def turn_to(self, owner: str | None) -> None:
        self._owner = owner

    def reads_nodes(self) -> None:
        self.note(NODES)

    def unsettle(self, *owners: str) -> None:
        self.unsettled.update(owners)

    def note(self, read: Hashable) -> None:
        if self._owner:
            self.reads.setdefault(self._owner, set()).add(read)

    def whole(self) -> Snapshot:
        """Whoever reads this may depend on anything."""
        if self._owner:
            self.unsettle(self._owner)
        return self.cluster.whole


class _NotedIndex(Mapping[Any, Any]):
    def __init__(self, build: Build, scope: NarrowScope) -> None:
        self._build, self._scope, self._values = build, scope, scope.cluster.values(build)

    def __getitem__(self, key: Hashable) -> Any:
        self._scope.note((self._build, key))
        return self._values[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._build(self._scope.whole()))

    def __len__(self) -> int:
        return len(self._build(self._scope.whole()))


class NotedSnapshot:
    """Stands in for a Snapshot. It knows none of its indexes by name, so a source may use any of them."""

    def __init__(self, real: Snapshot, scope: NarrowScope) -> None:
        self._scope = scope
        self.live, self.cluster_uid, self.forbidden = real.live, real.cluster_uid, real.forbidden

    @property
    def nodes(self) -> list[Node]:
        self._scope.reads_nodes()
        return self._scope.of_nodes(NODES, lambda: self._scope.cluster.whole.nodes)

    def __getattr__(self, name: str) -> Any:
        if build := _index_named(name):
            return vars(self).setdefault(name, self._scope.index(build))
        return getattr(self._scope.whole(), name)


@cache
def _index_named(name: str) -> Build | None:
    return attrgetter(name) if isinstance(getattr(Snapshot(), name), Mapping) else None
