"""Compares a plan with the state and with what is live, and chooses the update. It does no I/O."""

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from exporter.config.load import PROVIDER_KEYS, Config
from exporter.declare import names
from exporter.model.keys import marker_key, resource_name
from exporter.model.published import Entry, Instance, Published
from exporter.plan.outputs import stack_outputs
from exporter.plan.records import catalog
from exporter.plan.result import Plan
from exporter.sync.drift import Observed, revision
from exporter.sync.state import PROVIDERS, Address, Resource, State

# Each target is an argument, and is matched against every resource of the stack.
MOST_TARGETS = 500

Step = Literal["create", "update", "repair", "delete"]
_Comparison = tuple[Address, bool, bool]  # whether the state has it as planned, and whether it is live as planned
_OUR_NAMES = {
    names.KEYS_TYPE: "",
    names.NODE_TYPE: "catalog/",
    names.SERVICE_TYPE: "catalog/",
    names.STATUS_TYPE: "status/",
    names.PATCH_TYPE: "write-back/",
    names.DAEMON_SET_TYPE: "agent/",
}
_OUR_PROVIDERS = (f"{PROVIDERS}consul", f"{PROVIDERS}pulumi-python")
_CLUSTER_PROVIDER = Address(names.PROVIDER_TYPE, names.PROVIDER_NAME)


@dataclass(frozen=True)
class Work:
    steps: Mapping[Address, Step] = field(default_factory=dict)
    outputs: bool = False  # they differ
    full: str | None = None  # why a targeted update will not do
    targets: Mapping[Address, str] = field(default_factory=dict)  # each with its argument for --target
    refresh: bool = False
    reconfigures: bool = False  # a refresh would still use the old connection, so drift is left for another update
    foreign: tuple[str, ...] = ()  # URNs that another program declared

    def __bool__(self) -> bool:
        return bool(self.steps or self.outputs or self.full)


def find_work(plan: Plan, config: Config, published: Published, state: State, observed: Observed) -> Work:
    steps: dict[Address, Step] = {}
    planned = set()
    for address, recorded, live in _compare(plan, config, published, state, observed):
        planned.add(address)
        if address not in state.resources:
            steps[address] = "create"
        elif not (recorded and live):
            steps[address] = "repair" if recorded else "update"
    unplanned = [each for each in state.resources if each not in planned and not each.type.startswith(PROVIDERS)]
    if not plan.blocked_by("hold"):
        steps |= dict.fromkeys(filter(_is_ours, unplanned), "delete")
        steps |= dict.fromkeys(_unused_providers(state, steps), "delete")
    foreign = tuple(state.resources[each].urn for each in unplanned if not _is_ours(each))
    outputs = not state.root or state.root.outputs != stack_outputs(plan, config.datacenter)
    reconfigures = _providers_differ(config, state, planned)
    if full := "a provider's settings or version changed" if reconfigures else _why_full(state, steps):
        return Work(steps, outputs, full, {}, bool(state.root) and not reconfigures, reconfigures, foreign)
    if not (steps or outputs):
        return Work()
    # With no target, the update would be a full one, and delete all that the partial program leaves out.
    marker = Address(names.KEYS_TYPE, resource_name(marker_key(plan.settings.kv_prefix, plan.settings.cluster_id)))
    targets = {address: _target(address, state) for address in (marker, *steps)}
    refresh = any(_may_have_drifted(address, state, published) for address in steps)
    return Work(steps, outputs, None, targets, refresh, False, foreign)


def _compare(plan: Plan, config: Config, published: Published, state: State, seen: Observed) -> Iterator[_Comparison]:
    def inputs(address: Address) -> Mapping[str, Any]:
        return found.inputs if (found := state.resources.get(address)) else {}

    for key, entry in plan.entries.items():
        address = Address(names.KEYS_TYPE, resource_name(key))
        given = inputs(address)
        recorded = _entry(given, key) == entry and given["keys"][0].get("delete") and _in_datacenter(given, config)
        yield address, bool(recorded), _is_published(entry, published.entries.get(key))
    if plan.settings.catalog or plan.instances:
        node = Address(names.NODE_TYPE, names.catalog_node_name(plan.settings.cluster_id))
        recorded = node in state.resources and _in_datacenter(inputs(node), config)
        yield node, recorded, seen.catalog_node
        # The engine takes a target's dependents for deleted unless they are targets too.
        node_is_well = recorded and seen.catalog_node
        for instance in plan.instances.values():
            address = Address(names.SERVICE_TYPE, names.instance_name(plan.settings.cluster_id, instance))
            live = published.instances.get(instance.id) == instance and instance.id not in seen.mistagged
            yield address, _has_instance(inputs(address), instance, config), live and node_is_well
    for status in plan.statuses:
        address = Address(names.STATUS_TYPE, names.status_name(status.target.owner))
        recorded = all(inputs(address).get(name) == v for name, v in names.status_inputs(status, config.kube).items())
        yield address, recorded, status.target.status.addresses == status.addresses
    for patch in plan.write_backs:
        address = Address(names.PATCH_TYPE, names.patch_name(patch))
        given = inputs(address)
        recorded = given.get("data") == patch.data and given.get("metadata", {}).get("uid", "") == patch.target.uid
        yield address, recorded, patch.data.items() <= patch.target.data.items()
    for manifest in config.agent_manifests():
        address = Address(names.manifest_type(manifest), names.manifest_name(manifest))
        found = state.resources.get(address)
        recorded = _essence(inputs(address)) == _essence(manifest)
        yield address, recorded, found is not None and revision(found.outputs) == seen.revisions.get(address.name)


