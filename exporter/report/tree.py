"""A plan as files for Git. The same plan gives the same bytes, and only files in the tree's own index are touched."""

import base64
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import yaml

from exporter.agent.programs import check_haproxy, find_program
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.certificates import Certificates
from exporter.haproxy.rendering import Rendered, RenderOptions, render_balancer
from exporter.model.keys import belongs_to_cluster
from exporter.model.published import Entry, Published
from exporter.model.settings import Settings
from exporter.pipeline import Run
from exporter.providers.haproxy import agent_manifests

_IMPORT_FILE = "consul-import.json"
_LONGEST_NAME = 150
_LONGEST_PATH = 700

_INDEX_FILE = ".service-exporter.json"
_INDEX_VERSION = 1
_RESTORE = "restore it from Git, or render into an empty folder"


def tree_files(run: Run, options: RenderOptions, checked: bool) -> tuple[dict[str, str], list[str]]:
    """The text of each file by its relative path, and the balancers' warnings."""
    plan, settings = run.plan, run.plan.settings
    files = {path: _readable(plan.values[key]) for key, path in _key_paths(plan.values).items()}
    files[_IMPORT_FILE] = _import_file(plan.entries)
    others = {
        key: entry.value
        for key, entry in run.inputs.published.entries.items()
        if not belongs_to_cluster(settings.kv_prefix, settings.cluster_id, key)
    }
    warnings = []
    for name in settings.balancers:
        rendered = render_balancer(settings.kv_prefix, name, others | plan.values, options)
        files |= {f"balancers/{name}/{file}": text for file, text in rendered.files.items()}
        unchecked = _check_with_haproxy(name, rendered) if checked and options.templates else []
        warnings += [f"balancer {name}: {warning}" for warning in (*rendered.warnings, *unchecked)]
    manifests = {
        f"{manifest['kind'].lower()}-{manifest['metadata']['name']}.yaml": manifest
        for name in settings.in_cluster_balancers
        for manifest in agent_manifests(name, settings, run.config.consul)
    }
    if manifests:
        kustomization = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization"}
        manifests["kustomization.yaml"] = kustomization | {"resources": sorted(manifests)}
    return files | {f"kubernetes/{name}": _yaml(manifest) for name, manifest in manifests.items()}, warnings


def _check_with_haproxy(balancer: str, rendered: Rendered) -> list[str]:
    """Returns warnings. It alters no file, since a tree must not depend on the host that rendered it."""
    try:
        find_program("haproxy")
    except ExporterError:
        return ["haproxy is not on PATH, so the templates' lines are unchecked; install it"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "balancers", balancer)
        folder.mkdir(parents=True)
        for name, text in rendered.files.items():
            (folder / name).write_text(text, encoding="utf-8")
        refusal = check_haproxy(folder, rendered, Certificates())
    if refusal is None:
        return []
    problems = [f"{key}: {why}" for key, why in refusal.routes.items()] or [refusal.summary]
    remedy = "Correct the attributes or the templates, or pass --no-validate if only this host is at fault."
    raise ExporterError(*(f"balancer {balancer}: {problem.rstrip('.')}. {remedy}" for problem in problems))


def _import_file(entries: Mapping[str, Entry]) -> str:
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
        path = "/".join(["consul", *(folder.replace(".json", "%2Ejson") for folder in folders), name])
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


@frozen
class Tree:
    root: Path
    files: frozenset[str] = frozenset()  # those that the last render wrote
    identity: Mapping[str, str] | None = None  # its clusterId and kvPrefix


def open_tree(root: Path) -> Tree:
    if root.exists() and not root.is_dir():
        raise ExporterError(f"--out {root} is a file; name a folder")
    if not os.path.lexists(root / _INDEX_FILE):
        return Tree(root)
    try:
        index = json.loads((root / _INDEX_FILE).read_bytes())
        if index["version"] != _INDEX_VERSION:
            raise ExporterError(f"{root} was rendered in format {index['version']}; upgrade service-exporter")
        tree = Tree(
            root,
            frozenset([*index["files"], _INDEX_FILE]),
            {field: index[field] for field in ("clusterId", "kvPrefix")},
        )
        if escaping := [name for name in tree.files if name.startswith("/") or ".." in PurePosixPath(name).parts]:
            raise ValueError(f"it lists {escaping[0]!r}, which is outside the tree")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ExporterError(f"{root / _INDEX_FILE} is damaged ({error}); {_RESTORE}") from None
    return tree


