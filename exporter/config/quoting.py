"""Finds text settings that YAML has changed for want of quotes, such as `clusterId: 007`, which reads as 7.

Pulumi hands a program only the result, so the files are read again for what was written.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic.alias_generators import to_camel

from exporter.config.project import find_project
from exporter.errors import ExporterError
from exporter.manifests.scalars import resolve_plain, whole_if_integral
from exporter.manifests.text import read_text
from exporter.model.settings import Settings

_TEXT_KEYS = (
    *(
        f"exporter:{to_camel(name)}"
        for name, field in Settings.model_fields.items()
        if not isinstance(field.default, int | float | dict)
    ),
    *("consul:datacenter", "consul:namespace", "kubernetes:context"),
)


def unquoted_values(values: Mapping[str, Any], directory: Path, stack: str) -> Iterator[str]:
    """A problem for each of `values` that is a changed reading of the stack's file or the project's."""
    try:
        project = find_project(directory)
        files = [project.file, project.stack_file(stack)] if project else []
        written = {key: node for file in files if file.is_file() for key, node in _config_nodes(file)}
    except (ExporterError, yaml.YAMLError):
        return  # Whoever read `values` from these files has either said so, or can read more than we can.
    for key in _TEXT_KEYS:
        node, given = written.get(key), values.get(key)
        if isinstance(node, yaml.ScalarNode) and not node.style and given is not None:
            read = _as_text(resolve_plain(node.value))
            if read != node.value and read == _as_text(given):
                yield (
                    f'{key}: {node.value} reads as {read}; quote it, as "{node.value}", '
                    f'or as "{read}" if the stack has already run with that'
                )


def _config_nodes(file: Path) -> Iterator[tuple[str, yaml.Node]]:
    config = _members(yaml.compose(read_text(file), yaml.BaseLoader)).get("config")
    for key, node in _members(config).items():
        yield key, _members(node).get("value") or _members(node).get("default") or node


def _members(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {str(key.value): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(whole_if_integral(value) if type(value) is float else value)
