"""Text to documents, whether YAML, JSON or a stream of JSON objects, with the line of each part."""

import base64
import json
import math
import re
import struct
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NoReturn

import yaml

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.manifests.fields import Step
from exporter.model.findings import plain

MAX_DEPTH = 200
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels; no manifest needs that, so leave this file out"
MAX_ITEMS = 500_000
_TOO_MANY = f"has more than the limit of {MAX_ITEMS:,} documents, or of items in one list; split it"

# With this many in any shape, reading and planning fit in 1 GiB.
MAX_VALUES = 3_000_000
TOO_MUCH = (
    f"takes this run past the limit of {MAX_VALUES:,} values in its manifests; "
    "leave out the objects that no route needs, or read the cluster itself"
)
_BYTES_PER_VALUE = 128
# Each value takes one of these marks. A map that is not empty takes the memory of several.
_JSON_MARKS = {",": 1, "[": 1, "{": 3, "{}": -2}
_MARKS = _JSON_MARKS | {": ": 1, "- ": 1, "-\n": 1, "? ": 1, ":\n": 2}
RENDER_FIRST = "render it first (helm template, kustomize build) and pass the output"
_CONFLICT = re.compile(r"^(?:<{7}|>{7})(?= |$)", re.MULTILINE)
_LOOKS_LIKE_JSON = re.compile(r'\s*\{\s*["}]')
_LOOKS_LIKE_HTML = re.compile(r"\s*<[!?a-zA-Z]")
_TEMPLATE_ACTION = re.compile(r"\{\{|\{%")
_TEMPLATE_LINE = re.compile(r"^[ \t]*\{[{%]", re.MULTILINE)

# JSON can spell half of a surrogate pair, which cannot be encoded. Go replaces it too.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPES = re.compile(r"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
_SPACE = re.compile(r"[ \t\r\n]*")

_MAX_ALIASED_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 64  # Long text counts as several values.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NO_KEY, _MERGE_KEY = object(), object()


@dataclass(frozen=True, slots=True)
class Document:
    """Plain dicts, lists and scalars. An alias shares its anchor's value, so copy before changing anything."""

    value: Any
    line: int
    # By the id() of a map or list: the line of each member, in order. 0 is unknown.
    lines: dict[int, Sequence[int]] = field(default_factory=dict, repr=False, compare=False)
    # By a map's id() and a key: the line that repeats it, and the map, so that no other is given its id().
    repeats: dict[tuple[int, str], tuple[int, object]] = field(default_factory=dict, repr=False, compare=False)

    def line_of(self, container: Any, path: Sequence[Step], default: int) -> int:
        """The line of the deepest part of `path`, inside `container`, whose line is known."""
        line = default
        for step in path:
            lines = self.lines.get(id(container))
            if not lines or (type(container) is dict and step not in container):
                break
            index = list(container).index(step) if type(container) is dict else step
            if not isinstance(index, int) or not lines[index]:
                break
            line, container = lines[index], container[step]
        return line

    def repeated_at(self, mapping: object, key: str) -> int | None:
        """The line on which a map gives `key` for the second time."""
        return self.repeats.get((id(mapping), key), (None,))[0]


