"""Writes a plan's keys straight to Consul, and keeps a copy of what is published. Pulumi records them afterwards.

Two things keep that safe:

- Every transaction checks the leader's session, and each key's index.
- While the engine works on a key it has that key on loan, with its newest value, so it never puts an older one back.
  Nor is a key deleted that the engine has yet to write.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from exporter.consul.client import ConsulClient, KeyValue, blocking
from exporter.consul.reading import (
    check_readable,
    is_quick_to_list,
    is_watched,
    published_from,
    read_instances,
    read_keys,
    reread,
)
from exporter.consul.transactions import Outdated, Write, commit, make_deletions
from exporter.controller.leader import Leadership
from exporter.controller.work import as_stored, unwritten
from exporter.model.codec import decode_claims
from exporter.model.keys import belongs_to_cluster, config_key, leader_key, parse_key, watch_lock_key
from exporter.model.match import sharing_a_host
from exporter.model.published import Change, Entry, Instance, Published, differing_keys
from exporter.model.route import Route
from exporter.model.settings import Settings
from exporter.pipeline import Run
from exporter.planner.result import Plan

# Clients come as soon as an object shows an address, so running agents get this long to load its new route first.
LOADING_SECONDS = 1
# A route that replaces another also waits for that one's deletion, which follows after a pause.
REPLACING_SECONDS = 2


class ConsulMirror:
    """For any thread. Whatever has not changed stays the same object, which is how the planner knows."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._reading, self._changing = threading.Lock(), threading.Lock()
        self._keys: dict[str, KeyValue] = {}
        self._written_at: dict[str, float] = {}  # by this process, since the last read began
        self.published = Published()
        self.index = 0  # of the prefix, as the last read began; 0 before the first
        self.own_indexes: set[int] = set()  # of this process's writes since then
        self.surprises = 0  # counts the reads that found this cluster's keys changed by someone else

    def get(self, key: str) -> KeyValue | None:
        return self._keys.get(key)

    def prefix_index(self, client: ConsulClient, past: int = 0, wait: float = 0) -> int:
        """Changes with every write under the prefix, and costs no values. With `past`, it blocks as a list does."""
        path, query = f"kv/{self.settings.kv_prefix}/", {"keys": "true", "separator": "/"} | blocking(past, wait)
        response = client.send("GET", path, query, wait=wait)
        client.decode("GET", path, response)
        return max(int(response.headers["X-Consul-Index"]), 1)

    def catch_up(self, client: ConsulClient) -> None:
        if self.prefix_index(client) != self.index:
            self.reload(client, whole=False)

    def reload(self, client: ConsulClient, *, whole: bool = True) -> None:
        """Without `whole`, it fetches only the values near those that have changed."""
        with self._reading:
            started, index = time.monotonic(), self.prefix_index(client)
            keys = (None if whole else self._reread(client)) or read_keys(client, self.settings)
            listed = {stored.key: stored for stored in keys}
            instances = read_instances(client, self.settings.cluster_id)
            with self._changing:
                self._written_at = {key: at for key, at in self._written_at.items() if at >= started}
                for key in self._written_at:  # The read may be older than these.
                    if key not in listed or listed[key].modify_index < self._keys[key].modify_index:
                        listed[key] = self._keys[key]
                before, changed = self.published, differing_keys(self._keys, listed)
                self._apply([listed[key] for key in changed if key in listed], changed - listed.keys())
                self._set_instances(instances)
                self.index, self.own_indexes = index, {own for own in self.own_indexes if own > index}
                after, scope = self.published, (self.settings.kv_prefix, self.settings.cluster_id)
                self.surprises += any(
                    before.entries.get(key) != after.entries.get(key) and belongs_to_cluster(*scope, key)
                    for key in changed
                )

    def wrote(self, written: Iterable[KeyValue]) -> None:
        with self._changing:
            keys = list(written)
            self._written_at |= dict.fromkeys((stored.key for stored in keys), time.monotonic())
            self.own_indexes = self.own_indexes | {stored.modify_index for stored in keys}
            self._apply(keys, ())

    def saw_instances(self, instances: Mapping[str, Instance]) -> None:
        with self._changing:
            self._set_instances(instances)

    def _reread(self, client: ConsulClient) -> list[KeyValue] | None:
        known = self._keys.copy()
        if is_quick_to_list(known, known):
            return None
        listing = reread(client, known, self.index, *client.names(f"{self.settings.kv_prefix}/"))
        check_readable(client, self.settings)
        return listing.entries if listing else None

    def _set_instances(self, instances: Mapping[str, Instance]) -> None:
        if instances != self.published.instances:
            self.published = replace(self.published, instances=dict(instances))

    def _apply(self, changed: Iterable[KeyValue], gone: Iterable[str]) -> None:
        before = self.published
        fresh = {stored.key: stored for stored in changed}
        self._keys |= fresh
        news = published_from(fresh.values(), {}, self.settings)
        entries = {key: entry for key, entry in news.entries.items() if before.entries.get(key) != entry}
        lost = [key for key in gone if self._keys.pop(key) and key in before.entries]
        lock = self._keys.get(leader_key(self.settings.kv_prefix, self.settings.cluster_id))
        is_locked = bool(lock and lock.session)
        unwatched = not is_watched(self._keys.get(watch_lock_key(self.settings.kv_prefix, self.settings.cluster_id)))
        agents = {key: agent for key, agent in before.agents.items() if key in self._keys and key not in fresh}
        agents |= news.agents
        if entries or lost or (is_locked, unwatched, agents) != (before.leader_locked, before.unwatched, before.agents):
            entries = {**before.entries, **entries}
            for key in lost:
                del entries[key]
            self.published = replace(
                before, entries=entries, leader_locked=is_locked, unwatched=unwatched, agents=agents
            )


