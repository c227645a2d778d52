"""One map of a Kubernetes object, as the function that describes its kind reads it.

A plain `Part` trusts what the API server sent, and only fills in defaults. A `CheckedPart` is for what a person
wrote: the same calls check each field's type, and build the object that the API server would store.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from exporter.model.schema.shapes import (
    MISSING,
    FieldPath,
    Problems,
    Shape,
    anything,
    boolean,
    check_unknown,
    is_list,
    is_map,
)

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Unread:
    """What else a map may hold. Fields that are not named pass, since Kubernetes keeps adding them."""

    checked: Mapping[str, Shape] = field(default_factory=dict)
    # The rest of today's fields. With it, a misspelt field is refused, and so is one that `misplaced` names.
    others: Collection[str] | None = None
    misplaced: Mapping[str, str] = field(default_factory=dict)  # where each belongs


NOTHING_ELSE = Unread(others=())
_ANYTHING_ELSE = Unread()


class Part(Json):
    """It is also the JSON itself, as a read-only mapping. Any optional field may be absent or null."""

    __slots__ = ("_value",)

    def __init__(self, value: Json) -> None:
        self._value = value

    def __getitem__(self, name: str) -> Any:
        return self._value[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._value)

    def __len__(self) -> int:
        return len(self._value)

    def also(self, unread: Unread) -> Self:
        return self

    def read(self, name: str, shape: Shape, default: Any = "", *, required: bool = False, stored: bool = False) -> Any:
        """As to the API server, 0 and "" mean unset. `stored` says that it writes the default into the object."""
        return self._value.get(name) or default

    def flag(self, name: str, default: bool = False, *, stored: bool = False) -> bool:
        value = self._value.get(name)
        return default if value is None else bool(value)

    def part(self, name: str, *, required: bool = False, stored: bool = False) -> "Part":
        """An empty one if it is absent."""
        return Part(self._value.get(name) or {})

    def parts(self, name: str, *, required: bool = False) -> "list[Part]":
        return [Part(item) for item in self._value.get(name) or () if item is not None]

    def items_of(self, name: str, shape: Shape, *, required: bool = False) -> tuple[Any, ...]:
        """A list of scalars. `shape` is the whole list's."""
        return tuple(item for item in self.read(name, shape, (), required=required) if item is not None)

    def discard(self, name: str) -> None:
        """For a field that the API server would not store."""


class CheckedPart(Part):
    """A wrong value is reported, and reads as the default. `finish` gives the clean copy."""

    __slots__ = ("_asked", "_clean", "_exists", "_missing", "_path", "_report", "_unread")

    def __init__(self, value: Json | None, path: FieldPath, report: Problems) -> None:
        self._value, self._exists = value or {}, value is not None
        self._path, self._report, self._unread = path, report, _ANYTHING_ELSE
        self._clean: dict[str, Any] = {}
        self._asked: dict[str, Any] = {}  # by field: its part, its parts, or None for any other value
        self._missing: list[str] = []

    def also(self, unread: Unread) -> Self:
        self._unread = unread
        return self

    def read(self, name: str, shape: Shape, default: Any = "", *, required: bool = False, stored: bool = False) -> Any:
        if name not in self._asked:
            if value := self._check(name, shape, required):
                self._clean[name] = value
            elif stored:
                self._clean[name] = default
        return self._clean.get(name, default)

    def flag(self, name: str, default: bool = False, *, stored: bool = False) -> bool:
        if name not in self._asked and ((value := self._check(name, boolean, False)) is not None or stored):
            self._clean[name] = default if value is None else value
        return bool(self._clean.get(name, default))

    def part(self, name: str, *, required: bool = False, stored: bool = False) -> Part:
        if name not in self._asked:
            value, path = self._given(name, required), (*self._path, name)
            is_given = value is not None and is_map(value, path, self._report)
            self._asked[name] = child = CheckedPart(value if is_given else None, path, self._report)
            if is_given or stored:
                self._clean[name] = child._clean
        found: Part = self._asked[name]
        return found

    def parts(self, name: str, *, required: bool = False) -> list[Part]:
        if name not in self._asked:
            value, path, report = self._given(name, required), (*self._path, name), self._report
            is_given = value is not None and is_list(value, path, report)
            self._asked[name] = children = [
                CheckedPart(item, (*path, index), report)
                for index, item in enumerate(value if is_given else ())
                if item is not None and is_map(item, (*path, index), report)
            ]
            if is_given:
                self._clean[name] = [child._clean for child in children]
        found: list[Part] = self._asked[name]
        return found

    def discard(self, name: str) -> None:
        self._asked[name] = None

    def finish(self) -> dict[str, Any]:
        """Checks the fields that nobody asked for, here and below."""
        unread, meant = self._unread, set()
        for name, value in self._value.items():
            if name in self._asked:
                continue
            if unread.others is not None and name not in unread.checked and name not in unread.others:
                known = (*self._asked, *unread.checked, *unread.others)
                meant.add(check_unknown(name, known, unread.misplaced, self._path, self._report))
            if value is not None:
                value = unread.checked.get(name, anything)(value, (*self._path, name), self._report)
            if value is not None and (value != "" or name not in unread.checked):
                self._clean[name] = value
        for name in self._missing:
            if name not in meant:
                self._report.add((*self._path, name), MISSING)
        for child in filter(_is_some, self._asked.values()):
            for each in child if type(child) is list else (child,):
                each.finish()
        return self._clean

    def _given(self, name: str, required: bool) -> Any:
        self._asked[name] = None
        value = self._value.get(name)
        if value is None and required and self._exists:
            self._missing.append(name)
        return value

    def _check(self, name: str, shape: Shape, required: bool) -> Any:
        """None for a value that is absent or wrong."""
        if (value := self._given(name, required)) is None:
            return None
        problems = len(self._report.problems)
        value = shape(value, (*self._path, name), self._report)
        if len(self._report.problems) > problems:
            return None
        if required:
            self._clean[name] = value
        return value


def _is_some(value: object) -> bool:
    return value is not None
