"""The one table of Kubernetes kinds: where the API serves each, what RBAC calls it, and the function that reads it."""

from collections.abc import Callable
from dataclasses import dataclass

from exporter.model.objects import INGRESS_VERSION, ClusterObject
from exporter.model.schema import backend_kinds, routed_kinds
from exporter.model.schema.parts import Json, Part


@dataclass(frozen=True)
class Kind:
    name: str
    api_version: str
    plural: str  # in API paths and RBAC rules
    # It both decodes an object and checks a manifest: see `schema`. It gives None if the planner never sees the kind.
    decode: Callable[[Part], ClusterObject | None] | None = None

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


KINDS = {
    kind.name: kind
    for kind in (
        Kind("Service", "v1", "services", routed_kinds.service),
        Kind("Ingress", INGRESS_VERSION, "ingresses", routed_kinds.ingress),
        Kind("ConfigMap", "v1", "configmaps", routed_kinds.config_map),
        Kind("Secret", "v1", "secrets", routed_kinds.secret),
        Kind("Node", "v1", "nodes", backend_kinds.node),
        Kind("EndpointSlice", "discovery.k8s.io/v1", "endpointslices", backend_kinds.endpoint_slice),
        Kind("Endpoints", "v1", "endpoints", backend_kinds.endpoints),
        Kind("Pod", "v1", "pods", backend_kinds.pod),
        Kind("Deployment", "apps/v1", "deployments", backend_kinds.workload),
        Kind("DaemonSet", "apps/v1", "daemonsets", backend_kinds.workload),
        Kind("StatefulSet", "apps/v1", "statefulsets", backend_kinds.workload),
        Kind("Namespace", "v1", "namespaces"),
        Kind("Event", "v1", "events"),
    )
}


def decode(kind: str, body: Json) -> ClusterObject:
    decoder = KINDS[kind].decode
    found = decoder(Part(body)) if decoder else None
    assert found, f"the planner has no use for a {kind}"
    return found
