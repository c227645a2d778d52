"""What more must be read, once a cluster's Services, Ingresses and ConfigMaps are known."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from exporter.model import annotations
from exporter.model.balancer_keys import parse_key
from exporter.model.findings import Broken
from exporter.model.objects import Namespaced, Snapshot
from exporter.model.published import Published
from exporter.model.routes import Route, UnreadableDocument, decode
from exporter.model.settings import Balancer, Settings
from exporter.sources.backends import backend_mode
from exporter.sources.draft import is_secret_name
from exporter.sources.ingress import parse_default_backend
from exporter.sources.registry import SOURCES, choose, claimable_in_any_order
from exporter.sources.route_certificates import takes_certificates

_CACHED_ROUTES = 8192  # `watch` asks after every edit


@dataclass(frozen=True)
class Needs:
    """Services, as namespace/name."""

    endpoints: frozenset[str]  # whose EndpointSlices are backends
    probes: frozenset[str]  # whose pods' readiness probes give a health check


def listings(settings: Settings) -> dict[str, str]:
    """The kinds that are listed whole, each with its label selector."""
    by_source = {kind: each.label_selector(settings) for kind, each in SOURCES.items() if each.is_listed(settings)}
    return {"Service": "", "Node": ""} | by_source


def listed_kinds(settings: Settings) -> list[str]:
    return list(listings(settings))


def wanted_secrets(settings: Settings, snapshot: Snapshot) -> frozenset[str]:
    """The namespace/name of each Secret that a served object names. No other is ever read."""
    takers = {name for name, balancer in settings.balancers.items() if takes_certificates(balancer)}
    return frozenset(
        f"{target.namespace}/{entry.secret}"
        for target, name in (_claimed(settings, snapshot) if takers else ())
        if name in takers and settings.balancers[name].admits(target.namespace)
        for entry in SOURCES[target.kind].tls_entries(target)
        if is_secret_name(entry.secret)
    )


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
    for target, name in _claimed(settings, snapshot):
        source = SOURCES[target.kind]
        with suppress(Broken):
            for service in source.services(target, settings):
                yield service, settings.balancers[name], source.checks_by_probe


def _claimed(settings: Settings, snapshot: Snapshot) -> Iterator[tuple[Namespaced, str]]:
    for target in claimable_in_any_order(settings, snapshot):
        if name := choose(target, settings).balancer:
            yield target, name


def _published_pod_backends(settings: Settings, published: Published) -> Iterator[str]:
    """A held route's pod addresses are kept current."""
    for key, entry in published.entries.items():
        place = parse_key(settings.kv_prefix, key) if '"pods"' in entry.value else None
        if place and place.cluster == settings.cluster_id:
            yield from _pod_services(entry.value)


@lru_cache(maxsize=_CACHED_ROUTES)
def _pod_services(route: str) -> tuple[str, ...]:
    try:
        return tuple(each.service for each in decode(Route, route).backends.values() if each.pods)
    except UnreadableDocument:
        return ()
