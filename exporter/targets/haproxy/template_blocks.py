"""The operator's template blocks. Whatever they print is escaped."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import DictLoader, TemplateSyntaxError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from exporter.errors import ExporterError
from exporter.targets.haproxy.escaping import literal, printed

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
        files = sorted(each for each in folder.iterdir() if each.suffix == ".j2" and not each.name.startswith("."))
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
        isinstance(each, nodes.TemplateData) and not each.data.strip() for each in node.nodes
    )


def _writes(keyword: str, node: nodes.Node) -> bool:
    return any(keyword in each.data for each in node.find_all(nodes.TemplateData))


def _tells_routes_apart(node: nodes.Node) -> bool:
    """Whether it reads more of `route` and `backend` than all the routes that share a backend have in common."""
    read = [each for each in node.find_all(nodes.Name) if each.name in ("route", "backend", "self")]
    common = [
        each
        for each in node.find_all(nodes.Getattr)
        if isinstance(each.node, nodes.Name) and each.attr in _COMMON.get(each.node.name, ())
    ]
    return len(read) > len(common)
