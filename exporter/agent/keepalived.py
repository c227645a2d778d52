"""Runs keepalived, which holds the balancer's addresses."""

import contextlib
import logging
import os
import signal
import time
from pathlib import Path

from exporter.agent.generations import Folder
from exporter.agent.programs import Program, find_program

log = logging.getLogger(__name__)

RESTART_SECONDS = 1


class Keepalived:
    def __init__(self, folder: Folder) -> None:
        self._path = folder.path
        self._config = str(folder.path / "keepalived.conf")
        self._pid_file = folder.path / "keepalived.pid"
        self._command = [find_program("keepalived"), "--dont-fork", "--log-console", "--no-syslog", "--vrrp"]
        self._command += ["-f", self._config, "-p", str(self._pid_file), "-r", str(folder.path / "vrrp.pid")]
        self._process: Program | None = None
        self._started_at = self._reload_at = 0.0

    @property
    def alive(self) -> bool:
        return (process := self._process) is not None and process.alive

    def reload(self) -> None:
        # Until it has started, the signal would end it.
        self._reload_at = max(time.monotonic(), self._started_at + RESTART_SECONDS)
        self.tend(wanted=True)

    def tend(self, wanted: bool) -> None:
        now = time.monotonic()
        if not wanted:
            if self._process:
                self._process.end(5)
            self._process = None
        elif self._process and self._process.alive:
            if 0 < self._reload_at <= now:
                self._reload_at = 0
                self._process.send_signal(signal.SIGHUP)
        elif now > self._started_at + RESTART_SECONDS and not self._end_leftover():
            if self._process:
                log.warning("keepalived ended with status %s; starting it again", self._process.returncode)
            self._process, self._started_at, self._reload_at = Program(self._command, self._path), now, 0

    def _end_leftover(self) -> bool:
        """Whether a keepalived of an earlier agent still runs on our files. It is told to end."""
        found = False
        for file in (self._pid_file, self._path / "vrrp.pid"):
            with contextlib.suppress(OSError, ValueError):
                pid = int(file.read_text())
                if os.fsencode(self._config) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                    os.kill(pid, signal.SIGTERM)
                    found = True
            if not found:
                # After a restart of the container its number may be another process's, and keepalived would not start.
                file.unlink(missing_ok=True)
        return found


def publish_keepalived(folder: Folder) -> bool:
    """Copies the current keepalived.conf to a path that no reload changes. True if it differs."""
    source, copy = folder.current / "keepalived.conf", folder.path / "keepalived.conf"
    if not source.exists() or (copy.exists() and copy.read_bytes() == source.read_bytes()):
        return False
    folder.replace(copy.name, source.read_bytes())
    return True
