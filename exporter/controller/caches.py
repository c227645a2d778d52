"""Where `watch` gets its snapshots: caches of the API that hold only what routes need, or files."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

from exporter.controller.informer import Informer
from exporter.errors import ExporterError
from exporter.kube.api import ApiError, KubeApi, Place
from exporter.kube.snapshots import (
    Named,
    Query,
    cluster_uid,
    collections,
    connect,
    gateway_collections,
    get_named,
    has_our_class,
    list_objects,
    may_list,
    pods_at,
    read_files,
    read_live,
    unlisted_kinds,
)
from exporter.model.findings import Broken
from exporter.model.kinds import SERVICE_NAME_LABEL
from exporter.model.objects import (
    ClusterObject,
    ConfigMap,
    EndpointSlice,
    GatewayObject,
    GatewayRoute,
    Namespace,
    Namespaced,
    Pod,
    Service,
    Snapshot,
)
from exporter.model.published import Published
from exporter.model.settings import Settings
from exporter.planner.needs import Stray, backend_needs, needs_all_pods, strays_of, wanted_by_name
from exporter.sources.backends import plain_address
from exporter.sources.ingress import parse_default_backend
from exporter.sources.registry import SOURCES
from exporter.stack_config import Config

PodLabels = tuple[str, tuple[str, ...]]  # a namespace, and the names of a selector's labels


class Needed:
    """It only grows. Reading more than is needed changes no plan, so it is enough to make a new one now and then."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.services: dict[str, Service] = {}  # by namespace/name, as are the next
        self._users: dict[str, dict[str, Namespaced]] = {}  # the objects whose routes lead to each, by owner
        self.edits: Counter[str] = Counter()  # of Services, by namespace
        self.named: set[str] = set()  # Secrets, CA bundles, and Services outside `namespaces`, by owner
        # By owner: the routes of Gateway API, and the other objects, on which their needs depend.
        self._routes: dict[str, ClusterObject] = {}
        self._around_routes: dict[str, ClusterObject] = {}
        self.slices: dict[str, set[str]] = {}  # the names of Services, by namespace. All its Pods are needed.
        self.pods: dict[PodLabels, set[tuple[str, ...]]] = {}  # for probes: the values of each selector
        defaults = filter(None, (balancer.default_backend for balancer in settings.balancers.values()))
        self._defaults = [
            f"{namespace}/{backend.service}" for namespace, backend in map(parse_default_backend, defaults)
        ]

    def with_dependents(self, changed: Sequence[ClusterObject]) -> list[ClusterObject]:
        """Adds the routes whose balancer may have changed with a parent."""
        has_moved = False
        for subject in changed:
            if isinstance(subject, GatewayRoute):
                self._routes[subject.owner] = subject
            elif isinstance(subject, GatewayObject):
                asked, known = subject.without_status(), self._around_routes.get(subject.owner)
                has_moved |= asked != known and subject.kind in ("GatewayClass", "Gateway", "ListenerSet")
                self._around_routes[subject.owner] = asked
            elif isinstance(subject, Namespace):
                self._around_routes[subject.owner] = subject
        return [*changed, *(self._routes.values() if has_moved else ())]

    def _part(self, objects: Collection[ClusterObject]) -> Snapshot:
        has_gateways = any(isinstance(subject, GatewayObject | Namespace) for subject in objects)
        return Snapshot((*objects, *(self._around_routes.values() if has_gateways else ())))

    def add_names(self, changed: Sequence[ClusterObject]) -> None:
        """Comes first, since an object that is read by name may be a Service whose backends are needed."""
        self.named |= wanted_by_name(self._settings, self._part(changed))

    def add_backends(self, changed: Sequence[ClusterObject], published: Published | None = None) -> None:
        """With `published`, the routes that are held there count too."""
        if not self._settings.balancers:
            return
        affected: dict[str, Namespaced] = {}
        for subject in changed:
            if isinstance(subject, Service):
                self.services[subject.ref] = subject
                self.edits[subject.namespace] += 1
                affected |= self._users.get(subject.ref, {})
        affected |= {
            subject.owner: subject for subject in changed if isinstance(subject, Namespaced) and subject.kind in SOURCES
        }
        wanted = set(self._defaults)
        for owner, user in affected.items():
            with suppress(Broken):
                for name in SOURCES[user.kind].services(user, self._settings):
                    self._users.setdefault(name, {})[owner] = user
                    wanted.add(name)
        if affected or published:
            services = {service.owner: service for service in map(self.services.get, wanted) if service}
            self._add(self._part((services | affected).values()), published or Published())

    def _add(self, part: Snapshot, published: Published) -> None:
        needs = backend_needs(self._settings, part, published)
        for service in map(part.services.__getitem__, needs.endpoints):
            self.slices.setdefault(service.namespace, set()).add(service.name)
        for service in map(part.services.__getitem__, needs.probes):
            labels, values = zip(*sorted(service.selector.items()), strict=True)
            self.pods.setdefault((service.namespace, labels), set()).add(values)


