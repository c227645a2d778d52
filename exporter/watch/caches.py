"""Where `watch` gets its snapshots: caches of the API, or files."""

import threading
import time
from collections.abc import Callable, Sequence

from exporter.config.load import Config
from exporter.errors import ExporterError
from exporter.kube import live
from exporter.kube.api import ApiError, KubeApi, Place
from exporter.kube.snapshots import connect, read_files, read_live
from exporter.model.objects import ClusterObject, Snapshot
from exporter.model.published import Published
from exporter.plan.needs import outside_services
from exporter.watch.informer import Informer

FILES_POLL_SECONDS = 5
OUTSIDE_POLL_SECONDS = 30
UNWATCHED_POLL_SECONDS = 5
_VALUES_IN_A_QUERY = 50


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

    def stand_by(self) -> None:
        """Nothing is kept."""

    def close(self) -> None:
        """Nothing is open."""


class ApiSource:
    def __init__(self, config: Config, on_change: Callable[[], None]) -> None:
        self._config, self._on_change = config, on_change
        self._api, self._connecting = connect(config), threading.Lock()
        self._refusals: set[Exception] = set()
        self._backends: dict[tuple[Place, str], Informer] = {}
        self._listed: list[Informer] = []
        self._listed = [self._informer(query) for query in live.collections(config.settings)]
        self.poll_seconds: float | None = None

    @property
    def problem(self) -> str | None:
        return next(filter(None, (each.problem for each in self._listed)), None)

    @property
    def backend_problem(self) -> str | None:
        """Apart from `problem`, since passes go on: one may find that the cache is no longer needed."""
        return next((each.problem for each in list(self._backends.values()) if each.failure), None)

    @property
    def events(self) -> int:
        return sum(each.events for each in self._listed)

    def api(self) -> KubeApi:
        """After a 401 the kubeconfig is loaded again, since its credentials may have been renewed."""
        with self._connecting:
            failures = (each.failure for each in self._listed)
            refusals: set[Exception] = {e for e in failures if isinstance(e, ApiError) and e.status == 401}
            if refusals - self._refusals:
                self._api, self._refusals = connect(self._config), refusals
            return self._api

    def snapshot(self, published: Published, *, cached: bool) -> Snapshot:
        if not cached:
            return read_live(self._config, None, lambda: published)[0]
        api, settings = self.api(), self._config.settings
        uid = live.cluster_uid(api)
        snapshot = Snapshot(tuple(self._objects(self._listed)), live=True, cluster_uid=uid)
        # Those are got by name, which needs no right to list or watch their namespaces.
        self.poll_seconds = OUTSIDE_POLL_SECONDS if outside_services(settings, snapshot) else None
        return live.with_backends(api, settings, snapshot, published, self._backend_objects)

    def stand_by(self) -> None:
        self._backend_objects([])

    def close(self) -> None:
        for each in (*self._listed, *self._backends.values()):
            each.stop()

    def _informer(self, query: live.Query) -> Informer:
        return Informer(self.api, query, self._on_change).start()

    def _backend_objects(self, queries: Sequence[live.Query]) -> list[ClusterObject]:
        wanted = {(place, query["labelSelector"]): (place, query) for place, query in with_pods_grouped(queries)}
        for key in self._backends.keys() - wanted.keys():
            self._backends.pop(key).stop()
        for key in wanted.keys() - self._backends.keys():
            self._backends[key] = self._informer(wanted[key])
        try:
            return self._objects(list(self._backends.values()))
        except ExporterError:
            self.poll_seconds = UNWATCHED_POLL_SECONDS
            return live.list_objects(self.api(), queries)

    def _objects(self, informers: Sequence[Informer]) -> list[ClusterObject]:
        deadline = time.monotonic() + self._config.settings.api_timeout_seconds
        for each in informers:
            while problem := each.problem:
                if each.failure or time.monotonic() > deadline:
                    raise ExporterError(problem)
                time.sleep(0.01)
        return [found for each in informers for found in each.store.objects()]


def with_pods_grouped(queries: Sequence[live.Query]) -> list[live.Query]:
    """Each query costs a connection, so a namespace's selectors on the same labels become one that covers them all."""
    groups: dict[tuple[Place, tuple[str, ...]], list[dict[str, str]]] = {}
    for place, query in queries:
        if place.kind == "Pod":
            labels = dict(pair.split("=", 1) for pair in query["labelSelector"].split(","))
            groups.setdefault((place, tuple(labels)), []).append(labels)
    grouped = [each for each in queries if each[0].kind != "Pod"]
    for (place, names), selectors in groups.items():
        for at in range(0, len(selectors), _VALUES_IN_A_QUERY):
            values = {name: sorted({each[name] for each in selectors[at : at + _VALUES_IN_A_QUERY]}) for name in names}
            grouped.append((place, {"labelSelector": ",".join(f"{n} in ({','.join(values[n])})" for n in names)}))
    return grouped
