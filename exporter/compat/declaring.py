"""The released ways of declaring one resource at a time, on top of the resource list."""

from typing import Any, TypeVar

import pulumi
import pulumi_consul as consul
from pulumi import dynamic

from exporter.config.load import KubeTarget
from exporter.declare.status import StatusProvider
from exporter.model.balancer_keys import parse_key
from exporter.model.keys import is_service_key, node_list_key
from exporter.model.published import Entry, Instance
from exporter.model.resources import Resource
from exporter.model.settings import Settings
from exporter.plan.result import Status, WriteBack
from exporter.targets import cluster_resources as in_cluster
from exporter.targets import resource_names as names
from exporter.targets.consul_resources import ConsulScope, catalog_instance, catalog_node, key_resource

T = TypeVar("T")


def _arguments(resource: Resource, *depends_on: pulumi.Resource) -> dict[str, Any]:
    """For the SDK's class, which takes camelCase inside its arguments but not as their names."""
    options = pulumi.ResourceOptions(delete_before_replace=True, depends_on=list(depends_on))
    inputs = {name.replace("Id", "_id"): value for name, value in resource.inputs.items()}
    return {"resource_name": resource.name, "opts": options, **inputs}


class PublishedKey(consul.Keys):
    def __init__(self, key: str, entry: Entry, datacenter: str = "") -> None:
        super().__init__(**_arguments(key_resource(key, entry, ConsulScope(datacenter or None))))


class ExportedServiceKey(PublishedKey):
    pass


class NodeListKey(PublishedKey):
    pass


class RouteKey(PublishedKey):
    pass


class NodeGroupKey(PublishedKey):
    pass


def key_class(key: str, settings: Settings) -> type[PublishedKey]:
    if is_service_key(settings.kv_prefix, settings.cluster_id, key):
        return ExportedServiceKey
    if key == node_list_key(settings.kv_prefix, settings.cluster_id):
        return NodeListKey
    place = parse_key(settings.kv_prefix, key)
    return {"routes": RouteKey, "groups": NodeGroupKey}.get(place.part if place else "", PublishedKey)


class CatalogNode(consul.Node):
    def __init__(self, settings: Settings, datacenter: str = "") -> None:
        super().__init__(**_arguments(catalog_node(settings, ConsulScope(datacenter or None))))


class CatalogInstance(consul.Service):
    def __init__(self, instance: Instance, node: CatalogNode, settings: Settings, datacenter: str = "") -> None:
        super().__init__(**_arguments(catalog_instance(instance, settings, ConsulScope(datacenter or None)), node))


class LoadBalancerStatus(dynamic.Resource, module="exporter", name="LoadBalancerStatus"):
    def __init__(self, status: Status, kube: KubeTarget, route: pulumi.Resource | None) -> None:
        inputs = in_cluster.status_inputs(status, kube)
        inputs["addresses"] = once_published(route, inputs["addresses"])
        super().__init__(StatusProvider(), names.status_name(status.target.owner), inputs)


def once_published(key: pulumi.Resource | None, value: T) -> pulumi.Input[T]:
    async def wait() -> T:
        if key is not None:
            await key.urn.future()
        return value

    return pulumi.Output.from_input(wait())


def cluster_provider(kube: KubeTarget) -> pulumi.ProviderResource:
    options = pulumi.ResourceOptions(version=names.provider_version("kubernetes"))
    return pulumi.ProviderResource("kubernetes", names.PROVIDER_NAME, in_cluster.provider_inputs(kube), options)


def config_map_patch(
    write_back: WriteBack, route: pulumi.Resource | None, provider: pulumi.ProviderResource
) -> pulumi.Resource:
    from pulumi_kubernetes.core.v1 import ConfigMapPatch

    patch, options = in_cluster.patch_resource(write_back), pulumi.ResourceOptions(provider=provider)
    data = once_published(route, patch.inputs["data"])
    return ConfigMapPatch(patch.name, metadata=patch.inputs["metadata"], data=data, opts=options)


def daemon_set(manifest: dict[str, Any], provider: pulumi.ProviderResource) -> pulumi.Resource:
    from pulumi_kubernetes.apps.v1 import DaemonSet

    found = in_cluster.in_this_cluster(Resource(manifest_type(manifest), manifest_name(manifest), manifest))
    options = pulumi.ResourceOptions(provider=provider)
    return DaemonSet(found.name, metadata=found.inputs["metadata"], spec=manifest["spec"], opts=options)


def manifest_type(manifest: dict[str, Any]) -> str:
    group_version = manifest["apiVersion"] if "/" in manifest["apiVersion"] else f"core/{manifest['apiVersion']}"
    return f"kubernetes:{group_version}:{manifest['kind']}"


def manifest_name(manifest: dict[str, Any]) -> str:
    return f"agent/{manifest['metadata']['namespace']}/{manifest['metadata']['name']}"