def _entry(properties: Mapping[str, Any], key: str | None = None) -> Entry | None:
    keys = properties.get("keys") or []
    if len(keys) != 1 or key not in (None, keys[0].get("path")):
        return None
    return Entry(keys[0].get("value", ""), keys[0].get("flags", 0))


def _is_published(entry: Entry, found: Entry | None) -> bool:
    """The provider writes values in Unicode's composed form."""
    return found == entry or found == Entry(unicodedata.normalize("NFC", entry.value), entry.flags)


def _in_datacenter(inputs: Mapping[str, Any], config: Config) -> bool:
    return bool(inputs.get("datacenter", "") == config.datacenter)


def _has_instance(inputs: Mapping[str, Any], instance: Instance, config: Config) -> bool:
    fields = (inputs.get(name) for name in ("serviceId", "name", "address", "port"))
    return (
        (*fields, inputs.get("meta", {}).get(catalog.OWNER_META))
        == (instance.id, instance.name, instance.address, instance.port, instance.owner)
        and bool(inputs.get("checks")) == config.settings.catalog_checks
        and _in_datacenter(inputs, config)
    )


def _essence(value: Any) -> Any:
    """A manifest without its empty fields and Pulumi's annotations."""
    if isinstance(value, dict):
        kept = {name: _essence(item) for name, item in value.items() if not name.startswith(("pulumi.com/", "__"))}
        return {name: item for name, item in kept.items() if item not in (None, {}, [])}
    return list(map(_essence, value)) if isinstance(value, list | tuple) else value


def _is_ours(address: Address) -> bool:
    return address.type in _OUR_NAMES and address.name.startswith(_OUR_NAMES[address.type])


def _staying(state: State, steps: Mapping[Address, Step]) -> Iterator[Resource]:
    return (each for address, each in state.resources.items() if steps.get(address) != "delete")


def _unused_providers(state: State, steps: Mapping[Address, Step]) -> list[Address]:
    needed = {urn for each in _staying(state, steps) for urn in each.needs}
    coming = {PROVIDERS + address.type.partition(":")[0] for address, step in steps.items() if step == "create"}
    return [
        address
        for address, each in state.resources.items()
        if _is_our_provider(address) and each.urn not in needed and address.type not in coming
    ]


def _is_our_provider(address: Address) -> bool:
    return address == _CLUSTER_PROVIDER or (address.type in _OUR_PROVIDERS and address.name.startswith("default"))


def _providers_differ(config: Config, state: State, planned: set[Address]) -> bool:
    """A provider may add inputs of its own, so only those that we can set are compared."""
    # After an upgrade, a hold leaves the old version's provider in the state, unused.
    in_use = {urn for each in state.resources.values() for urn in each.needs}
    for address, each in state.resources.items():
        if address.type == f"{PROVIDERS}consul" and _is_our_provider(address) and each.urn in in_use:
            package, wanted = "consul", dict(config.consul_config)
        elif address == _CLUSTER_PROVIDER and any(other.type.startswith("kubernetes:") for other in planned):
            package, wanted = "kubernetes", names.provider_inputs(config.kube)
        else:
            continue
        wanted["version"] = names.provider_version(package)
        for name in {*wanted, *PROVIDER_KEYS[package]}:
            if _as_text(each.inputs.get(name, "")) != wanted.get(name, ""):
                return True
    return False


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _why_full(state: State, steps: Mapping[Address, Step]) -> str | None:
    if not state.root:
        return "it is the first"
    if state.half_replaced:
        return "an earlier one stopped in the middle of a replacement"
    if len(steps) > MOST_TARGETS:
        return f"over {MOST_TARGETS} resources change"
    going = {state.resources[address].urn for address, step in steps.items() if step == "delete"}
    if any("*" in address.name for address in steps):
        return "a name holds a *, which a target would take for a wildcard"
    if going and any(not going.isdisjoint(each.needs) for each in _staying(state, steps)):
        return "a resource that stays depends on one that goes"
    return None


def _target(address: Address, state: State) -> str:
    """A target must be in the state, also after a refresh, unless it is a glob. Only a key never drops out of it."""
    if address.type == names.KEYS_TYPE and address in state.resources:
        return state.resources[address].urn
    assert state.root
    stack, project = state.root.urn.removeprefix("urn:pulumi:").split("::")[:2]
    return f"urn:pulum*:{stack}::{project}::{address.type}::{address.name}"


def _may_have_drifted(address: Address, state: State, published: Published) -> bool:
    """A refresh costs a second start of each provider. A key that Consul holds as the state says needs none."""
    if (found := state.resources.get(address)) is None:
        return False
    entry = _entry(found.outputs) if address.type == names.KEYS_TYPE else None
    return entry is None or published.entries.get(found.outputs["keys"][0]["path"]) != entry
