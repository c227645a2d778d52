"""What more must be read, once a cluster's Services, Ingresses and ConfigMaps are known."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from exporter.frozen import frozen
from exporter.model import annotations
from exporter.model.codec import UnreadableDocument, decode
from exporter.model.findings import Broken
from exporter.model.gateway_specs import GATEWAY_KINDS
from exporter.model.keys import parse_key
from exporter.model.objects import Ingress, Namespaced, Service, Snapshot
from exporter.model.published import Published
from exporter.model.route import Backend, Route
from exporter.model.settings import Balancer, Settings
from exporter.sources.backends import backend_mode, own_pod, plain_address
from exporter.sources.base import is_secret_name
from exporter.sources.gateway.references import readable
from exporter.sources.ingress import parse_default_backend
from exporter.sources.ingress_annotations import named_secrets
from exporter.sources.logins import named_objects
from exporter.sources.registry import SOURCES, choose, claimable_in_any_order
from exporter.sources.tls import takes_certificates

_CACHED_ROUTES = 8192  # `watch` asks after every edit


@frozen
class Needs:
    """Services, as namespace/name."""

    endpoints: frozenset[str]  # whose EndpointSlices are backends, once the Pods of their namespace bear them out
    probes: frozenset[str]  # whose pods' readiness probes give a health check


class Stray(NamedTuple):
    """An endpoint that is no pod of its Service's namespace."""

    service: str  # namespace/name
    address: str


def listings(settings: Settings) -> dict[str, str]:
    """The kinds that are listed whole, each with its label selector."""
    by_source = {
        kind: source.label_selector(settings) for kind, source in SOURCES.items() if source.is_listed(settings)
    }
    return {"Service": "", "Node": ""} | by_source


def listed_kinds(settings: Settings) -> list[str]:
    return list(listings(settings))


def gateway_kinds(settings: Settings) -> list[str]:
    """GatewayClass, and then the kinds that are listed only if a class is ours. A cluster may lack any of them."""
    return [*GATEWAY_KINDS, "Namespace"] if settings.balancers else []


def wanted_by_name(settings: Settings, snapshot: Snapshot) -> set[str]:
    """All that is read one by one, as Kind/namespace/name."""
    owners = {f"Service/{name}" for name in _outside_services(settings, snapshot)}
    owners |= {f"Secret/{name}" for name in wanted_secrets(settings, snapshot)}
    annotated = (ingress for ingress in snapshot.ingresses if ingress.annotations)
    parents = (*snapshot.gateways.values(), *snapshot.listener_sets.values(), *annotated)
    for parent in (parent for parent in parents if settings.covers(parent.namespace)):
        balancer = settings.balancers.get(choose(parent, settings, snapshot).balancer or "")
        if balancer and balancer.admits(parent.namespace):
            named = (
                (*named_objects(parent, balancer), *named_secrets(parent))
                if isinstance(parent, Ingress)
                else SOURCES[parent.kind].named(parent, snapshot)
            )
            owners.update(name for name in named if takes_certificates(balancer) or not name.startswith("Secret/"))
    for policy in (policy for policies in snapshot.tls_policies.values() for policy in policies):
        owners.update(readable(policy, policy.spec.validation.ca_certificate_refs, "ConfigMap", snapshot))
    return owners


def wanted_secrets(settings: Settings, snapshot: Snapshot) -> frozenset[str]:
    """The namespace/name of each Secret that a served object names. No other is ever read."""
    takers = {name for name, balancer in settings.balancers.items() if takes_certificates(balancer)}
    return frozenset(
        f"{subject.namespace}/{entry.secret}"
        for subject, name in (_claimed(settings, snapshot) if takers else ())
        if name in takers and settings.balancers[name].admits(subject.namespace)
        for entry in SOURCES[subject.kind].tls_entries(subject)
        if is_secret_name(entry.secret)
    )


def _outside_services(settings: Settings, snapshot: Snapshot) -> set[str]:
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


def strays_of(services: Iterable[Service], snapshot: Snapshot) -> set[Stray]:
    strays = set()
    for service in services:
        for slice_ in snapshot.slices.get(service.ref, ()):
            ports = [(port, slice_.ports[port.name]) for port in service.ports if port.name in slice_.ports]
            for endpoint in (endpoint for endpoint in slice_.endpoints if endpoint.ready or endpoint.serving):
                # Parsing is slow, and a controller spells an address as its Pod does.
                is_plain = endpoint.address in snapshot.pods_by_address
                address = endpoint.address if is_plain else plain_address(endpoint.address)
                if address and not all(own_pod(service, port, address, number, snapshot) for port, number in ports):
                    strays.add(Stray(service.ref, address))
    return strays


def needs_all_pods(settings: Settings, strays: Collection[Stray], published: Published) -> bool:
    """Whether a route has published one of these. It may keep that only if no other namespace's pod is there."""
    addresses: dict[str, set[str]] = {}
    for service, address in strays:
        addresses.setdefault(service, set()).add(address)
    for key, entry in published.entries.items() if strays else ():
        place = parse_key(settings.kv_prefix, key) if '"endpoints"' in entry.value else None
        balancer = settings.balancers.get(place.balancer) if place else None
        for backend in _backends(entry.value) if place else ():
            doubtful = addresses.get(backend.service, set())
            if doubtful and backend.pods:
                doubtful = doubtful & {endpoint.address for endpoint in backend.endpoints}
            namespace = backend.service.partition("/")[0]
            if backend.endpoints and any(not (balancer and balancer.admits_external(namespace, at)) for at in doubtful):
                return True
    return False


def _backend_services(settings: Settings, snapshot: Snapshot) -> Iterator[tuple[str, Balancer, bool]]:
    for balancer in settings.balancers.values():
        if balancer.default_backend:
            namespace, backend = parse_default_backend(balancer.default_backend)
            yield f"{namespace}/{backend.service}", balancer, True
    for subject, name in _claimed(settings, snapshot):
        source = SOURCES[subject.kind]
        with suppress(Broken):
            for service in source.services(subject, settings):
                yield service, settings.balancers[name], source.checks_by_probe


def _claimed(settings: Settings, snapshot: Snapshot) -> Iterator[tuple[Namespaced, str]]:
    for subject in claimable_in_any_order(settings, snapshot):
        choice = choose(subject, settings, snapshot)
        if choice.balancer:
            yield from ((subject, name) for name in (choice.balancer, *choice.also))


def _published_pod_backends(settings: Settings, published: Published) -> Iterator[str]:
    """A held route's pod addresses are kept current."""
    for key, entry in published.entries.items():
        place = parse_key(settings.kv_prefix, key) if '"pods"' in entry.value else None
        if place and place.cluster == settings.cluster_id:
            yield from (backend.service for backend in _backends(entry.value) if backend.pods)


@lru_cache(maxsize=_CACHED_ROUTES)
def _backends(route: str) -> tuple[Backend, ...]:
    try:
        return tuple(decode(Route, route).backends.values())
    except UnreadableDocument:
        return ()
