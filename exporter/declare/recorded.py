"""A stack's state, as `pulumi stack export` prints it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exporter.declare.fingerprint import fingerprint_among
from exporter.declare.holdings import is_built_in, our_outputs, with_holdings
from exporter.errors import ExporterError
from exporter.model.keys import cluster_owner, owner_flags
from exporter.model.published import StackState
from exporter.model.resources import OutputOf, ResourceId
from exporter.targets.resource_names import KEYS_TYPE

ROOT_TYPE = "pulumi:pulumi:Stack"
_SAFE_TO_CREATE_AGAIN = ("kubernetes:", "consul:", "pulumi-python:", "pulumi:")


class Recorded(NamedTuple):
    urn: str
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    needs: tuple[str, ...]  # the URNs of its provider, parent and dependencies
    id: str = ""
    fingerprint: str | None = None  # only what a target built has one
    is_ours: bool = False
    is_unsettled: bool = False  # an update failed or stopped in the middle of changing it


@dataclass(frozen=True)
class State:
    resources: Mapping[ResourceId, Recorded] = field(default_factory=dict)  # all but the root
    root: Recorded | None = None
    pending: int = 0  # operations that a killed update left, if they are all safe to forget
    half_replaced: bool = False  # of the resources that no target built
    exists: bool = True
    unconfirmed: tuple[str, ...] = ()  # the names of cloud resources that a killed update was creating

    def for_guards(self, name: str | None, rerun: str | None) -> StackState:
        outputs = our_outputs(self.root.outputs) if self.root else {}
        stack = StackState(name, outputs or self._identity(), rerun=rerun)
        ours = ((id, each) for id, each in self.resources.items() if each.is_ours and not each.fingerprint)
        return with_holdings(stack, ((id.type, each.outputs) for id, each in ours))

    def output(self, reference: OutputOf) -> Any:
        """None if the resource is not in the state."""
        found = self.resources.get(reference.resource)
        return found and (found.id if reference.output == "id" else found.outputs.get(reference.output))

    def check_confirmed(self) -> None:
        if self.unconfirmed:
            raise ExporterError(
                f"a killed update was creating {', '.join(self.unconfirmed[:5])}, and another might make a second "
                "one. Look in the cloud, then run `pulumi refresh` in a terminal to import or forget each."
            )

    def _identity(self) -> dict[str, str]:
        """What the outputs would say of where the stack publishes, from its marker. `publish()` exports nothing."""
        found = []
        for id, each in self.resources.items():
            if id.type == KEYS_TYPE and each.is_ours and (keys := each.inputs.get("keys")):
                prefix, _, cluster_id = keys[0]["path"].rpartition("/clusters/")
                if prefix and keys[0].get("flags") == owner_flags(cluster_owner(cluster_id)):
                    datacenter = each.inputs.get("datacenter", "")
                    found.append({"clusterId": cluster_id, "kvPrefix": prefix, "datacenter": datacenter})
        return found[0] if len(found) == 1 else {}


def id_in(urn: str) -> ResourceId:
    """The type of a component's child includes its parent's, so it never equals one of ours."""
    return ResourceId(*urn.split("::", 3)[2:])


def parse_state(exported: Mapping[str, Any]) -> State:
    deployment = exported["deployment"] or {}
    resources: dict[ResourceId, Recorded] = {}
    root = None
    for each in deployment.get("resources") or ():
        id, found = id_in(each["urn"]), _recorded(each)
        if each["type"] == ROOT_TYPE:
            root = found
        elif id in resources:  # twice, in the middle of a replacement
            resources[id] = (resources[id] if each.get("delete") else found)._replace(is_unsettled=True)
        else:
            resources[id] = found
    pending = deployment.get("pending_operations") or ()
    creating = (each["resource"] for each in pending if each.get("type") == "creating")
    unconfirmed = tuple(
        id_in(each["urn"]).name
        for each in creating
        if _recorded(each).fingerprint and not each["type"].startswith(_SAFE_TO_CREATE_AGAIN)
    )
    half_replaced = any(each.is_unsettled and each.is_ours and not each.fingerprint for each in resources.values())
    return State(resources, root, 0 if unconfirmed else len(pending), half_replaced, unconfirmed=unconfirmed)


def _recorded(raw: Mapping[str, Any]) -> Recorded:
    outputs, mark = raw.get("outputs") or {}, fingerprint_among(raw.get("additionalSecretOutputs") or ())
    return Recorded(
        raw["urn"],
        raw.get("inputs") or {},
        outputs,
        (raw.get("provider", "").rpartition("::")[0], raw.get("parent", ""), *raw.get("dependencies", ())),
        raw.get("id", ""),
        mark,
        bool(mark) or is_built_in(id_in(raw["urn"]), outputs),
        bool(raw.get("delete") or raw.get("pendingReplacement") or raw.get("initErrors")),
    )
