"""The built-in templates and the operator's blocks. Whatever either prints stays one word of HAProxy's file."""

import re
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import DictLoader, Environment, PackageLoader, StrictUndefined, TemplateSyntaxError, Undefined, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from exporter.errors import ExporterError
from exporter.haproxy.slots import StickyCounters, counters_beside
from exporter.haproxy.words import format_word, word

# HAProxy reads these as syntax however they are quoted.
_SYNTAX = re.compile(r"[-!].*|[{}]|if|unless|or|\|\|", re.IGNORECASE)


class UnsafeValue(ValueError):
    """No escaping would make HAProxy take this value as text."""


class Literal(str):
    """Text for a place where HAProxy does not expand `%`."""


def printed(value: Any) -> str:
    """What `{{ value }}` writes in an operator's template: one word, or one for each item of a list."""
    if isinstance(value, list | tuple) and value:
        return " ".join(map(printed, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        value = str(value)
    if value is None or isinstance(value, Undefined):
        raise UnsafeValue("the template prints a value that is not set")
    if not isinstance(value, str) or not value:
        raise UnsafeValue(f"the template prints {value!r:.60}, which is empty or not text")
    if not value.isprintable():
        raise UnsafeValue(f"the template prints {value!r:.60}, which holds a line break or control character")
    if _SYNTAX.fullmatch(value):
        raise UnsafeValue(f"the template prints {value!r:.60}, which HAProxy would take for a flag or keyword")
    return word(value) if isinstance(value, Literal) else format_word(value)


def literal(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return Literal(value) if isinstance(value, str) else value


class _BuiltIn(Environment):
    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        """Jinja walks them at each import of each backend's template, which is slow in its own ChainMap."""
        return {**self.globals, **(d or {})}


_environment = _BuiltIn(
    loader=PackageLoader("exporter.haproxy"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_environment.filters["word"] = word


def render_template(template: str, /, **variables: Any) -> str:
    return _environment.get_template(template).render(variables)


@cache
def template_text(template: str) -> str:
    """Of a file that is used as it is."""
    return (Path(__file__).parent / "templates" / template).read_text(encoding="utf-8")


BLOCKS = ("global", "defaults", "frontend", "backend")
_BASE = "".join(f"{{% if section == '{name}' %}}{{% block {name} %}}{{% endblock %}}{{% endif %}}" for name in BLOCKS)
# The built-in blocks are empty, and an empty value may not be printed.
_SUPER = re.compile(r"\{\{-?\s*super\(\)\s*-?\}\}")
_COMMON = {"route": ("kind", "namespace", "cluster"), "backend": ("mode", "service", "port")}


class BlockFailed(Exception):
    """A block cannot be rendered with these values."""


class Block(NamedTuple):
    lines: tuple[str, ...] = ()
    used: frozenset[str] = frozenset()  # the attributes that it looked at


class _Attributes(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._used.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def read_templates(folder: Path | None) -> dict[str, str]:
    """The text of each `*.j2` file, by name."""
    if folder is None:
        return {}
    try:
        files = sorted(path for path in folder.iterdir() if path.suffix == ".j2" and not path.name.startswith("."))
        return {file.name: file.read_text(encoding="utf-8") for file in files}
    except (OSError, UnicodeError) as error:
        raise ExporterError(f"cannot read the templates in {folder}: {error}; give a folder of *.j2 files") from None


class Overrides:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = dict(texts)
        chain, parent = {"0": _BASE}, "0"
        environment = ImmutableSandboxedEnvironment(loader=DictLoader(chain), finalize=printed)
        environment.filters["literal"] = literal
        self._files: dict[str, str] = {}
        self.allows_sharing = True  # false once the lines of a backend may depend on which route uses it
        self._tracked: set[int] = set()
        for file, text in sorted(texts.items()):
            name = str(len(chain))
            chain[name] = f"{{% extends '{parent}' %}}{_SUPER.sub('', text)}"
            try:
                self._note_blocks(file, environment.parse(text))
                environment.get_template(name)
            except TemplateSyntaxError as error:
                raise ExporterError(f"template {file}, line {error.lineno}: {error.message}") from None
            parent = name
        self._template = environment.get_template(parent)

    @property
    def sticky_counters(self) -> StickyCounters:
        return counters_beside(self._tracked)

    @property
    def allows_common_rules(self) -> bool:
        """In a second `defaults` section. The operator's block may start sections, so it cannot be repeated."""
        return "defaults" not in self._files and self.sticky_counters.namespace is not None

    @property
    def sees_attributes(self) -> bool:
        return "frontend" in self._files or "backend" in self._files

    def render(self, section: str, attributes: Mapping[str, Any], **variables: Any) -> Block:
        if section not in self._files:
            return Block()
        watched = _Attributes(attributes)
        try:
            text = self._template.render(section=section, attributes=watched, **variables)
        except Exception as error:  # a template may do anything to a tenant's value, such as divide by it
            reason = " ".join(str(error).split())[:200]
            raise BlockFailed(f"block {section} of {self._files[section]}: {reason}") from None
        return Block(tuple(line.strip() for line in text.splitlines() if line.strip()), frozenset(watched._used))

    def _note_blocks(self, file: str, tree: nodes.Template) -> None:
        choices = f"one of {', '.join(BLOCKS)}"
        for node in tree.body:
            self._tracked.update(number for number in range(3) if _writes(f"track-sc{number}", node))
            # The agent counts the routes of a shared backend with the sticky counter sc2.
            self.allows_sharing &= not _writes("track-sc2", node)
            if not isinstance(node, nodes.Block) or node.name == "backend":
                self.allows_sharing &= not _tells_routes_apart(node) and not _writes("stick-table", node)
            if isinstance(node, nodes.Block):
                if node.name not in BLOCKS:
                    raise ExporterError(f"template {file}: there is no block {node.name}; use {choices}")
                if self._files.setdefault(node.name, file) != file:
                    raise ExporterError(f"template {file}: {self._files[node.name]} has block {node.name}; keep one")
            elif not isinstance(node, nodes.Assign) and not _is_blank(node):
                raise ExporterError(
                    f"template {file}, line {node.lineno}: this is outside a block; put it in {choices}"
                )


def _is_blank(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Output) and all(
        isinstance(child, nodes.TemplateData) and not child.data.strip() for child in node.nodes
    )


def _writes(keyword: str, node: nodes.Node) -> bool:
    return any(keyword in text.data for text in node.find_all(nodes.TemplateData))


def _tells_routes_apart(node: nodes.Node) -> bool:
    """Whether it reads more of `route` and `backend` than all the routes that share a backend have in common."""
    read = [variable for variable in node.find_all(nodes.Name) if variable.name in ("route", "backend", "self")]
    common = [
        access
        for access in node.find_all(nodes.Getattr)
        if isinstance(access.node, nodes.Name) and access.attr in _COMMON.get(access.node.name, ())
    ]
    return len(read) > len(common)
