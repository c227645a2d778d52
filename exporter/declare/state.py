"""What a stack's state holds, and which of it is ours. It imports no SDK, so that `sync` starts quickly.

The inputs in the state cannot tell: providers add defaults and reword values, and secrets are encrypted. So each such
resource names one more secret output, which it does not have. Pulumi keeps that name, and no provider acts on it.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from importlib.metadata import PackageNotFoundError, requires
from typing import Any, NamedTuple

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.for_provider import provider_kubeconfig
from exporter.model.keys import cluster_owner, owner_flags, resource_name
from exporter.model.published import STACK_IDENTITY, StackState
from exporter.model.resources import OutputOf, RecordedOutputs, Resource, ResourceId, substituted
from exporter.planner.result import Plan
from exporter.stack_config import Config
from exporter.stack_contents import (
    KEYS_TYPE,
    SERVICE_TYPE,
    StackContents,
    has_our_name,
    provider_version,
    stack_contents,
)

_PREFIX = "serviceExporter"
_EXTRAS = {"openstack": "octavia", "gcp": "gce", "f5bigip": "f5", "alicloud": "alibaba"}


def fingerprint(resource: Resource) -> str:
    counted = {name: value for name, value in resource.inputs.items() if name not in resource.ignore_changes}
    inputs = substituted(
        counted, lambda reference: [reference.resource, reference.output], lambda value: {"secret": value}
    )
    options = (resource.depends_on, resource.provider, resource.deleted_with, plugin_version(resource))
    return _PREFIX + hashlib.sha256(json.dumps([inputs, options], sort_keys=True).encode()).hexdigest()[:20]


def _fingerprint_in(raw: Mapping[str, Any]) -> str | None:
    return next((name for name in raw.get("additionalSecretOutputs") or () if name.startswith(_PREFIX)), None)


def plugin_version(resource: Resource) -> str | None:
    """That of the package's SDK, which is how Pulumi knows the plugin to install. None if it has none."""
    try:
        return None if resource.package == "pulumi-python" else provider_version(resource.package)
    except PackageNotFoundError:
        if extra := _EXTRAS.get(resource.package):
            # Not by the extra's name: service-exporter is on no registry, so pip might fetch a stranger's package.
            sdk = next(
                requirement for requirement in requires("service-exporter") or () if requirement.endswith(f'"{extra}"')
            )
            raise ExporterError(
                f"the balancer {resource.balancer} needs the extra {extra}; "
                f"install it with: pip install '{sdk.partition(';')[0]}'"
            ) from None
        return None


_ALWAYS = frozenset({*STACK_IDENTITY, "keys", "services", "nodes", "objectsWithErrors"})
_WITH_BALANCERS = frozenset({"routes", "addresses", "hosts", "firewall"})


