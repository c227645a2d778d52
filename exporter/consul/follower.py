"""Follows a part of Consul with blocking queries, in a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from exporter.backoff import Backoff
from exporter.consul.client import ConsulClient, KeyListing, KeyValue
from exporter.consul.connection import ConsulConnection
from exporter.consul.rereading import FEW_KEYS, reread
from exporter.errors import ExporterError

log = logging.getLogger(__name__)

T = TypeVar("T")

WAIT_SECONDS = 30
SHORT_WAIT_SECONDS = 1
PAUSE_SECONDS = 0.02
LONGEST_RETRY_SECONDS = 5


@dataclass(frozen=True)
class Reading(Generic[T]):
    """A part of Consul as it was at one moment. An entry that has not changed is the same object as before."""

    entries: Mapping[str, T]
    index: int
    changed: frozenset[str] = frozenset()  # written or deleted since the reading before; at first, all
    went_back: bool = False  # Consul is older than at the reading before: it was restored, or replaced


# Takes the reading before, if there is one, and how long to wait for Consul to move past it. 0 means not at all.
Read = Callable[[ConsulClient, Reading[T] | None, float], Reading[T]]


class ConsulFollower(Generic[T]):
    """`latest` is None until Consul first answers. A failed read sets `problem`, and never changes `latest`.

    `on_change` runs in the follower's thread: for the first reading, for each that differs from the one before, and
    for the first after a failure.
    """

    def __init__(
        self,
        connect: Callable[[], ConsulConnection],
        read: Read[T],
        on_change: Callable[[Reading[T]], None],
        pause: float = PAUSE_SECONDS,
    ) -> None:
        self._connect, self._read, self._on_change = connect, read, on_change
        self._pause = pause  # between queries, so that a burst of writes does not cost a read each
        self._stopped = threading.Event()
        self.latest: Reading[T] | None = None
        self.problem: str | None = "Consul has not answered yet"
        self.answered_at = 0.0

    def start(self) -> None:
        threading.Thread(target=self._follow, name="consul", daemon=True).start()

    def stop(self) -> None:
        """The thread ends when its query does."""
        self._stopped.set()

    def _follow(self) -> None:
        client, wait, backoff = None, 0, Backoff(0.2, LONGEST_RETRY_SECONDS)
        while not self._stopped.is_set():
            asked = time.monotonic()
            try:
                # Connecting anew after a failure reads a rotated token or certificate.
                client = client or ConsulClient(self._connect(), retries=0)
                reading = self._read(client, self.latest, wait)
                if not self._stopped.is_set():
                    self._answered(reading, client.connection.url)
            except Exception as error:  # whatever answered, this thread must go on
                client, wait = None, 0
                self._failed(str(error) if isinstance(error, ExporterError) else f"cannot read Consul: {error!r}")
                self._stopped.wait(backoff.next_delay())
            else:
                backoff.failures = 0
                # A restore ends a query with the old answer, and the next one then waits for an index that is gone.
                # So a long wait only ever follows a short one that ran its full time, and in which nothing happened.
                was_quiet = wait == SHORT_WAIT_SECONDS <= time.monotonic() - asked and not reading.changed
                wait = WAIT_SECONDS if was_quiet else SHORT_WAIT_SECONDS
                self._stopped.wait(self._pause)

    def _answered(self, reading: Reading[T], url: str) -> None:
        is_back = self.problem is not None
        if is_back:
            log.info("following Consul at %s", url)
        self.latest, self.problem, self.answered_at = reading, None, time.time()
        if reading.changed or is_back:
            self._on_change(reading)

    def _failed(self, problem: str) -> None:
        if problem != self.problem and not self._stopped.is_set():
            log.warning("%s", problem)
        self.problem = problem


def keys_under(prefix: str) -> Read[KeyValue]:
    return partial(_read_keys, prefix)


def _read_keys(prefix: str, client: ConsulClient, before: Reading[KeyValue] | None, wait: float) -> Reading[KeyValue]:
    listing = _list_keys(client, prefix, before, wait)
    entries, changed = compare_entries(before.entries if before else {}, {each.key: each for each in listing.entries})
    if wait and not changed <= entries.keys():
        client.get(prefix)  # The keys may only have been hidden from a token that has lost its access.
    went_back = before is not None and _is_older(entries, listing.index, changed, before)
    return Reading(entries, listing.index, changed, went_back)


def _list_keys(client: ConsulClient, prefix: str, before: Reading[KeyValue] | None, wait: float) -> KeyListing:
    if not (before and wait and len(before.entries) > FEW_KEYS):
        return client.list(prefix, index_to_pass(before, wait), wait)
    names, index = client.names(prefix, index_to_pass(before, wait), wait)
    if index == before.index and len(names) == len(before.entries):
        return KeyListing(list(before.entries.values()), index)
    return reread(client, before.entries, before.index, names, index) or client.list(prefix)


def _is_older(entries: Mapping[str, KeyValue], index: int, changed: frozenset[str], before: Reading[KeyValue]) -> bool:
    """Every new write has a higher index than the reading before, so a change with a lower one is from the past.

    The index alone does not tell. It drops when Consul forgets old deletions, and one write after a restore lifts it.
    """
    return any((entries[key].modify_index if key in entries else index) <= before.index for key in changed)


def index_to_pass(before: Reading[T] | None, wait: float) -> int:
    return max(before.index, 1) if before and wait else 0


def compare_entries(old: Mapping[str, T], new: Mapping[str, T]) -> tuple[dict[str, T], frozenset[str]]:
    """The new entries, with the old object for each that is equal, and the names of those that differ."""
    written = (name for name, entry in new.items() if (was := old.get(name)) is not entry and was != entry)
    changed = frozenset([*written, *(old.keys() - new.keys())])
    return {name: entry if name in changed else old[name] for name, entry in new.items()}, changed
