"""HAProxy as a target. Its agents follow Consul, so its only resource is the DaemonSet that may run them."""

from typing import Any

from exporter.model.resources import Resource
from exporter.model.targets import BalancerPlan, Built, Support, Target
from exporter.targets.haproxy.daemonset import agent_manifests


class HAProxy(Target):
    name = "haproxy"
    support = Support(transports=frozenset({"TCP"}))

    def build(self, balancer: BalancerPlan) -> Built:
        if balancer.name not in balancer.settings.in_cluster_balancers:
            return Built()
        return Built(tuple(map(_daemon_set, agent_manifests(balancer.name, balancer.settings, balancer.consul()))))


def _daemon_set(manifest: dict[str, Any]) -> Resource:
    metadata = manifest["metadata"]
    return Resource("kubernetes:apps/v1:DaemonSet", f"agent/{metadata['namespace']}/{metadata['name']}", manifest)


TARGET = HAProxy()
