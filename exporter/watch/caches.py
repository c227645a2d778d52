"""Where `watch` gets its snapshots: caches of the API, or files."""

import threading
import time
from collections.abc import Callable
from itertools import chain

from exporter.config.load import Config
from exporter.errors import ExporterError
from exporter.kube import live
from exporter.kube.api import ApiError, KubeApi
from exporter.kube.snapshots import connect, read_files, read_live
from exporter.model.objects import ClusterObject, Snapshot
from exporter.model.published import Published
from exporter.watch.backend_caches import PolledObjects, WatchedBackends
from exporter.watch.informer import Informer
from exporter.watch.needed import Needed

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
        self._config = config
        self._api, self._connecting = connect(config), threading.Lock()
        self._refusals: set[Exception] = set()
        self._listed: list[Informer] = []
        self._listed = [Informer(self.api, query, on_change).start() for query in live.collections(config.settings)]
        self._backends, self._polled = WatchedBackends(self.api, on_change), PolledObjects(self.api, on_change)
        self._needed: Needed | None = None
        self._trim_at: float | None = None
        self._cluster_uid: tuple[int, str | None] | None = None  # with the number of lists when it was read

    @property
    def problem(self) -> str | None:
        """Not while a cache is merely being listed again on request, since `snapshot` waits for that."""
        return next((each.problem for each in self._listed if each.problem and (each.failure or not each.lists)), None)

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
        deadline = time.monotonic() + self._config.settings.api_timeout_seconds
        for each in self._listed:
            each.wait_until_listed(deadline)
        uid = self._read_cluster_uid()
        taken = [each.store.take() for each in self._listed]
        listed = tuple(chain.from_iterable(objects for objects, _ in taken))
        changed = [found for _, changes in taken for found in changes.values() if found]
        needed, self._needed = self._needed, None  # If a read fails, these changes must not be lost.
        if needed is None:
            needed, self._trim_at = Needed(self._config.settings), None
            named, forbidden = self._follow(needed, list(listed), published)
        else:
            if any(changes for _, changes in taken):
                self._trim_at = self._trim_at or time.monotonic() + TRIM_SECONDS
            named, forbidden = self._follow(needed, changed, None)
        self._needed = needed
        objects = (*listed, *named, *self._backends.objects(needed, deadline))
        return Snapshot(objects, live=True, cluster_uid=uid, forbidden=forbidden)

    def relist(self) -> None:
        """The next snapshot is as new as a direct read."""
        self._listed = [each.successor() for each in self._listed]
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
        for each in self._listed:
            each.stop()

    def _follow(self, needed: Needed, changed: list[ClusterObject], published: Published | None) -> live.Named:
        """`published` is given when `changed` is everything."""
        needed.add_names(changed)
        named, renewed = self._polled.take(needed.named)
        needed.add_backends([*changed, *(named[0] if published else renewed)], published)
        return named

    def _read_cluster_uid(self) -> str | None:
        """Anew after any list, since that may have been of another cluster."""
        lists = sum(each.lists for each in self._listed)
        if not self._cluster_uid or self._cluster_uid[0] != lists:
            self._cluster_uid = lists, live.cluster_uid(self.api())
        return self._cluster_uid[1]
