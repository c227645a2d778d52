"""Reads from a cluster's API what the settings call for, and no more."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from exporter.kube.api import ApiError, Json, KubeApi, Listing, Place
from exporter.manifests.mirroring import is_mirrored
from exporter.model.kinds import decode
from exporter.model.objects import ClusterObject, EndpointSlice, Snapshot
from exporter.model.published import Published
from exporter.model.settings import Settings
from exporter.plan.needs import backend_needs, listings, outside_services, wanted_secrets

T = TypeVar("T")
Query = tuple[Place, dict[str, str]]
Named = tuple[list[ClusterObject], frozenset[str]]

PARALLEL_REQUESTS = 4
_NAMES_IN_A_QUERY = 50
_OWNER = re.compile(r"\w+/[a-z0-9][-a-z0-9]{0,62}/[a-z0-9][-.a-z0-9]{0,252}")


def to_object(body: Json) -> ClusterObject:
    return decode(body["kind"], body)


def collections(settings: Settings) -> list[Query]:
    """What is listed whole."""
    return [
        (Place(kind, namespace), {"labelSelector": selector} if selector else {})
        for kind, selector in listings(settings).items()
        for namespace in (dict.fromkeys(settings.namespaces) if kind != "Node" else ()) or ("",)
    ]


def list_all(api: KubeApi, queries: Sequence[Query], convert: Callable[[Json], T]) -> list[Listing[T]]:
    return _in_parallel(partial(api.list, place, convert, query) for place, query in queries)


def list_objects(api: KubeApi, queries: Sequence[Query]) -> list[ClusterObject]:
    return [each for listing in list_all(api, queries, to_object) for each in listing.items]


def cluster_uid(api: KubeApi) -> str | None:
    """None if we may not read it. The planner decides whether that matters."""
    found, _ = _get_if_allowed(api, Place("Namespace", name="kube-system"))
    return found["metadata"]["uid"] if found else None


def with_backends(
    api: KubeApi,
    settings: Settings,
    snapshot: Snapshot,
    published: Published,
    cache: Callable[[Sequence[Query]], list[ClusterObject]] | None = None,
    by_name: Callable[[Sequence[str]], Named] | None = None,
) -> Snapshot:
    """Adds what the listed objects point to: Services in other namespaces, Secrets, EndpointSlices and Pods.

    `cache` stands in for `list_objects`, and `by_name` for `get_named`.
    """
    wanted = [f"Service/{name}" for name in outside_services(settings, snapshot) - snapshot.services.keys()]
    wanted += [f"Secret/{name}" for name in wanted_secrets(settings, snapshot) - snapshot.secrets.keys()]
    named, forbidden = (by_name or partial(get_named, api))(sorted(wanted))
    if named or forbidden:
        snapshot = replace(snapshot, objects=(*snapshot.objects, *named), forbidden=snapshot.forbidden | forbidden)
    queries = backend_queries(settings, snapshot, published)
    found = cache(queries) if cache else list_objects(api, queries)
    known = {each.owner for each in snapshot.objects}
    # An overlay's Endpoints stand in for the slices that the cluster has mirrored from their old version.
    replaced = {
        (each.namespace, each.service)
        for each in snapshot.objects
        if isinstance(each, EndpointSlice) and is_mirrored(each)
    }
    more = {
        each.owner: each
        for each in found
        if each.owner not in known
        and not (isinstance(each, EndpointSlice) and (each.namespace, each.service) in replaced)
    }
    return replace(snapshot, objects=(*snapshot.objects, *more.values())) if more else snapshot


def get_named(api: KubeApi, owners: Sequence[str]) -> Named:
    """Of objects given as Kind/namespace/name: those that exist, and the names of those that may not be read."""
    owners = list(filter(_OWNER.fullmatch, owners))  # Tenants write these names.
    answers = _in_parallel(partial(_get_if_allowed, api, Place(*owner.split("/"))) for owner in owners)
    forbidden = frozenset(owner for owner, (_, denied) in zip(owners, answers, strict=True) if denied)
    return [to_object(body) for body, _ in answers if body], forbidden


def backend_queries(settings: Settings, snapshot: Snapshot, published: Published) -> list[Query]:
    needs = backend_needs(settings, snapshot, published)
    by_namespace: dict[str, list[str]] = {}
    for service in map(snapshot.services.__getitem__, sorted(needs.endpoints)):
        by_namespace.setdefault(service.namespace, []).append(service.name)
    selectors = [
        ("EndpointSlice", namespace, f"kubernetes.io/service-name in ({','.join(names[at : at + _NAMES_IN_A_QUERY])})")
        for namespace, names in by_namespace.items()
        for at in range(0, len(names), _NAMES_IN_A_QUERY)
    ]
    for service in map(snapshot.services.__getitem__, sorted(needs.probes)):
        selectors.append(("Pod", service.namespace, ",".join(map("=".join, sorted(service.selector.items())))))
    return [(Place(kind, namespace), {"labelSelector": text}) for kind, namespace, text in dict.fromkeys(selectors)]


def _get_if_allowed(api: KubeApi, place: Place) -> tuple[Json | None, bool]:
    """The object, and whether it was refused."""
    try:
        return api.get(place), False
    except ApiError as error:
        if error.status != 403:
            raise
        return None, True


def _in_parallel(calls: Iterable[Callable[[], T]]) -> list[T]:
    pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
    try:
        return [future.result() for future in [pool.submit(call) for call in calls]]
    finally:
        pool.shutdown(cancel_futures=True)
