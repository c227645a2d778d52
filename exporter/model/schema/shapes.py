"""A small vocabulary for the types of fields. Checking a value gives a clean copy without nulls."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

Step = str | int
"""A key or an index on the way to a value."""
FieldPath = tuple[Step, ...]
MISSING = "is missing; add it, or check whether the file was cut short"


@dataclass(frozen=True)
class Problem:
    path: FieldPath
    message: str

    def __str__(self) -> str:
        return f"{''.join(map(_step_text, self.path)).removeprefix('.')} {self.message}"


@dataclass
class Problems:
    problems: list[Problem] = field(default_factory=list)

    def add(self, path: FieldPath, message: str) -> None:
        self.problems.append(Problem(path, message))

    def wrong(self, path: FieldPath, value: Any, remedy: str) -> None:
        self.add(path, f"is {show(value)}; {remedy}")


Shape = Callable[[Any, FieldPath, Problems], Any]


def show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def _step_text(step: Step) -> str:
    return f".{step[:80]}" if isinstance(step, str) and step.isidentifier() else f"[{show(step)}]"


@lru_cache(maxsize=1024)
def nearest(word: str, choices: tuple[str, ...]) -> str | None:
    """The choice of which `word` is probably a misspelling."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:80].strip().lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[close[0]] if close else None


def anything(value: Any, path: FieldPath, report: Problems) -> Any:
    if isinstance(value, dict):
        return {key: anything(item, path, report) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [anything(item, path, report) for item in value if item is not None]
    return value


def text(value: Any, path: FieldPath, report: Problems) -> Any:
    if isinstance(value, bool):
        report.add(path, f"reads as the boolean {show(value)}, but must be text; put quotes around it")
    elif isinstance(value, int | float):
        report.add(path, f"reads as the number {show(value)}, but must be text; put quotes around it")
    elif not isinstance(value, str):
        report.wrong(path, value, "it must be text, so put quotes around it or check the indentation")
    elif not value.isascii() and re.search("[\ud800-\udfff]", value):
        # JSON can spell half of a surrogate pair, which cannot be encoded. Go replaces it too.
        return re.sub("[\ud800-\udfff]", "\ufffd", value)
    return value


def loose_text(value: Any, path: FieldPath, report: Problems) -> Any:
    """For values that decide nothing here, where a missing pair of quotes should not stop a run."""
    return json.dumps(value) if isinstance(value, int | float) else text(value, path, report)


def boolean(value: Any, path: FieldPath, report: Problems) -> Any:
    if not isinstance(value, bool):
        report.wrong(path, value, "write true or false, without quotes")
    return value


def integer(low: int = 0, high: int = 2**31 - 1) -> Shape:
    def check(value: Any, path: FieldPath, report: Problems) -> Any:
        if type(value) is not int or not low <= value <= high:
            quotes = ", without quotes" if isinstance(value, str) else ""
            report.wrong(path, value, f"write a whole number from {low} to {high}{quotes}")
        return value

    return check


def matching(pattern: str, longest: int, remedy: str) -> Shape:
    compiled = re.compile(pattern)

    def check(value: Any, path: FieldPath, report: Problems) -> Any:
        if not isinstance(value, str):
            return text(value, path, report)
        if len(value) > longest or not compiled.fullmatch(value):
            report.wrong(path, value, "render the template first" if "{{" in value or "${" in value else remedy)
        return value

    return check


def one_of(*choices: str) -> Shape:
    """An empty string is left out, as the API server takes it to mean the default."""

    def check(value: Any, path: FieldPath, report: Problems) -> Any:
        if value != "" and value not in choices:
            report.wrong(path, value, f"use {', '.join(choices[:-1])} or {choices[-1]}")
        return None if value == "" else value

    return check


_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)")


def timestamp(value: Any, path: FieldPath, report: Problems) -> Any:
    try:
        if isinstance(value, str) and _TIMESTAMP.fullmatch(value) and datetime.fromisoformat(value):
            return value
    except ValueError:
        pass
    report.wrong(path, value, "write a time such as 2024-03-01T10:00:00Z, or remove it")
    return value


def list_of(shape: Shape) -> Shape:
    def check(value: Any, path: FieldPath, report: Problems) -> Any:
        if not is_list(value, path, report):
            return value
        return [shape(item, (*path, index), report) for index, item in enumerate(value) if item is not None]

    return check


def map_of(shape: Shape) -> Shape:
    def check(value: Any, path: FieldPath, report: Problems) -> Any:
        if not is_map(value, path, report):
            return value
        return {key: shape(item, (*path, key), report) for key, item in value.items() if item is not None}

    return check


def record(
    fields: Mapping[str, Shape],
    *,
    required: Collection[str] = (),
    others: Collection[str] | None = None,
    misplaced: Mapping[str, str] | None = None,
) -> Shape:
    """A map with known fields. Unknown ones pass, since Kubernetes keeps adding them.

    With `others`, the rest of today's fields, a misspelt field is refused, and so is one that `misplaced` says
    belongs elsewhere.
    """
    known = (*fields, *(others or ()))

    def check(value: Any, path: FieldPath, report: Problems) -> Any:
        if not is_map(value, path, report):
            return value
        clean = {}
        meant = set()
        for key, item in value.items():
            if others is not None and key not in known:
                meant.add(check_unknown(key, known, misplaced or {}, path, report))
            if item is not None and (item := fields.get(key, anything)(item, (*path, key), report)) is not None:
                clean[key] = item
        for key in required:
            if key not in clean and key not in meant:
                report.add((*path, key), MISSING)
        return clean

    return check


def check_unknown(
    key: str, known: tuple[str, ...], misplaced: Mapping[str, str], path: FieldPath, report: Problems
) -> str | None:
    """Reports a field that looks like a mistake, and returns the one that was meant."""
    if home := "metadata.annotations or metadata.labels" if "/" in key else misplaced.get(key):
        report.add((*path, key), f"is in the wrong place; indent it to sit under {home}")
    elif meant := nearest(key, known):
        report.add((*path, key), f"is not a field; did you mean {meant}?")
        return meant
    elif key != key.strip():
        report.add((*path, key), "starts or ends with an unusual space; indent with plain spaces")
    return None


def is_list(value: Any, path: FieldPath, report: Problems) -> bool:
    if not isinstance(value, list):
        report.wrong(path, value, "it must be a list, so start each item with `- `")
    return isinstance(value, list)


def is_map(value: Any, path: FieldPath, report: Problems) -> bool:
    if not isinstance(value, dict):
        report.wrong(path, value, "it must be a map, so write `key: value` lines indented under it")
    return isinstance(value, dict)
