"""A full disk or a kill can leave an empty file in a file backend, and Pulumi then fails on it for ever."""

import contextlib
import time
from pathlib import Path
from urllib.parse import unquote

from exporter.config.project import short_name

SETTLE_SECONDS = 1  # a file that is being written is empty for far less than this


def remove_torn_files(backend_url: str, base: Path, stack: str) -> list[Path]:
    """Only the stack's half-written locks and attributes, which hold nothing. A real lock is never empty."""
    if not backend_url.startswith("file://"):
        return []
    root = base / Path(unquote(backend_url.removeprefix("file://").partition("?")[0])).expanduser() / ".pulumi"
    name = short_name(stack)
    found = [*root.glob(f"locks/**/{name}/*"), *root.glob(f"stacks/**/{name}.*.attrs")]
    if torn := list(filter(_is_empty, found)):
        time.sleep(SETTLE_SECONDS)
    torn = list(filter(_is_empty, torn))
    for file in torn:
        file.unlink(missing_ok=True)
    return torn


def _is_empty(file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return file.is_file() and file.stat().st_size == 0
    return False