log = logging.getLogger(__name__)

NAMED_POLL_SECONDS = 10
NAMED_PER_SECOND = 20  # on average, so a long list is polled less often
POD_WAIT_SECONDS = 5  # how long the watches of a namespace's EndpointSlices and Pods may disagree

_Key = tuple[Place, tuple[str, ...]]  # a collection, and the labels that its objects must have
_ALL_PODS: _Key = (Place("Pod"), ())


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
            self._matching = [subject for subject in objects if self._values(subject) in wanted]
        return self._matching

    def _values(self, subject: ClusterObject) -> object:
        if isinstance(subject, EndpointSlice):
            return subject.service
        return tuple(map(subject.labels.get, self.labels)) if isinstance(subject, Pod) else None


@dataclass
class _Namespace:
    """Its EndpointSlices and Pods come by two watches, and either may be ahead.

    So when a Service gains an endpoint that no Pod bears out, the planner is not shown that one until its Pod comes,
    or a new list of the Pods confirms that there is none. The planner checks whatever it is shown.
    """

    inputs: tuple[object, ...] = ()  # what the rest was worked out from
    slices: dict[str, list[EndpointSlice]] = field(default_factory=dict)  # as shown, by Service
    objects: list[ClusterObject] = field(default_factory=list)  # as shown
    strays: set[Stray] = field(default_factory=set)  # those that are shown
    confirm_at: float | None = None  # None: nothing is withheld

    def follow(self, read: Snapshot, strays: set[Stray], unexpected: set[Stray]) -> None:
        """`unexpected` are the strays whose Pods may yet come."""
        withheld: dict[str, set[str]] = {}
        for service, address in unexpected - self.strays:
            if service in self.slices:
                withheld.setdefault(service, set()).add(address)
        slices = dict(read.slices)
        for service, addresses in withheld.items():
            slices[service] = _without(addresses, slices[service])
            if not _has_ready(slices[service]):
                # The pods that it replaces serve meanwhile, for as long as they run.
                shown = {
                    endpoint.address for endpoint_slice in self.slices[service] for endpoint in endpoint_slice.endpoints
                }
                ended = {at for at in shown if all(pod.finished for pod in read.pods_by_address.get(at, ()))}
                if _has_ready(earlier := _without(ended, self.slices[service])):
                    slices[service] = earlier
        self.slices = slices
        self.strays = {stray for stray in strays if stray.address not in withheld.get(stray.service, ())}
        pods = (subject for subject in read.objects if isinstance(subject, Pod))
        self.objects = [*chain.from_iterable(slices.values()), *pods]
        self.confirm_at = (self.confirm_at or time.monotonic() + POD_WAIT_SECONDS) if withheld else None


def _has_ready(slices: Sequence[EndpointSlice]) -> bool:
    return any(endpoint.ready for endpoint_slice in slices for endpoint in endpoint_slice.endpoints)


def _without(addresses: Collection[str], slices: Sequence[EndpointSlice]) -> list[EndpointSlice]:
    return [
        replace(
            endpoint_slice,
            endpoints=tuple(e for e in endpoint_slice.endpoints if plain_address(e.address) not in addresses),
        )
        for endpoint_slice in slices
    ]


