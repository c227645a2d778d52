"""Everything that a stack holds, as one pure list. Declaring, `sync`'s comparison and the reports all read it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from exporter.config.load import Config, KubeTarget
from exporter.model.resources import OutputOf, Resource
from exporter.model.targets import Built
from exporter.plan.outputs import stack_outputs
from exporter.plan.result import Plan
from exporter.targets.building import build_targets
from exporter.targets.cluster_resources import feedback_resources, in_this_cluster, provider_resource
from exporter.targets.consul_resources import consul_resources
from exporter.targets.resource_names import CLUSTER_PROVIDER, KEYS_TYPE


@dataclass(frozen=True)
class StackContents:
    resources: tuple[Resource, ...]  # each after those that it needs
    outputs: Mapping[str, Any]  # an address that a cloud allocates is an OutputOf


def stack_contents(plan: Plan, config: Config, provider_kube: KubeTarget | None = None) -> StackContents:
    """`provider_kube` is how the Kubernetes provider reaches the cluster, if not by the config's own words."""
    built = build_targets(plan, config)
    in_consul = list(consul_resources(plan, config))
    # One failure ends an update. A cloud that is slow, or refuses something, must find the keys already written.
    keys = tuple(each.id for each in in_consul if each.type == KEYS_TYPE)
    rest = [replace(each, after=keys) for each in target_resources(built)]
    rest += feedback_resources(plan, config.kube, built)
    if any(each.provider == CLUSTER_PROVIDER for each in rest):
        rest.insert(0, provider_resource(provider_kube or config.kube))
    return StackContents((*in_consul, *rest), stack_outputs(plan, config.datacenter, _allocated(built)))


def target_resources(built: Mapping[str, Built]) -> Iterator[Resource]:
    """What the balancers' targets have built, each with the name of its balancer."""
    for balancer, result in built.items():
        for each in result.resources:
            is_here = each.type.startswith("kubernetes:") and each.provider is None
            yield replace(in_this_cluster(each) if is_here else each, balancer=balancer)


def _allocated(built: Mapping[str, Built]) -> dict[tuple[str, str], OutputOf]:
    return {(name, owner): each.address for name, result in built.items() for owner, each in result.allocated.items()}
