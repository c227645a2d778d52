"""A plan as a table for a terminal, as Markdown for a pull request and as JSON, then for a fleet and for a preview."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.model.annotations import BOOLEANS
from exporter.model.findings import Finding, counted, listed, plain, shortened
from exporter.model.published import Change
from exporter.model.values import UNASSIGNED_TEXT
from exporter.pipeline import Run
from exporter.planner.result import Plan, Verdict, stack_outputs
from exporter.report.changes import (
    all_effects,
    differences,
    own_plan,
    pending_changes,
    unseen_difference,
)
from exporter.report.review import Exposure, review_of
from exporter.stack_contents import build_targets, target_resources

# A run's verdict in one line, and its exit code.


def _has_changes(plan: Plan) -> bool:
    return bool(plan.changes or plan.instance_changes)


def exit_code(run: Run, strict: bool, detailed: bool) -> int:
    # A hold that was there without the overlay is not the pull request's fault.
    older = {verdict.digest for verdict in run.baseline.blocked_by("hold")} if run.baseline else set()
    blocking = [verdict for verdict in run.plan.blocked_by("stop", "hold") if verdict.digest not in older]
    if blocking or (strict and (any(map(run.is_new, run.plan.errors)) or review_of(run).waiting)):
        return 1
    return 2 if detailed and _has_changes(run.plan) else 0


def verdict_line(run: Run) -> str:
    plan = own_plan(run)
    actions = Counter(change.action for change in plan.changes)
    parts = [
        ", ".join(f"{actions[action]} to {action}" for action in ("create", "update", "delete") if actions[action])
    ]
    if plan.instance_changes:
        parts.append(counted(len(plan.instance_changes), "catalog change"))
    if not any(parts):
        parts = [f"no changes to {counted(len(plan.entries), 'key')}"]
    if pending := pending_changes(run):
        parts.append(f"{len(pending)} already pending")
    new = Counter(finding.severity for finding in plan.findings if run.is_new(finding))
    adjective = "new " if run.baseline else ""
    parts += [counted(new[severity], adjective + severity) for severity in ("error", "warning") if new[severity]]
    if waiting := review_of(run).waiting:
        parts.insert(0, f"{counted(len(waiting), 'exposure')} to approve")
    if plan.blocked_by("stop"):
        parts.insert(0, "stopped by a guard")
    elif plan.blocked_by("hold"):
        parts.insert(0, f"a guard holds {counted(len(plan.withheld), 'key')}" if plan.withheld else "held by a guard")
    return "; ".join(filter(None, parts))


def _takeover_lines(plan: Plan) -> list[str]:
    """A heading and its details, or nothing if every key is ours."""
    takeover = plan.takeover
    if not (takeover.identical or takeover.different or plan.leftovers):
        return []
    heading = (
        f"Takeover: {len(takeover.identical)} identical, {len(takeover.different)} differ, "
        f"{counted(len(plan.leftovers), 'leftover')}"
    )
    reasons = Counter(takeover.different.values())
    return [heading, *(f"{count} differ: {reason}" for reason, count in reasons.most_common())]


# The table.

_COLOURS = {"create": "green", "update": "yellow", "delete": "red", "error": "red", "warning": "yellow"}
_ANSI_CODES = {"bold": "1", "red": "31", "green": "32", "yellow": "33"}
_MOST_FIELDS = 20
_MOST_EFFECTS = 50
_MOST_PENDING = 10
_LONGEST_VALUE = 100
_WIDEST_OWNER = 50

Line = tuple[str, str]  # its text and its style


def print_table(run: Run) -> None:
    print_lines(list(_report_lines(run)))


def print_lines(lines: list[Line]) -> None:
    is_terminal = os.environ.get("FORCE_COLOR") or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")
    is_styled = is_terminal and not os.environ.get("NO_COLOR")
    print("\n".join(_styled(plain(text), style if is_styled else "") for text, style in lines))


def _styled(text: str, style: str) -> str:
    codes = ";".join(_ANSI_CODES[name] for name in style.split())
    return f"\x1b[{codes}m{text}\x1b[0m" if codes else text


def _report_lines(run: Run, most: int | None = None) -> Iterator[Line]:
    """`most` limits each list of changes, findings or keys."""
    plan = own_plan(run)
    yield from _exposure_lines(run, most)
    yield from _table("KEY", plan.changes, most)
    yield from _table("CATALOG INSTANCE", plan.instance_changes, most)
    if effects := all_effects(run, plan):
        yield from _section("Traffic", *_first(effects, _MOST_EFFECTS))
    if conditions := _new_conditions(run):
        yield from _section("Conditions", *_first(conditions, _MOST_EFFECTS))
    if pending := [f"{change.action:6}  {change.key}" for change in pending_changes(run)]:
        yield from _section("Already pending without this change", *_first(pending, _MOST_PENDING))
    if takeover := _takeover_lines(plan):
        yield from _section(*takeover)
    findings = sorted(plan.findings, key=lambda finding: not run.is_new(finding))
    for finding in findings[:most]:
        age = "" if run.is_new(finding) else " (already there)"
        yield f"{finding.severity}{age}: {finding}", _COLOURS[finding.severity]
    yield from _left_out(findings, most, "finding")
    for verdict in plan.verdicts:
        yield from ((line, "" if verdict.approved else "bold red") for line in verdict.describe(most).split("\n"))
    if plan.findings or plan.verdicts:
        yield "", ""
    yield from (
        (f"Size of balancer {name}: {review.summary}.", "") for name, review in plan.reviews.items() if review.summary
    )
    yield f"Plan for {plan.settings.cluster_id}: {verdict_line(run)}.", "bold"


def _exposure_lines(run: Run, most: int | None) -> Iterator[Line]:
    review = review_of(run)
    if not (review.exposures or review.notes):
        return
    yield "Exposure", "bold"
    for exposure in review.exposures[:most]:
        yield f"  {exposure.object}", "" if exposure.approved_by else "bold red"
        yield from ((f"    {line}", "") for line in (*exposure.changes[:most], exposure.verdict))
        yield from _left_out(exposure.changes, most, "change")
    yield from _left_out(review.exposures, most, "exposure")
    yield from ((f"  {note}", "yellow") for note in _first(review.notes, _MOST_EFFECTS))
    yield "", ""


def _new_conditions(run: Run) -> list[str]:
    """Of the objects of Gateway API whose conditions an overlay changes, or else whose status is not as planned."""
    statuses = run.plan.gateway_statuses
    if run.baseline:
        before = {status.subject.owner: list(status.lines()) for status in run.baseline.gateway_statuses}
        changed = [status for status in statuses if list(status.lines()) != before.get(status.subject.owner)]
    else:
        changed = [status for status in statuses if status.text != status.subject.shown]
    return [f"{status.subject.owner}: {line}" for status in changed for line in status.lines()]


def _first(rows: Sequence[str], most: int) -> list[str]:
    return [*rows[:most], *([f"and {len(rows) - most} more"] if len(rows) > most else [])]


def _left_out(items: Sequence[object], most: int | None, noun: str) -> Iterator[Line]:
    if most is not None and len(items) > most:
        yield f"{counted(len(items) - most, f'more {noun}')}, which `service-exporter plan` lists", ""


def _table(heading: str, changes: Sequence[Change], most: int | None) -> Iterator[Line]:
    if not changes:
        return
    width = min(max(len("OBJECT"), *(len(change.owner) for change in changes)), _WIDEST_OWNER)
    yield f"ACTION  {'OBJECT':{width}}  {heading}", "bold"
    # A list that is cut short must not lose a deletion.
    shown = set(sorted(changes, key=lambda change: change.action != "delete")[:most])
    for change in filter(shown.__contains__, changes):
        yield f"{change.action:6}  {change.owner or '-':{width}}  {change.key}", _COLOURS[change.action]
        yield from ((f"          {line}", "") for line in _details(change))
    yield from _left_out(changes, most, "change")
    yield "", ""


def _section(heading: str, *rows: str) -> list[Line]:
    return [(heading, "bold"), *((f"  {row}", "") for row in rows), ("", "")]


def _details(change: Change) -> list[str]:
    if change.action != "update":
        # A whole record would bury the table, but a port that is not there yet must show.
        return [f"node port: {UNASSIGNED_TEXT}"] if UNASSIGNED_TEXT in (change.after or "") else []
    fields = differences(change)
    lines = [f"{field.field}: {_shown(field.before)} -> {_shown(field.after)}" for field in fields[:_MOST_FIELDS]]
    if len(fields) > _MOST_FIELDS:
        lines.append(f"and {len(fields) - _MOST_FIELDS} more fields")
    return lines or [unseen_difference(change)]


def _shown(value: str | None) -> str:
    return "(none)" if value is None else shortened(value, _LONGEST_VALUE)


# GitHub takes 65,536 characters. The rest is room for a workflow's own lines.
_COMMENT_BYTES = 60_000
_MOST_COMMENT_FIELDS = 25
_MOST_COMMENT_CHANGES = 10
_MOST_KEYS = 25
_LONGEST_COMMENT_VALUE = 200
_LONGEST_LINE = 1000
_NOTE_BYTES = 500
_INERT = re.compile(r"[A-Za-z](?:[-A-Za-z0-9 ./,;'\"()]|: )*")


@frozen
class _CommentPart:
    title: str
    noun: str
    blocks: Sequence[str]  # the most important first
    separator: str = "\n"


def plan_markdown(run: Run, limit: int = _COMMENT_BYTES) -> str:
    plan = own_plan(run)
    pending = [f"- {change.action} {_code(change.key)}" for change in pending_changes(run)]
    new = [_finding_item(finding) for finding in plan.findings if run.is_new(finding)]
    old = [_finding_item(finding) for finding in plan.findings if not run.is_new(finding)]
    effects = all_effects(run, plan)
    review = review_of(run)
    exposures = [*map(_exposure_block, review.exposures), *(f"- {_prose(note)}" for note in review.notes)]
    sections = [
        _CommentPart("Exposure", "exposure", exposures),
        _CommentPart("Guards", "guard verdict", list(map(_guard_block, plan.verdicts)), "\n\n"),
        _CommentPart("Findings from this change" if run.baseline else "Findings", "finding", new),
        _CommentPart("Traffic", "traffic effect", [f"- {_prose(effect)}" for effect in effects]),
        _CommentPart("Conditions", "condition", [f"- {_prose(line)}" for line in _new_conditions(run)]),
        _CommentPart("Changes", "changed object", _object_blocks(plan.changes), "\n\n"),
        _CommentPart(
            "Catalog", "catalog change", [f"- {change.action} {_code(change.key)}" for change in plan.instance_changes]
        ),
        _CommentPart("Takeover", "takeover line", [f"- {_prose(line)}" for line in _takeover_lines(plan)]),
        _CommentPart("Changes that were already pending", "pending change", pending),
        _CommentPart("Findings that were already there", "older finding", old),
    ]
    heading = f"### {_code(plan.settings.cluster_id)}: {verdict_line(run)}"
    return _fit(heading, [section for section in sections if section.blocks], limit)


def _code(text: str, longest: int = _LONGEST_LINE) -> str:
    text = shortened(plain(text), longest)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if len(fence) > 1 or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _prose(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE and _INERT.fullmatch(text) and "www." not in text.lower() else _code(text)


def _fit(heading: str, sections: Sequence[_CommentPart], limit: int) -> str:
    """Shares the room evenly, and passes on what a short section does not use."""
    room = limit - len(heading.encode()) - _NOTE_BYTES - sum(len(section.title) + 10 for section in sections)
    shown: dict[str, Sequence[str]] = {}
    for done, section in enumerate(sorted(sections, key=lambda part: sum(map(_size, part.blocks)))):
        allowance, used, count = room // (len(sections) - done), 0, 0
        while count < len(section.blocks) and used + _size(section.blocks[count]) <= allowance:
            used += _size(section.blocks[count])
            count += 1
        shown[section.title] = section.blocks[:count]
        room -= used
    parts, left_out = [heading], []
    for section in sections:
        if shown[section.title]:
            parts += [f"#### {section.title}", section.separator.join(shown[section.title])]
        if missing := len(section.blocks) - len(shown[section.title]):
            left_out.append(counted(missing, section.noun))
    if left_out:
        parts.append(f"_Left out to fit a comment: {', '.join(left_out)}. `service-exporter plan` shows everything._")
    return "\n\n".join(parts) + "\n"


def _size(block: str) -> int:
    return len(block.encode()) + 2


def _exposure_block(exposure: Exposure) -> str:
    title = f"- {'approved' if exposure.approved_by else '**not approved**'}: {_code(exposure.object)}"
    changes = [f"- {_prose(change)}" for change in exposure.changes[:_MOST_COMMENT_CHANGES]]
    lines = [*changes, *_more(exposure.changes, _MOST_COMMENT_CHANGES, "change"), f"- {_prose(exposure.verdict)}"]
    return "\n  ".join([title, *lines])


def _guard_block(verdict: Verdict) -> str:
    lines = [shortened(plain(line), _LONGEST_LINE) for line in verdict.describe(_MOST_KEYS).split("\n")]
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", " ".join(lines))), default=0))
    return "\n".join([f"{fence}text", *lines, fence])


def _finding_item(finding: Finding) -> str:
    place = f" in {_code(f'{finding.file}:{finding.line}')}" if finding.file else ""
    return f"- **{finding.severity}** {_code(finding.object)}{place}: {_prose(finding.message)}"


def _object_blocks(changes: Sequence[Change]) -> list[str]:
    """One block for each object, those that lose a key first."""
    by_owner: dict[str, list[Change]] = {}
    for change in changes:
        by_owner.setdefault(change.owner or change.key, []).append(change)
    ordered = sorted(by_owner.items(), key=lambda item: (all(own.action != "delete" for own in item[1]), item[0]))
    return [_object_block(*pair) for pair in ordered]


def _object_block(owner: str, changes: Sequence[Change]) -> str:
    title = "**Removed Service**" if owner == changes[0].key else f"**{_code(owner)}**"
    lines = [line for change in changes[:_MOST_KEYS] for line in _change_items(change)]
    return "\n".join([title, *lines, *_more(changes, _MOST_KEYS, "key")])


def _change_items(change: Change) -> list[str]:
    lines = [f"- {change.action} {_code(change.key)}"]
    fields = [] if change.action == "delete" else differences(change)
    for difference in fields[:_MOST_COMMENT_FIELDS]:
        sides = [difference.after] if change.action == "create" else [difference.before, difference.after]
        shown = ("none" if side is None else _code(side, _LONGEST_COMMENT_VALUE) for side in sides)
        lines.append(f"  - {_code(difference.field, _LONGEST_COMMENT_VALUE)}: {' → '.join(shown)}")
    if change.action == "update" and not fields:
        lines.append(f"  - {unseen_difference(change)}")
    return lines + [f"  {line}" for line in _more(fields, _MOST_COMMENT_FIELDS, "field")]


def _more(items: Sequence[object], shown: int, noun: str) -> list[str]:
    return [f"- and {counted(len(items) - shown, f'more {noun}')}"] if len(items) > shown else []


def plan_json(run: Run) -> dict[str, Any]:
    plan = run.plan
    return {
        "clusterId": plan.settings.cluster_id,
        "stack": run.config.stack,
        "summary": verdict_line(run),
        "exposures": [
            {
                "object": exposure.object,
                "urls": sorted({widening.url for widening in exposure.widenings}),
                "changes": exposure.changes,
                "digest": exposure.digest,
                "approvedBy": exposure.approved_by,
            }
            for exposure in review_of(run).exposures
        ],
        "exposureNotes": list(review_of(run).notes),
        "keys": plan.values,
        "changes": list(map(_change_json, plan.changes)),
        "ownChanges": list(map(_change_json, own_plan(run).changes)),
        "pendingChanges": list(map(_change_json, pending_changes(run))),
        "withheld": list(map(_change_json, plan.withheld)),
        "catalogChanges": list(map(_change_json, plan.instance_changes)),
        "effects": all_effects(run, plan),
        "statuses": {status.subject.owner: status.status for status in plan.gateway_statuses},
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
            {"type": resource.type, "name": resource.name, "balancer": resource.balancer}
            for resource in target_resources(build_targets(plan, run.config))
        ],
        "sizes": {name: dict(review.size) for name, review in plan.reviews.items()},
        "outputs": stack_outputs(plan, run.config.datacenter),
    }


def _change_json(change: Change) -> dict[str, Any]:
    return {
        "action": change.action,
        "key": change.key,
        "object": change.owner or None,
        "before": change.before,
        "after": change.after,
    }


Results = Mapping[str, Run | ExporterError]

_SMALLEST_REPORT = 4000


def print_fleet(results: Results, problems: Sequence[str], output: str) -> None:
    if output == "json":
        stacks = {
            stack: plan_json(run) if isinstance(run, Run) else {"errors": run.problems}
            for stack, run in results.items()
        }
        print(json.dumps({"stacks": stacks, "errors": problems}, indent=2))
    elif output == "markdown":
        print(_fleet_markdown(results, problems), end="")
    else:
        for name, result in results.items():
            print_lines([(f"== {name}", "bold")])
            if isinstance(result, Run):
                print_table(result)
            else:
                print_lines([(f"error: {problem}", "red") for problem in result.problems])
            print()
        summary = [(f"{name}: {_outcome(result)}", "") for name, result in results.items()]
        print_lines([("== Fleet", "bold"), *summary, *((f"error: {problem}", "red") for problem in problems)])


def _fleet_markdown(results: Results, problems: Sequence[str]) -> str:
    """A line for each stack, then as many whole reports as fit."""
    lines = [f"- **error** {_code(problem)}" for problem in problems]
    for name, result in sorted(results.items(), key=lambda item: isinstance(item[1], Run)):
        detail = "" if isinstance(result, Run) else f": {_code(result.problems[0])}"
        lines.append(f"- {_code(name)}: {_outcome(result)}{detail}")
    shown = []
    room = _COMMENT_BYTES // 2
    for line in lines:
        if (room := room - len(line.encode()) - 1) >= 0:
            shown.append(line)
    text = "\n".join([f"## {counted(len(results), 'stack')}", "", *shown]) + "\n"
    room = _COMMENT_BYTES - len(text.encode()) - 200
    runs = [
        run
        for run in results.values()
        if isinstance(run, Run) and (_has_changes(run.plan) or run.plan.findings or run.plan.verdicts)
    ]
    fitting = runs[: room // _SMALLEST_REPORT]
    text += "".join(f"\n{plan_markdown(run, room // len(fitting) - 1)}" for run in fitting)
    left_out = [
        counted(count, noun)
        for count, noun in ((len(lines) - len(shown), "line"), (len(runs) - len(fitting), "report"))
        if count
    ]
    return text + (f"\n_Left out to fit a comment: {' and '.join(left_out)}._\n" if left_out else "")


def _outcome(result: Run | ExporterError) -> str:
    return verdict_line(result) if isinstance(result, Run) else "failed"


_MOST_ROWS = 50


def preview_text(run: Run) -> str:
    return "\n".join(plain(text) for text, _ in _report_lines(run, _MOST_ROWS) if text)


def strict_failure(run: Run, environ: Mapping[str, str]) -> str | None:
    """Why a strict preview fails, if it does."""
    if not _is_strict(run, environ):
        return None
    faults = []
    if waiting := [exposure.object for exposure in review_of(run).waiting]:
        faults.append(f"{counted(len(waiting), 'exposure')} to approve, in {listed(waiting, 5)}")
    if errors := _new_errors(run):
        faults.append(f"{counted(len(errors), 'new error')}, in {listed(sorted({e.object for e in errors}), 5)}")
    if not faults:
        return None
    applied = "it" if waiting else "everything else"
    return (
        f"the preview is strict, and has {', and '.join(faults)}. "
        f"`pulumi up --skip-preview` would still apply {applied}."
    )


def _new_errors(run: Run) -> list[Finding]:
    """Those that the overlay brings. Without one, those of objects that had none at the stack's last update."""
    known = () if run.baseline else run.inputs.stack.outputs.get("objectsWithErrors", ())
    return [error for error in run.plan.errors if run.is_new(error) and error.object not in known]


def _is_strict(run: Run, environ: Mapping[str, str]) -> bool:
    if not (text := environ.get("EXPORTER_STRICT")):
        return run.plan.settings.strict
    if text not in BOOLEANS:
        raise ExporterError(f"EXPORTER_STRICT is {text!r:.50}; write true or false")
    return BOOLEANS[text]
