"""The Consul resources. Their types and names make up URNs, which are a stored format."""

import pulumi
import pulumi_consul as consul

from exporter.declare.names import catalog_node_name, instance_name
from exporter.model.balancer_keys import parse_key
from exporter.model.keys import is_service_key, node_list_key, resource_name
from exporter.model.published import Entry, Instance
from exporter.model.settings import Settings
from exporter.plan.records import catalog


class PublishedKey(consul.Keys):
    """One Consul key.

    A key that moves to another resource is written by the new one and then deleted by the old one. So the name is
    the key's path alone, and there is no parent, dependency or provider that could change.
    """

    def __init__(self, key: str, entry: Entry, datacenter: str = "") -> None:
        super().__init__(
            resource_name(key),
            keys=[consul.KeysKeyArgs(path=key, value=entry.value, flags=entry.flags, delete=True)],
            datacenter=datacenter or None,
            opts=pulumi.ResourceOptions(delete_before_replace=True),
        )


class ExportedService(PublishedKey):
    """The record of one port of a Service."""


class NodeList(PublishedKey):
    """The cluster's nodes."""


class Route(PublishedKey):
    """What a balancer serves for one Service, Ingress or ConfigMap."""


class NodeGroup(PublishedKey):
    """The nodes that routes send traffic to."""


def key_class(key: str, settings: Settings) -> type[PublishedKey]:
    if is_service_key(settings.kv_prefix, settings.cluster_id, key):
        return ExportedService
    if key == node_list_key(settings.kv_prefix, settings.cluster_id):
        return NodeList
    place = parse_key(settings.kv_prefix, key)
    return {"routes": Route, "groups": NodeGroup}.get(place.part if place else "", PublishedKey)


class CatalogNode(consul.Node):
    """No agent runs on it, so none erases its services."""

    def __init__(self, settings: Settings, datacenter: str = "") -> None:
        super().__init__(
            catalog_node_name(settings.cluster_id),
            name=catalog.node_name(settings.cluster_id),
            address=catalog.NODE_ADDRESS,
            datacenter=datacenter or None,
            opts=pulumi.ResourceOptions(delete_before_replace=True),
            # consul-esm runs the checks of external nodes. It must not ping this made-up address.
            meta={"external-node": "true", "external-probe": "false"},
        )


class CatalogInstance(consul.Service):
    def __init__(self, instance: Instance, node: CatalogNode, settings: Settings, datacenter: str = "") -> None:
        super().__init__(
            instance_name(settings.cluster_id, instance),
            service_id=instance.id,
            name=instance.name,
            node=catalog.node_name(settings.cluster_id),
            address=instance.address,
            port=instance.port,
            tags=[settings.cluster_id, catalog.TAG],
            meta={catalog.OWNER_META: instance.owner},
            checks=[_check(instance)] if settings.catalog_checks else None,
            datacenter=datacenter or None,
            opts=pulumi.ResourceOptions(delete_before_replace=True, depends_on=[node]),
        )


def _check(instance: Instance) -> consul.ServiceCheckArgs:
    host = f"[{instance.address}]" if ":" in instance.address else instance.address
    return consul.ServiceCheckArgs(
        check_id=f"service:{instance.id}",
        name="Node port",
        tcp=f"{host}:{instance.port}",
        interval="10s",
        timeout="5s",
        # A check starts critical, which would take the instance out of DNS until consul-esm reached it.
        status="passing",
        # The provider's default would deregister the instance after 30 s.
        deregister_critical_service_after="0s",
    )
