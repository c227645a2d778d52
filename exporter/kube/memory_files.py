"""Paths for keys that should not reach a disk. Python's TLS loads a private key only from a path."""

import os
import tempfile
import weakref
from contextlib import ExitStack

_OPEN_FILES = "/proc/self/fd"


class MemoryFiles:
    """This process can read them until `close`, or until `owner` is gone. Only Linux keeps them off the disk."""

    def __init__(self, owner: object) -> None:
        self.available = hasattr(os, "memfd_create") and os.path.isdir(_OPEN_FILES)
        self._cleanup = ExitStack()
        self.close = weakref.finalize(owner, self._cleanup.close)

    def add(self, content: bytes) -> str:
        if self.available:
            descriptor = os.memfd_create("service-exporter")
            path = f"{_OPEN_FILES}/{descriptor}"
        else:
            descriptor, path = tempfile.mkstemp()
            self._cleanup.callback(os.remove, path)
        self._cleanup.callback(os.close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content)
        return path
