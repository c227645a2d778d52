"""The EndpointSlices that a cluster makes of hand-written Endpoints, for a Service without a selector."""

from collections.abc import Iterator, Sequence

from exporter.manifests.manifest import Body, Manifest, api_version_of
from exporter.model.objects import EndpointSlice
from exporter.model.schema.backend_kinds import SERVICE_NAME_LABEL

_MARK = ":mirror-"  # in the name of a slice that is made here; no real name has a colon
_SKIP_LABEL = "endpointslice.kubernetes.io/skip-mirror"
_MANAGED_BY = "endpointslice.kubernetes.io/managed-by"
_CONTROLLER = "endpointslicemirroring-controller.k8s.io"


def with_mirrored_slices(manifests: Sequence[Manifest]) -> list[Manifest]:
    """Each Endpoints gives way to its slices. A dump of a cluster has those already, and gets no second set."""
    result = [each for each in manifests if each.body["kind"] != "Endpoints"]
    if len(result) == len(manifests):
        return result
    unselected = {_name(each.body) for each in result if each.body["kind"] == "Service" and not _selector(each.body)}
    mirrored = {
        (each.body["metadata"]["namespace"], _labels(each.body).get(SERVICE_NAME_LABEL, ""))
        for each in result
        if each.body["kind"] == "EndpointSlice" and _labels(each.body).get(_MANAGED_BY) == _CONTROLLER
    }
    for each in manifests:
        body = each.body
        if body["kind"] == "Endpoints" and _name(body) in unselected and _name(body) not in mirrored:
            result += [Manifest(made, each.file, each.line) for made in _slices(body)]
    return result


def is_mirrored(found: EndpointSlice) -> bool:
    return _MARK in found.name


def _slices(endpoints: Body) -> Iterator[Body]:
    if _labels(endpoints).get(_SKIP_LABEL) == "true":
        return
    namespace, name = _name(endpoints)
    for number, subset in enumerate(endpoints.get("subsets", ())):
        by_family: dict[str, list[Body]] = {}
        for key, ready in (("addresses", True), ("notReadyAddresses", False)):
            for each in subset.get(key, ()):
                endpoint = {"addresses": [each["ip"]], "nodeName": each.get("nodeName"), "conditions": {"ready": ready}}
                by_family.setdefault("IPv6" if ":" in each["ip"] else "IPv4", []).append(endpoint)
        for family, found in by_family.items():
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
                "endpoints": found,
            }


def _name(body: Body) -> tuple[str, str]:
    return body["metadata"]["namespace"], body["metadata"]["name"]


def _labels(body: Body) -> Body:
    return body["metadata"].get("labels") or {}


def _selector(service: Body) -> Body:
    return service.get("spec", {}).get("selector") or {}
