"""Writes files: all of them, or none."""

import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from exporter.errors import ExporterError


def write_new(root: Path, files: Mapping[str, bytes]) -> None:
    if taken := [root / name for name in files if os.path.lexists(root / name)]:
        raise ExporterError(*(f"{path} exists, and init overwrites nothing; move it away first" for path in taken))
    made: list[Path] = []
    path = root
    try:
        for name, data in files.items():
            path = root / name
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    made.append(folder)
            with path.open("xb") as file:
                made.append(path)
                file.write(data)
    except BaseException as error:
        for each in reversed(made):
            with suppress(OSError):
                (each.rmdir if each.is_dir() else each.unlink)()
        if isinstance(error, OSError):
            problem = f"cannot write {error.filename or path}: {error.strerror}"
            raise ExporterError(f"{problem}; nothing was written, so repair that and run it again") from None
        raise


def replace_files(
    root: Path, files: Mapping[str, bytes], keep: Collection[str] = (), remove: Collection[str] = ()
) -> None:
    """Nothing is replaced until every new file is on the disk. Each old one in `keep` stays as NAME.orig."""
    drafts = {name: f"{os.path.realpath(root / name)}.{os.getpid()}.new" for name in files}
    kept = {_unused(root, f"{name}.orig"): (root / name).read_bytes() for name in keep if (root / name).exists()}
    write_new(root, {drafts[name]: data for name, data in files.items()} | kept)
    for name, draft in drafts.items():
        with suppress(FileNotFoundError):
            shutil.copymode(root / name, draft)
        os.replace(draft, os.path.realpath(root / name))
    for name in remove:
        (root / name).unlink()


def _unused(root: Path, name: str) -> str:
    """An earlier copy may hold the only trace of someone's edits."""
    while os.path.lexists(root / name):
        name += ".orig"
    return name
