"""Writes a plan's new and changed keys straight to Consul. Pulumi records them afterwards.

Three things keep that safe:

- Every transaction checks the leader's session, and each key's index.
- The leader's record says from which index on keys may be missing from the state, so none becomes an orphan.
- While the engine works on a key it has that key on loan, with its newest value, so it never puts an older one back.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from exporter.consul.client import ConsulClient, KeyValue
from exporter.consul.transactions import (
    MAX_BYTES,
    Operation,
    batches,
    require_session,
    set_if_unchanged,
    transact,
)
from exporter.errors import ExporterError
from exporter.model.balancer_keys import parse_key
from exporter.model.published import Entry, Published, StackState
from exporter.model.settings import Settings
from exporter.plan.result import Change, Plan
from exporter.sync import unrecorded
from exporter.sync.drift import as_stored, is_published
from exporter.sync.leader import Leadership
from exporter.sync.mirror import ConsulMirror

_LARGEST_IN_A_TRANSACTION = (MAX_BYTES - 2**14) * 3 // 4  # of a value, which travels there in base64


class Outdated(ExporterError):
    """Someone else wrote a key after it was read. The mirror has been reloaded, so plan again."""

    def __init__(self, key: str) -> None:
        super().__init__(f"something else keeps writing {key}; find it and stop it")
        self.key = key


def due_changes(plan: Plan, published: Published) -> list[Change]:
    """The creates and updates that the guards let through."""
    changes = () if plan.blocked_by("stop", "stop-up") else plan.changes
    writes = (each for each in changes if each.action != "delete")
    return [each for each in writes if not is_published(plan.entries[each.key], published.entries.get(each.key))]


class KeyWriter:
    def __init__(self, mirror: ConsulMirror, leadership: Leadership, wake: Callable[[], None] = lambda: None) -> None:
        """`wake` asks for another plan, since a key that had to be skipped can be written now."""
        self._mirror, self._leadership, self._wake = mirror, leadership, wake
        self.lock = threading.RLock()  # held while a write is on its way
        self._newest: Plan | None = None
        self._lent: set[str] = set()
        self._skipped: set[str] = set()

    def write(self, client: ConsulClient, plan: Plan, published: Published) -> list[Change]:
        """`plan` was made from `published`, and is newer than any before it. Gives the changes that were made."""
        due = due_changes(plan, published)
        with self.lock:
            self._newest = self._newest if plan.blocked_by("stop", "stop-up") else plan
            self._skipped = {each.key for each in due} & self._lent
            due = [each for each in due if each.key not in self._lent]
            if due:
                self.begin()
            due.sort(key=lambda each: _writing_order(plan.settings, each.key))
            self._put(client, [self._key_value(each.key, plan.entries[each.key], published) for each in due])
            return due

    def begin(self) -> None:
        """Notes in Consul, before anything is written, that what comes next may be missing from the state."""
        since, now = self._leadership.record.unrecorded_since, max([self._mirror.index, *self._mirror.own_indexes])
        if since is None or since > now:  # The second is a Consul that has been replaced.
            self._leadership.amend(lambda record: replace(record, unrecorded_since=now))

    def settle(self, recorded: StackState, *, is_last: bool = False) -> None:
        """Moves that note forward if the state has caught up, or removes it if nothing more will be written."""
        with self.lock:
            since = self._leadership.record.unrecorded_since
            written = unrecorded.written_since(self._mirror, since)
            if since is not None and written.keys() <= (recorded.keys or set()):
                now = None if is_last else max(written.values(), default=since)
                self._leadership.amend(lambda record: replace(record, unrecorded_since=now))

    @contextmanager
    def lending(self) -> Iterator["Loan"]:
        """For one run of the engine. What it has not given back by its end, it can no longer write."""
        self.begin()
        loan = Loan(self)
        try:
            yield loan
        finally:
            with self.lock:
                loan.is_over = True
                self.take_back(set(self._lent))

    def lend(self, key: str) -> Entry | None:
        """The key's newest planned value."""
        with self.lock:
            self._lent.add(key)
            return self._newest.entries.get(key) if self._newest else None

    def take_back(self, keys: set[str]) -> None:
        with self.lock:
            self._lent -= keys
            if not keys.isdisjoint(self._skipped):
                self._wake()

    def published(self, key: str) -> Entry | None:
        return self._mirror.published.entries.get(key)

    def remove(self, client: ConsulClient, going: unrecorded.Unrecorded) -> None:
        with self.lock:
            wanted = self._newest.entries if self._newest else {}
            going = replace(going, keys=tuple(key for key in going.keys if key not in wanted))
            unrecorded.remove(client, self._mirror, going, [self._fence()])

    def _key_value(self, key: str, entry: Entry, published: Published) -> KeyValue:
        """Its index is the one to replace. That must be of the value that the plan saw, or the write has to fail."""
        found = self._mirror.get(key)
        is_as_planned = found and self._mirror.published.entries.get(key) == published.entries.get(key)
        index = found.modify_index if found and is_as_planned else 0
        return KeyValue(key, as_stored(entry.value).encode(), entry.flags, index, None)

    def _put(self, client: ConsulClient, keys: Sequence[KeyValue]) -> None:
        by_key = {each.key: each for each in keys}
        for batch in batches(set_if_unchanged(each.key, each.value, each.flags, each.modify_index) for each in keys):
            first = by_key[batch[0]["Key"]]
            if len(batch) == 1 and len(first.value) > _LARGEST_IN_A_TRANSACTION:
                self._put_alone(client, first)
                continue
            result = transact(client, [self._fence(), *batch])
            if 0 in result.conflicts:
                raise ExporterError("this process is no longer the leader, so it writes no key")
            if not result.committed:
                self._outdated(client, batch[min(result.conflicts) - 1]["Key"])
            self._mirror.wrote(replace(by_key[each["Key"]], modify_index=result.indexes[each["Key"]]) for each in batch)

    def _put_alone(self, client: ConsulClient, key: KeyValue) -> None:
        """Without a transaction, only the time for which the session is certain to hold fences it, as the engine."""
        self._fence()
        query = {"cas": str(key.modify_index), "flags": str(key.flags)}
        if not client.call("PUT", f"kv/{key.key}", query, key.value):
            self._outdated(client, key.key)
        self._mirror.wrote(filter(None, [client.get(key.key)]))

    def _outdated(self, client: ConsulClient, key: str) -> None:
        self._mirror.reload(client)
        raise Outdated(key)

    def _fence(self) -> Operation:
        return require_session(*self._leadership.held_lock())


class Loan:
    """The keys that one run of the engine may write. They are not written through until it gives them back."""

    def __init__(self, writer: KeyWriter) -> None:
        self._writer = writer
        self.is_over = False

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


def _writing_order(settings: Settings, key: str) -> bool:
    """A route comes after the config and the groups that it names."""
    place = parse_key(settings.kv_prefix, key)
    return place is not None and place.part == "routes"
