"""The files that a path stands for."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from exporter.errors import ExporterError
from exporter.manifests.text import printable

SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    """The path as the user typed it, continued into the folder."""
    identity: tuple[int, int]
    """The same for every path that reaches this file."""


def find_files(given: str, base: Path | None) -> list[File]:
    """The file itself, whatever its name, or the manifest files under a folder in a fixed order."""
    if not given or "\0" in given:
        raise ExporterError(f"{given!r} is not a path; name a manifest file, a folder, or - for standard input")
    path = (base or Path()) / os.path.expanduser(given)
    status = _status(path, given)
    if not stat.S_ISDIR(status.st_mode):
        return [File(path, printable(given), _identity(status))]
    return list(_walk(path, given, _identity(status)))


def _walk(root: Path, root_name: str, identity: tuple[int, int]) -> Iterator[File]:
    seen = {identity}
    pending = _entries(root, root_name)
    while pending:
        path, name = pending.pop()
        is_manifest = path.name.lower().endswith(SUFFIXES)
        if not is_manifest and path.is_symlink() and not os.path.exists(path):
            continue
        status = _status(path, name)
        if stat.S_ISDIR(status.st_mode) and _identity(status) not in seen:
            seen.add(_identity(status))
            pending += _entries(path, name)
        elif is_manifest and stat.S_ISREG(status.st_mode):
            yield File(path, printable(name), _identity(status))


def _entries(folder: Path, name: str) -> list[tuple[Path, str]]:
    """Last first. Hidden entries include .git, and the `..data` behind the links of a mounted ConfigMap."""
    try:
        entries = sorted(os.listdir(folder), reverse=True)
        if entries:
            os.lstat(folder / entries[0])  # A folder may allow listing and still refuse entry.
    except OSError as error:
        raise _unreadable(name, error) from None
    return [(folder / entry, os.path.join(name, entry)) for entry in entries if not entry.startswith(".")]


def _status(path: Path, name: str) -> os.stat_result:
    try:
        return path.stat()
    except FileNotFoundError:
        if path.is_symlink():
            raise ExporterError(printable(f"{name}: is a link to nothing; repair it or remove it")) from None
        looked = "" if os.path.isabs(name) else f" (looked for {path.absolute()})"
        raise ExporterError(printable(f"{name}: no such file or folder{looked}; check the path")) from None
    except OSError as error:
        raise _unreadable(name, error) from None


def _unreadable(name: str, error: OSError) -> ExporterError:
    return ExporterError(printable(f"{name}: cannot be read ({error.strerror}); check the path and its permissions"))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
