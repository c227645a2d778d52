"""Paths for keys that must not reach a disk. Python's TLS loads a private key only from a path."""

import os
import weakref

_OPEN_FILES = "/proc/self/fd"


class MemoryFiles:
    """This process can read them for as long as `owner` lives."""

    def __init__(self, owner: object) -> None:
        self.available = hasattr(os, "memfd_create") and os.path.isdir(_OPEN_FILES)
        self._descriptors: list[int] = []
        weakref.finalize(owner, self._close)

    def add(self, content: bytes) -> str:
        self._descriptors.append(descriptor := os.memfd_create("service-exporter"))
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content)
        return f"{_OPEN_FILES}/{descriptor}"

    def _close(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)
