"""The plan as a pull-request comment. Text that Markdown or GitHub could act on appears only in code spans."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from exporter.model.findings import Finding
from exporter.pipeline import Run
from exporter.plan.result import Change, Verdict
from exporter.report.attribution import own_plan, pending_changes
from exporter.report.differences import differences, unseen_difference
from exporter.report.effects import traffic_effects
from exporter.report.move_lines import move_effects
from exporter.report.summary import takeover_lines, verdict_line
from exporter.report.wording import counted, plain, shortened

# GitHub takes 65,536 characters. The rest is room for a workflow's own lines.
MAX_BYTES = 60_000
_MOST_FIELDS = 25
_MOST_KEYS = 25
_LONGEST_VALUE = 200
_LONGEST_LINE = 1000
_NOTE_BYTES = 500
_INERT = re.compile(r"[A-Za-z](?:[-A-Za-z0-9 ./,;'\"()]|: )*")


@dataclass(frozen=True)
class _ReportSection:
    title: str
    noun: str
    blocks: Sequence[str]  # the most important first
    separator: str = "\n"


def plan_markdown(run: Run, limit: int = MAX_BYTES) -> str:
    plan = own_plan(run)
    pending = [f"- {change.action} {code(change.key)}" for change in pending_changes(run)]
    new = [_finding(each) for each in plan.findings if run.is_new(each)]
    old = [_finding(each) for each in plan.findings if not run.is_new(each)]
    effects = [*move_effects(run), *traffic_effects(plan)]
    sections = [
        _ReportSection("Guards", "guard verdict", list(map(_guard, plan.verdicts)), "\n\n"),
        _ReportSection("Findings from this change" if run.baseline else "Findings", "finding", new),
        _ReportSection("Traffic", "traffic effect", [f"- {_prose(effect)}" for effect in effects]),
        _ReportSection("Changes", "changed object", _changes(plan.changes), "\n\n"),
        _ReportSection("Catalog", "catalog change", [f"- {c.action} {code(c.key)}" for c in plan.instance_changes]),
        _ReportSection("Takeover", "takeover line", [f"- {_prose(line)}" for line in takeover_lines(plan)]),
        _ReportSection("Changes that were already pending", "pending change", pending),
        _ReportSection("Findings that were already there", "older finding", old),
    ]
    heading = f"### {code(plan.settings.cluster_id)}: {verdict_line(run)}"
    return _fit(heading, [section for section in sections if section.blocks], limit)


def code(text: str, longest: int = _LONGEST_LINE) -> str:
    text = shortened(plain(text), longest)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if len(fence) > 1 or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _prose(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE and _INERT.fullmatch(text) and "www." not in text.lower() else code(text)


def _fit(heading: str, sections: Sequence[_ReportSection], limit: int) -> str:
    """Shares the room evenly, and passes on what a short section does not use."""
    room = limit - len(heading.encode()) - _NOTE_BYTES - sum(len(section.title) + 10 for section in sections)
    shown: dict[str, Sequence[str]] = {}
    for done, section in enumerate(sorted(sections, key=lambda each: sum(map(_size, each.blocks)))):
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


def _guard(verdict: Verdict) -> str:
    lines = [shortened(plain(line), _LONGEST_LINE) for line in verdict.describe(_MOST_KEYS).split("\n")]
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", " ".join(lines))), default=0))
    return "\n".join([f"{fence}text", *lines, fence])


def _finding(finding: Finding) -> str:
    place = f" in {code(f'{finding.file}:{finding.line}')}" if finding.file else ""
    return f"- **{finding.severity}** {code(finding.object)}{place}: {_prose(finding.message)}"


def _changes(changes: Sequence[Change]) -> list[str]:
    """One block for each object, those that lose a key first."""
    by_owner: dict[str, list[Change]] = {}
    for change in changes:
        by_owner.setdefault(change.owner or change.key, []).append(change)
    ordered = sorted(by_owner.items(), key=lambda item: (all(each.action != "delete" for each in item[1]), item[0]))
    return [_object(*each) for each in ordered]


def _object(owner: str, changes: Sequence[Change]) -> str:
    title = "**Removed Service**" if owner == changes[0].key else f"**{code(owner)}**"
    lines = [line for change in changes[:_MOST_KEYS] for line in _change(change)]
    return "\n".join([title, *lines, *_more(changes, _MOST_KEYS, "key")])


def _change(change: Change) -> list[str]:
    lines = [f"- {change.action} {code(change.key)}"]
    found = [] if change.action == "delete" else differences(change)
    for each in found[:_MOST_FIELDS]:
        sides = [each.after] if change.action == "create" else [each.before, each.after]
        shown = ("none" if side is None else code(side, _LONGEST_VALUE) for side in sides)
        lines.append(f"  - {code(each.field, _LONGEST_VALUE)}: {' → '.join(shown)}")
    if change.action == "update" and not found:
        lines.append(f"  - {unseen_difference(change)}")
    return lines + [f"  {line}" for line in _more(found, _MOST_FIELDS, "field")]


def _more(items: Sequence[object], shown: int, noun: str) -> list[str]:
    return [f"- and {counted(len(items) - shown, f'more {noun}')}"] if len(items) > shown else []
