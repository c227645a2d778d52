"""A parsed document, and where its parts were written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from exporter.model.schema.shapes import Step

MAX_DEPTH = 200
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels; no manifest needs that, so leave this file out"
MAX_ITEMS = 500_000
TOO_MANY = f"has more than the limit of {MAX_ITEMS:,} documents, or of items in one list; split it"


@dataclass(frozen=True)
class Layout:
    """The lines of one map's keys or one list's items."""

    container: object  # Held so that its id() is not given to another object.
    lines: dict[Step, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ParsedDocument:
    """Plain dicts, lists and scalars. An alias shares its anchor's value, so copy before changing anything."""

    value: Any
    line: int
    layouts: dict[int, Layout] = field(default_factory=dict, repr=False, compare=False)
    repeats: dict[tuple[int, str], int] = field(default_factory=dict, repr=False, compare=False)

    def line_of(self, container: Any, path: Sequence[Step], default: int) -> int:
        """The line of the deepest part of `path`, inside `container`, whose line is known."""
        line = default
        for step in path:
            layout = self.layouts.get(id(container))
            if layout is None or step not in layout.lines:
                break
            line, container = layout.lines[step], container[step]
        return line

    def repeated_at(self, mapping: object, key: str) -> int | None:
        """The line on which a map gives `key` for the second time."""
        return self.repeats.get((id(mapping), key))


class ParseError(Exception):
    """What is wrong with a text, and on which line."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line