def our_outputs(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """None are ours in a program that calls `publish()`, whatever their names."""
    if not outputs.keys() >= _ALWAYS:
        return {}
    names = _ALWAYS | {"catalogInstances"} | (_WITH_BALANCERS if "firewall" in outputs else frozenset())
    return {name: value for name, value in outputs.items() if name in names}


def _is_built_in(resource: ResourceId, outputs: Mapping[str, Any]) -> bool:
    """Whether it is one of the resources that every stack has. One of our keys is named by its own path."""
    if resource.type != KEYS_TYPE:
        return has_our_name(resource)
    names = [resource_name(key["path"]) for key in outputs.get("keys") or ()]
    return not outputs or (names == [resource.name] and has_our_name(resource))


def with_holdings(stack: StackState, resources: Iterable[tuple[ResourceId, Mapping[str, Any]]]) -> StackState:
    """Each resource is its id and its outputs."""
    return _with_holdings(stack, ((id, outputs, _is_built_in(id, outputs)) for id, outputs in resources))


def _with_holdings(stack: StackState, resources: Iterable[tuple[ResourceId, Mapping[str, Any], bool]]) -> StackState:
    keys: set[str] = set()
    users_keys: set[str] = set()
    instances: set[str] = set()
    for resource, outputs, is_ours in resources:
        if resource.type.endswith(KEYS_TYPE):  # A component's child has its parent's type in front.
            (keys if is_ours else users_keys).update(key["path"] for key in outputs.get("keys") or ())
        elif resource.type == SERVICE_TYPE and is_ours:
            instances.add(outputs.get("serviceId", ""))
    return replace(stack, keys=frozenset(keys), instances=frozenset(instances), users_keys=frozenset(users_keys))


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
    deleted_with: str = ""  # a URN


@frozen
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
        built_in = ((id, recorded) for id, recorded in self.resources.items() if not recorded.fingerprint)
        return _with_holdings(stack, ((id, recorded.outputs, recorded.is_ours) for id, recorded in built_in))

    def output(self, reference: OutputOf) -> Any:
        """None if the resource is not in the state."""
        recorded = self.resources.get(reference.resource)
        return recorded and (recorded.id if reference.output == "id" else recorded.outputs.get(reference.output))

    @property
    def outputs(self) -> RecordedOutputs:
        return {id: recorded.outputs for id, recorded in self.resources.items()}

    def check_confirmed(self) -> None:
        if self.unconfirmed:
            raise ExporterError(
                f"a killed update was creating {', '.join(self.unconfirmed[:5])}, and another might make a second "
                "one. Look in the cloud, then run `pulumi refresh` in a terminal to import or forget each."
            )

    def _identity(self) -> dict[str, str]:
        """What the outputs would say of where the stack publishes, from its marker. `publish()` exports nothing."""
        identities = []
        for id, recorded in self.resources.items():
            if id.type == KEYS_TYPE and recorded.is_ours and (keys := recorded.inputs.get("keys")):
                prefix, _, cluster_id = keys[0]["path"].rpartition("/clusters/")
                if prefix and keys[0].get("flags") == owner_flags(cluster_owner(cluster_id)):
                    datacenter = recorded.inputs.get("datacenter", "")
                    identities.append({"clusterId": cluster_id, "kvPrefix": prefix, "datacenter": datacenter})
        return identities[0] if len(identities) == 1 else {}


def id_in(urn: str) -> ResourceId:
    """The type of a component's child includes its parent's, so it never equals one of ours."""
    return ResourceId(*urn.split("::", 3)[2:])


def parse_state(exported: Mapping[str, Any]) -> State:
    deployment = exported["deployment"] or {}
    resources: dict[ResourceId, Recorded] = {}
    root = None
    for raw in deployment.get("resources") or ():
        recorded = _recorded(id := id_in(raw["urn"]), raw)
        if raw["type"] == ROOT_TYPE:
            root = recorded
        elif id in resources:  # twice, in the middle of a replacement
            resources[id] = (resources[id] if raw.get("delete") else recorded)._replace(is_unsettled=True)
        else:
            resources[id] = recorded
    pending = deployment.get("pending_operations") or ()
    creating = (operation["resource"] for operation in pending if operation.get("type") == "creating")
    unconfirmed = tuple(
        id_in(raw["urn"]).name
        for raw in creating
        if _fingerprint_in(raw) and not raw["type"].startswith(_SAFE_TO_CREATE_AGAIN)
    )
    half_replaced = any(
        recorded.is_unsettled and recorded.is_ours and not recorded.fingerprint for recorded in resources.values()
    )
    return State(resources, root, 0 if unconfirmed else len(pending), half_replaced, unconfirmed=unconfirmed)


def _recorded(id: ResourceId, raw: Mapping[str, Any]) -> Recorded:
    outputs, mark = raw.get("outputs") or {}, _fingerprint_in(raw)
    return Recorded(
        raw["urn"],
        raw.get("inputs") or {},
        outputs,
        (raw.get("provider", "").rpartition("::")[0], raw.get("parent", ""), *raw.get("dependencies", ())),
        raw.get("id", ""),
        mark,
        bool(mark) or _is_built_in(id, outputs),
        bool(raw.get("delete") or raw.get("pendingReplacement") or raw.get("initErrors")),
        raw.get("deletedWith", ""),
    )


def contents_to_declare(
    plan: Plan, config: Config, recorded: RecordedOutputs, *, watched: bool = False
) -> StackContents:
    """Raises if a target's SDK is missing."""
    kube = config.kube
    if kube.kubeconfig and plan.settings.in_cluster_balancers:
        kube = replace(kube, kubeconfig=provider_kubeconfig(kube, config.directory))
    contents = stack_contents(plan, config, kube, recorded, watched=watched)
    for resource in {resource.package: resource for resource in contents.resources if resource.balancer}.values():
        plugin_version(resource)
    return contents
