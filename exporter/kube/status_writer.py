"""Writes and clears `status.loadBalancer` by server-side apply, which never takes over another writer's field."""

from collections.abc import Sequence
from dataclasses import dataclass

from exporter.kube.api import ApiError, KubeApi, Place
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
    body = api.get(Place(target.kind, target.namespace, target.name))
    found = to_object(body) if body else None
    return found.status if isinstance(found, WithStatus) and found.uid == target.uid else None


def write_status(api: KubeApi, target: StatusTarget, addresses: Sequence[str]) -> None:
    """No addresses clears it."""
    current = read_status(api, target)
    if current is None or (current.addresses and not current.ours) or current.addresses == tuple(addresses):
        return
    # Proxy keeps kube-proxy from short-cutting traffic to the address, past the balancer.
    entries = [{"ip": address} | ({"ipMode": "Proxy"} if target.kind == "Service" else {}) for address in addresses]
    body = {
        "apiVersion": KINDS[target.kind].api_version,
        "kind": target.kind,
        "metadata": {"namespace": target.namespace, "name": target.name, "uid": target.uid},
        "status": {"loadBalancer": {"ingress": entries}} if entries else {},
    }
    try:
        api.call(
            "patch", Place(target.kind, target.namespace, target.name, "status"), {"fieldManager": FIELD_MANAGER}, body
        )
    except ApiError as error:
        # It was deleted, retyped or written by someone else since it was read. The next run sees which.
        if error.status not in (404, 409, 422):
            raise
