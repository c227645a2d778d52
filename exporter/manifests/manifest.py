"""One Kubernetes object, and the kinds that can be read."""

from dataclasses import dataclass, field
from typing import Any

Body = dict[str, Any]

API_VERSIONS = {
    "Service": "v1",
    "Node": "v1",
    "ConfigMap": "v1",
    "Pod": "v1",
    "Ingress": "networking.k8s.io/v1",
    "EndpointSlice": "discovery.k8s.io/v1",
    "Deployment": "apps/v1",
    "DaemonSet": "apps/v1",
    "StatefulSet": "apps/v1",
}
KINDS = frozenset({"Service", "Node", "ConfigMap", "Pod", "Ingress", "EndpointSlice"})


@dataclass(frozen=True)
class Manifest:
    """An object shaped like the API's JSON. One from the API has no file, and line 0."""

    body: Body
    file: str
    line: int
    written: Body | None = field(default=None, repr=False, compare=False)
    """As its author wrote it, with nulls and without defaults, but with its kind and namespace."""

    @property
    def id(self) -> str:
        """Such as `Service/shop/web` or `Node/worker-1`."""
        return object_id(self.body)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "the cluster"


def object_id(body: Body) -> str:
    """Names an object as well as it can, even one whose metadata is wrong."""
    metadata = body.get("metadata")
    parts = [metadata.get("namespace"), metadata.get("name")] if isinstance(metadata, dict) else []
    if not parts or not isinstance(parts[1], str) or not parts[1]:
        return str(body["kind"])
    return "/".join([body["kind"], *(part[:253] for part in parts if part and isinstance(part, str))])
