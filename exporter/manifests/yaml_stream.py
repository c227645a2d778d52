"""YAML documents, built from the parser's events.

PyYAML's own composer recurses in C, so deep input crashes it, and its constructor types scalars unlike kubectl.
"""

from dataclasses import dataclass
from typing import Any

import yaml

from exporter.manifests.positions import MAX_DEPTH, MAX_ITEMS, TOO_DEEP, TOO_MANY, Layout, ParsedDocument, ParseError
from exporter.manifests.scalars import key_text, resolve_plain, resolve_tagged, whole_if_integral
from exporter.model.schema.shapes import Step

MAX_ALIASED_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 64  # Long text counts as several values.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NO_KEY, _MERGE_KEY = object(), object()


@dataclass(slots=True)
class _Open:
    """A map or list whose end has not been reached."""

    value: Any
    lines: dict[Step, int]
    line: int
    anchor: str | None
    size_before: int
    height: int = 1
    key: Any = _NO_KEY
    key_line: int = 0


@dataclass(frozen=True)
class _Anchored:
    value: Any
    size: int
    height: int


def parse_yaml(text: str) -> list[ParsedDocument]:
    """Every document that is not empty."""
    parser = None
    try:
        parser = _LOADER(text)
        return _Builder().build(parser)
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or a key with no colon is noticed later than where it starts.
        scanning = error.context_mark and (error.context or "").startswith("while scanning a")
        mark = error.context_mark if scanning else error.problem_mark
        problem = " ".join(filter(None, (error.problem, error.context)))
        # Some builds of libyaml have a limit of their own, which their look-ahead meets first.
        message = TOO_DEEP if "maximum nesting depth" in problem else f"is not valid YAML ({problem})"
        raise ParseError(mark.line + 1 if mark else 1, message) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise ParseError(line, f"YAML does not allow the character U+{error.character:04X}; remove it") from None
    except UnicodeError:
        raise ParseError(1, "holds an escape that is not valid Unicode; remove it") from None
    finally:
        if parser:
            parser.dispose()


class _Builder:
    def __init__(self) -> None:
        self.documents: list[ParsedDocument] = []
        self.stack: list[_Open] = []
        self.anchors: dict[str, _Anchored] = {}
        self.layouts: dict[int, Layout] = {}
        self.repeats: dict[tuple[int, str], int] = {}
        self.size = 0
        self.aliased = 0

    def build(self, parser: Any) -> list[ParsedDocument]:
        while (event := parser.get_event()) is not None:
            kind = type(event)
            if kind is yaml.ScalarEvent:
                self.scalar(event)
            elif kind is yaml.MappingStartEvent:
                self.open({}, event)
            elif kind is yaml.SequenceStartEvent:
                self.open([], event)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                self.close()
            elif kind is yaml.AliasEvent:
                self.alias(event)
            elif kind is yaml.DocumentStartEvent:
                self.anchors, self.layouts, self.repeats = {}, {}, {}
        return self.documents

    def scalar(self, event: Any) -> None:
        text, line = event.value, event.start_mark.line + 1
        value: Any
        if event.tag is None:
            value = text if event.style else resolve_plain(text)
        else:
            try:
                value = resolve_tagged(text, event.tag)
            except ValueError as error:
                raise ParseError(line, str(error)) from None
        size = 1 + len(text) // _CHARACTERS_PER_VALUE
        self.size += size
        if event.anchor:
            self.anchors[event.anchor] = _Anchored(value, size, 0)
        merges = text == "<<" and (event.implicit[0] or event.tag == "tag:yaml.org,2002:merge")
        self.add(value, line, merges)

    def open(self, value: Any, event: Any) -> None:
        line = event.start_mark.line + 1
        if len(self.stack) >= MAX_DEPTH:
            raise ParseError(line, TOO_DEEP)
        layout = self.layouts[id(value)] = Layout(value)
        self.anchors.pop(event.anchor, None)
        self.stack.append(_Open(value, layout.lines, line, event.anchor, self.size))
        self.size += 1

    def close(self) -> None:
        done = self.stack.pop()
        if done.anchor:
            self.anchors.setdefault(done.anchor, _Anchored(done.value, self.size - done.size_before, done.height))
        self.grow(done.height)
        self.add(done.value, done.line)

    def alias(self, event: Any) -> None:
        line = event.start_mark.line + 1
        anchored = self.anchors.get(event.anchor)
        if anchored is None:
            raise ParseError(
                line, f"*{event.anchor} names no anchor that ends before it in this document; define one, or quote it"
            )
        self.size += anchored.size
        self.aliased += anchored.size
        if self.aliased > MAX_ALIASED_VALUES:
            raise ParseError(line, f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values; use fewer")
        if len(self.stack) + anchored.height > MAX_DEPTH:
            raise ParseError(line, TOO_DEEP)
        self.grow(anchored.height)
        self.add(anchored.value, line)

    def grow(self, child_height: int) -> None:
        if self.stack and self.stack[-1].height <= child_height:
            self.stack[-1].height = child_height + 1

    def add(self, value: Any, line: int, merges: bool = False) -> None:
        if not self.stack:
            if len(self.documents) == MAX_ITEMS:
                raise ParseError(line, TOO_MANY)
            if value is not None:
                self.documents.append(ParsedDocument(_stored(value), line, self.layouts, self.repeats))
            return
        parent = self.stack[-1]
        if type(parent.value) is list:
            if len(parent.value) == MAX_ITEMS:
                raise ParseError(line, TOO_MANY)
            parent.lines[len(parent.value)] = line
            parent.value.append(_stored(value))
        elif parent.key is _NO_KEY:
            parent.key = _MERGE_KEY if merges else value if type(value) is str else _key(value, line)
            parent.key_line = line
        else:
            key, parent.key = parent.key, _NO_KEY
            if key is _MERGE_KEY:
                _merge(parent, value)
                return
            if key in parent.lines:
                self.repeats.setdefault((id(parent.value), key), parent.key_line)
            parent.value[key] = _stored(value)
            parent.lines[key] = parent.key_line


def _stored(value: Any) -> Any:
    return whole_if_integral(value) if type(value) is float else value


def _key(value: Any, line: int) -> str:
    if value is None or isinstance(value, dict | list):
        raise ParseError(line, f"is not valid YAML ({'null' if value is None else 'a map or list'} cannot be a key)")
    return key_text(value)


def _merge(parent: _Open, value: Any) -> None:
    """Unlike the YAML specification, kubectl lets `<<` replace the keys above it."""
    for source in reversed(value) if isinstance(value, list) else (value,):
        if not isinstance(source, dict):
            raise ParseError(parent.key_line, "`<<` merges only maps; give it an alias of a map, or a list of them")
        parent.value.update(source)
