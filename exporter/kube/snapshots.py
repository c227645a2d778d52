"""Reads a cluster from its API or from files, with or without a pull request's manifests laid over it."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from exporter.frozen import frozen
from exporter.kube.api import ApiError, Json, KubeApi, Listing, Place
from exporter.manifests.manifest import Manifest, is_mirrored, with_mirrored_slices
from exporter.manifests.overlay import apply_overlay
from exporter.manifests.reader import read_manifests
from exporter.model.gateway_specs import GATEWAY_KINDS
from exporter.model.kinds import CLUSTER_SCOPED, SERVICE_NAME_LABEL, decode
from exporter.model.objects import ClusterObject, EndpointSlice, GatewayClass, Pod, Service, Snapshot
from exporter.model.published import Published
from exporter.model.settings import Settings
from exporter.planner.needs import (
    Stray,
    backend_needs,
    gateway_kinds,
    listed_kinds,
    listings,
    needs_all_pods,
    strays_of,
    wanted_by_name,
)
from exporter.sources.tls import takes_certificates
from exporter.stack_config import Config


@frozen
class Overlay:
    """A pull request: the manifests that it proposes, and those that it started from."""

    proposed: Sequence[Manifest]
    base: Sequence[Manifest]


def overlay_paths(environ: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The overlay and its base, as `pulumi preview` is given them."""
    names = ("EXPORTER_OVERLAY", "EXPORTER_OVERLAY_BASE")
    paths, base = (list(filter(None, environ.get(name, "").split(os.pathsep))) for name in names)
    return paths, base


