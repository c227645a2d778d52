"""Finding and running other programs."""

import contextlib
import fcntl
import logging
import os
import shutil
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path

from exporter.errors import ExporterError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 300
_PIPE_BYTES = 1 << 20
_BATCH_SECONDS = 0.02
_BATCH_LINES = 20
# What HAProxy says at every reload, for each server that is down and for each section.
_REPEATED = b"from server-state after a reload"
_STOPPED = b" stopped (cumulated conns"


def find_program(name: str) -> str:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin", "/sbin"])
    if found := shutil.which(name, path=path):
        return os.path.abspath(found)
    raise ExporterError(f"{name} is not on PATH; install it")


def complaints(command: list[str], folder: Path) -> list[str] | None:
    """None if the command succeeds, else the lines that it wrote."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return [f"it did not finish in {TIMEOUT_SECONDS} s"]
    if done.returncode == 0:
        return None
    return [printable(line) for line in done.stdout.splitlines() if line.strip()] or [f"exit status {done.returncode}"]


class Program(subprocess.Popen[bytes]):
    """A child whose output goes to our log."""

    def __init__(
        self,
        command: list[str],
        folder: Path,
        variables: Mapping[str, str] | None = None,
        handles: Collection[int] = (),
        output: int | None = None,
    ) -> None:
        """It inherits `handles`. With `output`, its standard output goes there, and only its errors to our log."""
        super().__init__(
            command,
            cwd=folder,
            env=_environment() | dict(variables or {}),
            pass_fds=handles,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if output is None else output,
            stderr=subprocess.STDOUT if output is None else subprocess.PIPE,
        )
        self._name = Path(command[0]).name
        self._recent: deque[str] = deque(maxlen=_BATCH_LINES)
        self._pump = threading.Thread(target=self._forward, name=self._name, daemon=True)
        self._pump.start()

    @property
    def alive(self) -> bool:
        return self.poll() is None

    def last_words(self) -> list[str]:
        self._pump.join(1)
        return list(self._recent.copy())

    def end(self, seconds: float) -> None:
        self.terminate()
        try:
            self.wait(seconds)
        except subprocess.TimeoutExpired:
            self.kill()
            self.wait()

    def _forward(self) -> None:
        """Reads in batches: HAProxy may write a line for each of its servers, and waits while the pipe is full."""
        messages, rest = self.stderr or self.stdout, b""
        assert messages
        with messages as output:
            with contextlib.suppress(OSError):
                fcntl.fcntl(output, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            while data := os.read(output.fileno(), _PIPE_BYTES):
                *whole, rest = (rest + data).split(b"\n")
                lines = [line for line in whole if _REPEATED not in line and _STOPPED not in line]
                self._recent.extend(map(printable, lines[-_BATCH_LINES:]))
                for line in lines[:_BATCH_LINES]:
                    log.info("%s: %s", self._name, printable(line))
                if len(lines) > _BATCH_LINES:
                    log.info("%s: and %d more lines", self._name, len(lines) - _BATCH_LINES)
                time.sleep(_BATCH_SECONDS)


def _environment() -> dict[str, str]:
    """HAProxy shows its environment on the admin socket, and has no use for Consul's token."""
    return {name: value for name, value in os.environ.items() if not name.startswith("CONSUL_")}


def printable(line: bytes) -> str:
    return "".join(each if each.isprintable() else " " for each in line.decode(errors="replace")).strip()
