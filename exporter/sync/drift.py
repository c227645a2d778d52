"""Which resources are not, in Consul or in the cluster, as the plan wants them. It stands in for a refresh."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exporter.config.load import Config
from exporter.consul.client import ConsulClient
from exporter.declare.recorded import State
from exporter.kube.snapshots import connect
from exporter.model.published import Entry, Published
from exporter.model.resources import Resource, ResourceId, substituted
from exporter.plan.records import catalog
from exporter.plan.result import Plan
from exporter.targets import resource_names as names


@dataclass(frozen=True)
class Observed:
    """What a refresh would look at, and a plan does not: the catalog's node and tags, and the agents' DaemonSets."""

    catalog_node: bool = True  # it is registered, with its address
    mistagged: frozenset[str] = frozenset()  # ids of instances
    revisions: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # by the DaemonSet's resource name


def observe(config: Config, state: State | None = None) -> Observed:
    cluster_id, revisions = config.settings.cluster_id, _revisions(config, state or State())
    if not config.settings.catalog:
        return Observed(revisions=revisions)
    found = ConsulClient(config.consul).call("GET", f"catalog/node/{catalog.node_name(cluster_id)}") or {}
    services = found.get("Services") or {}
    return Observed(
        (found.get("Node") or {}).get("Address") == catalog.NODE_ADDRESS,
        frozenset(name for name, each in services.items() if each.get("Tags") != [cluster_id, catalog.TAG]),
        revisions,
    )


def revision(body: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """Changes when an object is replaced, or its spec is edited."""
    metadata = (body or {}).get("metadata") or {}
    return metadata.get("uid"), metadata.get("generation")


def is_published(entry: Entry, found: Entry | None) -> bool:
    return found == entry or found == Entry(as_stored(entry.value), entry.flags)


def as_stored(value: str) -> str:
    """The provider writes values in Unicode's composed form."""
    return unicodedata.normalize("NFC", value)


def drifted(
    plan: Plan, resources: Sequence[Resource], published: Published, state: State, seen: Observed
) -> Iterator[ResourceId]:
    """No cloud is asked, so only `pulumi up` notices what was edited there."""
    cluster_id, live = plan.settings.cluster_id, published.entries
    yield from (names.key_id(key) for key, entry in plan.entries.items() if not is_published(entry, live.get(key)))
    if not seen.catalog_node:
        yield ResourceId(names.NODE_TYPE, names.catalog_node_name(cluster_id))
    for instance in plan.instances.values():
        if published.instances.get(instance.id) != instance or instance.id in seen.mistagged:
            yield ResourceId(names.SERVICE_TYPE, names.instance_name(cluster_id, instance))
    statuses = {each.target.owner: each.target.status.addresses for each in plan.statuses}
    data = {each.target.owner: each.target.data for each in plan.write_backs}
    for each in resources:
        if each.type in (names.STATUS_TYPE, names.WRITE_BACK_TYPE):
            inputs = substituted(each.inputs, state.output, str) if each.balancer else each.inputs
            if each.type == names.STATUS_TYPE:
                is_live = tuple(inputs["addresses"]) == statuses[inputs["object"]]
            else:
                is_live = inputs["data"].items() <= data[inputs["object"]].items()
            if not is_live:
                yield each.id
    for name, now in seen.revisions.items():
        daemon_set = ResourceId(names.DAEMON_SET_TYPE, name)
        if daemon_set in state.resources and revision(state.resources[daemon_set].outputs) != now:
            yield daemon_set


def _revisions(config: Config, state: State) -> dict[str, tuple[Any, Any]]:
    ours = {id.name: each for id, each in state.resources.items() if id.type == names.DAEMON_SET_TYPE and each.is_ours}
    if not ours:
        return {}
    from exporter.kube.api import Place

    api = connect(config)
    return {name: revision(api.get(Place("DaemonSet", *each.id.split("/")))) for name, each in ours.items()}
