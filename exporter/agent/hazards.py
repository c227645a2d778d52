"""Finds the old routes that are no longer safe to serve.

An old route is one that Consul does not have in the form that the agent serves. It must not send its traffic to another
tenant, and it must not stay open when its object has asked for a restriction.
"""

from collections.abc import Collection, Iterator, Mapping

from exporter.agent.known_values import KnownValue
from exporter.model.routes import restriction

# Where a backend sends traffic: a cluster or an address, and what it dials there, in words.
_Place = tuple[str, str]


def find_hazards(
    old: Mapping[str, KnownValue], current: Mapping[str, KnownValue], chosen: Mapping[str, KnownValue]
) -> dict[str, str]:
    """Why each such route must lose its servers. `current` is what Consul has, and `chosen` is all that is served."""
    if not old:
        return {}
    return _misdirected(old, current, chosen) | dict(_left_open(old, current))


def _left_open(old: Mapping[str, KnownValue], current: Mapping[str, KnownValue]) -> Iterator[tuple[str, str]]:
    objects = {each.route.object for each in old.values() if each.route}
    shared = {
        each.route.object: each.route
        for each in current.values()
        if each.route and each.route.shared and each.route.object in objects
    }
    for key, each in old.items():
        assert each.route
        if key in current and current[key].may_restrict:
            yield key, "its new form cannot be read, and may ask for a restriction; upgrade the agent"
            continue
        newer = current[key].route if key in current else shared.get(each.route.object) if each.route.shared else None
        if newer and restriction(newer) and restriction(newer) != restriction(each.route):
            yield key, "it now asks for a restriction that its last good form lacks"


def _misdirected(
    old: Mapping[str, KnownValue], current: Mapping[str, KnownValue], chosen: Mapping[str, KnownValue]
) -> dict[str, str]:
    # A cluster that is gone has nodes no more, and another cluster may have been given their addresses.
    successors: dict[str, set[str]] = {}
    for key, group in chosen.items():
        if group.nodes and key not in current:
            addresses = _addresses(group)
            found = {each.cluster for each in current.values() if not addresses.isdisjoint(_addresses(each))}
            successors.setdefault(group.cluster, set()).update(found)

    owners: dict[_Place, set[str]] = {}
    for each in current.values():
        for place, owner in _dialled(each, [each.cluster]):
            owners.setdefault(place, set()).add(owner)
    return {
        key: f"its {place[1]} now belongs to {min(owners[place])!r}"
        for key, each in old.items()
        for place, owner in _dialled(each, {each.cluster, *successors.get(each.cluster, ())})
        if owner not in owners.get(place, {owner})
    }


def _addresses(group: KnownValue) -> set[str]:
    return {address for each in group.nodes.addresses.values() for address in each} if group.nodes else set()


def _dialled(known: KnownValue, clusters: Collection[str]) -> Iterator[tuple[_Place, str]]:
    """A node port belongs to a Service, and a pod to a namespace. A pod's address is the same from every cluster."""
    for backend in known.route.backends.values() if known.route else ():
        for cluster in clusters if backend.node_port else ():
            yield (cluster, f"node port {backend.node_port}"), backend.service
        for pod in backend.endpoints if backend.pods else ():
            yield (pod.address, f"pod {pod.address} port {pod.port}"), backend.service.partition("/")[0]
