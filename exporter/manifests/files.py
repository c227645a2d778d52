"""The files that a path stands for, and their text, however an editor or a shell saved them."""

import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.model.findings import plain

_SUFFIXES = (".yaml", ".yml", ".json")

MAX_BYTES = 128 * 2**20
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


@frozen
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
        return [File(path, plain(given), _identity(status))]
    return list(_walk(path, given, _identity(status)))


def _walk(root: Path, root_name: str, identity: tuple[int, int]) -> Iterator[File]:
    seen = {identity}
    pending = _entries(root, root_name)
    while pending:
        path, name = pending.pop()
        is_manifest = path.name.lower().endswith(_SUFFIXES)
        if not is_manifest and path.is_symlink() and not os.path.exists(path):
            continue
        status = _status(path, name)
        if stat.S_ISDIR(status.st_mode) and _identity(status) not in seen:
            seen.add(_identity(status))
            pending += _entries(path, name)
        elif is_manifest and stat.S_ISREG(status.st_mode):
            yield File(path, plain(name), _identity(status))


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
            raise ExporterError(plain(f"{name}: is a link to nothing; repair it or remove it")) from None
        looked = "" if os.path.isabs(name) else f" (looked for {path.absolute()})"
        raise ExporterError(plain(f"{name}: no such file or folder{looked}; check the path")) from None
    except OSError as error:
        raise _unreadable(name, error) from None


def _unreadable(name: str, error: OSError) -> ExporterError:
    return ExporterError(plain(f"{name}: cannot be read ({error.strerror}); check the path and its permissions"))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def read_text(path: Path, name: str | None = None) -> str:
    """The text of a file. Errors call it `name`, by default its path."""
    name = name or plain(str(path))
    try:
        with path.open("rb") as stream:
            if path.stat().st_size > MAX_BYTES:
                raise _too_large(name)
            return read_stream(stream, name)
    except FileNotFoundError:
        raise ExporterError(f"{name}: no such file; check the path") from None
    except OSError as error:
        raise ExporterError(f"{name}: cannot be read ({error.strerror}); check the path and its permissions") from None


def read_stream(stream: BinaryIO, name: str) -> str:
    """The text of a stream, reading no further than the size limit."""
    return _decode_text(stream.read(MAX_BYTES + 1), name)


def _decode_text(data: bytes, name: str) -> str:
    """Text with LF line ends and no byte-order marks."""
    if len(data) > MAX_BYTES:
        raise _too_large(name)
    encoding = json.detect_encoding(data)  # It goes by the mark or the first character, as YAML does.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and b"\0" in data:
            raise ExporterError(f"{name}: is a binary file, not YAML or JSON; unpack it or leave it out") from None
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ExporterError(
            f"{name}:{line}: byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}; "
            "save the file as UTF-8"
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves a mark at the start of each part, and the DOS `copy` ends its output with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ExporterError(
            f"{name}:{line}: holds the control character U+{ord(control[0]):04X}, as a binary file or coloured "
            "terminal output would; save it as plain UTF-8 text"
        )
    return text


def _too_large(name: str) -> ExporterError:
    return ExporterError(f"{name}: is over the limit of {MAX_BYTES // 2**20} MiB for one file; split it")