class WatchedBackends:
    def __init__(self, settings: Settings, connect: Callable[[], KubeApi], on_change: Callable[[], None]) -> None:
        self._settings, self._connect, self._on_change = settings, connect, on_change
        self._watched: dict[_Key, _Watched] = {}
        self._namespaces: dict[str, _Namespace] = {}
        self._needed: Needed | None = None
        self._strays: set[Stray] | None = None  # for which it was last decided whether all Pods are needed
        self._searches = False
        self.is_polling = False  # a watch has failed, so its objects were listed instead

    @property
    def problem(self) -> str | None:
        informers = (watched.informer for watched in list(self._watched.values()))
        return next((informer.problem for informer in informers if informer.failure), None)

    def objects(self, needed: Needed, published: Published, deadline: float) -> tuple[list[ClusterObject], bool]:
        """And whether all Pods were searched."""
        probed = {
            (Place("Pod", at), labels): ask for (at, labels), ask in needed.pods.items() if at not in needed.slices
        }
        wanted = {*probed, *(key for namespace in needed.slices for key in _keys_of(namespace))}
        if needed is not self._needed:
            self._needed, self._strays = needed, None
            self._stop(self._watched.keys() - wanted - {_ALL_PODS})
            self._watched = {key: _Watched(watched.informer, watched.labels) for key, watched in self._watched.items()}
            self._namespaces = {
                at: replace(state, inputs=()) for at, state in self._namespaces.items() if at in needed.slices
            }
        self._start(wanted)
        self.is_polling = False
        followed = [self._follow(namespace, needed, deadline) for namespace in needed.slices]
        # Two selectors can match one Pod.
        pods = {
            pod.owner: pod
            for key, values in probed.items()
            for pod in self._watched[key].matching(self._read(key, deadline), values)
        }
        strays = {stray for state in followed for stray in state.strays}
        if strays != self._strays:
            # It goes on until the needs are worked out anew, so that no tenant can have every Pod listed at each edit.
            self._searches = (self._searches and self._strays is not None) or (
                needs_all_pods(self._settings, strays, published) and may_list(self._connect(), _ALL_PODS[0])
            )
            self._strays = strays
            (self._start if self._searches else self._stop)({_ALL_PODS})
        for pod in pods_at(strays, self._read(_ALL_PODS, deadline)) if self._searches else ():
            if isinstance(pod, Pod) and pod.namespace not in needed.slices:
                pods[pod.owner] = pod
        return list(chain(*(state.objects for state in followed), pods.values())), self._searches

    def relist(self) -> None:
        for watched in self._watched.values():
            watched.informer = watched.informer.successor()

    def close(self) -> None:
        self._stop(list(self._watched))
        self._namespaces, self._needed = {}, None

    def _follow(self, namespace: str, needed: Needed, deadline: float) -> _Namespace:
        state, names = self._namespaces.setdefault(namespace, _Namespace()), needed.slices[namespace]
        of_slices, of_pods = _keys_of(namespace)
        slices = self._watched[of_slices].matching(self._read(of_slices, deadline), names)
        if is_due := state.confirm_at is not None and state.confirm_at <= time.monotonic():
            self._watched[of_pods].informer = self._watched[of_pods].informer.successor()
        pods = self._read(of_pods, deadline)
        # The lists stay the very same until something in them changes, so this is quick.
        inputs = (slices, pods, needed.edits[namespace])
        if is_due or state.inputs != inputs:
            read, was_waiting = Snapshot((*slices, *pods)), state.confirm_at is not None
            strays = strays_of((needed.services[f"{namespace}/{name}"] for name in names), read)
            balancers = self._settings.balancers.values()
            listed = {
                at for at in strays if any(balancer.admits_external(namespace, at.address) for balancer in balancers)
            }
            state.follow(read, strays, set() if is_due else strays - listed)
            state.inputs = inputs
            if state.confirm_at is not None and not was_waiting:
                timer = threading.Timer(POD_WAIT_SECONDS, self._on_change)
                timer.daemon = True
                timer.start()
        return state

    def _read(self, key: _Key, deadline: float) -> list[ClusterObject]:
        informer = self._watched[key].informer
        try:
            informer.wait_until_listed(deadline)
            return informer.store.take()[0]
        except ExporterError:
            self.is_polling = True
            return list_objects(self._connect(), [_query(*key)])

    def _start(self, keys: Collection[_Key]) -> None:
        for key in keys:
            if key not in self._watched:
                self._watched[key] = _Watched(Informer(self._connect, _query(*key), self._on_change).start(), key[1])

    def _stop(self, keys: Collection[_Key]) -> None:
        for key in keys:
            if watched := self._watched.pop(key, None):
                watched.informer.stop()


