"""A copy of what is published in Consul, which this process's own writes keep current without a read."""

import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from exporter.consul.client import ConsulClient, KeyValue, blocking
from exporter.consul.reading import check_readable, published_from, read_instances, read_keys
from exporter.consul.rereading import FEW_KEYS, reread
from exporter.model.keys import belongs_to_cluster, leader_key
from exporter.model.published import Instance, Published
from exporter.model.settings import Settings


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
            found = {each.key: each for each in keys}
            instances = read_instances(client, self.settings.cluster_id)
            with self._changing:
                self._written_at = {key: at for key, at in self._written_at.items() if at >= started}
                for key in self._written_at:  # The read may be older than these.
                    if key not in found or found[key].modify_index < self._keys[key].modify_index:
                        found[key] = self._keys[key]
                changes = {k: new for k, new in found.items() if (old := self._keys.get(k)) is not new and old != new}
                gone = self._keys.keys() - found.keys()
                before = self.published
                self._apply(changes.values(), gone)
                self._set_instances(instances)
                self.index, self.own_indexes = index, {each for each in self.own_indexes if each > index}
                after, scope = self.published, (self.settings.kv_prefix, self.settings.cluster_id)
                self.surprises += any(
                    before.entries.get(key) != after.entries.get(key) and belongs_to_cluster(*scope, key)
                    for key in changes.keys() | gone
                )

    def wrote(self, written: Iterable[KeyValue]) -> None:
        with self._changing:
            keys = list(written)
            self._written_at |= dict.fromkeys((each.key for each in keys), time.monotonic())
            self.own_indexes = self.own_indexes | {each.modify_index for each in keys}
            self._apply(keys, ())

    def saw_instances(self, instances: Mapping[str, Instance]) -> None:
        with self._changing:
            self._set_instances(instances)

    def _reread(self, client: ConsulClient) -> list[KeyValue] | None:
        if len(known := self._keys.copy()) <= FEW_KEYS:
            return None
        listing = reread(client, known, self.index, *client.names(f"{self.settings.kv_prefix}/"))
        check_readable(client, self.settings)
        return listing.entries if listing else None

    def _set_instances(self, instances: Mapping[str, Instance]) -> None:
        if instances != self.published.instances:
            self.published = replace(self.published, instances=dict(instances))

    def _apply(self, changed: Iterable[KeyValue], gone: Iterable[str]) -> None:
        before = self.published
        fresh = {each.key: each for each in changed}
        self._keys |= fresh
        entries = published_from(fresh.values(), {}, self.settings).entries
        entries = {key: entry for key, entry in entries.items() if before.entries.get(key) != entry}
        lost = [key for key in gone if self._keys.pop(key) and key in before.entries]
        lock = self._keys.get(leader_key(self.settings.kv_prefix, self.settings.cluster_id))
        is_locked = bool(lock and lock.session)
        if entries or lost or is_locked != before.leader_locked:
            entries = {**before.entries, **entries}
            for key in lost:
                del entries[key]
            self.published = replace(before, entries=entries, leader_locked=is_locked)
