"""One Kubernetes object, and the kinds that can be read."""

from dataclasses import dataclass, field
from typing import Any

from exporter.model import kinds
from exporter.model.objects import ClusterObject

Body = dict[str, Any]

KINDS = frozenset({"Service", "Node", "ConfigMap", "Pod", "Ingress", "EndpointSlice"})


@dataclass(frozen=True)
class Manifest:
    """An object shaped like the API's JSON. One from the API has no file, and line 0."""

    body: Body
    file: str
    line: int
    written: Body | None = field(default=None, repr=False, compare=False)
    """As its author wrote it, with nulls and without defaults, but with its kind and namespace."""
    decoded: ClusterObject | None = field(default=None, repr=False, compare=False)
    """What checking `body` gave, so that it need not be decoded again."""

    @property
    def id(self) -> str:
        """Such as `Service/shop/web` or `Node/worker-1`."""
        return object_id(self.body)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "the cluster"


def api_version_of(kind: str) -> str:
    """Empty for a kind that cannot be read."""
    found = kinds.KINDS.get(kind)
    return found.api_version if found and found.decode else ""


def object_id(body: Body) -> str:
    """Names an object as well as it can, even one whose metadata is wrong."""
    metadata = body.get("metadata")
    parts = [metadata.get("namespace"), metadata.get("name")] if isinstance(metadata, dict) else []
    if not parts or not isinstance(parts[1], str) or not parts[1]:
        return str(body["kind"])
    return "/".join([body["kind"], *(part[:253] for part in parts if part and isinstance(part, str))])
