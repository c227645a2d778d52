"""Reads what is published. What the token may not see is an error, never an absence."""

import re
from collections.abc import Iterable
from functools import partial

from exporter.consul.client import ConsulClient, ConsulDenied, KeyValue, blocking, is_filtered
from exporter.consul.follower import Read, Reading, compare_entries, index_to_pass
from exporter.model.balancer_keys import balancer_prefix, config_key
from exporter.model.keys import belongs_to_cluster, leader_key, marker_key, node_list_key
from exporter.model.published import Entry, Instance, Published
from exporter.model.settings import Settings
from exporter.plan.records import catalog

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
    parts += [key(prefix, cluster_id) for key in (node_list_key, marker_key, leader_key)]
    for name in settings.balancers:
        parts += [balancer_prefix(prefix, name), config_key(prefix, name, cluster_id)]
    for part in parts:
        client.get(part)


def published_from(keys: Iterable[KeyValue], instances: dict[str, Instance], settings: Settings) -> Published:
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    fleet_wide = (f"{prefix}/balancers/", marker_key(prefix, ""))
    entries, locked = {}, False
    for each in keys:
        if each.key.startswith(fleet_wide) or belongs_to_cluster(prefix, cluster_id, each.key):
            entries[each.key] = Entry(each.value.decode(errors="replace"), each.flags)
        elif each.key == leader_key(prefix, cluster_id):
            locked = each.session is not None
    return Published(entries, instances, locked)


def read_instances(client: ConsulClient, cluster_id: str) -> dict[str, Instance]:
    return list_instances(client, cluster_id)[0]


def list_instances(
    client: ConsulClient, cluster_id: str, index: int = 0, wait: float = 0
) -> tuple[dict[str, Instance], int]:
    """The instances by id, and the catalog's index. With `index`, blocks as `ConsulClient.list` does."""
    path = f"catalog/node/{catalog.node_name(cluster_id)}"
    response = client.send("GET", path, blocking(index, wait), wait=wait)
    node = client.decode("GET", path, response, statuses=(200,)) or {}
    if is_filtered(response):
        raise ConsulDenied(
            f"Consul hid some or all of the node {catalog.node_name(cluster_id)} in its catalog from this token. "
            "Give it read access to that node, and to every service on it."
        )
    instances = {
        name: Instance(name, each["Service"], each["Address"], each["Port"], owner)
        for name, each in (node.get("Services") or {}).items()
        if (owner := (each.get("Meta") or {}).get(catalog.OWNER_META))
    }
    return instances, int(response.headers.get("X-Consul-Index", 0))


def instances_of(cluster_id: str) -> Read[Instance]:
    """For a `ConsulFollower`."""
    return partial(_reread_instances, cluster_id)


def _reread_instances(
    cluster_id: str, client: ConsulClient, before: Reading[Instance] | None, wait: float
) -> Reading[Instance]:
    found, index = list_instances(client, cluster_id, index_to_pass(before, wait), wait)
    entries, changed = compare_entries(before.entries if before else {}, found)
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
