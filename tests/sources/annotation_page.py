"""The docs' table of annotations. `python -m tests.sources.annotation_page` writes it into its page."""

import re
from pathlib import Path

from exporter.model.annotations import CONTROLLERS
from exporter.sources.annotation_table import OTHERWISE, ROWS, Outcome

PAGE = Path(__file__).parents[2] / "docs/annotations.md"
_TABLES = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- /tables -->)", re.DOTALL)
_RESULTS = {
    Outcome.IMPLEMENTED: "Implemented",
    Outcome.PASSES: "No finding",
    Outcome.WARNING: "Warning",
    Outcome.CLOSES: "**Closed**",
}


def _codes(words):
    return ", ".join(f"`{word}`" for word in words)


def _row(row):
    where = ", ".join(row.controllers) or "any"
    where += f", on {' or '.join(row.kinds)}" if row.kinds else ""
    text = f"It {row.text}." if row.outcome is Outcome.IMPLEMENTED else f"{row.text[0].upper()}{row.text[1:]}."
    text += f" These values give only a warning: {_codes(row.unless)}." if row.unless else ""
    return f"| {where} | {_codes(row.names.split())} | {_RESULTS[row.outcome]} | {text} |"


def with_current_tables(page):
    lines = ["| Controller | Prefixes |", "|---|---|"]
    lines += [f"| {name} | {_codes(prefixes)} |" for name, prefixes in CONTROLLERS.items()]
    lines += ["", "| Controller | Name | Result | Meaning, or what to do instead |", "|---|---|---|---|"]
    lines += map(_row, (*ROWS, OTHERWISE))
    changed, count = _TABLES.subn(lambda _: "\n".join(lines) + "\n", page)
    assert count == 1
    return changed


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
