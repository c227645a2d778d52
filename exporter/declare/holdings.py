"""What a stack's state says that it has put into Consul."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from exporter.declare.names import KEYS_TYPE, SERVICE_TYPE
from exporter.model.published import StackState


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