class ParseError(Exception):
    """What is wrong with a text, and on which line."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def count_values(text: str) -> int:
    """A measure of the memory that a text takes once it is parsed. Counting is far quicker than parsing."""
    marks = _JSON_MARKS if _LOOKS_LIKE_JSON.match(text) and "\n---" not in text else _MARKS
    return sum(text.count(mark) * weight for mark, weight in marks.items()) + sys.getsizeof(text) // _BYTES_PER_VALUE


def load_documents(text: str, name: str) -> list[Document]:
    """The documents of a text, typed as kubectl types them. Empty and null documents are left out."""
    if len(text) > MAX_VALUES // 3 and count_values(text) > MAX_VALUES:
        raise ExporterError(f"{name}: {TOO_MUCH}")
    try:
        return parse_documents(text)
    except ParseError as error:
        raise ExporterError(plain(f"{name}:{error.line}: {_with_remedy(error, text)}")) from None


def parse_documents(text: str) -> list[Document]:
    """Like `load_documents`, but raises ParseError."""
    if ("<<<<<<<" in text or ">>>>>>>" in text) and (conflict := _CONFLICT.search(text)):
        raise ParseError(text.count("\n", 0, conflict.start()) + 1, "holds a merge-conflict marker; finish the merge")
    if _LOOKS_LIKE_HTML.match(text):
        raise ParseError(1, "is HTML or XML, not YAML or JSON; if it was downloaded, fetch the raw file")
    if not _LOOKS_LIKE_JSON.match(text):
        return _parse_yaml(text)
    try:
        return _parse_json(text)
    except ParseError as json_error:
        # YAML in flow style starts the same way, and so do JSON objects with `---` between them.
        json_error.__context__ = json_error.__traceback__ = None  # They hold what was parsed so far.
        try:
            return _parse_yaml(text)
        except ParseError as yaml_error:
            raise (yaml_error if "\n---" in text else json_error) from None


def _with_remedy(error: ParseError, text: str) -> str:
    message = str(error)
    if not message.startswith("is not valid"):
        return message
    lines = text.split("\n", error.line)[: error.line]
    if _TEMPLATE_ACTION.search(lines[-1]) or _TEMPLATE_LINE.search("\n".join(lines)):
        return f"is a template, not a manifest; {RENDER_FIRST}"
    if lines[-1].startswith("```"):
        return "holds a Markdown code fence (```); remove it"
    return f"{message}; {likely_fix(error, text)}"


def likely_fix(error: ParseError, text: str) -> str:
    """For a text that cannot be parsed. It quotes nothing of the text."""
    lines = text.split("\n", error.line)[: error.line]
    if lines[-1].startswith(("```", "<<<<<<<")):
        return "remove the code fence or the merge-conflict marker"
    if any(line.lstrip().startswith("//") for line in lines):
        return "remove the // comments, which neither YAML nor JSON allows"
    if str(error).startswith("is not valid JSON"):
        return "fix it, or save the file again if it was cut short"
    if "\t" in lines[-1]:
        return "indent with spaces, not tabs"
    if any("\xa0" in line for line in lines[-2:]):
        return "replace the no-break spaces (U+00A0) with plain ones"
    return "check the indentation and the quotes there"


def _parse_json(text: str) -> list[Document]:
    """Objects one after another, with the line of each object and of each item of a list."""
    if _SURROGATE.search(text):
        text = _ESCAPES.sub(lambda escape: "\\ufffd" if escape["half"] else escape[0], text)
    cursor = _Cursor(text)
    documents: list[Document] = []
    try:
        while cursor.peek():
            if len(documents) == MAX_ITEMS:
                raise ParseError(cursor.line(), _TOO_MANY)
            documents.append(_document(cursor))
    except json.JSONDecodeError as error:
        raise ParseError(error.lineno, f"is not valid JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise ParseError(cursor.line(), _TOO_DEEP) from None
    except ValueError:
        raise ParseError(cursor.line(), "is not valid JSON (a number is not finite or is too long)") from None
    return documents


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


class _Cursor:
    """Steps through the outer levels by hand, since the decoder tells no positions."""

    decoder = json.JSONDecoder(parse_float=lambda text: whole_if_integral(float(text)), parse_constant=_refuse_constant)

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.counted_to = 0
        self.lines_counted = 1

    def peek(self) -> str:
        if space := _SPACE.match(self.text, self.position):
            self.position = space.end()
        return self.text[self.position : self.position + 1]

    def line(self) -> int:
        self.peek()
        self.lines_counted += self.text.count("\n", self.counted_to, self.position)
        self.counted_to = self.position
        return self.lines_counted

    def require(self, character: str) -> None:
        if self.peek() != character:
            raise json.JSONDecodeError(f"Expecting {character!r}", self.text, self.position)

    def skip(self, character: str) -> None:
        self.require(character)
        self.position += 1

    def value(self) -> Any:
        self.peek()
        value, self.position = self.decoder.raw_decode(self.text, self.position)
        return value

    def members(self, opening: str, closing: str) -> Iterator[int]:
        """Yields the line of each member, which the caller must then consume."""
        self.skip(opening)
        if self.peek() != closing:
            yield self.line()
            while self.peek() == ",":
                self.skip(",")
                yield self.line()
        self.skip(closing)


def _document(cursor: _Cursor) -> Document:
    document = Document({}, cursor.line())
    lines: dict[str, int] = {}
    for line in cursor.members("{", "}"):
        cursor.require('"')
        key = cursor.value()
        cursor.skip(":")
        if key in lines:
            document.repeats.setdefault((id(document.value), key), (line, document.value))
            document.lines.pop(id(document.value[key]), None)
        lines[key] = line
        document.value[key] = _items(cursor, document) if key == "items" and cursor.peek() == "[" else cursor.value()
    document.lines[id(document.value)] = list(lines.values())
    _check_depth(document)
    return document


def _items(cursor: _Cursor, document: Document) -> list[Any]:
    items: list[Any] = []
    lines = document.lines[id(items)] = []
    for index, line in enumerate(cursor.members("[", "]")):
        if index == MAX_ITEMS:
            raise ParseError(line, _TOO_MANY)
        lines.append(line)
        items.append(cursor.value())
    return items


def _check_depth(document: Document) -> None:
    level = [document.value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise ParseError(document.line, _TOO_DEEP)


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


@frozen
class _Anchored:
    value: Any
    size: int
    height: int


def _parse_yaml(text: str) -> list[Document]:
    """Every document that is not empty, built from the parser's events.

    PyYAML's own composer recurses in C, so deep input crashes it, and its constructor types scalars unlike kubectl.
    """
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
        message = _TOO_DEEP if "maximum nesting depth" in problem else f"is not valid YAML ({problem})"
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
        self.documents: list[Document] = []
        self.stack: list[_Open] = []
        self.anchors: dict[str, _Anchored] = {}
        self.lines: dict[int, Sequence[int]] = {}
        self.repeats: dict[tuple[int, str], tuple[int, object]] = {}
        self.size = 0
        self.aliased = 0

    def build(self, parser: Any) -> list[Document]:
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
                self.anchors, self.lines, self.repeats = {}, {}, {}
        return self.documents

    def scalar(self, event: Any) -> None:
        text, line = event.value, event.start_mark.line + 1
        value: Any
        if event.tag is None:
            value = text if event.style else resolve_plain(text)
        else:
            try:
                value = _resolve_tagged(text, event.tag)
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
            raise ParseError(line, _TOO_DEEP)
        self.anchors.pop(event.anchor, None)
        self.stack.append(_Open(value, {}, line, event.anchor, self.size))
        self.size += 1

    def close(self) -> None:
        done = self.stack.pop()
        # Packed, since the lines would otherwise take more memory than the values.
        lines = done.lines.values() if type(done.value) is list else [done.lines.get(key, 0) for key in done.value]
        if done.value:
            self.lines[id(done.value)] = array("I", lines)
        else:
            self.lines.pop(id(done.value), None)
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
        if self.aliased > _MAX_ALIASED_VALUES:
            raise ParseError(line, f"aliases expand past the limit of {_MAX_ALIASED_VALUES:,} values; use fewer")
        if len(self.stack) + anchored.height > MAX_DEPTH:
            raise ParseError(line, _TOO_DEEP)
        self.grow(anchored.height)
        self.add(anchored.value, line)

    def grow(self, child_height: int) -> None:
        if self.stack and self.stack[-1].height <= child_height:
            self.stack[-1].height = child_height + 1

    def add(self, value: Any, line: int, merges: bool = False) -> None:
        if not self.stack:
            if len(self.documents) == MAX_ITEMS:
                raise ParseError(line, _TOO_MANY)
            if value is not None:
                self.documents.append(Document(_stored(value), line, self.lines, self.repeats))
            return
        parent = self.stack[-1]
        if type(parent.value) is list:
            if len(parent.value) == MAX_ITEMS:
                raise ParseError(line, _TOO_MANY)
            parent.lines[len(parent.value)] = line
            parent.value.append(_stored(value))
        elif parent.key is _NO_KEY:
            parent.key = _MERGE_KEY if merges else sys.intern(value) if type(value) is str else _key(value, line)
            parent.key_line = line
        else:
            key, parent.key = parent.key, _NO_KEY
            if key is _MERGE_KEY:
                _merge_keys(parent, value)
                return
            if key in parent.lines:
                self.repeats.setdefault((id(parent.value), key), (parent.key_line, parent.value))
            parent.value[key] = _stored(value)
            parent.lines[key] = parent.key_line


def _stored(value: Any) -> Any:
    return whole_if_integral(value) if type(value) is float else value


def _key(value: Any, line: int) -> str:
    if value is None or isinstance(value, dict | list):
        raise ParseError(line, f"is not valid YAML ({'null' if value is None else 'a map or list'} cannot be a key)")
    return _key_text(value)


def _merge_keys(parent: _Open, value: Any) -> None:
    """Unlike the YAML specification, kubectl lets `<<` replace the keys above it."""
    for merged in reversed(value) if isinstance(value, list) else (value,):
        if not isinstance(merged, dict):
            raise ParseError(parent.key_line, "`<<` merges only maps; give it an alias of a map, or a list of them")
        parent.value.update(merged)


# The types that kubectl gives to YAML scalars: those of go-yaml v2, after a trip through JSON.

Scalar = str | int | float | bool | None

_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(("y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"), True),
    **dict.fromkeys(("n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **dict.fromkeys((".inf", ".Inf", ".INF", "+.inf", "+.Inf", "+.INF"), math.inf),
    **dict.fromkeys(("-.inf", "-.Inf", "-.INF"), -math.inf),
}
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_STANDARD_TAG = "tag:yaml.org,2002:"
_TAG_TYPES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "null": (type(None),)}


def resolve_plain(text: str) -> Scalar:
    """The value of an unquoted scalar. Integral floats are still floats, since they differ as keys."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    # After a leading dot, an underscore is allowed only between digits.
    digits = re.sub("(?<=[0-9])_(?=[0-9])", "", text) if text[0] == "." else text.replace("_", "")
    if integer := _INTEGER.fullmatch(digits):
        number = int(digits, 8 if integer["octal"] else 0)
        if -(2**63) <= number < 2**64:
            return number
    if _FLOAT.fullmatch(digits) and math.isfinite(real := float(digits)):
        return real
    return text


