"""Writes new files: all of them, or none."""

import os
from collections.abc import Mapping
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
            raise ExporterError(f"{problem}; nothing was written, so repair that and run init again") from None
        raise