def due_changes(run: Run) -> list[Change]:
    """The creates and updates that the guards let through.

    Only the engine creates a cloud balancer's config, since one that the state lacks is the sign of a lost state.
    """
    plan, settings, published = run.plan, run.plan.settings, run.inputs.published
    clouds = (name for name, balancer in settings.balancers.items() if balancer.support.one_cluster)
    configs = (config_key(settings.kv_prefix, name, settings.cluster_id) for name in clouds)
    unrecorded = {key for key in configs if key not in (run.inputs.stack.keys or ())}
    changes = () if plan.blocked_by("stop", "stop-up") else unwritten(plan, published)
    return [change for change in changes if change.key not in unrecorded]


def sparing(plan: Plan, published: Published, keys: Collection[str]) -> Plan:
    """The plan without the deletions that must wait for those keys: their objects' others, and what routes share."""
    if not keys:
        return plan
    entries = (plan.entries.get(key) or published.entries.get(key) for key in keys)
    waiting = {entry.flags for entry in entries if entry}

    def must_wait(deletion: Change) -> bool:
        entry = published.entries.get(deletion.key)
        return not entry or entry.flags in waiting or deletion.key in keys or deletion.owner.startswith("Cluster/")

    changes = tuple(change for change in plan.changes if change.action != "delete" or not must_wait(change))
    return replace(plan, changes=changes, instance_changes=())