def chosen_overlay(paths: list[str], base: list[str], environ: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Either of a command's options replaces both of the environment's variables."""
    return (paths, base) if paths or base else overlay_paths(environ)


def read_overlay(
    stacks: Sequence[Settings], paths: Sequence[str], base: Sequence[str], namespace: str
) -> Overlay | None:
    if not paths and not base:
        return None
    kinds = {kind for settings in stacks for kind in _manifest_kinds(settings)}
    labels = {settings.config_map_label for settings in stacks}
    read = partial(read_manifests, namespace=namespace, kinds=kinds, labels=labels)
    # With a base, an empty overlay is a pull request that removes everything.
    proposed = read(paths, allow_empty=bool(base))
    return Overlay(proposed, read(base, allow_empty=True, beside=proposed))


def connect(config: Config) -> KubeApi:
    return KubeApi(config.kube, config.directory, config.settings.api_timeout_seconds)


def read_files(config: Config, overlay: Overlay | None, namespace: str = "default") -> list[Snapshot]:
    """The cluster as it is, then, given an overlay, as it would be."""
    settings, kinds = config.settings, _manifest_kinds(config.settings)
    manifests = read_manifests(
        settings.manifests,
        namespace=namespace,
        kinds=kinds,
        base=config.manifests_base,
        allow_empty=not settings.manifests,
        labels=[settings.config_map_label],
        beside=[*overlay.proposed, *overlay.base] if overlay else (),
    )
    if overlay and not settings.manifests:
        # With no cluster to read, the pull request's base is the nearest thing to one.
        manifests = apply_overlay([], overlay.base, labels=[settings.config_map_label])
    return [_snapshot(version) for version in _versions(manifests, overlay, settings)]


def read_live(config: Config, overlay: Overlay | None, published: Callable[[], Published]) -> list[Snapshot]:
    """Like `read_files`. `published` is called only after the long lists, so Consul can be read meanwhile."""
    api, queries = connect(config), collections(config.settings)
    if overlay:
        listings = list_all(api, queries, lambda body: Manifest(body, "", 0))
        proposes_class = has_our_class(manifest.decoded for manifest in overlay.proposed)
        more, unlisted = list_gateway_api(api, config.settings, lambda body: Manifest(body, "", 0), proposes_class)
        manifests = [*(manifest for listed in listings for manifest in listed.items), *more]
        snapshots = list(map(_snapshot, _versions(manifests, overlay, config.settings)))
    else:
        objects = list_objects(api, queries)
        of_gateways, unlisted = list_gateway_api(api, config.settings, to_object)
        snapshots = [Snapshot((*objects, *of_gateways))]
    uid = cluster_uid(api)
    snapshots = [replace(snapshot, live=True, cluster_uid=uid, unlisted=unlisted) for snapshot in snapshots]
    return [with_backends(api, config.settings, snapshot, published()) for snapshot in snapshots]


def _manifest_kinds(settings: Settings) -> list[str]:
    kinds = listed_kinds(settings) + (["EndpointSlice", "Endpoints", "Pod", "ConfigMap"] if settings.balancers else [])
    kinds += gateway_kinds(settings)
    return kinds + (["Secret"] if any(map(takes_certificates, settings.balancers.values())) else [])


def _versions(manifests: Sequence[Manifest], overlay: Overlay | None, settings: Settings) -> list[Sequence[Manifest]]:
    if not overlay:
        return [manifests]
    return [manifests, apply_overlay(manifests, overlay.proposed, overlay.base, [settings.config_map_label])]


def _snapshot(manifests: Sequence[Manifest]) -> Snapshot:
    manifests = with_mirrored_slices(manifests)
    return Snapshot(
        tuple(manifest.decoded or decode(manifest.body["kind"], manifest.body) for manifest in manifests),
        sources={manifest.id: (manifest.file, manifest.line) for manifest in manifests if manifest.file},
    )


# Reading from the API what the settings call for, and no more.


T = TypeVar("T")
Query = tuple[Place, dict[str, str]]
Named = tuple[list[ClusterObject], frozenset[str]]

_ALL_PODS: Query = (Place("Pod"), {})
_PARALLEL_REQUESTS = 4
NOT_LISTABLE = (403, 404)  # for a kind that a cluster may lack
_VITAL_KINDS = frozenset({"GatewayClass", "Gateway", "HTTPRoute", "ReferenceGrant"})
_NAMES_IN_A_QUERY = 50
_OWNER = re.compile(r"\w+/[a-z0-9][-a-z0-9]{0,62}/[a-z0-9][-.a-z0-9]{0,252}")


def to_object(body: Json) -> ClusterObject:
    return decode(body["kind"], body)


def collections(settings: Settings) -> list[Query]:
    """What is listed whole."""
    return _queries(listings(settings), settings)


def gateway_collections(settings: Settings) -> list[Query]:
    """GatewayClasses come first. The rest are listed only if one of those is ours."""
    return _queries(dict.fromkeys(gateway_kinds(settings), ""), settings)


def _queries(selectors: Mapping[str, str], settings: Settings) -> list[Query]:
    return [
        (Place(kind, namespace), {"labelSelector": selector} if selector else {})
        for kind, selector in selectors.items()
        for namespace in (dict.fromkeys(settings.namespaces) if kind not in CLUSTER_SCOPED else ()) or ("",)
    ]


def list_all(api: KubeApi, queries: Sequence[Query], convert: Callable[[Json], T]) -> list[Listing[T]]:
    return _in_parallel(partial(api.list, place, convert, query) for place, query in queries)


def has_our_class(objects: Iterable[ClusterObject | None]) -> bool:
    return any(isinstance(subject, GatewayClass) and subject.is_ours for subject in objects)


def unlisted_kinds(refusals: Mapping[str, int]) -> frozenset[str]:
    """From each refused kind's status. Older CRDs lack some kinds, but one that is forbidden may hide a restriction."""
    if 403 in refusals.values() or not _VITAL_KINDS.isdisjoint(refusals):
        return frozenset({*GATEWAY_KINDS[1:], *refusals})
    return frozenset(refusals)


def list_gateway_api(
    api: KubeApi, settings: Settings, convert: Callable[[Json], T], proposes_class: bool = False
) -> tuple[list[T], frozenset[str]]:
    """Its objects, and the kinds that cannot be listed."""
    refusals: dict[str, int] = {}

    def attempt(query: Query, converter: Callable[[Json], Any]) -> list[Any]:
        try:
            return api.list(query[0], converter, query[1]).items
        except ApiError as error:
            if error.status not in NOT_LISTABLE:
                raise
            refusals[query[0].kind] = error.status
            return []

    queries, rest = gateway_collections(settings), list[list[T]]()
    classes = attempt(queries[0], dict) if queries else []
    if not refusals and (proposes_class or has_our_class(map(to_object, classes))):
        rest = _in_parallel(partial(attempt, query, convert) for query in queries[1:])
    unlisted = unlisted_kinds(refusals)
    return [*map(convert, classes), *(chain.from_iterable(rest) if "Gateway" not in unlisted else ())], unlisted


def list_objects(api: KubeApi, queries: Sequence[Query]) -> list[ClusterObject]:
    return [item for listing in list_all(api, queries, to_object) for item in listing.items]


def cluster_uid(api: KubeApi) -> str | None:
    """None if we may not read it. The planner decides whether that matters."""
    namespace, _ = _get_if_allowed(api, Place("Namespace", name="kube-system"))
    return namespace["metadata"]["uid"] if namespace else None


def with_backends(api: KubeApi, settings: Settings, snapshot: Snapshot, published: Published) -> Snapshot:
    """Adds what the listed objects point to: what is read by name, and then EndpointSlices and Pods."""
    if wanted := wanted_by_name(settings, snapshot):
        wanted -= {subject.owner for subject in snapshot.objects}
    named, forbidden = get_named(api, sorted(wanted))
    if named or forbidden:
        snapshot = replace(snapshot, objects=(*snapshot.objects, *named), forbidden=snapshot.forbidden | forbidden)
    needs = backend_needs(settings, snapshot, published)
    followed = [snapshot.services[name] for name in sorted(needs.endpoints)]
    probed = [snapshot.services[name] for name in sorted(needs.probes)]
    # Slices come first, so that a new pod which one of them names is among the Pods.
    slices = _slices_of(api, followed)
    snapshot = _with_live(snapshot, [*slices, *list_objects(api, _pod_queries(followed, probed))])
    strays = strays_of(followed, snapshot)
    if needs_all_pods(settings, strays, published) and may_list(api, _ALL_PODS[0]):
        others = pods_at(strays, list_objects(api, [_ALL_PODS]))
        return replace(_with_live(snapshot, others), all_pods_searched=True)
    return snapshot


def may_list(api: KubeApi, place: Place) -> bool:
    try:
        api.call("list", place, {"limit": "1"})
    except ApiError as error:
        if error.status != 403:
            raise
        return False
    return True


def pods_at(strays: Iterable[Stray], objects: Iterable[ClusterObject]) -> list[ClusterObject]:
    addresses = {stray.address for stray in strays}
    pods = (pod for pod in objects if isinstance(pod, Pod))
    return [pod for pod in pods if not addresses.isdisjoint((*pod.addresses, *pod.host_addresses))]


def _with_live(snapshot: Snapshot, live_objects: Sequence[ClusterObject]) -> Snapshot:
    """An overlay's objects stand in for the cluster's, but a Pod stays where it runs."""
    objects = {known.owner: known for known in snapshot.objects}
    # Its Endpoints stand in for the slices that the cluster has mirrored from their old version.
    mirrored = {
        (slice_.namespace, slice_.service)
        for slice_ in snapshot.objects
        if isinstance(slice_, EndpointSlice) and is_mirrored(slice_)
    }
    for live in live_objects:
        proposed = objects.get(live.owner)
        if isinstance(live, Pod) and isinstance(proposed, Pod):
            objects[live.owner] = replace(live, labels=proposed.labels, probes=proposed.probes)
        elif not (proposed or (isinstance(live, EndpointSlice) and (live.namespace, live.service) in mirrored)):
            objects[live.owner] = live
    return replace(snapshot, objects=tuple(objects.values())) if live_objects else snapshot


def get_named(api: KubeApi, owners: Sequence[str]) -> Named:
    """Of objects given as Kind/namespace/name: those that exist, and the names of those that may not be read."""
    owners = list(filter(_OWNER.fullmatch, owners))  # Tenants write these names.
    answers = _in_parallel(partial(_get_if_allowed, api, Place(*owner.split("/"))) for owner in owners)
    forbidden = frozenset(owner for owner, (_, denied) in zip(owners, answers, strict=True) if denied)
    return [to_object(body) for body, _ in answers if body], forbidden


def _slices_of(api: KubeApi, services: Sequence[Service]) -> list[ClusterObject]:
    """The API server reads a whole namespace for any selector, so many Services share a query and are picked here."""
    by_namespace: dict[str, list[str]] = {}
    for service in services:
        by_namespace.setdefault(service.namespace, []).append(service.name)
    queries: list[Query] = []
    for namespace, names in by_namespace.items():
        among = f" in ({','.join(names)})" if len(names) <= _NAMES_IN_A_QUERY else ""
        queries.append((Place("EndpointSlice", namespace), {"labelSelector": SERVICE_NAME_LABEL + among}))
    wanted = {(service.namespace, service.name) for service in services}
    slices = (listed for listed in list_objects(api, queries) if isinstance(listed, EndpointSlice))
    return [slice_ for slice_ in slices if (slice_.namespace, slice_.service) in wanted]


def _pod_queries(followed: Sequence[Service], probed: Sequence[Service]) -> list[Query]:
    """A slice may name any pod of its namespace. For a probe, those that the Service selects are enough."""
    whole = dict.fromkeys(service.namespace for service in followed)
    selected = dict.fromkeys(
        (service.namespace, ",".join(map("=".join, sorted(service.selector.items()))))
        for service in probed
        if service.namespace not in whole
    )
    queries: list[Query] = [(Place("Pod", namespace), {}) for namespace in whole]
    return queries + [(Place("Pod", namespace), {"labelSelector": text}) for namespace, text in selected]


def _get_if_allowed(api: KubeApi, place: Place) -> tuple[Json | None, bool]:
    """The object, and whether it was refused."""
    try:
        return api.get(place), False
    except ApiError as error:
        if error.status != 403:
            raise
        return None, True


def _in_parallel(calls: Iterable[Callable[[], T]]) -> list[T]:
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        return [future.result() for future in [pool.submit(call) for call in calls]]
    finally:
        pool.shutdown(cancel_futures=True)
