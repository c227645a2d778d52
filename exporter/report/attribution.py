"""Tells the changes that a pull request brings from those that were already waiting for the next `pulumi up`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from exporter.model.published import Entry
from exporter.pipeline import Run
from exporter.plan.result import Action, Change, Plan


def own_plan(run: Run) -> Plan:
    """The plan with only the overlay's changes, each counted from what the cluster would publish without it."""
    if not run.baseline:
        return run.plan
    pending = set(run.baseline.instance_changes)
    cancelled = _cancelled(run.baseline, run.plan)
    return replace(
        run.plan,
        changes=tuple(each for each in _between(run.baseline.entries, run.plan.entries) if each.key not in cancelled),
        instance_changes=tuple(each for each in run.plan.instance_changes if each not in pending),
    )


def pending_changes(run: Run) -> tuple[Change, ...]:
    if not run.baseline:
        return ()
    cancelled = _cancelled(run.baseline, run.plan)
    return (*(each for each in run.baseline.changes if each.key not in cancelled), *run.baseline.instance_changes)


def _cancelled(baseline: Plan, plan: Plan) -> set[str]:
    """Keys that were about to be created and now never will be, so that Consul sees no change at all."""
    return {each.key for each in baseline.changes if each.action == "create" and each.key not in plan.entries}


def _between(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> Iterator[Change]:
    for key in sorted(before.keys() | after.keys()):
        old, new = before.get(key), after.get(key)
        if old != new:
            action: Action = "update" if old and new else "create" if new else "delete"
            owner = (new or before[key]).owner
            yield Change(action, key, owner, old.value if old else None, new.value if new else None)