class PolledObjects:
    """Secrets, and Services outside `namespaces`. Watching them would take the right to read all of their kind."""

    def __init__(self, connect: Callable[[], KubeApi], on_change: Callable[[], None]) -> None:
        self._connect, self._on_change = connect, on_change
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._asked: frozenset[str] = frozenset()
        self._objects: dict[str, ClusterObject] = {}
        self._forbidden: frozenset[str] = frozenset()
        self._changed: dict[str, ClusterObject] = {}
        self._generation = 0  # so that a poll cannot bring back what was read before `forget`
        self.problem: str | None = None
        threading.Thread(target=self._poll, name="polled objects", daemon=True).start()

    def take(self, owners: set[str]) -> tuple[Named, list[ClusterObject]]:
        """Those objects, and the ones among them that have changed since this was last called."""
        with self._lock:
            if owners != self._asked:
                new = owners - self._asked
                self._store(new, get_named(self._connect(), sorted(new)))
                self._asked = frozenset(owners)
                self._objects = {owner: subject for owner, subject in self._objects.items() if owner in owners}
                self._forbidden &= owners
            changed, self._changed = list(self._changed.values()), {}
            return (list(self._objects.values()), self._forbidden), changed

    def forget(self) -> None:
        with self._lock:
            self._asked, self._generation, self.problem = frozenset(), self._generation + 1, None

    def close(self) -> None:
        self._closed.set()

    def _poll(self) -> None:
        while not self._closed.wait(max(NAMED_POLL_SECONDS, len(self._asked) / NAMED_PER_SECOND)):
            generation, owners = self._generation, self._asked
            try:
                answer = get_named(self._connect(), sorted(owners))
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

    def _store(self, owners: Collection[str], answer: Named) -> bool:
        """Whether anything differs."""
        before = self._objects, self._forbidden
        read = {subject.owner: subject for subject in answer[0] if subject.owner in owners}
        changed = {owner: subject for owner, subject in read.items() if self._objects.get(owner) != subject}
        self._objects = {o: subject for o, subject in self._objects.items() if o in read or o not in owners} | changed
        self._forbidden = self._forbidden.difference(owners) | answer[1].intersection(owners)
        self._changed |= changed
        return before != (self._objects, self._forbidden)


def _keys_of(namespace: str) -> tuple[_Key, _Key]:
    return (Place("EndpointSlice", namespace), (SERVICE_NAME_LABEL,)), (Place("Pod", namespace), ())


def _query(place: Place, labels: tuple[str, ...]) -> Query:
    return place, {"labelSelector": ",".join(labels)} if labels else {}


FILES_POLL_SECONDS = 5
UNWATCHED_POLL_SECONDS = 5
TRIM_SECONDS = 30  # how long what is no longer needed may still be watched or polled


class FileSource:
    problem: str | None = None
    backend_problem: str | None = None
    poll_seconds: float | None = FILES_POLL_SECONDS
    events = 0

    def __init__(self, config: Config, namespace: str) -> None:
        if "-" in config.settings.manifests:
            raise ExporterError("standard input can be read only once; give watch a file or folder, or use sync")
        self._config, self._namespace = config, namespace

    def snapshot(self, published: Published, *, cached: bool) -> Snapshot:
        return read_files(self._config, None, self._namespace)[0]

    def relist(self) -> None:
        """Nothing is kept."""

    def trim(self) -> None:
        """Nothing is kept."""

    def stand_by(self) -> None:
        """Nothing is kept."""

    def close(self) -> None:
        """Nothing is open."""


