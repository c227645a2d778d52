"""The Pulumi program: read everything, plan, pass the guards, and only then declare."""

import asyncio
import json
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

import pulumi

from exporter.consul.client import ConsulClient
from exporter.consul.transactions import is_beyond_the_engine, key_changes, make_deletions, plan_in_turn
from exporter.declare import sdk
from exporter.declare.stack import INCOMPLETE, Declaration
from exporter.declare.state import State, contents_to_declare, id_in, our_outputs, parse_state, with_holdings
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.garbage import collect_less
from exporter.kube.snapshots import Overlay, overlay_paths, read_overlay
from exporter.model.annotations import BOOLEANS
from exporter.model.findings import deletions_text, plain
from exporter.model.published import Entry, StackState
from exporter.model.resources import OutputOf, Resource, ResourceId, references, substituted
from exporter.pipeline import Run, read_and_plan
from exporter.planner.result import Plan, Verdict
from exporter.report.formats import preview_text, strict_failure
from exporter.stack_config import Config, config_from
from exporter.stack_contents import (
    KEYS_TYPE,
    RETIREMENT,
    STATUSES,
    StackContents,
    cloud_balancers,
    consul_scope,
    is_per_object_status,
    key_resource,
    status_changes,
    statuses_resource,
)

MOST_FINDINGS = 100
MOST_KEYS = 50
MANY_RESOURCES = 300


@frozen
class Publication:
    """What `publish()` declared. An address is a plain string, or an Output if a cloud allocates it."""

    hosts: Mapping[str, list[pulumi.Input[str]]]
    """The addresses at which each host is served."""
    addresses: Mapping[str, list[pulumi.Input[str]]]
    """The addresses of each object that has its own, by `Kind/namespace/name`."""
    firewall: Mapping[str, Mapping[str, list[int]]]
    """For each balancer, the ports that it dials, such as `nodePorts`."""
    plan: Plan
    """The keys, routes, changes, findings and verdicts of this run."""


def publish() -> Publication:
    """Declares this cluster's resources in the caller's Pulumi program, from the stack's config. Exports nothing.

    Raises `pulumi.RunError` if a read fails or a guard stops the run. Never catch that and carry on: Pulumi deletes
    whatever a program leaves undeclared.
    """
    with _as_run_error():
        run, contents, declaration = _plan_and_declare()

    def address(reference: OutputOf) -> pulumi.Output[Any]:
        return pulumi.Output.from_input(declaration.unlinked(reference)).apply(unless_refused)

    async def unless_refused(address: str | None) -> str:
        """The user's resources must not be given None, and the clouds' other resources must not be cut short."""
        if address is None:
            await asyncio.gather(*declaration.building.endings.values())
            raise pulumi.RunError(_for_engine("\n".join([*map(str, declaration.building.findings()), INCOMPLETE])))
        return address

    outputs = substituted(contents.outputs, address, pulumi.Output.secret)
    return Publication(outputs.get("hosts", {}), outputs.get("addresses", {}), outputs.get("firewall", {}), run.plan)


def main() -> None:
    """The whole program of a stack: `publish()`, with the stack's outputs."""
    collect_less()
    sdk.end_quietly_when_cancelled()
    with _as_run_error():
        _, contents, declaration = _plan_and_declare()
    declaration.export(contents.outputs)


@contextmanager
def _as_run_error() -> Iterator[None]:
    """To change nothing a program must raise: one that returns without declaring deletes everything."""
    try:
        yield
    except ExporterError as error:
        raise pulumi.RunError(_for_engine(str(error))) from None


def _plan_and_declare() -> tuple[Run, StackContents, Declaration]:
    config = config_from(sdk.whole_config(), Path(), pulumi.get_project(), pulumi.get_stack())
    config.check_organization(pulumi.get_organization())
    overlay = _overlay(config)
    stack = StackState(config.stack_id, our_outputs(sdk.stack_outputs()), rerun=config.up_command)
    stack = stack if stack.outputs else _with_exported_state(stack)
    if pulumi.runtime.is_dry_run():
        return _preview(_plan(config, stack, overlay))
    return _update(config, stack)


def _contents(run: Run) -> StackContents:
    recorded = _recorded_resources(run.inputs.stack) if cloud_balancers(run.plan.settings) else {}
    return contents_to_declare(run.plan, run.config, recorded, watched=not run.inputs.published.unwatched)


def _preview(run: Run) -> tuple[Run, StackContents, Declaration]:
    """A hold does not fail it, or `up --yes` would not apply the creates and updates that the hold lets through."""
    pulumi.log.info(_for_engine(preview_text(run)))
    if stops := run.plan.blocked_by("stop"):
        _fail(stops)
    contents = _contents(run)
    declaration = Declaration(contents)
    declare_in_order(declaration, contents, contents.resources)
    if failure := strict_failure(run, os.environ):
        raise ExporterError(failure)
    return run, contents, declaration


