"""The Pulumi program: read everything, plan, pass the guards, and only then declare."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import pulumi

from exporter.config.load import Config, config_from
from exporter.declare import memory, sdk
from exporter.declare.contents import contents_to_declare
from exporter.declare.holdings import our_outputs
from exporter.declare.stack import Declaration, Wanted, everything, picked
from exporter.errors import ExporterError
from exporter.garbage import collect_less
from exporter.kube.snapshots import Overlay, overlay_paths, read_overlay
from exporter.model.annotations import BOOLEANS
from exporter.model.published import StackState
from exporter.model.resources import substituted
from exporter.pipeline import Run, read_and_plan
from exporter.plan.result import Plan, Verdict
from exporter.report.preview import preview_text, strict_failure
from exporter.report.wording import plain
from exporter.targets.resource_list import StackContents

MOST_FINDINGS = 100
MOST_KEYS = 50
MANY_RESOURCES = 300


@dataclass(frozen=True)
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
        run = _plan()
        contents, declaration = _declare_run(run)
    # If the user's resources depended on ours in the state, `sync` could no longer update ours alone.
    outputs = substituted(
        contents.outputs, lambda found: sdk.without_dependencies(declaration.output(found)), pulumi.Output.secret
    )
    return Publication(outputs.get("hosts", {}), outputs.get("addresses", {}), outputs.get("firewall", {}), run.plan)


def main() -> None:
    """The whole program of a stack: `publish()`, with the stack's outputs."""
    collect_less()
    sdk.end_quietly_when_cancelled()
    with _as_run_error():
        contents, declaration = _declare_run(_plan())
    declaration.export(contents.outputs)


def apply(plan: Plan, config: Config, wanted: Wanted = everything) -> None:
    """Declares a plan that the caller has made, with its outputs."""
    _log(plan)
    contents, declaration = _declare(plan, config, wanted)
    declaration.export(contents.outputs)


@contextmanager
def _as_run_error() -> Iterator[None]:
    """To change nothing a program must raise: one that returns without declaring deletes everything."""
    try:
        yield
    except ExporterError as error:
        raise pulumi.RunError(_for_engine(str(error))) from None


def _declare_run(run: Run) -> tuple[StackContents, Declaration]:
    is_preview = pulumi.runtime.is_dry_run()
    if is_preview:
        pulumi.log.info(_for_engine(preview_text(run)))
    else:
        _log(run.plan)
    result = _declare(run.plan, run.config, everything)
    if is_preview and (failure := strict_failure(run, os.environ)):
        raise ExporterError(failure)
    return result


def _declare(plan: Plan, config: Config, wanted: Wanted) -> tuple[StackContents, Declaration]:
    is_preview = pulumi.runtime.is_dry_run()
    if stops := plan.blocked_by("stop") or ([] if is_preview else plan.blocked_by("stop-up")):
        _fail(stops)
    contents = contents_to_declare(plan, config)
    if not is_preview:
        _check_checkpoints(plan, len(contents.resources))
    declaration = Declaration(contents)
    declaration.add(picked(contents.resources, wanted))
    # If a preview raised, `up --yes` would not apply the creates and updates that a hold lets through.
    if (holds := plan.blocked_by("hold")) and not is_preview:
        pulumi.Output.all(*(each.urn for each in declaration.declared.values())).apply(lambda _: _fail(holds))
    return contents, declaration


def _check_checkpoints(plan: Plan, resources: int) -> None:
    """Skipping them is far quicker. But a cloud does not adopt what the state has forgotten: it makes a second one."""
    are_skipped = BOOLEANS.get(os.environ.get("PULUMI_SKIP_CHECKPOINTS", ""))
    has_cloud = any(each.support.one_cluster for each in plan.settings.balancers.values())
    if has_cloud and are_skipped:
        raise ExporterError(
            "PULUMI_SKIP_CHECKPOINTS is set, so if this update were killed the state would forget the load balancers "
            "that it made; unset it, or use `service-exporter sync`, which skips checkpoints only for keys"
        )
    if has_cloud:
        memory.exported_state().check_confirmed()
    if resources > MANY_RESOURCES and not are_skipped:
        skip = "" if has_cloud else ", or set PULUMI_SKIP_CHECKPOINTS=true if the stack has no resources of your own"
        pulumi.log.info(
            f"Pulumi may save the whole state once for each of these {resources} resources, even if none changes. "
            f"If that is slow, use `service-exporter sync`{skip}."
        )


def _plan() -> Run:
    config = config_from(sdk.whole_config(), Path(), pulumi.get_project(), pulumi.get_stack())
    overlay = _overlay(config)
    stack = StackState(config.stack_id, our_outputs(memory.last_outputs()))
    stack = stack if stack.outputs else memory.with_exported_state(stack)
    run = read_and_plan(config, stack=stack, overlay=overlay)
    plan = run.plan
    deletes = any(each.action == "delete" for each in (*plan.changes, *plan.instance_changes))
    unclaimed = plan.leftovers or plan.withheld or deletes
    return run.with_state(memory.with_state(stack)) if unclaimed and stack.keys is None else run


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
        if verdict.approved or pulumi.runtime.is_dry_run():  # The others end an update, as its error.
            pulumi.log.warn(_for_engine(verdict.describe(MOST_KEYS)))


def _fail(verdicts: list[Verdict]) -> NoReturn:
    raise pulumi.RunError(_for_engine("\n".join(verdict.describe(MOST_KEYS) for verdict in verdicts)))


def _for_engine(text: str) -> str:
    """The engine would read <{%...%}> as a colour."""
    return "\n".join(map(plain, text.split("\n"))).replace("<{%", "<{ %")
