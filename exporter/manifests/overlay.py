"""What a cluster would hold once a pull request's manifests were applied. No I/O."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from exporter.manifests.check import DEFAULT_LABELS, check_object, refuse
from exporter.manifests.manifest import Body, Manifest
from exporter.manifests.service_update import UNASSIGNED, held_ports, store_service
from exporter.manifests.three_way import three_way_merge

__all__ = ["UNASSIGNED", "apply_overlay"]

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_SET_BY_SERVER = ("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "managedFields")


def apply_overlay(
    live: Sequence[Manifest],
    proposed: Sequence[Manifest],
    base: Sequence[Manifest] = (),
    labels: Collection[str] = DEFAULT_LABELS,
) -> list[Manifest]:
    """`live` after `kubectl apply` of `proposed`, and the deletion of what is in `base` but not in `proposed`.

    Proposed objects carry their file and line. The arguments are left as they are.
    """
    bases = {manifest.id: manifest for manifest in base}
    proposals = {manifest.id: manifest for manifest in proposed}
    result = {manifest.id: manifest for manifest in live if manifest.id in proposals or manifest.id not in bases}
    problems = []
    for name, proposal in proposals.items():
        body, refusals = _apply(proposal, result.get(name), bases.get(name), labels)
        if refusals:
            problems += [f"{proposal.place}: {name}: the API server would refuse this: {why}" for why in refusals]
        else:
            result[name] = Manifest(body, proposal.file, proposal.line, proposal.written)
    refuse([*problems, *_port_clashes(live, result.values())])
    return list(result.values())


def _apply(
    proposal: Manifest, live: Manifest | None, base: Manifest | None, labels: Collection[str]
) -> tuple[Body, list[str]]:
    written = _as_applied(proposal)
    merged = three_way_merge(_previous(live, base), written, live.body) if live else written
    if not live and merged["kind"] == "Node":  # The one kind that can be created with a status.
        merged["status"] = proposal.body.get("status")
    body, problems = check_object(merged, labels)
    if problems:
        return body, [str(problem) for problem in problems]
    if body["kind"] == "Service":
        return body, store_service(body, live.body.get("spec", {}) if live else {})
    return body, []


def _as_applied(manifest: Manifest) -> Body:
    """What kubectl would send, less what the server would ignore."""
    body = _without_server_fields(manifest.written or manifest.body)
    metadata = body["metadata"]
    annotations = {key: value for key, value in (metadata.get("annotations") or {}).items() if key != LAST_APPLIED}
    metadata["annotations"] = annotations
    annotations[LAST_APPLIED] = json.dumps(body, separators=(",", ":"), sort_keys=True) + "\n"
    return body


def _without_server_fields(body: Body) -> Body:
    metadata = body.get("metadata")
    kept = {key: value for key, value in metadata.items() if key not in _SET_BY_SERVER} if metadata else {}
    return {**{key: value for key, value in body.items() if key != "status"}, "metadata": kept}


def _previous(live: Manifest, base: Manifest | None) -> Body:
    """The version last applied, which tells a field that the author removed from one that someone else added."""
    try:
        applied = json.loads(live.body["metadata"].get("annotations", {}).get(LAST_APPLIED, ""))
    except (ValueError, RecursionError):
        applied = None
    if isinstance(applied, dict) and isinstance(applied.get("metadata"), dict):
        return _without_server_fields(applied)
    return _without_server_fields(base.written or base.body) if base else {}


def _port_clashes(live: Sequence[Manifest], result: Collection[Manifest]) -> Iterator[str]:
    held_before = {manifest.id: _ports(manifest) for manifest in live}
    holders: defaultdict[int, list[Manifest]] = defaultdict(list)
    for manifest in result:
        for port in _ports(manifest):
            holders[port].append(manifest)
    for port, services in sorted(holders.items()):
        newcomers = [service for service in services if port not in held_before.get(service.id, ())]
        first = next((service for service in services if service not in newcomers), services[0])
        for service in newcomers:
            if service is not first:
                yield (
                    f"{service.place}: {service.id}: the API server would refuse this: node port {port} belongs to "
                    f"{first.id}; choose another, or leave it out to have one assigned"
                )


def _ports(manifest: Manifest) -> set[int]:
    return held_ports(manifest.body.get("spec", {})) if manifest.body["kind"] == "Service" else set()
