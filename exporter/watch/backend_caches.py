"""Caches of what is not listed whole: EndpointSlices and Pods, which are watched, and objects that are polled."""

import logging
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from exporter.errors import ExporterError
from exporter.kube import live
from exporter.kube.api import KubeApi, Place
from exporter.model.objects import ClusterObject, EndpointSlice, Pod
from exporter.watch.informer import Informer
from exporter.watch.needed import Needed

log = logging.getLogger(__name__)

NAMED_POLL_SECONDS = 10
NAMED_PER_SECOND = 20  # on average, so a long list is polled less often
_SERVICE_LABEL = "kubernetes.io/service-name"


@dataclass
class _Watched:
    """One watch covers every value of its labels, so that a new Service in the namespace needs no new one."""

    informer: Informer
    labels: tuple[str, ...]
    _seen: tuple[list[ClusterObject], int] | None = None
    _matching: list[ClusterObject] = field(default_factory=list)

    def matching(self, objects: list[ClusterObject], wanted: Collection[object]) -> list[ClusterObject]:
        if not (self._seen and self._seen[0] is objects and self._seen[1] == len(wanted)):
            self._seen = objects, len(wanted)
            self._matching = [each for each in objects if self._values(each) in wanted]
        return self._matching

    def _values(self, found: ClusterObject) -> object:
        if isinstance(found, EndpointSlice):
            return found.service
        return tuple(map(found.labels.get, self.labels)) if isinstance(found, Pod) else None


class WatchedBackends:
    def __init__(self, connect: Callable[[], KubeApi], on_change: Callable[[], None]) -> None:
        self._connect, self._on_change = connect, on_change
        self._watched: dict[tuple[Place, tuple[str, ...]], _Watched] = {}
        self._needed: Needed | None = None
        self.is_polling = False  # a watch has failed, so its objects were listed instead

    @property
    def problem(self) -> str | None:
        informers = (each.informer for each in list(self._watched.values()))
        return next((each.problem for each in informers if each.failure), None)

    def objects(self, needed: Needed, deadline: float) -> list[ClusterObject]:
        wanted: dict[tuple[Place, tuple[str, ...]], Collection[object]] = {}
        wanted |= {(Place("EndpointSlice", at), (_SERVICE_LABEL,)): names for at, names in needed.slices.items()}
        wanted |= {(Place("Pod", at), labels): values for (at, labels), values in needed.pods.items()}
        if needed is not self._needed:
            self._needed = needed
            for key in self._watched.keys() - wanted.keys():
                self._watched.pop(key).informer.stop()
            self._watched = {key: _Watched(each.informer, each.labels) for key, each in self._watched.items()}
        for key in wanted.keys() - self._watched.keys():
            self._watched[key] = _Watched(Informer(self._connect, _query(*key), self._on_change).start(), key[1])
        self.is_polling = False
        found: list[ClusterObject] = []
        for key, values in wanted.items():
            watched = self._watched[key]
            try:
                watched.informer.wait_until_listed(deadline)
                objects = watched.informer.store.take()[0]
            except ExporterError:
                self.is_polling = True
                objects = live.list_objects(self._connect(), [_query(*key)])
            found += watched.matching(objects, values)
        return found

    def relist(self) -> None:
        for each in self._watched.values():
            each.informer = each.informer.successor()

    def close(self) -> None:
        while self._watched:
            self._watched.popitem()[1].informer.stop()


class PolledObjects:
    """Secrets, and Services outside `namespaces`. Watching them would take the right to read all of their kind."""

    def __init__(self, connect: Callable[[], KubeApi], on_change: Callable[[], None]) -> None:
        self._connect, self._on_change = connect, on_change
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._asked: frozenset[str] = frozenset()
        self._found: dict[str, ClusterObject] = {}
        self._forbidden: frozenset[str] = frozenset()
        self._changed: dict[str, ClusterObject] = {}
        self._generation = 0  # so that a poll cannot bring back what was read before `forget`
        self.problem: str | None = None
        threading.Thread(target=self._poll, name="polled objects", daemon=True).start()

    def take(self, owners: set[str]) -> tuple[live.Named, list[ClusterObject]]:
        """Those objects, and the ones among them that have changed since this was last called."""
        with self._lock:
            if owners != self._asked:
                new = owners - self._asked
                self._store(new, live.get_named(self._connect(), sorted(new)))
                self._asked = frozenset(owners)
                self._found = {owner: each for owner, each in self._found.items() if owner in owners}
                self._forbidden &= owners
            changed, self._changed = list(self._changed.values()), {}
            return (list(self._found.values()), self._forbidden), changed

    def forget(self) -> None:
        with self._lock:
            self._asked, self._generation, self.problem = frozenset(), self._generation + 1, None

    def close(self) -> None:
        self._closed.set()

    def _poll(self) -> None:
        while not self._closed.wait(max(NAMED_POLL_SECONDS, len(self._asked) / NAMED_PER_SECOND)):
            generation, owners = self._generation, self._asked
            try:
                answer = live.get_named(self._connect(), sorted(owners))
            except Exception as error:  # whatever answered, this thread must go on
                problem = str(error) if isinstance(error, ExporterError) else f"cannot poll the API server: {error!r}"
                if not self.problem:
                    log.warning("%s", problem)
                self.problem = problem
                continue
            with self._lock:
                self.problem = None
                if generation == self._generation and self._store(owners & self._asked, answer):
                    self._on_change()

    def _store(self, owners: Collection[str], answer: live.Named) -> bool:
        """Whether anything differs."""
        before = self._found, self._forbidden
        found = {each.owner: each for each in answer[0] if each.owner in owners}
        changed = {owner: each for owner, each in found.items() if self._found.get(owner) != each}
        self._found = {o: each for o, each in self._found.items() if o in found or o not in owners} | changed
        self._forbidden = self._forbidden.difference(owners) | answer[1].intersection(owners)
        self._changed |= changed
        return before != (self._found, self._forbidden)


def _query(place: Place, labels: tuple[str, ...]) -> live.Query:
    return place, {"labelSelector": ",".join(labels)}
