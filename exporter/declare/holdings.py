"""Which of a stack's keys, catalog instances and outputs are ours. No guard counts those that a user added."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from exporter.model.published import StackState
from exporter.model.resources import ResourceId
from exporter.targets.resource_names import KEYS_TYPE, SERVICE_TYPE, has_our_name, key_id

_ALWAYS = frozenset({"clusterId", "kvPrefix", "datacenter", "keys", "services", "nodes", "objectsWithErrors"})
_WITH_BALANCERS = frozenset({"routes", "addresses", "hosts", "firewall"})


def our_outputs(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """None are ours in a program that calls `publish()`, whatever their names."""
    if not outputs.keys() >= _ALWAYS:
        return {}
    names = _ALWAYS | {"catalogInstances"} | (_WITH_BALANCERS if "firewall" in outputs else frozenset())
    return {name: value for name, value in outputs.items() if name in names}


def is_built_in(resource: ResourceId, outputs: Mapping[str, Any]) -> bool:
    """Whether it is one of the resources that every stack has. One of our keys is named by its own path."""
    if resource.type != KEYS_TYPE:
        return has_our_name(resource)
    named = [key_id(key["path"]) for key in outputs.get("keys") or ()]
    return not outputs or (has_our_name(resource) and named == [resource])


def with_holdings(stack: StackState, resources: Iterable[tuple[str, Mapping[str, Any]]]) -> StackState:
    """Each resource is its type and its outputs."""
    keys: set[str] = set()
    instances: set[str] = set()
    for kind, outputs in resources:
        if kind == KEYS_TYPE:
            keys.update(key["path"] for key in outputs.get("keys") or ())
        elif kind == SERVICE_TYPE:
            instances.add(outputs.get("serviceId", ""))
    return replace(stack, keys=frozenset(keys), instances=frozenset(instances))
