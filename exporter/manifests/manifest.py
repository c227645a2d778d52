"""One Kubernetes object, the kinds that are read unless others are asked for, and the slices that Endpoints get."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import Any

from exporter.frozen import frozen
from exporter.model.kinds import KINDS, SERVICE_NAME_LABEL
from exporter.model.objects import ClusterObject, EndpointSlice

Body = dict[str, Any]

DEFAULT_KINDS = frozenset({"Service", "Node", "ConfigMap", "Pod", "Ingress", "EndpointSlice"})


@frozen
class Manifest:
    """An object shaped like the API's JSON. One from the API has no file, and line 0."""

    body: Body
    file: str
    line: int
    written: Body | None = field(default=None, repr=False, compare=False)
    """As its author wrote it, with nulls and without defaults, but with its kind and namespace."""
    decoded: ClusterObject | None = field(default=None, repr=False, compare=False)
    """What `body` decodes to, if that is known already."""
    values: int = field(default=0, repr=False, compare=False)
    """How much it counts towards the limit on what one run reads from files."""

    @property
    def id(self) -> str:
        """Such as `Service/shop/web` or `Node/worker-1`."""
        return object_id(self.body)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "the cluster"


def api_version_of(kind: str) -> str:
    """Empty for a kind that we do not know."""
    return KINDS[kind].api_version if kind in KINDS else ""


def object_id(body: Body) -> str:
    """Names an object as well as it can, even one whose metadata is wrong."""
    metadata = body.get("metadata")
    parts = [metadata.get("namespace"), metadata.get("name")] if isinstance(metadata, dict) else []
    if not parts or not isinstance(parts[1], str) or not parts[1]:
        return str(body["kind"])
    return "/".join([body["kind"], *(part[:253] for part in parts if part and isinstance(part, str))])


# The EndpointSlices that a cluster makes of hand-written Endpoints, for a Service without a selector.

_MARK = ":mirror-"  # in the name of a slice that is made here; no real name has a colon
_SKIP_LABEL = "endpointslice.kubernetes.io/skip-mirror"
_MANAGED_BY = "endpointslice.kubernetes.io/managed-by"
_CONTROLLER = "endpointslicemirroring-controller.k8s.io"


def with_mirrored_slices(manifests: Sequence[Manifest]) -> list[Manifest]:
    """Each Endpoints gives way to its slices. A dump of a cluster has those already, and gets no second set."""
    result = [kept for kept in manifests if kept.body["kind"] != "Endpoints"]
    if len(result) == len(manifests):
        return result
    unselected = {
        _name(service.body) for service in result if service.body["kind"] == "Service" and not _selector(service.body)
    }
    mirrored = {
        (slice_.body["metadata"]["namespace"], _labels(slice_.body).get(SERVICE_NAME_LABEL, ""))
        for slice_ in result
        if slice_.body["kind"] == "EndpointSlice" and _labels(slice_.body).get(_MANAGED_BY) == _CONTROLLER
    }
    for manifest in manifests:
        body = manifest.body
        if body["kind"] == "Endpoints" and _name(body) in unselected and _name(body) not in mirrored:
            result += [Manifest(copy, manifest.file, manifest.line) for copy in _slices(body)]
    return result


def is_mirrored(slice_: EndpointSlice) -> bool:
    return _MARK in slice_.name


def _slices(endpoints: Body) -> Iterator[Body]:
    if _labels(endpoints).get(_SKIP_LABEL) == "true":
        return
    namespace, name = _name(endpoints)
    for number, subset in enumerate(endpoints.get("subsets", ())):
        by_family: dict[str, list[Body]] = {}
        for key, ready in (("addresses", True), ("notReadyAddresses", False)):
            for address in subset.get(key, ()):
                endpoint = {
                    "addresses": [address["ip"]],
                    "nodeName": address.get("nodeName"),
                    "conditions": {"ready": ready},
                }
                by_family.setdefault("IPv6" if ":" in address["ip"] else "IPv4", []).append(endpoint)
        for family, of_family in by_family.items():
            yield {
                "apiVersion": api_version_of("EndpointSlice"),
                "kind": "EndpointSlice",
                "metadata": {
                    "namespace": namespace,
                    "name": f"{name}{_MARK}{number}-{family.lower()}",
                    "labels": {SERVICE_NAME_LABEL: name, _MANAGED_BY: _CONTROLLER},
                },
                "addressType": family,
                "ports": subset.get("ports", []),
                "endpoints": of_family,
            }


def _name(body: Body) -> tuple[str, str]:
    return body["metadata"]["namespace"], body["metadata"]["name"]


def _labels(body: Body) -> Body:
    return body["metadata"].get("labels") or {}


def _selector(service: Body) -> Body:
    return service.get("spec", {}).get("selector") or {}
