"""Released ways of reading, on top of today's."""

from collections.abc import Callable

from exporter.consul.client import ConsulClient, KeyListing, KeyValue
from exporter.consul.connection import ConsulConnection
from exporter.consul.follower import WAIT_SECONDS, ConsulFollower, Reading, compare_entries, index_to_pass, keys_under
from exporter.consul.reading import list_instances
from exporter.model.keys import belongs_to_cluster, leader_key, marker_key
from exporter.model.settings import Settings


def values_of(listing: KeyListing) -> dict[str, str]:
    return {entry.key: entry.value.decode(errors="replace") for entry in listing.entries}


class ValuesFollower(ConsulFollower[KeyValue]):
    def __init__(self, connect: Callable[[], ConsulConnection], prefix: str, on_change: Callable[[], None]) -> None:
        super().__init__(connect, keys_under(prefix), lambda _: on_change())

    @property
    def values(self) -> dict[str, str] | None:
        latest = self.latest
        return values_of(KeyListing(list(latest.entries.values()), latest.index)) if latest else None


def poll_keys(client: ConsulClient, settings: Settings, index: int) -> tuple[int, int]:
    from exporter.watch.approval import approval_key

    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    others = (f"{prefix}/balancers/", marker_key(prefix, ""), leader_key(prefix, cluster_id), approval_key(settings))
    listing = client.list(f"{prefix}/", index, WAIT_SECONDS if index else 0)
    found = (e for e in listing.entries if e.key.startswith(others) or belongs_to_cluster(prefix, cluster_id, e.key))
    return listing.index, hash(tuple(found))


def poll_catalog(client: ConsulClient, settings: Settings, index: int) -> tuple[int, int]:
    instances, index = list_instances(client, settings.cluster_id, index, WAIT_SECONDS)
    return index, hash(frozenset(instances.values()))


class PollFollower(ConsulFollower[int]):
    def __init__(
        self,
        connect: Callable[[], ConsulConnection],
        settings: Settings,
        poll: Callable[[ConsulClient, Settings, int], tuple[int, int]],
        on_change: Callable[[], None],
    ) -> None:
        def read(client: ConsulClient, before: Reading[int] | None, wait: float) -> Reading[int]:
            index, digest = poll(client, settings, index_to_pass(before, wait))
            entries, changed = compare_entries(before.entries if before else {}, {"digest": digest})
            return Reading(entries, index, changed)

        super().__init__(connect, read, lambda _: on_change(), pause=1)
        self.start()
