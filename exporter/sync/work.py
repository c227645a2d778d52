"""Chooses the next update, from a plan, the state and what is live. It does no I/O."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from exporter.config.load import Config
from exporter.declare.contents import contents_to_declare
from exporter.declare.holdings import our_outputs
from exporter.declare.recorded import State
from exporter.model.keys import marker_key
from exporter.model.published import Entry, Published
from exporter.model.resources import PROVIDERS, Resource, ResourceId
from exporter.plan.result import Plan
from exporter.sync.comparison import covers, exports_outputs, is_recorded, known_outputs, stale_consul_providers
from exporter.sync.drift import Observed, drifted
from exporter.targets.resource_list import StackContents
from exporter.targets.resource_names import CLUSTER_PROVIDER, KEYS_TYPE, key_id

# Each target is an argument, and is matched against every resource of the stack.
MOST_TARGETS = 500
_MOST_ARGUMENTS = 8000  # about as many as the system lets a command have

Step = Literal["create", "update", "repair", "delete"]
Steps = dict[ResourceId, Step]


@dataclass(frozen=True)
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
    contents = contents_to_declare(plan, config)
    planned = {each.id: each for each in contents.resources}
    steps = _steps(planned, state, set(drifted(plan, contents.resources, published, state, observed)))
    if not plan.blocked_by("hold"):
        steps |= {id: "delete" for id, each in state.resources.items() if each.is_ours and id not in planned}
    built = {id: step for id, step in steps.items() if _is_built(id, planned, state)}
    steps = {id: step for id, step in steps.items() if id not in built}
    values = _take_values(steps, planned, state) if leave_values else {}
    stale = stale_consul_providers(config, state) + (
        [CLUSTER_PROVIDER] if steps.get(CLUSTER_PROVIDER) == "update" else []
    )
    foreign = (each for id, each in state.resources.items() if not (each.is_ours or id.type.startswith(PROVIDERS)))
    work = Work(steps, _outputs_differ(contents, state), foreign=tuple(each.urn for each in foreign), contents=contents)
    if stale or not (state.root and built and (not steps if build is None else build)):
        work = replace(work, later=built, reconfigures=bool(stale))
        if steps or work.outputs:
            steps |= list(values.items())[: max(MOST_TARGETS - len(steps), 0)]
    else:
        work = replace(work, steps=built, builds=True)
    if not plan.blocked_by("hold"):
        work = replace(work, steps={**work.steps, **_unused_providers(planned, state, work.steps)})
    return _choose_update(work, plan, planned, state, published, stale)


def _steps(planned: Mapping[ResourceId, Resource], state: State, not_live: Collection[ResourceId]) -> Steps:
    steps: Steps = {}
    for id, resource in planned.items():
        if (found := state.resources.get(id)) is None:
            steps[id] = "create"
        elif not is_recorded(resource, found, state):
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
        found, scope = state.resources[id], {name: each for name, each in planned[id].inputs.items() if name != "keys"}
        if not found.is_unsettled and covers(scope, found.inputs) and steps.pop(id) == "update":
            taken[id] = "update"
    return taken


def _outputs_differ(contents: StackContents, state: State) -> bool:
    """A stack with no outputs at all may be one whose program exports none, so that alone is no difference."""
    if not (state.root and state.root.outputs and exports_outputs(state)):
        return not state.root
    return bool(our_outputs(state.root.outputs) != known_outputs(contents.outputs, state))


def _unused_providers(planned: Mapping[ResourceId, Resource], state: State, steps: Mapping[ResourceId, Step]) -> Steps:
    going = [each for id, each in state.resources.items() if steps.get(id) == "delete"]
    needed = {urn for id, each in state.resources.items() if steps.get(id) != "delete" for urn in each.needs}
    freed = {urn for each in going for urn in each.needs}
    coming = {PROVIDERS + planned[id].package for id, step in steps.items() if step == "create"}
    return {
        id: "delete"
        for id, each in state.resources.items()
        if id.type.startswith(PROVIDERS) and each.urn not in needed and id not in planned
        if id == CLUSTER_PROVIDER or (id.name.startswith("default") and id.type not in coming)
        if each.urn in freed or id == CLUSTER_PROVIDER or id.type.removeprefix(PROVIDERS) in ("consul", "pulumi-python")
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
    refresh = refresh and (work.builds or any(_may_have_drifted(id, state, published) for id in work.steps))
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
    staying = (each for id, each in state.resources.items() if steps.get(id) != "delete")
    # What a target builds is declared anew with the rest of its group, and then no longer depends on what goes.
    if going and any(not (each.fingerprint or going.isdisjoint(each.needs)) for each in staying):
        return "a resource that stays depends on one that goes"
    return None


def _with_related(
    first: Iterable[ResourceId], planned: Mapping[ResourceId, Resource], state: State
) -> list[ResourceId]:
    """The engine takes a target's dependents for deleted unless they are targets too.

    What a target builds also needs the outputs of what it refers to, so there the whole connected group is chosen.
    """
    by_urn = {each.urn: id for id, each in state.resources.items()}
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


def _may_have_drifted(id: ResourceId, state: State, published: Published) -> bool:
    """A refresh costs a second start of each provider. A key that Consul holds as the state says needs none."""
    if (found := state.resources.get(id)) is None:
        return False
    if id.type != KEYS_TYPE or len(keys := found.outputs.get("keys") or []) != 1:
        return True
    return published.entries.get(keys[0]["path"]) != Entry(keys[0].get("value", ""), keys[0].get("flags", 0))
