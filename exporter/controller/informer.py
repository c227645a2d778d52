"""Lists one collection and follows its watch."""

import json
import logging
import random
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator

import urllib3

from exporter.errors import ExporterError
from exporter.http_clients import Backoff
from exporter.kube.api import ApiError, Json, KubeApi, Listing
from exporter.kube.snapshots import NOT_LISTABLE, Query, to_object
from exporter.model.objects import ClusterObject

log = logging.getLogger(__name__)

# A watch is short, because its end is the only sign of life that a quiet one gives.
WATCH_SECONDS = (20, 30)
LATE_SECONDS = 10
SHORTEST_WATCH_SECONDS = 1
LONGEST_RETRY_SECONDS = 5
UNLISTED_SECONDS = 10  # between tries at a kind that the cluster lacks


class Store:
    """Objects hold only what can alter a plan, so a heartbeat leaves them equal. An equal one is never swapped in."""

    def __init__(self) -> None:
        self._objects: dict[str, ClusterObject] = {}
        self._sorted: list[ClusterObject] | None = None
        self._is_shared = False  # that list has been handed out, so it is copied before it is changed
        self._changed: dict[str, ClusterObject | None] = {}
        self._lock = threading.Lock()

    def objects(self) -> list[ClusterObject]:
        """The same list until something changes. Do not alter it."""
        with self._lock:
            return self._in_order()

    def take(self) -> tuple[list[ClusterObject], dict[str, ClusterObject | None]]:
        """The objects, and by owner those that have changed or gone since this was last called."""
        with self._lock:
            changed, self._changed = self._changed, {}
            return self._in_order(), changed

    def replace(self, objects: Iterable[ClusterObject]) -> None:
        listed = {subject.owner: subject for subject in objects}
        with self._lock:
            self._sorted = None  # Sorting once is quicker than placing each.
            for owner in self._objects.keys() - listed.keys():
                self._set(owner, None)
            for owner, subject in listed.items():
                self._set(owner, subject)

    def apply(self, event: Json) -> bool:
        """Whether it changed anything."""
        if event["type"] == "BOOKMARK":
            return False
        subject = to_object(event["object"])
        with self._lock:
            return self._set(subject.owner, None if event["type"] == "DELETED" else subject)

    def copy(self) -> "Store":
        with self._lock:
            twin = Store()
            twin._objects, twin._changed = dict(self._objects), dict(self._changed)
            return twin

    def _set(self, owner: str, subject: ClusterObject | None) -> bool:
        if self._objects.get(owner) == subject:
            return False
        if self._sorted is not None:
            self._sorted, self._is_shared = self._sorted.copy() if self._is_shared else self._sorted, False
            at = bisect_left(self._sorted, owner, key=lambda subject: subject.owner)
            self._sorted[at : at + (owner in self._objects)] = [subject] if subject else []
        if subject is None:
            del self._objects[owner]
        else:
            self._objects[owner] = subject
        self._changed[owner] = subject
        return True

    def _in_order(self) -> list[ClusterObject]:
        if self._sorted is None:
            self._sorted = list(map(self._objects.__getitem__, sorted(self._objects)))
        self._is_shared = True
        return self._sorted


class Informer:
    """Its store may be used only while `problem` is None."""

    def __init__(
        self, connect: Callable[[], KubeApi], query: Query, on_change: Callable[[], None], is_optional: bool = False
    ) -> None:
        """An optional kind may have no CRD, or be forbidden. Its store is then empty, and `refusal` says so."""
        self._connect, self._on_change, self._is_optional = connect, on_change, is_optional
        self.kind, self.refusal = query[0].kind, 0
        self._place, self._selector = query
        self._stopped = threading.Event()
        self.store = Store()
        self.problem: str | None = f"{self._place.path} has not been listed yet"
        self.failure: Exception | None = None  # why; None while it is merely being listed
        self.events = 0
        self.lists = 0

    def start(self) -> "Informer":
        threading.Thread(target=self._run, name=self._place.path, daemon=True).start()
        return self

    def stop(self) -> None:
        """The thread ends with its current watch."""
        self._stopped.set()

    def successor(self) -> "Informer":
        """Stops this one. The other lists anew, which catches up even if this one's watch has silently stalled."""
        self.stop()
        other = Informer(self._connect, (self._place, self._selector), self._on_change, self._is_optional)
        other.store, other.events, other.lists = self.store.copy(), self.events, self.lists
        return other.start()

    def wait_until_listed(self, deadline: float) -> None:
        while problem := self.problem:
            if self.failure or time.monotonic() > deadline:
                raise ExporterError(problem)
            time.sleep(0.002)

    def _run(self) -> None:
        backoff = Backoff(0.25, LONGEST_RETRY_SECONDS)
        while not self._stopped.is_set():
            started = time.monotonic()
            try:
                self._follow(self._connect())
            except Exception as error:  # whatever answered, this thread must go on
                self._failed(error)
            if time.monotonic() - started > WATCH_SECONDS[0]:
                backoff.failures = 0
            self._stopped.wait(backoff.next_delay())

    def _failed(self, error: Exception) -> None:
        """Anything but a watch's orderly end leads to a new list. Resuming would plan from the past as it caught up."""
        if isinstance(error, ApiError) and error.status == 410:
            self.problem = f"{self._place.path} is being listed again"
            return
        problem = str(error) if isinstance(error, ExporterError) else f"cannot follow {self._place.path}: {error!r}"
        is_news = self.failure is None and not self._stopped.is_set()
        self.problem, self.failure = problem, error
        if is_news:
            log.warning("%s", problem)
            self._on_change()

    def _follow(self, api: KubeApi) -> None:
        while not (listing := self._list(api)):
            if self._stopped.wait(UNLISTED_SECONDS):
                return
        if self.refusal:
            self.problem = f"{self._place.path} is being listed again"
        self.store.replace(listing.items)
        self.refusal = 0
        self.lists += 1
        version = listing.resource_version
        del listing
        while not self._stopped.is_set():
            started = time.monotonic()
            version = self._watch(api, version)
            self._stopped.wait(started + SHORTEST_WATCH_SECONDS - time.monotonic())

    def _list(self, api: KubeApi) -> Listing[ClusterObject] | None:
        try:
            return api.list(self._place, to_object, self._selector)
        except ApiError as error:
            if not (self._is_optional and error.status in NOT_LISTABLE):
                raise
            if self.problem or self.refusal != error.status:
                self.refusal = error.status
                self.store.replace(())
                self.lists += 1
                self.problem = self.failure = None
                self._on_change()
            return None

    def _watch(self, api: KubeApi, version: str) -> str:
        seconds = random.randint(*WATCH_SECONDS)
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        query |= self._selector | {"resourceVersion": version}
        response = api.open("watch", self._place, query, stream_seconds=seconds + LATE_SECONDS)
        try:
            if self.problem:
                self.problem = self.failure = None
                self._on_change()
            for event in map(json.loads, _lines(response.stream(65536))):
                if event["type"] == "ERROR":
                    status = event["object"]
                    raise ApiError(f"the watch of {self._place.path} failed: {status['message']}", status["code"])
                self.events += 1
                version = event["object"]["metadata"]["resourceVersion"]
                if self._stopped.is_set():
                    break
                if self.store.apply(event):
                    self._on_change()
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(f"the API server {api.host} broke off the watch of {self._place.path}: {error}") from None
        finally:
            response.close()
            response.release_conn()
        return version


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(bytes.strip, lines)
    if rest.strip():
        yield rest
