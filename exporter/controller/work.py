"""Chooses the next update, from a plan, the state and what is live."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, Literal

from exporter.consul.client import ConsulClient
from exporter.controller.engine import UpdateFailed
from exporter.declare.state import Recorded, State, contents_to_declare, fingerprint, our_outputs, plugin_version
from exporter.frozen import frozen
from exporter.kube.api import Place
from exporter.kube.snapshots import connect
from exporter.model.findings import Finding
from exporter.model.keys import marker_key, node_in_catalog
from exporter.model.published import Change, Entry, Published
from exporter.model.resources import PROVIDERS, OutputOf, Resource, ResourceId, has_statuses_record, references
from exporter.model.settings import Settings
from exporter.model.targets import target_named
from exporter.planner.records import NODE_ADDRESS, TAG
from exporter.planner.result import Plan
from exporter.stack_config import PROVIDER_KEYS, Config
from exporter.stack_contents import (
    CLUSTER_PROVIDER,
    DAEMON_SET_TYPE,
    KEYS_TYPE,
    STATUSES,
    StackContents,
    catalog_node_id,
    instance_id,
    is_per_object_status,
    key_id,
    provider_version,
    status_changes,
)


def is_recorded(resource: Resource, recorded: Recorded, state: State) -> bool:
    """Whether the state has the resource as it is planned."""
    if recorded.is_unsettled:
        return False
    if resource.balancer:
        is_same = recorded.fingerprint == fingerprint(resource)
        return is_same and _refers_rightly(resource.inputs, recorded.inputs, state)
    if resource.id == STATUSES:
        return has_statuses_record(recorded.outputs, resource.inputs)
    if resource.id == CLUSTER_PROVIDER:
        return _has_settings(recorded, {**resource.inputs, "version": plugin_version(resource)})
    return not recorded.fingerprint and covers(resource.inputs, recorded.inputs)


def covers(declared: Any, recorded: Any) -> bool:
    """A provider may add fields of its own and drop empty ones, so only those that are declared count."""
    if not (declared and recorded):
        return not declared and not recorded
    if isinstance(declared, dict) and isinstance(recorded, dict):
        is_within = declared.items() <= recorded.items()  # the usual case, with no call for each field
        return is_within or all(covers(value, recorded.get(name)) for name, value in declared.items())
    if isinstance(declared, list) and isinstance(recorded, list):
        return len(declared) == len(recorded) and all(map(covers, declared, recorded))
    return bool(declared == recorded)


def stale_consul_providers(config: Config, state: State) -> list[ResourceId]:
    """The default providers that our resources use, if the stack's config or the SDK's version has changed since."""
    # After an upgrade, a hold leaves the old version's provider in the state, unused.
    in_use = {
        urn
        for recorded in state.resources.values()
        if recorded.is_ours and not recorded.fingerprint
        for urn in recorded.needs
    }
    wanted = dict.fromkeys(PROVIDER_KEYS["consul"]) | dict(config.consul_config)
    wanted["version"] = provider_version("consul")
    return [
        id
        for id, recorded in state.resources.items()
        if id.type == f"{PROVIDERS}consul" and recorded.urn in in_use and not _has_settings(recorded, wanted)
    ]


def exports_outputs(state: State) -> bool:
    """Not if the stack's program calls `publish()`, and has outputs of its own alone."""
    return not (state.root and state.root.outputs) or bool(our_outputs(state.root.outputs))


