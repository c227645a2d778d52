"""Reads a cluster, with or without a pull request's manifests laid over it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from exporter.frozen import frozen
from exporter.kube import live
from exporter.kube.api import KubeApi
from exporter.manifests.manifest import Manifest, with_mirrored_slices
from exporter.manifests.overlay import apply_overlay
from exporter.manifests.reader import read_manifests
from exporter.model.kinds import decode
from exporter.model.objects import Snapshot
from exporter.model.published import Published
from exporter.model.settings import Settings
from exporter.planner.needs import gateway_kinds, listed_kinds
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
    api, queries = connect(config), live.collections(config.settings)
    if overlay:
        listings = live.list_all(api, queries, lambda body: Manifest(body, "", 0))
        proposes_class = live.has_our_class(manifest.decoded for manifest in overlay.proposed)
        more, unlisted = live.list_gateway_api(api, config.settings, lambda body: Manifest(body, "", 0), proposes_class)
        manifests = [*(manifest for listed in listings for manifest in listed.items), *more]
        snapshots = list(map(_snapshot, _versions(manifests, overlay, config.settings)))
    else:
        objects = live.list_objects(api, queries)
        of_gateways, unlisted = live.list_gateway_api(api, config.settings, live.to_object)
        snapshots = [Snapshot((*objects, *of_gateways))]
    uid = live.cluster_uid(api)
    snapshots = [replace(snapshot, live=True, cluster_uid=uid, unlisted=unlisted) for snapshot in snapshots]
    return [live.with_backends(api, config.settings, snapshot, published()) for snapshot in snapshots]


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
