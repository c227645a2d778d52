"""Reads what is published. What the token may not see is an error, never an absence."""

from collections.abc import Iterable

from exporter.consul.client import ConsulClient, KeyValue
from exporter.model.balancer_keys import balancer_prefix, config_key
from exporter.model.keys import belongs_to_cluster, leader_key, marker_key, node_list_key
from exporter.model.published import Entry, Instance, Published
from exporter.model.settings import Settings
from exporter.plan.records import catalog

_SAMPLE = 50


def read_published(client: ConsulClient, settings: Settings) -> Published:
    return published_from(read_keys(client, settings), read_instances(client, settings.cluster_id), settings)


def read_keys(client: ConsulClient, settings: Settings) -> list[KeyValue]:
    """Every cluster's."""
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    entries = client.list(f"{prefix}/").entries
    # Before 1.11, Consul does not say that it filtered a list. A plain read of each part is refused instead.
    parts = [f"{prefix}/services/", f"{prefix}/balancers/"]
    parts += [key(prefix, cluster_id) for key in (node_list_key, marker_key, leader_key)]
    for name in settings.balancers:
        parts += [balancer_prefix(prefix, name), config_key(prefix, name, cluster_id)]
    for part in parts:
        client.get(part)
    return entries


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
    node = client.call("GET", f"catalog/node/{catalog.node_name(cluster_id)}") or {}
    return {
        name: Instance(name, each["Service"], each["Address"], each["Port"], owner)
        for name, each in (node.get("Services") or {}).items()
        if (owner := (each.get("Meta") or {}).get(catalog.OWNER_META))
    }


def refused_keys(client: ConsulClient, keys: Iterable[str]) -> frozenset[str]:
    """Of keys that seem unpublished. What counts as printable depends on the Go that built this Consul, so it is asked.

    Before 1.11 a key that the token may not read seems unpublished too. Reading a sample of them raises for that.
    """
    ordered = sorted(keys)
    sample = ordered[:: len(ordered) // _SAMPLE + 1] if client.connection.token else []
    asked = {*sample, *(key for key in ordered if not key.isascii())}
    return frozenset(key for key in asked if client.send("GET", f"kv/{key}").status == 400)
