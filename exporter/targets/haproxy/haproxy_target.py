"""HAProxy as a target. Its agents follow Consul, so its only resource is the DaemonSet that may run them."""

from typing import Any

from exporter.model.features import Feature
from exporter.model.findings import Finding
from exporter.model.resources import Resource
from exporter.model.targets import BalancerPlan, Built, Review, Support, Target
from exporter.targets.haproxy.daemonset import agent_manifests
from exporter.targets.haproxy.sizing import BalancerSize, estimate_size

_MIB = 1 << 20
# Three quarters of the 1 GiB that a balancer is meant to stay under. Connections and reloads need more.
_LARGE_BYTES = 768 * _MIB


class HAProxy(Target):
    name = "haproxy"
    support = Support(transports=frozenset({"TCP", "UDP"}), features=frozenset(Feature))

    def build(self, balancer: BalancerPlan) -> Built:
        if balancer.name not in balancer.settings.in_cluster_balancers:
            return Built()
        return Built(tuple(map(_daemon_set, agent_manifests(balancer.name, balancer.settings, balancer.consul()))))

    def review(self, balancer: BalancerPlan) -> Review:
        size = estimate_size(balancer.routes, balancer.groups, balancer.config)
        figures = {"rules": size.rules, "backends": size.backends, "servers": size.servers}
        summary = f"{', '.join(f'{count:,} {name}' for name, count in figures.items())}, {_memory(size)}"
        if size.node_limit:
            summary += f", at most {size.node_limit} nodes for each backend"
        large = size.memory_bytes > _LARGE_BYTES
        findings = (Finding("warning", f"Balancer/{balancer.name}", _too_large(size)),) if large else ()
        return Review(figures | {"memoryBytes": size.memory_bytes}, summary, findings)


def _memory(size: BalancerSize) -> str:
    return f"about {round(size.memory_bytes / _MIB):,} MiB"


def _too_large(size: BalancerSize) -> str:
    remedy = "lower maxBackends, or move some routes to another balancer"
    if 2 * size.local_servers > size.servers:
        remedy = "most are nodes that are probed for externalTrafficPolicy: Local, so set backends: endpoint-nodes"
    needs = f"HAProxy needs {_memory(size)} for this cluster's {size.servers:,} servers"
    return f"{needs}, and twice that to reload; {remedy}"


def _daemon_set(manifest: dict[str, Any]) -> Resource:
    metadata = manifest["metadata"]
    return Resource("kubernetes:apps/v1:DaemonSet", f"agent/{metadata['namespace']}/{metadata['name']}", manifest)


TARGET = HAProxy()
