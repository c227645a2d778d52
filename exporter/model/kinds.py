"""The one table of Kubernetes kinds: where the API serves each, what RBAC calls it, and how it is decoded."""

from collections.abc import Callable
from dataclasses import dataclass

from exporter.model import decode as decoders
from exporter.model.decode import Json
from exporter.model.objects import INGRESS_VERSION, ClusterObject


@dataclass(frozen=True)
class Kind:
    name: str
    api_version: str
    plural: str  # in API paths and RBAC rules
    decode: Callable[[Json], ClusterObject] | None = None  # None: the planner never sees one

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


KINDS = {
    kind.name: kind
    for kind in (
        Kind("Service", "v1", "services", decoders.service),
        Kind("Node", "v1", "nodes", decoders.node),
        Kind("Ingress", INGRESS_VERSION, "ingresses", decoders.ingress),
        Kind("ConfigMap", "v1", "configmaps", decoders.config_map),
        Kind("EndpointSlice", "discovery.k8s.io/v1", "endpointslices", decoders.endpoint_slice),
        Kind("Pod", "v1", "pods", decoders.pod),
        Kind("Namespace", "v1", "namespaces"),
        Kind("Event", "v1", "events"),
        Kind("DaemonSet", "apps/v1", "daemonsets"),
    )
}


def decode(kind: str, body: Json) -> ClusterObject:
    decoder = KINDS[kind].decode
    assert decoder, f"the planner has no use for a {kind}"
    return decoder(body)