def _update(config: Config, stack: StackState) -> tuple[Run, StackContents, Declaration]:
    """The engine has the stack's lock by now, so a leader that is elected from here on waits for it."""
    client = ConsulClient(config.consul)
    turn = plan_in_turn(client, config.settings, lambda: _plan(config, stack, None), lambda run: key_changes(run.plan))
    run, plan = turn.planned, turn.planned.plan
    _log(plan)
    if stops := plan.blocked_by("stop", "stop-up"):
        _fail(stops)
    contents = _contents(run)
    _check_checkpoints(plan, len(contents.resources))
    declaration = Declaration(contents)
    if turn.lock.holder:
        (pulumi.log.warn if turn.undone else pulumi.log.info)(_for_engine(turn.describe()))
        _declare_beside_a_leader(declaration, contents, run)
    else:
        declare_in_order(declaration, contents, contents.resources)
    deletes_itself = plan.may_make_approved_deletions if turn.lock.holder else is_beyond_the_engine(plan)

    def finish() -> None:
        only_clouds_failed = declaration.failed.issubset(declaration.building.unbuilt)
        with _as_run_error():
            if deletes_itself and only_clouds_failed and (deleted := make_deletions(client, plan)):
                pulumi.log.info(_for_engine(deletions_text(deleted)))
        problems = [verdict.describe(MOST_KEYS) for verdict in plan.blocked_by("hold")]
        if declaration.is_incomplete:
            problems += [*map(str, declaration.building.findings()), INCOMPLETE]
        if problems:
            raise pulumi.RunError(_for_engine("\n".join(problems)))

    declaration.when_done(finish)
    return run, contents, declaration


def declare_in_order(
    declaration: Declaration,
    contents: StackContents,
    resources: Iterable[Resource],
    recorded: Callable[[OutputOf], Any] = lambda _: None,
) -> None:
    """`recorded` gives the outputs of those of `contents` that are left out."""
    for resource in resources:
        if resource.id == STATUSES:
            writes = _status_writes(declaration, contents, recorded)
            resource = replace(resource, inputs={**resource.inputs, "writes": writes})
        declaration.add([resource])


def _status_writes(
    declaration: Declaration, contents: StackContents, recorded: Callable[[OutputOf], Any]
) -> pulumi.Output[list[dict[str, Any]]]:
    """They are known once the clouds have given their addresses."""
    allocated = list(dict.fromkeys(references([status.wanted for status in contents.statuses])))
    declared = declaration.ids
    listeners = declared.intersection(listener for status in contents.statuses for listener in status.listeners)

    def writes(addresses: list[Any]) -> list[dict[str, Any]]:
        address_of = dict(zip(allocated, addresses, strict=True))
        served = [status for status in contents.statuses if all(map(declaration.exists, status.listeners))]
        return [asdict(change) for change in status_changes(served, address_of.get)]

    async def addresses() -> list[Any]:
        for listener in listeners.intersection(declaration.building.endings):
            await declaration.ending(listener)
        return [
            declaration.unlinked(reference) if reference.resource in declared else recorded(reference)
            for reference in allocated
        ]

    known: pulumi.Input[list[Any]] = addresses()
    return pulumi.Output.from_input(known).apply(writes)


def _declare_beside_a_leader(declaration: Declaration, contents: StackContents, run: Run) -> None:
    """Exactly the keys of the state, whatever their values, so that the engine writes and deletes none. Likewise it
    writes and clears no status.
    """
    recorded, scope = _recorded_resources(run.inputs.stack), consul_scope(run.config)
    for key in sorted(with_holdings(run.inputs.stack, recorded.items()).keys or ()):
        resource = key_resource(key, run.plan.entries.get(key, Entry("")), scope)
        declaration.add([replace(resource, ignore_changes=("keys", "datacenter", "namespace"))])
    others = (resource for resource in contents.resources if resource.id not in (STATUSES, RETIREMENT))
    declaration.add(resource for resource in others if resource.balancer or resource.type != KEYS_TYPE)
    for resource in (resource for resource in contents.resources if resource.id == RETIREMENT):
        if RETIREMENT in recorded:  # Otherwise the leader makes it, after the key that it depends on.
            declaration.add([replace(resource, depends_on=tuple(declaration.ids.intersection(resource.depends_on)))])
    if STATUSES in recorded or any(map(is_per_object_status, recorded)):
        declaration.add([statuses_resource(contents.statuses, run.config.kube, clears=False)])


