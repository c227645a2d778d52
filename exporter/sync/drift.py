"""What a refresh would look at, and a plan does not: the catalog's node and tags, and the agents' DaemonSets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from exporter.config.load import Config
from exporter.consul.client import ConsulClient
from exporter.declare.names import manifest_name
from exporter.kube.snapshots import connect
from exporter.plan.records import catalog


@dataclass(frozen=True)
class Observed:
    catalog_node: bool = True  # it is registered, with its address
    mistagged: frozenset[str] = frozenset()  # ids of instances
    revisions: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # by the DaemonSet's resource name


def revision(body: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """Changes when an object is replaced, or its spec is edited."""
    metadata = (body or {}).get("metadata") or {}
    return metadata.get("uid"), metadata.get("generation")


def observe(config: Config) -> Observed:
    cluster_id = config.settings.cluster_id
    if not config.settings.catalog:
        return Observed(revisions=_revisions(config))
    found = ConsulClient(config.consul).call("GET", f"catalog/node/{catalog.node_name(cluster_id)}") or {}
    services = found.get("Services") or {}
    return Observed(
        (found.get("Node") or {}).get("Address") == catalog.NODE_ADDRESS,
        frozenset(name for name, each in services.items() if each.get("Tags") != [cluster_id, catalog.TAG]),
        _revisions(config),
    )


def _revisions(config: Config) -> dict[str, tuple[Any, Any]]:
    if not (manifests := config.agent_manifests()):
        return {}
    from exporter.kube.api import Place

    api = connect(config)
    places = {manifest_name(m): Place(m["kind"], m["metadata"]["namespace"], m["metadata"]["name"]) for m in manifests}
    return {name: revision(api.get(place)) for name, place in places.items()}
