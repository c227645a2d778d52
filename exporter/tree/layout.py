"""Which files a plan becomes. The same plan always gives the same bytes."""

import base64
import hashlib
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import yaml

from exporter.model.keys import belongs_to_cluster
from exporter.model.published import Entry
from exporter.pipeline import Run
from exporter.targets.haproxy.rendering import RenderOptions, render_balancer
from exporter.tree.checking import validate

IMPORT_FILE = "consul-import.json"
_LONGEST_NAME = 150
_LONGEST_PATH = 700


def tree_files(run: Run, options: RenderOptions, checked: bool) -> tuple[dict[str, str], list[str]]:
    """The text of each file by its relative path, and the balancers' warnings."""
    plan, settings = run.plan, run.plan.settings
    files = {path: _readable(plan.values[key]) for key, path in _key_paths(plan.values).items()}
    files[IMPORT_FILE] = import_file(plan.entries)
    others = {
        key: entry.value
        for key, entry in run.inputs.published.entries.items()
        if not belongs_to_cluster(settings.kv_prefix, settings.cluster_id, key)
    }
    warnings = []
    for name in settings.balancers:
        rendered = render_balancer(settings.kv_prefix, name, others | plan.values, options)
        files |= {f"balancers/{name}/{file}": text for file, text in rendered.files.items()}
        unchecked = validate(name, rendered) if checked and options.templates else []
        warnings += [f"balancer {name}: {warning}" for warning in (*rendered.warnings, *unchecked)]
    manifests = {f"{m['kind'].lower()}-{m['metadata']['name']}.yaml": m for m in run.config.agent_manifests()}
    if manifests:
        kustomization = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization"}
        manifests["kustomization.yaml"] = kustomization | {"resources": sorted(manifests)}
    return files | {f"kubernetes/{name}": _yaml(manifest) for name, manifest in manifests.items()}, warnings


def import_file(entries: Mapping[str, Entry]) -> str:
    """In the format of `consul kv export`, one key a line so that a diff shows which."""
    rows = [
        json.dumps({"key": key, "flags": entry.flags, "value": base64.b64encode(entry.value.encode()).decode()})
        for key, entry in entries.items()
    ]
    return "[\n" + ",\n".join(rows) + "\n]\n"


def _key_paths(keys: Mapping[str, str]) -> dict[str, str]:
    """Names that every file system takes, even one that ignores case."""
    paths, taken = {}, set()
    for key in keys:
        *folders, name = map(_file_name, key.split("/"))
        # A folder never ends in .json, so no key's file is another key's folder.
        path = "/".join(["consul", *(each.replace(".json", "%2Ejson") for each in folders), name])
        if len(path) > _LONGEST_PATH or path.lower() in taken:
            path = f"consul/~other/{_digest(key)}"
        taken.add(path.lower())
        paths[key] = f"{path}.json"
    return paths


def _file_name(segment: str) -> str:
    name = quote(segment, safe="").replace("~", "%7E")
    name = "%2E" + name[1:] if name.startswith(".") else name
    name = name[:-1] + "%2E" if name.endswith(".") else name
    return name if len(name) <= _LONGEST_NAME else f"{name[:100]}~{_digest(segment)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _readable(value: str) -> str:
    try:
        return json.dumps(json.loads(value), indent=2, ensure_ascii=False).encode().decode() + "\n"
    except (ValueError, RecursionError):
        return value + "\n"


def _yaml(manifest: dict[str, Any]) -> str:
    # The round trip keeps PyYAML from writing anchors for shared objects.
    return yaml.safe_dump(json.loads(json.dumps(manifest)), sort_keys=False)
