"""Writes and clears `status.loadBalancer` by server-side apply, which never takes over another writer's address."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from exporter.kube.api import ApiError, Json, KubeApi, Place
from exporter.kube.live import to_object
from exporter.model.kinds import KINDS
from exporter.model.objects import FIELD_MANAGER, AddressStatus, WithStatus


@dataclass(frozen=True)
class StatusTarget:
    kind: str
    namespace: str
    name: str
    uid: str  # so that no other object of this name, in this cluster or another, is ever written to


def read_status(api: KubeApi, target: StatusTarget) -> AddressStatus | None:
    """None if the object is gone."""
    return _status_in(api.get(Place(target.kind, target.namespace, target.name)), target)


def _status_in(body: Json | None, target: StatusTarget) -> AddressStatus | None:
    found = to_object(body) if body else None
    return found.status if isinstance(found, WithStatus) and found.uid == target.uid else None


def write_status(api: KubeApi, target: StatusTarget, addresses: Sequence[str]) -> None:
    """No addresses clears it."""
    live = api.get(Place(target.kind, target.namespace, target.name)) or {}
    current = _status_in(live, target)
    if current is None or (current.addresses and not current.ours) or current.addresses == tuple(addresses):
        return
    entries = [_entry(target.kind, address) for address in addresses]
    body: Json = {
        "apiVersion": KINDS[target.kind].api_version,
        "kind": target.kind,
        "metadata": {"namespace": target.namespace, "name": target.name, "uid": target.uid},
        "status": {"loadBalancer": {"ingress": entries}} if entries else {},
    }
    query = {"fieldManager": FIELD_MANAGER}
    if entries and not current.addresses and (live.get("status") or {}).get("loadBalancer", {}).get("ingress"):
        # Another writer has left entries without an address. The version stops the takeover if it adds one now.
        query["force"], body["metadata"]["resourceVersion"] = "true", live["metadata"]["resourceVersion"]
    try:
        api.call("patch", Place(target.kind, target.namespace, target.name, "status"), query, body)
    except ApiError as error:
        # It was deleted, retyped or written by someone else since it was read. The next run sees which.
        if error.status not in (404, 409, 422):
            raise


def _entry(kind: str, address: str) -> dict[str, str]:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return {"hostname": address}
    # Proxy keeps kube-proxy from short-cutting traffic to the address, past the balancer.
    return {"ip": address} | ({"ipMode": "Proxy"} if kind == "Service" else {})
