"""Released ways of reading, on top of today's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from exporter.config.load import KubeTarget
from exporter.consul.client import ConsulClient, KeyListing, KeyValue
from exporter.consul.connection import ConsulConnection
from exporter.consul.follower import WAIT_SECONDS, ConsulFollower, Reading, compare_entries, index_to_pass, keys_under
from exporter.consul.reading import list_instances
from exporter.kube.credentials import find_access
from exporter.kube.memory_files import MemoryFiles
from exporter.manifests.check import check_object
from exporter.manifests.manifest import Body
from exporter.model.keys import belongs_to_cluster, leader_key, marker_key
from exporter.model.kinds import KINDS
from exporter.model.settings import Settings

API_VERSIONS = {name: kind.api_version for name, kind in KINDS.items() if kind.decode}


def fill_defaults(body: Body) -> None:
    body.update(check_object(body)[0])


def load_credentials(target: KubeTarget, base: Path) -> Any:
    """As the Kubernetes client's `Configuration`."""
    from kubernetes.client import Configuration

    access, configuration = find_access(target, base), Configuration()
    proof, files = access.login(False), MemoryFiles(owner=configuration)
    configuration.host, configuration.verify_ssl = access.host, access.verify
    configuration.tls_server_name, configuration.proxy = access.server_name or None, access.proxy or None
    configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file = (
        files.add(content) if content else None for content in (access.authority, proof.certificate, proof.key)
    )
    if proof.authorization:
        configuration.api_key["BearerToken"] = proof.authorization
        configuration.refresh_api_key_hook = lambda it: it.api_key.update(BearerToken=access.login(False).authorization)
    return configuration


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