def _check_checkpoints(plan: Plan, resources: int) -> None:
    """Skipping them is far quicker. But a cloud does not adopt what the state has forgotten: it makes a second one."""
    are_skipped = BOOLEANS.get(os.environ.get("PULUMI_SKIP_CHECKPOINTS", ""))
    has_cloud = bool(cloud_balancers(plan.settings))
    if has_cloud and are_skipped:
        raise ExporterError(
            "PULUMI_SKIP_CHECKPOINTS is set, so if this update were killed the state would forget the load balancers "
            "that it made; unset it, or use `service-exporter sync`, which skips checkpoints only for keys"
        )
    if has_cloud:
        _exported_state().check_confirmed()
    if resources > MANY_RESOURCES and not are_skipped:
        skip = "" if has_cloud else ", or set PULUMI_SKIP_CHECKPOINTS=true if the stack has no resources of your own"
        pulumi.log.info(
            f"Pulumi may save the whole state once for each of these {resources} resources, even if none changes. "
            f"If that is slow, use `service-exporter sync`{skip}."
        )


def _plan(config: Config, stack: StackState, overlay: Overlay | None) -> Run:
    run = read_and_plan(config, stack=stack, overlay=overlay)
    plan = run.plan
    deletes = any(change.action == "delete" for change in (*plan.changes, *plan.instance_changes))
    unclaimed = plan.leftovers or plan.withheld or deletes
    return run.with_state(_with_state(stack)) if unclaimed and stack.keys is None else run


def _overlay(config: Config) -> Overlay | None:
    paths, base = overlay_paths(os.environ)
    if (paths or base) and not pulumi.runtime.is_dry_run():
        raise ExporterError(
            "an overlay is only for previews; unset EXPORTER_OVERLAY and EXPORTER_OVERLAY_BASE to run up"
        )
    if "-" in (*paths, *base, *config.settings.manifests):
        raise ExporterError("Pulumi gives a program no standard input; write the manifests to a file, and name that")
    return read_overlay([config.settings], paths, base, os.environ.get("EXPORTER_NAMESPACE") or "default")


def _log(plan: Plan) -> None:
    for finding in plan.findings[:MOST_FINDINGS]:
        pulumi.log.warn(_for_engine(f"{'ERROR in ' if finding.severity == 'error' else ''}{finding}"))
    if len(plan.findings) > MOST_FINDINGS:
        pulumi.log.warn(f"{len(plan.findings) - MOST_FINDINGS} more findings, which `service-exporter plan` lists")
    for verdict in plan.verdicts:
        if verdict.approved:  # The others end the update, as its error.
            pulumi.log.warn(_for_engine(verdict.describe(MOST_KEYS)))


def _fail(verdicts: list[Verdict]) -> NoReturn:
    raise pulumi.RunError(_for_engine("\n".join(verdict.describe(MOST_KEYS) for verdict in verdicts)))


def _for_engine(text: str) -> str:
    """The engine would read <{%...%}> as a colour."""
    return "\n".join(map(plain, text.split("\n"))).replace("<{%", "<{ %")


# The stack's own state


def _with_state(stack: StackState) -> StackState:
    """Costs as much as the state is large, so it is asked only when something is about to go.

    Never ask it of a stack without outputs: CLI 3.125 crashes if there is no state at all.
    """
    return with_holdings(stack, _resource_outputs().items())


def _with_exported_state(stack: StackState) -> StackState:
    """For a stack that has none of our outputs. It may have keys all the same, so the CLI is asked."""
    exported = _exported_state().for_guards(stack.name, stack.rerun)
    return replace(exported, outputs=stack.outputs or exported.outputs)


def _recorded_resources(stack: StackState) -> Mapping[ResourceId, Mapping[str, Any]]:
    """Their outputs. A state that cannot be read is never taken for an empty one: what is left out gets deleted."""
    if stack.outputs:
        return _resource_outputs()
    try:
        return parse_state(json.loads(_export())).outputs
    except (OSError, ValueError, subprocess.SubprocessError):
        raise ExporterError("cannot read the stack's state; see what `pulumi stack export` prints") from None


def _resource_outputs() -> dict[ResourceId, Mapping[str, Any]]:
    return {id_in(urn): resource.get("outputs") or {} for urn, resource in sdk.stack_resources().items()}


def _exported_state() -> State:
    try:
        return parse_state(json.loads(_export()))
    except (OSError, ValueError, subprocess.SubprocessError):
        return State()


@sdk.past_checkpoints
def _export() -> bytes:
    command = ["pulumi", "stack", "export", "--stack", sdk.full_stack_name(), "--non-interactive"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60).stdout