def known_outputs(value: Any, state: State, coming: frozenset[ResourceId] = frozenset()) -> Any:
    """The stack's outputs, with each address from the state. One that is neither there nor `coming` is left out."""
    if isinstance(value, Mapping):
        return {name: known_outputs(item, state, coming) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [known for item in value if (known := known_outputs(item, state, coming)) is not None]
    return state.output(value) if isinstance(value, OutputOf) and value.resource not in coming else value


def _has_settings(provider: Recorded, wanted: Mapping[str, Any]) -> bool:
    def as_text(value: Any) -> Any:
        return str(value).lower() if isinstance(value, bool) else value or ""

    return all(as_text(provider.inputs.get(name)) == as_text(value) for name, value in wanted.items())


def _refers_rightly(declared: Any, recorded: Any, state: State) -> bool:
    """False if an update made a resource anew, and failed before it got to this one, which refers to it."""
    if isinstance(declared, OutputOf):
        return not isinstance(recorded, str) or recorded == state.output(declared)
    if isinstance(declared, dict) and isinstance(recorded, dict):
        return all(_refers_rightly(value, recorded.get(name), state) for name, value in declared.items())
    if isinstance(declared, list | tuple) and isinstance(recorded, list):
        return all(_refers_rightly(*pair, state) for pair in zip(declared, recorded, strict=False))
    return True


@frozen
class Observed:
    """What a refresh would look at, and a plan does not: the catalog's node and tags, and the agents' DaemonSets."""

    catalog_node: bool = True  # it is registered, with its address
    mistagged: frozenset[str] = frozenset()  # ids of instances
    revisions: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # by the DaemonSet's resource name


def observe(config: Config, state: State | None = None) -> Observed:
    cluster_id, revisions = config.settings.cluster_id, _revisions(config, state or State())
    if not config.settings.catalog:
        return Observed(revisions=revisions)
    node = ConsulClient(config.consul).call("GET", f"catalog/node/{node_in_catalog(cluster_id)}") or {}
    services = node.get("Services") or {}
    return Observed(
        (node.get("Node") or {}).get("Address") == NODE_ADDRESS,
        frozenset(name for name, service in services.items() if service.get("Tags") != [cluster_id, TAG]),
        revisions,
    )


def revision(body: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """Changes when an object is replaced, or its spec is edited."""
    metadata = (body or {}).get("metadata") or {}
    return metadata.get("uid"), metadata.get("generation")


def unwritten(plan: Plan, published: Published) -> list[Change]:
    """The plan's creates and updates, less those that Consul already holds in its composed form."""
    writes = ((change, plan.entries[change.key]) for change in plan.changes if change.action != "delete")
    return [
        change
        for change, entry in writes
        if published.entries.get(change.key) != Entry(as_stored(entry.value), entry.flags)
    ]


def as_stored(value: str) -> str:
    """The provider writes values in Unicode's composed form."""
    return unicodedata.normalize("NFC", value)


def _drifted(plan: Plan, published: Published, state: State, seen: Observed) -> Iterator[ResourceId]:
    """No cloud is asked, so only `pulumi up` notices what was edited there."""
    cluster_id = plan.settings.cluster_id
    yield from (key_id(change.key) for change in unwritten(plan, published))
    if not seen.catalog_node:
        yield catalog_node_id(cluster_id)
    for instance in (*(change.key for change in plan.instance_changes), *seen.mistagged):
        yield instance_id(cluster_id, instance)
    for name, now in seen.revisions.items():
        daemon_set = ResourceId(DAEMON_SET_TYPE, name)
        if daemon_set in state.resources and revision(state.resources[daemon_set].outputs) != now:
            yield daemon_set


def _revisions(config: Config, state: State) -> dict[str, tuple[Any, Any]]:
    ours = {
        id.name: recorded for id, recorded in state.resources.items() if id.type == DAEMON_SET_TYPE and recorded.is_ours
    }
    if not ours:
        return {}
    api = connect(config)
    return {name: revision(api.get(Place("DaemonSet", *recorded.id.split("/")))) for name, recorded in ours.items()}


# Each target is an argument, and is matched against every resource of the stack.
MOST_TARGETS = 500
_MOST_ARGUMENTS = 8000  # about as many as the system lets a command have

Step = Literal["create", "update", "repair", "delete"]
Steps = dict[ResourceId, Step]


@frozen
class Work:
    """One update. What the targets build has an update of its own, after that of the keys."""

    steps: Mapping[ResourceId, Step] = field(default_factory=dict)
    outputs: bool = False  # they differ
    full: str | None = None  # why a targeted update will not do
    targets: Mapping[ResourceId, str] = field(default_factory=dict)  # each with its argument for --target
    refresh: bool = False
    reconfigures: bool = False  # a refresh would still use the old connection, so drift is left for another update
    foreign: tuple[str, ...] = ()  # URNs that another program declared
    builds: bool = False  # it includes what the targets build
    later: Mapping[ResourceId, Step] = field(default_factory=dict)  # the targets' steps, if it does not
    contents: StackContents | None = None

    def __bool__(self) -> bool:
        return bool(self.steps or self.outputs or self.full)

    def to_build(self) -> set[tuple[ResourceId, str | None]]:
        """The targets' steps, in this update or a later one, each with a fingerprint of what is to be built."""
        planned = {resource.id: resource for resource in self.contents.resources} if self.contents else {}
        steps = self.steps if self.builds else self.later
        return {(id, fingerprint(planned[id]) if id in planned else None) for id in steps}


def find_work(
    plan: Plan,
    config: Config,
    published: Published,
    state: State,
    observed: Observed,
    *,
    build: bool | None = None,
    leave_values: bool = False,
) -> Work:
    """`build` says whether it is the turn of what the targets build. By default it is once nothing else differs.

    With `leave_values`, keys are being written through, so a new value alone is no reason for an update.
    """
    contents = contents_to_declare(plan, config, state.outputs, watched=not published.unwatched)
    planned = {resource.id: resource for resource in contents.resources}
    steps = _steps(planned, state, set(_drifted(plan, published, state, observed)))
    if not plan.blocked_by("hold"):
        steps |= {id: "delete" for id, recorded in state.resources.items() if recorded.is_ours and id not in planned}
    else:
        steps |= dict.fromkeys(departed_servers(plan.settings, planned, state), "delete")
    built = {id: step for id, step in steps.items() if _is_built(id, planned, state)}
    steps = {id: step for id, step in steps.items() if id not in built}
    values = _take_values(steps, planned, state) if leave_values else {}
    stale = stale_consul_providers(config, state) + (
        [CLUSTER_PROVIDER] if steps.get(CLUSTER_PROVIDER) == "update" else []
    )
    others = (recorded for id, recorded in state.resources.items() if not id.type.startswith(PROVIDERS))
    foreign = tuple(recorded.urn for recorded in others if not recorded.is_ours)
    work = Work(steps, _outputs_differ(contents, state), foreign=foreign, contents=contents)
    if stale or not (state.root and built and (not steps if build is None else build)):
        work = replace(work, later=built, reconfigures=bool(stale))
        if steps or work.outputs:
            steps |= list(values.items())[: max(MOST_TARGETS - len(steps), 0)]
    else:
        work = replace(work, steps=built, builds=True)
    if STATUSES in planned and any(map(is_per_object_status, work.steps)):
        # Deleted alone, those would clear their statuses.
        work = replace(work, steps={**work.steps, STATUSES: "update" if STATUSES in state.resources else "create"})
    if not plan.blocked_by("hold"):
        work = replace(work, steps={**work.steps, **_unused_providers(planned, state, work.steps)})
    return _choose_update(work, plan, planned, state, published, stale)


def deletes_after_refusal(work: Work, plan: Plan, state: State) -> Work:
    """Those of a targeted update that need not wait for what the cloud refused. `state` is what that update left."""
    built = (resource for resource in (work.contents.resources if work.contents else ()) if resource.balancer)
    waiting = [
        resource
        for resource in built
        if resource.id not in state.resources or not is_recorded(resource, state.resources[resource.id], state)
    ]
    deletes = (id for id, step in work.steps.items() if step == "delete" and id in state.resources)
    going = free_to_go({id for id in deletes if state.resources[id].fingerprint}, waiting, state)
    marker = key_id(marker_key(plan.settings.kv_prefix, plan.settings.cluster_id))
    steps: Steps = dict.fromkeys(going, "delete")
    return replace(work, steps=steps, outputs=False, targets={id: _target(id, state) for id in (marker, *steps)})


def resources_to_preview(
    plan: Plan, contents: StackContents, published: Published, state: State, observed: Observed
) -> list[ResourceId]:
    """All that a full preview could name, with the deletes that a guard holds, and what a replacement would reach."""
    planned = {resource.id: resource for resource in contents.resources}
    steps = _steps(planned, state, set(_drifted(plan, published, state, observed)))
    steps |= {id: "delete" for id, recorded in state.resources.items() if recorded.is_ours and id not in planned}
    chosen = _with_related([*steps, *_unused_providers(planned, state, steps)], planned, state)
    allocating = {reference.resource for reference in references([status.wanted for status in contents.statuses])}
    if status_changes(contents.statuses, state.output) or not allocating.isdisjoint(chosen):
        chosen.append(STATUSES)
    return chosen


def _steps(planned: Mapping[ResourceId, Resource], state: State, not_live: Collection[ResourceId]) -> Steps:
    steps: Steps = {}
    for id, resource in planned.items():
        if (recorded := state.resources.get(id)) is None:
            steps[id] = "create"
        elif not is_recorded(resource, recorded, state):
            steps[id] = "update"
        elif id in not_live:
            steps[id] = "repair"
    return steps


def _is_built(id: ResourceId, planned: Mapping[ResourceId, Resource], state: State) -> bool:
    return bool(planned[id].balancer if id in planned else state.resources[id].fingerprint)


def _take_values(steps: Steps, planned: Mapping[ResourceId, Resource], state: State) -> Steps:
    """Removes the steps that would only change the value of a key, and gives those that the state has yet to learn."""
    taken: Steps = {}
    for id in [id for id, step in steps.items() if id.type == KEYS_TYPE and step in ("update", "repair")]:
        recorded = state.resources[id]
        scope = {name: value for name, value in planned[id].inputs.items() if name != "keys"}
        if not recorded.is_unsettled and covers(scope, recorded.inputs) and steps.pop(id) == "update":
            taken[id] = "update"
    return taken


def _outputs_differ(contents: StackContents, state: State) -> bool:
    """A stack with no outputs at all may be one whose program exports none, so that alone is no difference."""
    if not (state.root and state.root.outputs and exports_outputs(state)):
        return not state.root
    return bool(our_outputs(state.root.outputs) != known_outputs(contents.outputs, state))


def _unused_providers(planned: Mapping[ResourceId, Resource], state: State, steps: Mapping[ResourceId, Step]) -> Steps:
    going = [recorded for id, recorded in state.resources.items() if steps.get(id) == "delete"]
    needed = {urn for id, recorded in state.resources.items() if steps.get(id) != "delete" for urn in recorded.needs}
    freed = {urn for recorded in going for urn in recorded.needs}
    coming = {PROVIDERS + planned[id].package for id, step in steps.items() if step == "create"}
    return {
        id: "delete"
        for id, recorded in state.resources.items()
        if id.type.startswith(PROVIDERS) and recorded.urn not in needed and id not in planned
        if id == CLUSTER_PROVIDER or (id.name.startswith("default") and id.type not in coming)
        if recorded.urn in freed
        or id == CLUSTER_PROVIDER
        or id.type.removeprefix(PROVIDERS) in ("consul", "pulumi-python")
    }


def _choose_update(
    work: Work,
    plan: Plan,
    planned: Mapping[ResourceId, Resource],
    state: State,
    published: Published,
    stale: Collection[ResourceId],
) -> Work:
    """A full update is the quickest, but it deletes all that is not ours, and would make the keys wait for a cloud."""
    shares_the_stack = work.foreign or work.builds or any(_is_built(id, planned, state) for id in state.resources)
    refresh = bool(state.root) and not stale
    if (reason := _why_full_is_better(state, work)) and not shares_the_stack:
        return replace(work, full=reason, refresh=refresh)
    if not (work or stale):
        return work
    # With no target, the update would be a full one, and delete all that the partial program leaves out.
    marker = key_id(marker_key(plan.settings.kv_prefix, plan.settings.cluster_id))
    chosen = _with_related([marker, *work.steps, *stale], planned, state)
    # The engine updates a default provider by itself, and as a target it would take a user's resources with it.
    chosen = [id for id in chosen if id == CLUSTER_PROVIDER or id not in stale]
    if reason := _why_targets_fail(chosen, state, work.steps):
        return replace(work, steps={**work.steps, **work.later}, full=reason, refresh=refresh, builds=True, later={})
    refresh = refresh and (work.builds or any(may_have_drifted(id, state, published) for id in work.steps))
    steps: Steps = {**dict.fromkeys(stale, "update"), **work.steps}
    return replace(work, steps=steps, targets={id: _target(id, state) for id in chosen}, refresh=refresh)


def _why_full_is_better(state: State, work: Work) -> str | None:
    if not state.root:
        return "it is the first"
    if work.reconfigures:
        return "a provider's settings or version changed"
    if state.half_replaced:
        return "an earlier one stopped in the middle of a replacement"
    return f"over {MOST_TARGETS} resources change" if len(work.steps) > MOST_TARGETS else None


def _why_targets_fail(chosen: Collection[ResourceId], state: State, steps: Mapping[ResourceId, Step]) -> str | None:
    if len(chosen) > _MOST_ARGUMENTS:
        return f"over {_MOST_ARGUMENTS} resources change"
    if any("*" in id.name for id in chosen):
        return "a name holds a *, which a target would take for a wildcard"
    going = {state.resources[id].urn for id, step in steps.items() if step == "delete"}
    staying = (recorded for id, recorded in state.resources.items() if steps.get(id) != "delete")
    # What a target builds is declared anew with the rest of its group, and then no longer depends on what goes.
    if going and any(not (recorded.fingerprint or going.isdisjoint(recorded.needs)) for recorded in staying):
        return "a resource that stays depends on one that goes"
    return None


def _with_related(
    first: Iterable[ResourceId], planned: Mapping[ResourceId, Resource], state: State
) -> list[ResourceId]:
    """The engine takes a target's dependents for deleted unless they are targets too.

    What a target builds also needs the outputs of what it refers to, so there the whole connected group is chosen.
    """
    by_urn = {recorded.urn: id for id, recorded in state.resources.items()}
    related: dict[ResourceId, list[ResourceId]] = {}
    for id, resource in planned.items():
        for urn in state.resources[id].needs if id in state.resources else ():
            if urn in by_urn:
                related.setdefault(by_urn[urn], []).append(id)
        for other in resource.needs() if resource.balancer else ():
            related.setdefault(other, []).append(id)
            if planned[other].balancer:
                related.setdefault(id, []).append(other)
    chosen = dict.fromkeys(first)
    waiting = [id for id in chosen if id in state.resources or planned[id].balancer]
    while waiting:
        more = dict.fromkeys(other for other in related.get(waiting.pop(), ()) if other not in chosen)
        chosen |= more
        waiting += more
    return list(chosen)


def _target(id: ResourceId, state: State) -> str:
    """A target must be in the state, also after a refresh, unless it is a glob. Only a key never drops out of it."""
    if id.type == KEYS_TYPE and id in state.resources:
        return state.resources[id].urn
    assert state.root
    stack, project = state.root.urn.removeprefix("urn:pulumi:").split("::")[:2]
    return f"urn:pulum*:{stack}::{project}::{id.type}::{id.name}"


def may_have_drifted(id: ResourceId, state: State, published: Published) -> bool:
    """A refresh costs a second start of each provider. A key that Consul holds as the state says needs none."""
    if (recorded := state.resources.get(id)) is None or id == STATUSES:
        return False
    if id.type != KEYS_TYPE or len(keys := recorded.outputs.get("keys") or []) != 1:
        return True
    return published.entries.get(keys[0]["path"]) != Entry(keys[0].get("value", ""), keys[0].get("flags", 0))


# A cloud's refusal, and what is still deleted in a cloud when the other deletes must wait


class BuildRefused(UpdateFailed):
    """A cloud refused some resources. The update made every other create and change, and no delete."""

    def __init__(self, problems: Sequence[str], findings: Sequence[Finding]) -> None:
        super().__init__(*problems, *map(str, findings))
        self.findings = tuple(findings)


def departed_servers(settings: Settings, planned: Collection[ResourceId], state: State) -> Iterator[ResourceId]:
    """Those that have left a group which stays. A guard does not hold them: their addresses may be another's soon."""
    types = {type for balancer in settings.balancers.values() for type in target_named(balancer.target).server_types}
    servers = {id: recorded for id, recorded in state.resources.items() if id.type in types and id not in planned}
    staying = {state.resources[id].urn for id in planned if id in state.resources and not id.type.startswith(PROVIDERS)}
    return (id for id, recorded in servers.items() if recorded.fingerprint and not staying.isdisjoint(recorded.needs))


def free_to_go(going: Collection[ResourceId], waiting: Collection[Resource], state: State) -> list[ResourceId]:
    """Of the resources that are `going`, those that nothing uses after an update that left some `waiting`."""
    by_urn = {state.resources[id].urn: id for id in going}
    in_use = {urn for id, recorded in state.resources.items() if id not in going for urn in recorded.needs}
    # A resource that had to do without a refused one goes on naming the old, and the state has no dependency for that.
    texts = "".join(_text_of(state.resources[resource.id]) for resource in waiting if resource.id in state.resources)
    superseded = {f"{name}/" for resource in waiting for name in resource.supersedes}
    keeping = [
        id
        for urn, id in by_urn.items()
        if urn in in_use
        or any(name in texts for name in _names_of(state.resources[id]))
        or f"{id.name}/".startswith(tuple(superseded))
    ]
    parts: dict[str, list[ResourceId]] = {}  # by URN: such as a pool's members
    for id in going:
        parts.setdefault(state.resources[id].deleted_with, []).append(id)
    free = set(going)
    while keeping:
        if (id := keeping.pop()) in free:
            free.remove(id)
            recorded = state.resources[id]
            keeping += [*(by_urn[urn] for urn in recorded.needs if urn in by_urn), *parts.get(recorded.urn, ())]
    return sorted(free)


def _text_of(recorded: Recorded) -> str:
    return json.dumps([recorded.inputs, recorded.outputs])


def _names_of(recorded: Recorded) -> list[str]:
    names = [recorded.id, *(value for key, value in recorded.inputs.items() if key.lower().endswith("name"))]
    return [name for name in names if name and isinstance(name, str)]
