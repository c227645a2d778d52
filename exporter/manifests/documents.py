"""Text to documents, whether YAML, JSON or a stream of JSON objects."""

import re

from exporter.errors import ExporterError
from exporter.manifests.json_stream import parse_json
from exporter.manifests.positions import ParsedDocument, ParseError
from exporter.manifests.text import printable
from exporter.manifests.yaml_stream import parse_yaml

__all__ = ["ParsedDocument", "load_documents", "parse_documents"]

MAX_VALUES = 10_000_000
RENDER_FIRST = "render it first (helm template, kustomize build) and pass the output"
_CONFLICT = re.compile(r"\n(?:<{7}|>{7})(?=[ \n]|$)")
_LOOKS_LIKE_JSON = re.compile(r'\s*\{\s*["}]')
_LOOKS_LIKE_HTML = re.compile(r"\s*<[!?a-zA-Z]")
_TEMPLATE_ACTION = re.compile(r"\{\{|\{%")
_TEMPLATE_LINE = re.compile(r"^[ \t]*\{[{%]", re.MULTILINE)


def load_documents(text: str, name: str) -> list[ParsedDocument]:
    """The documents of a text, typed as kubectl types them. Empty and null documents are left out."""
    try:
        return parse_documents(text)
    except ParseError as error:
        raise ExporterError(printable(f"{name}:{error.line}: {_with_remedy(error, text)}")) from None
    except MemoryError:
        pass  # Leaving this block frees what was parsed, and so makes room for the message.
    raise ExporterError(f"{name}: does not fit in this process's memory; split it, or allow more")


def parse_documents(text: str) -> list[ParsedDocument]:
    """Like `load_documents`, but raises ParseError."""
    # Each value costs memory, and takes at least one of these. Counting them is far quicker than parsing.
    if len(text) > MAX_VALUES and sum(map(text.count, ("{", "[", ",", "- ", ": "))) > MAX_VALUES:
        raise ParseError(1, f"has more than the limit of {MAX_VALUES:,} values for one file; split it")
    if conflict := _CONFLICT.search("\n" + text):
        raise ParseError(text.count("\n", 0, conflict.start()) + 1, "holds a merge-conflict marker; finish the merge")
    if _LOOKS_LIKE_HTML.match(text):
        raise ParseError(1, "is HTML or XML, not YAML or JSON; if it was downloaded, fetch the raw file")
    if not _LOOKS_LIKE_JSON.match(text):
        return parse_yaml(text)
    try:
        return parse_json(text)
    except ParseError as json_error:
        # YAML in flow style starts the same way, and so do JSON objects with `---` between them.
        try:
            return parse_yaml(text)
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
    if any(line.lstrip().startswith("//") for line in lines):
        return f"{message}; remove the // comments, which neither YAML nor JSON allows"
    if message.startswith("is not valid JSON"):
        return f"{message}; fix it, or save the file again if it was cut short"
    if "\t" in lines[-1]:
        return f"{message}; indent with spaces, not tabs"
    if any("\xa0" in line for line in lines[-2:]):
        return f"{message}; replace the no-break spaces (U+00A0) with plain ones"
    return f"{message}; check the indentation and the quotes there"
