"""Writes and clears what objects show of their routes: addresses, conditions, and our keys in a ConfigMap.

Each write is a server-side apply to the very version that was just read. So it never takes over another controller's
address unasked, never replaces a value that its plan did not see, and never brings back a deleted object.
"""

import ipaddress
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from itertools import compress

from exporter.frozen import frozen
from exporter.kube.api import ApiError, Json, KubeApi, Place
from exporter.model.conditions import DIGEST_ANNOTATION, SERVICE_SUFFIX, service_places, shown_status, status_to_apply
from exporter.model.gateway_specs import GATEWAY_KINDS
from exporter.model.kinds import KINDS, address_status, written_data
from exporter.model.objects import FIELD_MANAGER, WRITE_BACK_MANAGER, StatusChange

WRITERS = 8
ATTEMPTS = 3  # at an object that others keep changing. The next run tries again.


@frozen
class _Patch:
    fields: Json
    manager: str
    force: bool
    subresource: str = ""


def write_statuses(api: KubeApi, changes: Sequence[StatusChange]) -> list[StatusChange]:
    """Gives the changes that were made. One object's refusal is raised only once the others are written."""

    def attempt(change: StatusChange) -> bool | ApiError:
        patch_for = _data_patch if _is_config_map(change.owner) else _address_patch
        if change.owner.partition("/")[0] in GATEWAY_KINDS:
            patch_for = _conditions_patch
        try:
            if change.owner.count("/") == 3:
                return _write_service(api, change)
            return _apply(api, change.owner, change.uid, partial(patch_for, change))
        except ApiError as error:
            if not error.status:  # The server did not answer, so the rest would only wait as long.
                raise
            return error

    with ThreadPoolExecutor(WRITERS) as pool:
        results = list(pool.map(attempt, changes))
    if refusals := [result for result in results if isinstance(result, ApiError)]:
        raise refusals[0]
    return [change for change, is_written in zip(changes, results, strict=True) if is_written]


def adopt_patched_keys(api: KubeApi, objects: Iterable[tuple[str, str]]) -> None:
    """Lets the keys that the first release's patches wrote outlive those. Each object is its owner and UID."""

    def same_keys(live: Json) -> _Patch | None:
        is_patched = written_data(live, (FIELD_MANAGER,))
        return _Patch({"data": written_data(live)}, WRITE_BACK_MANAGER, force=True) if is_patched else None

    for owner, uid in objects:
        if _is_config_map(owner):
            _apply(api, owner, uid, same_keys)


def _is_config_map(owner: str) -> bool:
    return owner.startswith("ConfigMap/")


def _apply(api: KubeApi, owner: str, uid: str, patch_for: Callable[[Json], _Patch | None]) -> bool:
    """Whether it wrote. It needs no kind's own decoder, which the provider's process lacks for a registered kind."""
    place = Place.of(owner)
    for _ in range(ATTEMPTS):
        live = api.get(place)
        if not live or live["metadata"]["uid"] != uid or not (patch := patch_for(live)):
            return False
        names = ("namespace", "name", "uid", "resourceVersion")
        metadata = {name: value for name, value in live["metadata"].items() if name in names}
        body = {"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": metadata, **patch.fields}
        query = {"fieldManager": patch.manager, "force": str(patch.force).lower()}
        try:
            api.call("patch", place._replace(subresource=patch.subresource), query, body)
            return True
        except ApiError as error:
            # It was deleted, retyped or edited since it was read, or is an immutable ConfigMap that keeps what it has.
            if error.status not in (404, 409, 422):
                raise
            if (
                error.status == 422
                and (patch.fields.get("data") or place.kind in GATEWAY_KINDS)
                and api.get(place) == live
            ):
                raise
    return False


def _write_service(api: KubeApi, change: StatusChange) -> bool:
    """Applies, or deletes, what is made for a Gateway. Kubernetes deletes it with the Gateway."""
    gateway = Place.of(change.owner.removesuffix(SERVICE_SUFFIX))
    places = [Place(kind, gateway.namespace, name) for kind, name in service_places(gateway.name)]
    owner = api.get(gateway)
    if not owner or owner["metadata"]["uid"] != change.uid:
        return False
    existing = [api.get(place) for place in places]
    if any(live and DIGEST_ANNOTATION not in live["metadata"].get("annotations", {}) for live in existing):
        return False
    if not change.after:
        for place in compress(places, existing):
            api.open("delete", place)
        return any(existing)
    for place, body in zip(places, json.loads(str(change.after)), strict=True):
        body |= {"apiVersion": KINDS[place.kind].api_version, "kind": place.kind}
        body["metadata"]["name"] = place.name
        api.call("patch", place, {"fieldManager": FIELD_MANAGER, "force": "true"}, body)
    return True


def _address_patch(change: StatusChange, live: Json) -> _Patch | None:
    status, wanted = address_status(live), list(change.after or ())
    shown = list(status.addresses)
    is_foreign = bool(shown) and not status.ours
    if (is_foreign and not change.takes_over) or change.before not in (None, shown):
        return None
    if shown == wanted and not status.is_vip:
        return None
    entries = [_entry(live["kind"], address) for address in wanted]
    fields = {"status": {"loadBalancer": {"ingress": entries}} if entries else {}}
    # Another writer may have left entries without an address.
    return _Patch(fields, FIELD_MANAGER, force=is_foreign or not shown, subresource="status")


def _entry(kind: str, address: str) -> dict[str, str]:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return {"hostname": address}
    # Proxy keeps kube-proxy from short-cutting traffic to the address, past the balancer.
    return {"ip": address} | ({"ipMode": "Proxy"} if kind == "Service" else {})


def _conditions_patch(change: StatusChange, live: Json) -> _Patch | None:
    shown, wanted = shown_status(live), str(change.after or "")
    if shown == wanted or change.before not in (None, shown):
        return None
    status = status_to_apply(wanted, live, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))
    return _Patch({"status": status}, FIELD_MANAGER, force=True, subresource="status")


def _data_patch(change: StatusChange, live: Json) -> _Patch | None:
    shown, wanted = written_data(live), change.after or {}
    if shown == wanted or change.before not in (None, shown):
        return None
    return _Patch({"data": wanted}, WRITE_BACK_MANAGER, force=True)