def published_in(tree: Tree) -> Published:
    """The last render's keys, which stand in for Consul."""
    if not tree.files:
        return Published()
    try:
        rows = json.loads((tree.root / _IMPORT_FILE).read_bytes())
        return Published(
            {
                row["key"]: Entry(base64.b64decode(row["value"], validate=True).decode(), int(row["flags"]))
                for row in rows
            }
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ExporterError(
            f"cannot read the leases and last good values in {tree.root / _IMPORT_FILE} ({error}); {_RESTORE}"
        ) from None


def with_index(files: Mapping[str, str], settings: Settings) -> dict[str, bytes]:
    index = {
        "version": _INDEX_VERSION,
        "clusterId": settings.cluster_id,
        "kvPrefix": settings.kv_prefix,
        "files": sorted(files),
    }
    return {name: text.encode() for name, text in {**files, _INDEX_FILE: json.dumps(index, indent=2) + "\n"}.items()}


def stale_files(tree: Tree, files: Mapping[str, bytes]) -> dict[str, str]:
    """What a render would do to each file that it would touch. Raises if one of them is not ours to touch."""
    actions: dict[str, str] = {}
    for name in sorted(files.keys() | tree.files):
        path = tree.root / name
        folders = [tree.root / parent for parent in PurePosixPath(name).parents[:-1]]
        if link := next((place for place in (*folders, path) if place.is_symlink()), None):
            raise ExporterError(f"{link} is a symbolic link, which could lead outside --out; remove it")
        if not path.exists():
            actions |= {name: "create"} if name in files else {}
        elif not path.is_file():
            raise ExporterError(f"{path} is in the way of a rendered file; move it")
        elif name not in files:
            actions[name] = "delete"
        elif path.read_bytes() != files[name]:
            if name not in tree.files:
                raise ExporterError(f"{path} was not written by render, and would be overwritten; move it")
            actions[name] = "update"
    return actions


def write_tree(tree: Tree, files: Mapping[str, bytes], actions: Mapping[str, str]) -> None:
    """Writes every new file aside first, then swaps them in by renames that are undone if one fails."""
    undo: list[Callable[[], object]] = []
    staging = None
    try:
        _make_folders(tree.root, undo)
        staging = Path(tempfile.mkdtemp(prefix=".rendering-", dir=tree.root))
        # The index goes last, so that it never names a file that is not there.
        names = sorted(actions, key=lambda name: name == _INDEX_FILE)
        for number, name in enumerate(names):
            if name in files:
                (staging / f"new-{number}").write_bytes(files[name])
        for number, name in enumerate(names):
            if actions[name] != "create":
                _move(tree.root / name, staging / f"old-{number}", undo)
            if name in files:
                _make_folders((tree.root / name).parent, undo)
                _move(staging / f"new-{number}", tree.root / name, undo)
        undo.clear()
    except OSError as error:
        raise ExporterError(
            f"cannot write {error.filename or tree.root}: {error.strerror}; the tree is unchanged"
        ) from None
    finally:
        for step in reversed(undo):
            with suppress(OSError):
                step()
        if staging:
            shutil.rmtree(staging, ignore_errors=True)
    for name in (name for name in actions if name not in files):
        with suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1]:
                (tree.root / parent).rmdir()


def _move(old: Path, new: Path, undo: list[Callable[[], object]]) -> None:
    os.replace(old, new)
    undo.append(partial(os.replace, new, old))


def _make_folders(folder: Path, undo: list[Callable[[], object]]) -> None:
    for missing in reversed([ancestor for ancestor in (folder, *folder.parents) if not ancestor.is_dir()]):
        missing.mkdir()
        undo.append(missing.rmdir)