def _resolve_tagged(text: str, tag: str) -> Scalar:
    """The value of a scalar with an explicit tag. Unknown tags leave it as text."""
    name = tag.removeprefix(_STANDARD_TAG)
    if name == "binary":
        try:
            return base64.b64decode(text.replace("\n", ""), validate=True).decode(errors="replace")
        except ValueError:
            raise ValueError("a !!binary value is not base64; fix it or remove the tag") from None
    if name not in _TAG_TYPES:
        return text
    value = resolve_plain(text)
    if type(value) not in _TAG_TYPES[name]:
        raise ValueError(f"{text[:60]!r} is not a !!{name}; fix it or remove the tag")
    return value


def whole_if_integral(number: float) -> int | float:
    """JSON does not tell 30080.0 from 30080."""
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


def _key_text(key: str | int | float | bool) -> str:
    """The JSON key that a YAML key becomes."""
    if isinstance(key, bool):
        return "true" if key else "false"
    return _float_key(key) if isinstance(key, float) else str(key)


def _float_key(number: float) -> str:
    """Go's shortest %g of the number as a 32-bit float."""
    if math.isnan(number):
        return ".nan"
    if abs(number) > 3.4e38:
        return ".inf" if number > 0 else "-.inf"
    single = struct.pack("f", number)
    (rounded,) = struct.unpack("f", single)
    candidates = (f"{rounded:.{places}e}" for places in range(9))
    shortest = next(text for text in candidates if struct.pack("f", float(text)) == single)
    return f"{Decimal(shortest):f}" if -4 <= int(shortest.partition("e")[2]) < 6 else shortest
