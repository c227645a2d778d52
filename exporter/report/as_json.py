"""The plan for programs. Fields may be added, but never renamed or removed."""

from typing import Any

from exporter.pipeline import Run
from exporter.plan.outputs import stack_outputs
from exporter.plan.result import Change
from exporter.report.attribution import own_plan, pending_changes
from exporter.report.effects import traffic_effects
from exporter.report.move_lines import move_effects
from exporter.report.summary import verdict_line
from exporter.targets.building import build_targets
from exporter.targets.resource_list import target_resources


def plan_json(run: Run) -> dict[str, Any]:
    plan = run.plan
    return {
        "clusterId": plan.settings.cluster_id,
        "stack": run.config.stack,
        "summary": verdict_line(run),
        "keys": plan.values,
        "changes": list(map(_change, plan.changes)),
        "ownChanges": list(map(_change, own_plan(run).changes)),
        "pendingChanges": list(map(_change, pending_changes(run))),
        "withheld": list(map(_change, plan.withheld)),
        "catalogChanges": list(map(_change, plan.instance_changes)),
        "effects": [*move_effects(run), *traffic_effects(plan)],
        "findings": [
            {
                "severity": finding.severity,
                "object": finding.object,
                "message": finding.message,
                "file": finding.file or None,
                "line": finding.line or None,
                "new": run.is_new(finding),
            }
            for finding in plan.findings
        ],
        "guards": [
            {
                "guard": verdict.guard,
                "action": verdict.action,
                "approved": verdict.approved,
                "digest": verdict.digest,
                "keys": list(verdict.keys),
                "message": verdict.describe(),
            }
            for verdict in plan.verdicts
        ],
        "held": [key for key, entry in plan.entries.items() if entry.held],
        "takeover": {
            "identical": list(plan.takeover.identical),
            "different": dict(plan.takeover.different),
            "leftovers": list(plan.leftovers),
        },
        "resources": [
            {"type": each.type, "name": each.name, "balancer": each.balancer}
            for each in target_resources(build_targets(plan, run.config))
        ],
        "sizes": {name: dict(review.size) for name, review in plan.reviews.items()},
        "outputs": stack_outputs(plan, run.config.datacenter),
    }


def _change(change: Change) -> dict[str, Any]:
    return {
        "action": change.action,
        "key": change.key,
        "object": change.owner or None,
        "before": change.before,
        "after": change.after,
    }
