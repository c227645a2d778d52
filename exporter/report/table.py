"""The plan for a terminal. Lines are never wrapped, so that keys and commands can be copied."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from exporter.model.fields import UNASSIGNED_TEXT
from exporter.pipeline import Run
from exporter.plan.result import Change
from exporter.report.attribution import own_plan, pending_changes
from exporter.report.differences import differences, unseen_difference
from exporter.report.effects import traffic_effects
from exporter.report.move_lines import move_effects
from exporter.report.summary import takeover_lines, verdict_line
from exporter.report.wording import counted, plain, shortened

_COLOURS = {"create": "green", "update": "yellow", "delete": "red", "error": "red", "warning": "yellow"}
_MOST_FIELDS = 20
_MOST_EFFECTS = 50
_MOST_PENDING = 10
_LONGEST_VALUE = 100
_WIDEST_OWNER = 50

Line = tuple[str, str]  # its text and its style


def print_table(run: Run) -> None:
    print_lines(list(report_lines(run)))


def print_lines(lines: list[Line]) -> None:
    console = Console(soft_wrap=True, highlight=False)
    if console.is_terminal:
        console.print(Text("\n").join(Text(plain(text), style) for text, style in lines))
    else:
        print("\n".join(plain(text) for text, _ in lines))


def report_lines(run: Run, most: int | None = None) -> Iterator[Line]:
    """`most` limits each list of changes, findings or keys."""
    plan = own_plan(run)
    yield from _table("KEY", plan.changes, most)
    yield from _table("CATALOG INSTANCE", plan.instance_changes, most)
    if effects := [*move_effects(run), *traffic_effects(plan)]:
        yield from _section("Traffic", *_first(effects, _MOST_EFFECTS))
    if pending := [f"{change.action:6}  {change.key}" for change in pending_changes(run)]:
        yield from _section("Already pending without this change", *_first(pending, _MOST_PENDING))
    if takeover := takeover_lines(plan):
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
    yield from ((f"Size of balancer {name}: {it.summary}.", "") for name, it in plan.reviews.items() if it.summary)
    yield f"Plan for {plan.settings.cluster_id}: {verdict_line(run)}.", "bold"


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
    found = differences(change)
    lines = [f"{each.field}: {_shown(each.before)} -> {_shown(each.after)}" for each in found[:_MOST_FIELDS]]
    if len(found) > _MOST_FIELDS:
        lines.append(f"and {len(found) - _MOST_FIELDS} more fields")
    return lines or [unseen_difference(change)]


def _shown(value: str | None) -> str:
    return "(none)" if value is None else shortened(value, _LONGEST_VALUE)
