"""Reads and follows what is published. What the token may not see is an error, never an empty list.

Consul cannot list what changed, but it gives any prefix an index, which is that of the last write under it. So the
keys are split by their next character, each part is asked for its index, and only parts that moved are split further.
"""

import logging
import re
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter, itemgetter
from typing import Generic, TypeVar

from exporter.consul.client import (
    CONNECTIONS,
    ConsulClient,
    ConsulConnection,
    ConsulDenied,
    KeyListing,
    KeyValue,
    blocking,
    is_filtered,
)
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.http_clients import Backoff
from exporter.model.keys import (
    OWNER_META,
    agents_prefix,
    balancer_prefix,
    belongs_to_cluster,
    config_key,
    leader_key,
    marker_key,
    node_in_catalog,
    node_list_key,
    watch_lock_key,
)
from exporter.model.published import Agent, Entry, Instance, Published, decode_agent, differing_keys, shows_watch
from exporter.model.settings import Settings

FEW_KEYS = 256  # fetching these costs about as much as asking two or three parts for their index
FEW_BYTES = 200_000  # and so does fetching values of this size
MOST_REQUESTS = 150  # past that, one whole listing is quicker


@frozen
class _Branch:
    prefix: str
    names: Sequence[str]  # sorted
    is_single: bool = False  # just the key of that name, which longer names start with


def is_quick_to_list(names: Collection[str], known: Mapping[str, KeyValue]) -> bool:
    """One tenant's very large value is worth as much care as many keys are."""
    return len(names) <= FEW_KEYS and sum(len(known[name].value) for name in names if name in known) <= FEW_BYTES


def reread(
    client: ConsulClient, known: Mapping[str, KeyValue], since: int, names: Sequence[str], index: int
) -> KeyListing | None:
    """The keys as they were at `index`, when they had those `names`. They were `known` at the index `since`.

    None if they must be listed whole: too much has changed, one of them changed again meanwhile, or Consul went back.
    """
    try:
        return _reread(client, known, since, names, index) if names and index > since else None
    except ExporterError:
        # Newer versions of Consul refuse some prefixes that are no key's whole name. A real fault shows in the list.
        return None


def _reread(
    client: ConsulClient, known: Mapping[str, KeyValue], since: int, names: Sequence[str], index: int
) -> KeyListing | None:
    new = set(names).difference(known)

    def visit(branch: _Branch) -> list[KeyValue] | list[_Branch] | None:
        if branch.is_single:
            stored = client.get(branch.prefix)
            return [stored] if stored and stored.modify_index <= index else None
        if new.isdisjoint(branch.names):
            last_write = max(map(attrgetter("modify_index"), map(known.__getitem__, branch.names)))
            # An index below that of a known key means that Consul was restored.
            if last_write <= client.index_of(branch.prefix) <= since:
                return []
        if len(branch.names) > 1 and not is_quick_to_list(branch.names, known):
            return list(_split(branch.names))
        listing = client.list(branch.prefix, checked=False)
        is_same_moment = listing.index <= index and {stored.key for stored in listing.entries} == set(branch.names)
        return listing.entries if is_same_moment else None

    entries, names = dict(known), sorted(names)
    level, requests = list(_split(names)), 0
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        while level:
            if (requests := requests + len(level)) > MOST_REQUESTS:
                return None
            results, level = list(pool.map(visit, level)), []
            for result in results:
                if result is None:
                    return None
                level += [part for part in result if isinstance(part, _Branch)]
                entries |= {part.key: part for part in result if isinstance(part, KeyValue)}
    return KeyListing(list(map(entries.__getitem__, names)), index)


def _split(names: Sequence[str]) -> Iterator[_Branch]:
    first, last = names[0], names[-1]
    shared = first[: next((at for at, (one, other) in enumerate(zip(first, last, strict=False)) if one != other), None)]
    head, start = itemgetter(slice(len(shared) + 1)), 0
    while start < len(names):
        end = bisect_right(names, prefix := head(names[start]), start, key=head)
        yield _Branch(prefix, names[start:end], is_single=prefix == shared)
        start = end


log = logging.getLogger(__name__)

T = TypeVar("T")

WAIT_SECONDS = 30
SHORT_WAIT_SECONDS = 1
PAUSE_SECONDS = 0.02
LONGEST_RETRY_SECONDS = 5


@frozen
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
    entries, changed = _renewed(before, {stored.key: stored for stored in listing.entries})
    if wait and not changed <= entries.keys():
        client.get(prefix)  # The keys may only have been hidden from a token that has lost its access.
    went_back = before is not None and _is_older(entries, listing.index, changed, before)
    return Reading(entries, listing.index, changed, went_back)


def _list_keys(client: ConsulClient, prefix: str, before: Reading[KeyValue] | None, wait: float) -> KeyListing:
    if not (before and wait) or is_quick_to_list(before.entries, before.entries):
        return client.list(prefix, _index_to_pass(before, wait), wait)
    names, index = client.names(prefix, _index_to_pass(before, wait), wait)
    if index == before.index and len(names) == len(before.entries):
        return KeyListing(list(before.entries.values()), index)
    return reread(client, before.entries, before.index, names, index) or client.list(prefix)


def _is_older(entries: Mapping[str, KeyValue], index: int, changed: frozenset[str], before: Reading[KeyValue]) -> bool:
    """Every new write has a higher index than the reading before, so a change with a lower one is from the past.

    The index alone does not tell. It drops when Consul forgets old deletions, and one write after a restore lifts it.
    """
    return any((entries[key].modify_index if key in entries else index) <= before.index for key in changed)


