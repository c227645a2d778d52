"""Deletes from Consul, for `prune`. A key that has changed since it was listed is left alone."""

from collections.abc import Sequence

from exporter.consul.client import ConsulClient, KeyValue
from exporter.plan.records import catalog


def delete_keys(client: ConsulClient, keys: Sequence[KeyValue]) -> list[str]:
    """Returns those that had changed."""
    return [each.key for each in keys if not client.call("DELETE", f"kv/{each.key}", {"cas": str(each.modify_index)})]


def deregister(client: ConsulClient, cluster_id: str, instance_id: str | None) -> None:
    """One instance, or with None the cluster's whole synthetic node."""
    body = {"Node": catalog.node_name(cluster_id), "Datacenter": client.connection.datacenter}
    client.call("PUT", "catalog/deregister", body=body | ({"ServiceID": instance_id} if instance_id else {}))