class KeyWriter:
    def __init__(self, mirror: ConsulMirror, leadership: Leadership, wake: Callable[[], None] = lambda: None) -> None:
        """`wake` asks for another plan, since a key that had to be skipped can be written now."""
        self._mirror, self._leadership, self._wake = mirror, leadership, wake
        self.lock = threading.RLock()  # held while a write is on its way
        self._newest: Plan | None = None
        self._lent: set[str] = set()
        self._reserved: set[str] = set()  # those that the engine is going to borrow
        self.skipped: frozenset[str] = frozenset()  # due in the newest plan, but on loan
        self._loaded_at: dict[str, float] = {}
        self.replacing: frozenset[str] = frozenset()  # new keys, for which a deleted route may still answer

    @property
    def loading(self) -> dict[str, float]:
        """The new keys that the agents may not serve yet, each with the seconds that are left."""
        now = time.monotonic()
        return {key: at - now for key, at in self._loaded_at.items() if at > now}

    def write(self, client: ConsulClient, run: Run) -> list[Change]:
        """The run is newer than any before it. Gives the changes that were made. After `Outdated`, plan again."""
        plan, published, due = run.plan, run.inputs.published, due_changes(run)
        with self.lock:
            self._newest = self._newest if plan.blocked_by("stop", "stop-up") else plan
            self.skipped = frozenset(change.key for change in due if change.key in self._lent)
            due = [change for change in due if change.key not in self._lent]
            # A route comes after the config and the groups that it names.
            due.sort(key=lambda change: _is_route(plan.settings, change.key))
            writes = [self._write_of(change.key, plan.entries[change.key], published) for change in due]
            try:
                if writes:
                    self._mirror.wrote(commit(client, writes, self._leadership.held_lock))
            except Outdated:
                self._mirror.reload(client)
                raise
            if published.agents and (new := [change.key for change in due if change.action == "create"]):
                self._start_loading(new, _replacing(new, plan, published))
            return due

    def _start_loading(self, new: Iterable[str], replacing: Collection[str]) -> None:
        now = time.monotonic()
        earlier = {key: at for key, at in self._loaded_at.items() if at > now}
        self.replacing = self.replacing.intersection(earlier).union(replacing)
        self._loaded_at = earlier | {
            key: now + (REPLACING_SECONDS if key in replacing else LOADING_SECONDS) for key in new
        }

    def ready(self, plan: Plan) -> Plan:
        """The plan without the deletions that a newer one has taken back, or that must wait for the engine."""
        with self.lock:
            wanted = self._newest.entries if self._newest else {}
            going = (change.key for change in plan.changes if change.action == "delete")
            in_use = {key for key in going if key in wanted or key in self._reserved or key in self._lent}
            return sparing(plan, self._mirror.published, in_use | self.skipped)

    def delete(self, client: ConsulClient, plan: Plan) -> list[str]:
        """Makes those of the plan's deletions that are ready, and gives their names."""
        with self.lock:
            if deleted := make_deletions(client, self.ready(plan), self._leadership.held_lock):
                self._mirror.reload(client, whole=False)
                self._wake()  # A plan that was made meanwhile may count on one of those keys.
            return deleted

    @contextmanager
    def lending(self) -> Iterator["Loan"]:
        """For one run of the engine. What it has not given back by its end, it can no longer write."""
        loan = Loan(self)
        try:
            yield loan
        finally:
            with self.lock:
                loan.is_over = True
                self.take_back(self._lent | self._reserved)

    def reserve(self, key: str) -> bool:
        """False if the key has been deleted since the engine's plan. It is then lent, for the engine to delete."""
        with self.lock:
            is_gone = self._newest and key not in self._newest.entries and not self.published(key)
            (self._lent if is_gone else self._reserved).add(key)
            return not is_gone

    def lend(self, key: str) -> Entry | None:
        """The key's newest planned value."""
        with self.lock:
            self._lent.add(key)
            return self._newest.entries.get(key) if self._newest else None

    def take_back(self, keys: set[str]) -> None:
        with self.lock:
            self._lent -= keys
            self._reserved -= keys
            wanted = self._newest.entries if self._newest else {}
            if any(key in self.skipped or (key not in wanted and self.published(key)) for key in keys):
                self._wake()

    def published(self, key: str) -> Entry | None:
        return self._mirror.published.entries.get(key)

    def _write_of(self, key: str, entry: Entry, published: Published) -> Write:
        """Its index must be of the value that the plan saw, or the write has to fail."""
        stored = self._mirror.get(key)
        is_as_planned = self._mirror.published.entries.get(key) == published.entries.get(key)
        index = stored.modify_index if stored and is_as_planned else 0
        return Write(key, index, as_stored(entry.value).encode(), entry.flags)


class Loan:
    """The keys that one run of the engine may write. They are not written through until it gives them back."""

    def __init__(self, writer: KeyWriter) -> None:
        self._writer = writer
        self.is_over = False

    def reserve(self, key: str) -> bool:
        """Whether to declare the key. If so, it is not deleted until it has been given back."""
        with self._writer.lock:
            return self.is_over or self._writer.reserve(key)

    def borrow(self, key: str, planned: Entry) -> Entry:
        """The value to declare. It is at least as new as any that has been written."""
        return self.borrow_to_delete(key) or self._writer.published(key) or planned

    def borrow_to_delete(self, key: str) -> Entry | None:
        """The value to declare instead, if the key is wanted after all."""
        with self._writer.lock:
            return None if self.is_over else self._writer.lend(key)

    def give_back(self, key: str) -> None:
        with self._writer.lock:
            if not self.is_over:
                self._writer.take_back({key})


def _replacing(new: Iterable[str], plan: Plan, published: Published) -> set[str]:
    """Those of the new keys that share a host with a route that the plan deletes."""

    def routes(entries: Mapping[str, Entry], keys: Iterable[str]) -> dict[str, Route]:
        of_routes = (key for key in keys if _is_route(plan.settings, key))
        return {key: route for key in of_routes if (route := decode_claims(entries[key].value))}

    going = routes(published.entries, (change.key for change in plan.changes if change.action == "delete"))
    return sharing_a_host(routes(plan.entries, new), going.values()) if going else set()


def _is_route(settings: Settings, key: str) -> bool:
    place = parse_key(settings.kv_prefix, key)
    return place is not None and place.part == "routes"
