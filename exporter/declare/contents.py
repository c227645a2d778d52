"""The resource list for this machine. Apart from declaring, so that `sync` can compare without loading Pulumi."""

from dataclasses import replace

from exporter.config.load import Config
from exporter.declare.fingerprint import plugin_version
from exporter.plan.result import Plan
from exporter.targets.resource_list import StackContents, stack_contents


def contents_to_declare(plan: Plan, config: Config) -> StackContents:
    """Raises if a target's SDK is missing."""
    kube = config.kube
    if kube.kubeconfig and (plan.write_backs or plan.settings.in_cluster_balancers):
        from exporter.kube.for_provider import provider_kubeconfig

        kube = replace(kube, kubeconfig=provider_kubeconfig(kube, config.directory))
    contents = stack_contents(plan, config, kube)
    for each in {each.package: each for each in contents.resources if each.balancer}.values():
        plugin_version(each)
    return contents
