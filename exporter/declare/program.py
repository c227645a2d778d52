"""The Pulumi program: read everything, plan, pass the guards, and only then declare."""

import os
from pathlib import Path
from typing import NoReturn

import pulumi
from pulumi.runtime.config import get_config_env

from exporter.config.load import Config, config_from
from exporter.declare import memory
from exporter.declare.stack import Wanted, declare, everything
from exporter.errors import ExporterError
from exporter.garbage import collect_less
from exporter.kube.snapshots import Overlay, overlay_paths, read_overlay
from exporter.model.published import StackState
from exporter.pipeline import Run, read_and_plan
from exporter.plan.result import Plan, Verdict
from exporter.report.text import plain

MOST_FINDINGS = 100
MOST_KEYS = 50


def main() -> None:
    """To change nothing it raises: a program that returns without declaring deletes everything."""
    collect_less()
    try:
        config = config_from(get_config_env(), Path(), pulumi.get_project(), pulumi.get_stack())
        run = _plan(config)
        apply(run.plan, config)
    except ExporterError as error:
        raise pulumi.RunError(_for_engine(str(error))) from None


def apply(plan: Plan, config: Config, wanted: Wanted = everything) -> None:
    is_preview = pulumi.runtime.is_dry_run()
    _log_findings(plan)
    if stops := plan.blocked_by("stop") or ([] if is_preview else plan.blocked_by("stop-up")):
        _fail(stops)
    declared = declare(plan, config, wanted)
    holds = plan.blocked_by("hold")
    for verdict in plan.verdicts:
        # If a preview raised, `up --yes` would not apply the creates and updates that a hold lets through.
        if is_preview or verdict not in holds:
            pulumi.log.warn(_for_engine(verdict.describe(MOST_KEYS)))
    if holds and not is_preview:
        pulumi.Output.all(*(resource.urn for resource in declared)).apply(lambda _: _fail(holds))


def _plan(config: Config) -> Run:
    overlay = _overlay(config)
    stack = StackState(config.stack_id, memory.last_outputs())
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


def _log_findings(plan: Plan) -> None:
    for finding in plan.findings[:MOST_FINDINGS]:
        pulumi.log.warn(_for_engine(f"{'ERROR in ' if finding.severity == 'error' else ''}{finding}"))
    if len(plan.findings) > MOST_FINDINGS:
        pulumi.log.warn(f"{len(plan.findings) - MOST_FINDINGS} more findings, which `service-exporter plan` lists")


def _fail(verdicts: list[Verdict]) -> NoReturn:
    raise pulumi.RunError(_for_engine("\n".join(verdict.describe(MOST_KEYS) for verdict in verdicts)))


def _for_engine(text: str) -> str:
    """The engine would read <{%...%}> as a colour."""
    return "\n".join(map(plain, text.split("\n"))).replace("<{%", "<{ %")
