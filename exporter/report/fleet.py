"""Several stacks' plans as one report."""

import json
from collections.abc import Mapping, Sequence

from exporter.errors import ExporterError
from exporter.pipeline import Run
from exporter.report.as_json import plan_json
from exporter.report.markdown import MAX_BYTES, code, plan_markdown
from exporter.report.summary import has_changes, verdict_line
from exporter.report.table import print_lines, print_table
from exporter.report.wording import counted

Results = Mapping[str, Run | ExporterError]

_SMALLEST_REPORT = 4000


def print_fleet(results: Results, problems: Sequence[str], output: str) -> None:
    if output == "json":
        stacks = {n: plan_json(r) if isinstance(r, Run) else {"errors": r.problems} for n, r in results.items()}
        print(json.dumps({"stacks": stacks, "errors": problems}, indent=2))
    elif output == "markdown":
        print(fleet_markdown(results, problems), end="")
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


def fleet_markdown(results: Results, problems: Sequence[str]) -> str:
    """A line for each stack, then as many whole reports as fit."""
    lines = [f"- **error** {code(problem)}" for problem in problems]
    for name, result in sorted(results.items(), key=lambda item: isinstance(item[1], Run)):
        detail = "" if isinstance(result, Run) else f": {code(result.problems[0])}"
        lines.append(f"- {code(name)}: {_outcome(result)}{detail}")
    shown = []
    room = MAX_BYTES // 2
    for line in lines:
        if (room := room - len(line.encode()) - 1) >= 0:
            shown.append(line)
    text = "\n".join([f"## {counted(len(results), 'stack')}", "", *shown]) + "\n"
    room = MAX_BYTES - len(text.encode()) - 200
    runs = [
        r
        for r in results.values()
        if isinstance(r, Run) and (has_changes(r.plan) or r.plan.findings or r.plan.verdicts)
    ]
    fitting = runs[: room // _SMALLEST_REPORT]
    text += "".join(f"\n{plan_markdown(run, room // len(fitting) - 1)}" for run in fitting)
    left_out = [
        counted(n, noun) for n, noun in ((len(lines) - len(shown), "line"), (len(runs) - len(fitting), "report")) if n
    ]
    return text + (f"\n_Left out to fit a comment: {' and '.join(left_out)}._\n" if left_out else "")


def _outcome(result: Run | ExporterError) -> str:
    return verdict_line(result) if isinstance(result, Run) else "failed"
