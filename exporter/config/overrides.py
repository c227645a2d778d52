"""`--set key=value`."""

from collections.abc import Mapping, Sequence
from typing import Any

from exporter.errors import ExporterError
from exporter.manifests.documents import load_documents


def with_overrides(values: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A key is under `exporter:` unless it names a namespace. Dots reach into a mapping."""
    result = dict(values)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not key or not equals:
            raise ExporterError(f"--set {override!r:.80}: write key=value, such as --set clusterId=prod")
        name, *path = key.strip().split(".")
        name = name if ":" in name else f"exporter:{name}"
        result[name] = _set_path(result.get(name), path, _value(text, key))
    return result


def _value(text: str, key: str) -> Any:
    """A bare scalar stays text, as it does on its way from Pulumi: each setting converts its own."""
    is_template = text.lstrip().startswith("{{")
    structured = (
        text.lstrip().startswith(("[", "{", '"', "'", "- ")) or ": " in text or "\n" in text or text in ("null", "~")
    )
    if is_template or not structured:
        return text
    documents = load_documents(text, f"--set {key}")
    return documents[0].value if documents else None


def _set_path(current: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    mapping = current if isinstance(current, dict) else {}
    return mapping | {path[0]: _set_path(mapping.get(path[0]), path[1:], value)}
