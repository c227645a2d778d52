"""JSON objects, one after another, with the line of each object and of each item of a list."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from exporter.manifests.positions import MAX_DEPTH, MAX_ITEMS, TOO_DEEP, TOO_MANY, Layout, ParsedDocument, ParseError
from exporter.manifests.scalars import whole_if_integral

_SPACE = re.compile(r"[ \t\r\n]*")


def parse_json(text: str) -> list[ParsedDocument]:
    """Every object in the text."""
    cursor = _Cursor(text)
    documents: list[ParsedDocument] = []
    try:
        while cursor.peek():
            if len(documents) == MAX_ITEMS:
                raise ParseError(cursor.line(), TOO_MANY)
            documents.append(_document(cursor))
    except json.JSONDecodeError as error:
        raise ParseError(error.lineno, f"is not valid JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise ParseError(cursor.line(), TOO_DEEP) from None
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


def _document(cursor: _Cursor) -> ParsedDocument:
    document = ParsedDocument({}, cursor.line())
    layout = document.layouts[id(document.value)] = Layout(document.value)
    for line in cursor.members("{", "}"):
        cursor.require('"')
        key = cursor.value()
        cursor.skip(":")
        if key in layout.lines:
            document.repeats.setdefault((id(document.value), key), line)
        layout.lines[key] = line
        document.value[key] = _items(cursor, document) if key == "items" and cursor.peek() == "[" else cursor.value()
    _check_depth(document)
    return document


def _items(cursor: _Cursor, document: ParsedDocument) -> list[Any]:
    items: list[Any] = []
    layout = document.layouts[id(items)] = Layout(items)
    for index, line in enumerate(cursor.members("[", "]")):
        if index == MAX_ITEMS:
            raise ParseError(line, TOO_MANY)
        layout.lines[index] = line
        items.append(cursor.value())
    return items


def _check_depth(document: ParsedDocument) -> None:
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
    raise ParseError(document.line, TOO_DEEP)
