"""Consul's keys and catalog as resources. An input of None is one that must not be set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from exporter.config.load import Config
from exporter.model.keys import resource_name
from exporter.model.published import Entry, Instance
from exporter.model.resources import Resource, ResourceId
from exporter.model.settings import Settings
from exporter.plan.records import catalog
from exporter.plan.result import Plan
from exporter.targets import resource_names as names


@dataclass(frozen=True)
class ConsulScope:
    """Where in Consul the resources are. The provider reads a catalog entry's scope back, so each must name it."""

    datacenter: str | None = None
    namespace: str | None = None
    partition: str | None = None
    keys_namespace: str | None = None


def consul_resources(plan: Plan, config: Config) -> Iterator[Resource]:
    to = config.consul
    scope = ConsulScope(*(each or None for each in (to.datacenter, to.namespace, to.partition, to.keys_namespace)))
    yield from (key_resource(key, entry, scope) for key, entry in plan.entries.items())
    if plan.settings.catalog or plan.instances:
        yield catalog_node(plan.settings, scope)
        yield from (catalog_instance(each, plan.settings, scope) for each in plan.instances.values())


def key_resource(key: str, entry: Entry, scope: ConsulScope) -> Resource:
    """A key that moves to another resource is written by the new one and then deleted by the old one. So the name is
    the key's path alone, and there is no parent, dependency or provider that could change.
    """
    inputs = {"keys": key_input(key, entry), "datacenter": scope.datacenter, "namespace": scope.keys_namespace}
    return Resource(names.KEYS_TYPE, resource_name(key), inputs, delete_before_replace=True, secret_outputs=("token",))


def key_input(key: str, entry: Entry) -> list[dict[str, Any]]:
    return [{"path": key, "value": entry.value, "flags": entry.flags, "delete": True}]


def catalog_node(settings: Settings, scope: ConsulScope) -> Resource:
    """No agent runs on this node, so none erases its services."""
    inputs = {
        "name": catalog.node_name(settings.cluster_id),
        "address": catalog.NODE_ADDRESS,
        "datacenter": scope.datacenter,
        "partition": scope.partition,
        # consul-esm runs the checks of external nodes. It must not ping this made-up address.
        "meta": {"external-node": "true", "external-probe": "false"},
    }
    name = names.catalog_node_name(settings.cluster_id)
    return Resource(names.NODE_TYPE, name, inputs, delete_before_replace=True, secret_outputs=("token",))


def catalog_instance(instance: Instance, settings: Settings, scope: ConsulScope) -> Resource:
    inputs = {
        "serviceId": instance.id,
        "name": instance.name,
        "node": catalog.node_name(settings.cluster_id),
        "address": instance.address,
        "port": instance.port,
        "tags": [settings.cluster_id, catalog.TAG],
        "meta": {catalog.OWNER_META: instance.owner},
        "checks": [_check(instance)] if settings.catalog_checks else None,
        "datacenter": scope.datacenter,
        "namespace": scope.namespace,
        "partition": scope.partition,
    }
    node = ResourceId(names.NODE_TYPE, names.catalog_node_name(settings.cluster_id))
    name = names.instance_name(settings.cluster_id, instance)
    return Resource(names.SERVICE_TYPE, name, inputs, depends_on=(node,), delete_before_replace=True)


def _check(instance: Instance) -> dict[str, str]:
    host = f"[{instance.address}]" if ":" in instance.address else instance.address
    return {
        "checkId": f"service:{instance.id}",
        "name": "Node port",
        "tcp": f"{host}:{instance.port}",
        "interval": "10s",
        "timeout": "5s",
        # A check starts critical, which would take the instance out of DNS until consul-esm reached it.
        "status": "passing",
        # The provider's default would deregister the instance after 30 s.
        "deregisterCriticalServiceAfter": "0s",
    }
