"""Declares a plan's resources and outputs."""

from collections.abc import Callable

import pulumi

from exporter.config.load import Config
from exporter.declare import in_cluster, names, resources
from exporter.model.keys import resource_name
from exporter.plan.outputs import stack_outputs
from exporter.plan.result import Plan

Wanted = Callable[[str, str], bool]


def everything(_type: str, _name: str) -> bool:
    return True


def declare(plan: Plan, config: Config, wanted: Wanted = everything) -> list[pulumi.Resource]:
    """`wanted` picks resources by type and name. Leaving one out deletes it, unless the update is targeted."""
    settings, datacenter = plan.settings, config.datacenter
    keys: dict[str | None, pulumi.Resource] = {
        key: resources.key_class(key, settings)(key, entry, datacenter)
        for key, entry in plan.entries.items()
        if wanted(names.KEYS_TYPE, resource_name(key))
    }
    declared = list(keys.values())
    if settings.catalog or plan.instances:
        node = resources.CatalogNode(settings, datacenter)
        declared.append(node)
        for instance in plan.instances.values():
            if wanted(names.SERVICE_TYPE, names.instance_name(settings.cluster_id, instance)):
                declared.append(resources.CatalogInstance(instance, node, settings, datacenter))
    if plan.statuses:
        from exporter.declare.status import LoadBalancerStatus

        for status in plan.statuses:
            if wanted(names.STATUS_TYPE, names.status_name(status.target.owner)):
                declared.append(LoadBalancerStatus(status, config.kube, keys.get(status.after_key)))
    if (manifests := config.agent_manifests()) or plan.write_backs:
        provider = in_cluster.cluster_provider(config.kube)
        for write_back in plan.write_backs:
            if wanted(names.PATCH_TYPE, names.patch_name(write_back)):
                declared.append(in_cluster.config_map_patch(write_back, keys.get(write_back.after_key), provider))
        for manifest in manifests:
            if wanted(names.manifest_type(manifest), names.manifest_name(manifest)):
                declared.append(in_cluster.daemon_set(manifest, provider))
    for name, value in stack_outputs(plan, datacenter).items():
        pulumi.export(name, value)
    return declared
