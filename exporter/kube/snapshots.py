"""Reads a cluster, with or without a pull request's manifests laid over it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from exporter.config.load import Config
from exporter.manifests.manifest import Manifest
from exporter.manifests.overlay import apply_overlay
from exporter.manifests.read import read_manifests
from exporter.model.kinds import decode
from exporter.model.objects import Snapshot
from exporter.model.published import Published
from exporter.model.settings import Settings
from exporter.plan.needs import listed_kinds

if TYPE_CHECKING:
    from exporter.kube.api import KubeApi


@dataclass(frozen=True)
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
    return Overlay(
        # With a base, an empty overlay is a pull request that removes everything.
        read_manifests(paths, namespace=namespace, kinds=kinds, allow_empty=bool(base)),
        read_manifests(base, namespace=namespace, kinds=kinds, allow_empty=True),
    )


def connect(config: Config) -> "KubeApi":
    from exporter.kube.api import KubeApi  # The client takes half a second to import.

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
    )
    if overlay and not settings.manifests:
        # With no cluster to read, the pull request's base is the nearest thing to one.
        manifests = apply_overlay([], overlay.base)
    return [_snapshot(each) for each in _versions(manifests, overlay)]


def read_live(config: Config, overlay: Overlay | None, published: Callable[[], Published]) -> list[Snapshot]:
    """Like `read_files`. `published` is called only after the long lists, so Consul can be read meanwhile."""
    from exporter.kube import live

    api, queries = connect(config), live.collections(config.settings)
    if overlay:
        listings = live.list_all(api, queries, lambda body: Manifest(body, "", 0))
        snapshots = list(map(_snapshot, _versions([each for found in listings for each in found.items], overlay)))
    else:
        snapshots = [Snapshot(tuple(live.list_objects(api, queries)))]
    uid = live.cluster_uid(api)
    snapshots = [replace(each, live=True, cluster_uid=uid) for each in snapshots]
    return [live.with_backends(api, config.settings, each, published()) for each in snapshots]


def _manifest_kinds(settings: Settings) -> list[str]:
    return listed_kinds(settings) + (["EndpointSlice", "Pod"] if settings.balancers else [])


def _versions(manifests: Sequence[Manifest], overlay: Overlay | None) -> list[Sequence[Manifest]]:
    return [manifests, apply_overlay(manifests, overlay.proposed, overlay.base)] if overlay else [manifests]


def _snapshot(manifests: Sequence[Manifest]) -> Snapshot:
    return Snapshot(
        tuple(decode(each.body["kind"], each.body) for each in manifests),
        sources={each.id: (each.file, each.line) for each in manifests if each.file},
    )