def _renewed(before: Reading[T] | None, new: Mapping[str, T]) -> tuple[dict[str, T], frozenset[str]]:
    """The new entries, with the old object for each that is equal, and the names of those that differ."""
    old = before.entries if before else {}
    changed = differing_keys(old, new)
    newest = {**old, **{name: new[name] for name in changed if name in new}}
    return dict(zip(new, map(newest.__getitem__, new), strict=True)), changed


def _index_to_pass(before: Reading[T] | None, wait: float) -> int:
    return max(before.index, 1) if before and wait else 0


_SAMPLE = 50
_UNUSUAL = re.compile(r"[^-A-Za-z0-9_./]|\.\.")


def read_published(client: ConsulClient, settings: Settings) -> Published:
    return published_from(read_keys(client, settings), read_instances(client, settings.cluster_id), settings)


def read_keys(client: ConsulClient, settings: Settings) -> list[KeyValue]:
    """Every cluster's."""
    entries = client.list(f"{settings.kv_prefix}/").entries
    check_readable(client, settings)
    return entries


def check_readable(client: ConsulClient, settings: Settings) -> None:
    """Before 1.11, Consul does not say that it filtered a list. A plain read of each part is refused instead."""
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    parts = [f"{prefix}/services/", f"{prefix}/balancers/"]
    parts += [key(prefix, cluster_id) for key in (node_list_key, marker_key, leader_key, watch_lock_key)]
    for name in settings.balancers:
        parts += [balancer_prefix(prefix, name), config_key(prefix, name, cluster_id)]
    for part in parts:
        client.get(part)


def published_from(keys: Iterable[KeyValue], instances: dict[str, Instance], settings: Settings) -> Published:
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    fleet_wide = (f"{prefix}/balancers/", marker_key(prefix, ""))
    entries, locked, lock, others = {}, False, None, []
    for stored in keys:
        if stored.key.startswith(fleet_wide) or belongs_to_cluster(prefix, cluster_id, stored.key):
            entries[stored.key] = Entry(stored.value.decode(errors="replace"), stored.flags)
        elif stored.key == leader_key(prefix, cluster_id):
            locked = stored.session is not None
        elif stored.key == watch_lock_key(prefix, cluster_id):
            lock = stored
        else:
            others.append(stored)
    return Published(entries, instances, locked, unwatched=not is_watched(lock), agents=_agents_among(others, prefix))


def read_agents(client: ConsulClient, kv_prefix: str, balancer: str = "") -> dict[str, Agent]:
    """What the running agents of one balancer, or of all, say of themselves. Those before 0.3.0 say nothing."""
    return _agents_among(client.list(agents_prefix(kv_prefix, balancer)).entries, kv_prefix)


def _agents_among(keys: Iterable[KeyValue], kv_prefix: str) -> dict[str, Agent]:
    """A key without a session, as one from `consul kv import`, is no running agent's."""
    folder = agents_prefix(kv_prefix)
    reports = (stored for stored in keys if stored.session and stored.key.startswith(folder))
    return {stored.key: agent for stored in reports if (agent := decode_agent(stored.value))}


def is_watched(lock: KeyValue | None) -> bool:
    return bool(lock and shows_watch(lock.value, lock.session is not None))


def read_instances(client: ConsulClient, cluster_id: str) -> dict[str, Instance]:
    return _list_instances(client, cluster_id)[0]


def _list_instances(
    client: ConsulClient, cluster_id: str, index: int = 0, wait: float = 0
) -> tuple[dict[str, Instance], int]:
    """The instances by id, and the catalog's index. With `index`, blocks as `ConsulClient.list` does."""
    path = f"catalog/node/{node_in_catalog(cluster_id)}"
    response = client.send("GET", path, blocking(index, wait), wait=wait)
    node = client.decode("GET", path, response, statuses=(200,)) or {}
    if is_filtered(response):
        raise ConsulDenied(
            f"Consul hid some or all of the node {node_in_catalog(cluster_id)} in its catalog from this token. "
            "Give it read access to that node, and to every service on it."
        )
    instances = {
        name: Instance(name, service["Service"], service["Address"], service["Port"], owner)
        for name, service in (node.get("Services") or {}).items()
        if (owner := (service.get("Meta") or {}).get(OWNER_META))
    }
    return instances, int(response.headers.get("X-Consul-Index", 0))


def instances_of(cluster_id: str) -> Read[Instance]:
    """For a `ConsulFollower`."""
    return partial(_reread_instances, cluster_id)


def _reread_instances(
    cluster_id: str, client: ConsulClient, before: Reading[Instance] | None, wait: float
) -> Reading[Instance]:
    instances, index = _list_instances(client, cluster_id, _index_to_pass(before, wait), wait)
    entries, changed = _renewed(before, instances)
    return Reading(entries, index, changed, before is not None and bool(changed) and index < before.index)


def refused_keys(client: ConsulClient, keys: Iterable[str]) -> frozenset[str]:
    """Of keys that seem unpublished. What Consul takes differs by version, so it is asked about each unusual key.

    Before 1.11 a key that the token may not read seems unpublished too. Reading a sample of them raises for that.
    """
    ordered = sorted(keys)
    sample = ordered[:: len(ordered) // _SAMPLE + 1] if client.connection.token else []
    asked = {*sample, *filter(_UNUSUAL.search, ordered)}
    return frozenset(key for key in asked if _is_refused(client, key))


def _is_refused(client: ConsulClient, key: str) -> bool:
    status = client.send("GET", f"kv/{key}", retry=not _UNUSUAL.search(key)).status
    if status == 500 and _UNUSUAL.search(key):
        # Consul 1.21 refuses a key with 500, as a Consul without a leader does any. For that, a plain read raises.
        client.get(_UNUSUAL.split(key)[0].rpartition("/")[0] + "/")
        return client.send("GET", f"kv/{key}", retry=False).status == 500
    return status == 400
