"""A rendered tree on disk. It touches only the files in its own index, and a failed write changes nothing."""

import base64
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from exporter.errors import ExporterError
from exporter.model.published import Entry, Published
from exporter.model.settings import Settings
from exporter.tree.layout import IMPORT_FILE

INDEX_FILE = ".service-exporter.json"
VERSION = 1
_RESTORE = "restore it from Git, or render into an empty folder"


@dataclass(frozen=True)
class Tree:
    root: Path
    files: frozenset[str] = frozenset()  # those that the last render wrote
    identity: Mapping[str, str] | None = None  # its clusterId and kvPrefix


def open_tree(root: Path) -> Tree:
    if root.exists() and not root.is_dir():
        raise ExporterError(f"--out {root} is a file; name a folder")
    if not os.path.lexists(root / INDEX_FILE):
        return Tree(root)
    try:
        index = json.loads((root / INDEX_FILE).read_bytes())
        if index["version"] != VERSION:
            raise ExporterError(f"{root} was rendered in format {index['version']}; upgrade service-exporter")
        tree = Tree(root, frozenset([*index["files"], INDEX_FILE]), {n: index[n] for n in ("clusterId", "kvPrefix")})
        if escaping := [name for name in tree.files if name.startswith("/") or ".." in PurePosixPath(name).parts]:
            raise ValueError(f"it lists {escaping[0]!r}, which is outside the tree")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ExporterError(f"{root / INDEX_FILE} is damaged ({error}); {_RESTORE}") from None
    return tree


def published_in(tree: Tree) -> Published:
    """The last render's keys, which stand in for Consul."""
    if not tree.files:
        return Published()
    try:
        rows = json.loads((tree.root / IMPORT_FILE).read_bytes())
        return Published(
            {
                row["key"]: Entry(base64.b64decode(row["value"], validate=True).decode(), int(row["flags"]))
                for row in rows
            }
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ExporterError(
            f"cannot read the leases and last good values in {tree.root / IMPORT_FILE} ({error}); {_RESTORE}"
        ) from None


def with_index(files: Mapping[str, str], settings: Settings) -> dict[str, bytes]:
    index = {
        "version": VERSION,
        "clusterId": settings.cluster_id,
        "kvPrefix": settings.kv_prefix,
        "files": sorted(files),
    }
    return {name: text.encode() for name, text in {**files, INDEX_FILE: json.dumps(index, indent=2) + "\n"}.items()}


def stale_files(tree: Tree, files: Mapping[str, bytes]) -> dict[str, str]:
    """What a render would do to each file that it would touch. Raises if one of them is not ours to touch."""
    actions: dict[str, str] = {}
    for name in sorted(files.keys() | tree.files):
        path = tree.root / name
        folders = [tree.root / parent for parent in PurePosixPath(name).parents[:-1]]
        if link := next((each for each in (*folders, path) if each.is_symlink()), None):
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
        names = sorted(actions, key=lambda name: name == INDEX_FILE)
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


def _move(source: Path, target: Path, undo: list[Callable[[], object]]) -> None:
    os.replace(source, target)
    undo.append(partial(os.replace, target, source))


def _make_folders(folder: Path, undo: list[Callable[[], object]]) -> None:
    for each in reversed([each for each in (folder, *folder.parents) if not each.is_dir()]):
        each.mkdir()
        undo.append(each.rmdir)
