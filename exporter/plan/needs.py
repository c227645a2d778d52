"""What more must be read, once a cluster's Services, Ingresses and ConfigMaps are known."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from exporter.model import annotations
from exporter.model.balancer_keys import parse_key
from exporter.model.findings import Broken
from exporter.model.objects import ConfigMap, Ingress, Snapshot
from exporter.model.published import Published
from exporter.model.routes import Route, UnreadableDocument, decode
from exporter.model.settings import Balancer, Settings
from exporter.sources.backends import backend_mode
from exporter.sources.classes import choose, claimable
from exporter.sources.config_map import target_of
from exporter.sources.ingress import backends_of, parse_default_backend


@dataclass(frozen=True)
class Needs:
    """Services, as namespace/name."""

    endpoints: frozenset[str]  # whose EndpointSlices are backends
    probes: frozenset[str]  # whose pods' readiness probes give a health check


def listed_kinds(settings: Settings) -> list[str]:
    """The kinds that are listed whole."""
    kinds = ["Service", "Node"]
    if any(balancer.ingresses for balancer in settings.balancers.values()):
        kinds.append("Ingress")
    if any(balancer.config_maps for balancer in settings.balancers.values()):
        kinds.append("ConfigMap")
    return kinds


def outside_services(settings: Settings, snapshot: Snapshot) -> set[str]:
    """Services that are pointed to from within `namespaces`, but lie outside them."""
    if not settings.namespaces:
        return set()
    references = filter(None, map(annotations.ingress_reference, snapshot.services.values()))
    names = {name for name, _ in references} | {name for name, _, _ in _backend_services(settings, snapshot)}
    return {name for name in names if not settings.covers(name.partition("/")[0])}


def backend_needs(settings: Settings, snapshot: Snapshot, published: Published) -> Needs:
    endpoints, probes = set(_published_pod_backends(settings, published)), set()
    for name, balancer, for_ingress in _backend_services(settings, snapshot):
        if service := snapshot.services.get(name):
            if for_ingress and service.selector:
                probes.add(name)
            with suppress(Broken):
                modes = {backend_mode(service, port, balancer, for_ingress) for port in service.ports}
                if modes & {"pods", "endpoint-nodes"}:
                    endpoints.add(name)
    return Needs(frozenset(endpoints & snapshot.services.keys()), frozenset(probes))


def _backend_services(settings: Settings, snapshot: Snapshot) -> Iterator[tuple[str, Balancer, bool]]:
    for balancer in settings.balancers.values():
        if balancer.default_backend:
            namespace, backend = parse_default_backend(balancer.default_backend)
            yield f"{namespace}/{backend.service}", balancer, True
    for target in claimable(settings, snapshot):
        if not (name := choose(target, settings).balancer):
            continue
        balancer = settings.balancers[name]
        if isinstance(target, Ingress):
            yield from ((f"{target.namespace}/{each.service}", balancer, True) for each in backends_of(target))
        elif isinstance(target, ConfigMap):
            with suppress(Broken):
                yield target_of(target, settings), balancer, False
        else:
            yield target.ref, balancer, False
            if reference := annotations.ingress_reference(target):
                yield reference[0], balancer, False


def _published_pod_backends(settings: Settings, published: Published) -> Iterator[str]:
    """A held route's pod addresses are kept current."""
    for key, entry in published.entries.items():
        place = parse_key(settings.kv_prefix, key) if '"pods"' in entry.value else None
        if place and place.cluster == settings.cluster_id:
            with suppress(UnreadableDocument):
                yield from (each.service for each in decode(Route, entry.value).backends.values() if each.pods)