class ApiSource:
    """Each cached snapshot is at least as new as the one before, in every object. Take them one at a time."""

    def __init__(self, config: Config, on_change: Callable[[], None]) -> None:
        self._config, self._on_change = config, on_change
        self._api, self._connecting = connect(config), threading.Lock()
        self._refusals: set[Exception] = set()
        self._listed: list[Informer] = []
        self._listed = [Informer(self.api, query, on_change).start() for query in collections(config.settings)]
        self._listed += self._optional(gateway_collections(config.settings)[:1])
        self._always = len(self._listed)  # Those after them are watched while a GatewayClass is ours.
        self._backends = WatchedBackends(config.settings, self.api, on_change)
        self._polled = PolledObjects(self.api, on_change)
        self._needed: Needed | None = None
        self._unlisted: frozenset[str] = frozenset()
        self._trim_at: float | None = None
        self._cluster_uid: tuple[int, str | None] | None = None  # with the number of lists when it was read

    @property
    def problem(self) -> str | None:
        """Not while a cache is merely being listed again on request, since `snapshot` waits for that."""
        return next(
            (
                informer.problem
                for informer in self._listed
                if informer.problem and (informer.failure or not informer.lists)
            ),
            None,
        )

    @property
    def backend_problem(self) -> str | None:
        """Apart from `problem`, since passes go on: one may find that the cache is no longer needed."""
        return self._backends.problem or self._polled.problem

    @property
    def poll_seconds(self) -> float | None:
        """When to take another snapshot, even if nothing reports a change."""
        return UNWATCHED_POLL_SECONDS if self._backends.is_polling or self._backends.problem else None

    @property
    def events(self) -> int:
        return sum(informer.events for informer in self._listed)

    def api(self) -> KubeApi:
        """After a 401 the kubeconfig is loaded again, since its credentials may have been renewed."""
        with self._connecting:
            failures = (informer.failure for informer in self._listed)
            refusals: set[Exception] = {e for e in failures if isinstance(e, ApiError) and e.status == 401}
            if refusals - self._refusals:
                self._api, self._refusals = connect(self._config), refusals
            return self._api

    def snapshot(self, published: Published, *, cached: bool) -> Snapshot:
        if not cached:
            return read_live(self._config, None, lambda: published)[0]
        deadline = time.monotonic() + self._config.settings.api_timeout_seconds
        self._wait_until_listed(deadline)
        self._follow_classes(deadline)
        uid = self._read_cluster_uid()
        refusals = self._refused_kinds()
        taken = [informer.store.take() for informer in self._listed]
        unlisted = unlisted_kinds(refusals | self._refused_kinds())  # A store may have been emptied in between.
        needed, self._needed = self._needed, None  # If a read fails, these changes must not be lost.
        if unlisted != self._unlisted:
            needed, self._unlisted = None, unlisted
        taken = taken[: self._always] if "Gateway" in unlisted else taken
        listed = tuple(chain.from_iterable(objects for objects, _ in taken))
        changed = [subject for _, changes in taken for subject in changes.values() if subject]
        if needed is None:
            needed, self._trim_at = Needed(self._config.settings), None
            named, forbidden = self._follow(needed, list(listed), published)
        else:
            if any(changes for _, changes in taken):
                self._trim_at = self._trim_at or time.monotonic() + TRIM_SECONDS
            named, forbidden = self._follow(needed, changed, None)
        self._needed = needed
        backends, searched = self._backends.objects(needed, published, deadline)
        if any(isinstance(subject, ConfigMap) for subject in named):  # A CA bundle may be listed too.
            both = {subject.owner for subject in listed if isinstance(subject, ConfigMap)}
            named = [subject for subject in named if subject.owner not in both]
        objects = (*listed, *named, *backends)
        return Snapshot(
            objects, live=True, cluster_uid=uid, forbidden=forbidden, all_pods_searched=searched, unlisted=unlisted
        )

    def relist(self) -> None:
        """The next snapshot is as new as a direct read."""
        self._listed = [informer.successor() for informer in self._listed]
        self._backends.relist()
        self._polled.forget()
        self._needed = None

    def trim(self) -> None:
        """Lets the next snapshot work out anew what is needed, now and then. That costs as much as a whole plan."""
        if self._trim_at and (time.monotonic() > self._trim_at or self.backend_problem):
            self._needed = None

    def stand_by(self) -> None:
        self._backends.close()
        self._polled.forget()
        self._needed = None

    def close(self) -> None:
        self._backends.close()
        self._polled.close()
        for informer in self._listed:
            informer.stop()

    def _optional(self, queries: Iterable[Query]) -> list[Informer]:
        return [Informer(self.api, query, self._on_change, is_optional=True).start() for query in queries]

    def _wait_until_listed(self, deadline: float) -> None:
        for informer in self._listed:
            informer.wait_until_listed(deadline)

    def _follow_classes(self, deadline: float) -> None:
        always, others = self._listed[: self._always], self._listed[self._always :]
        if not (always[-1].kind == "GatewayClass" and has_our_class(always[-1].store.objects())):
            self._listed = always
            for informer in others:
                informer.stop()
        elif not others:
            self._listed = always + self._optional(gateway_collections(self._config.settings)[1:])
            self._wait_until_listed(deadline)

    def _refused_kinds(self) -> dict[str, int]:
        return {informer.kind: status for informer in self._listed if (status := informer.refusal)}

    def _follow(self, needed: Needed, changed: list[ClusterObject], published: Published | None) -> Named:
        """`published` is given when `changed` is everything."""
        changed = needed.with_dependents(changed)
        needed.add_names(changed)
        named, renewed = self._polled.take(needed.named)
        needed.add_backends([*changed, *(named[0] if published else renewed)], published)
        return named

    def _read_cluster_uid(self) -> str | None:
        """Anew after any list, since that may have been of another cluster."""
        lists = sum(informer.lists for informer in self._listed)
        if not self._cluster_uid or self._cluster_uid[0] != lists:
            self._cluster_uid = lists, cluster_uid(self.api())
        return self._cluster_uid[1]
