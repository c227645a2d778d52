"""A stack's state, as `pulumi stack export` prints it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exporter.declare.holdings import with_holdings
from exporter.errors import ExporterError
from exporter.model.published import StackState
from exporter.sync.engine import Engine, StackMissing

ROOT_TYPE = "pulumi:pulumi:Stack"
PROVIDERS = "pulumi:providers:"


class Address(NamedTuple):
    type: str
    name: str


class Resource(NamedTuple):
    urn: str
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    needs: tuple[str, ...]  # the URNs of its provider, parent and dependencies


@dataclass(frozen=True)
class State:
    resources: Mapping[Address, Resource] = field(default_factory=dict)  # all but the root
    root: Resource | None = None
    pending: int = 0  # operations that a killed update left
    half_replaced: bool = False
    exists: bool = True

    def for_guards(self, name: str | None, rerun: str | None) -> StackState:
        stack = StackState(name, self.root.outputs if self.root else {}, rerun=rerun)
        return with_holdings(stack, ((address.type, each.outputs) for address, each in self.resources.items()))


def read_state(engine: Engine) -> State:
    try:
        return parse_state(json.loads(engine.read("stack", "export", "--stack", engine.stack)))
    except StackMissing:
        return State(exists=False)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ExporterError(
            f"cannot read the state of {engine.stack}; see what `pulumi stack export --stack {engine.stack}` prints"
        ) from None


def parse_state(exported: Mapping[str, Any]) -> State:
    deployment = exported["deployment"] or {}
    resources, root, half_replaced = {}, None, False
    for each in deployment.get("resources") or ():
        needs = (each.get("provider", "").rpartition("::")[0], each.get("parent", ""), *each.get("dependencies", ()))
        resource = Resource(each["urn"], each.get("inputs") or {}, each.get("outputs") or {}, needs)
        if each.get("delete") or each.get("pendingReplacement") or each.get("initErrors"):
            half_replaced = True
        if each["type"] == ROOT_TYPE:
            root = resource
        else:
            resources[Address(*each["urn"].split("::", 3)[2:])] = resource
    return State(resources, root, len(deployment.get("pending_operations") or ()), half_replaced)
