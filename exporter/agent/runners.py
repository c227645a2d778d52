"""The ways in which new files take effect: in programs that the agent runs, or through the operator's command."""

import contextlib
import logging
import os
import signal
import time
from pathlib import Path
from typing import Protocol

from exporter.agent import admin
from exporter.agent.generations import Folder
from exporter.agent.programs import TIMEOUT_SECONDS, Program, complaints, find_program
from exporter.errors import ExporterError
from exporter.targets.haproxy.backend_sections import BackendSection
from exporter.targets.haproxy.rendering import ADMIN_SOCKET, SERVER_STATE

log = logging.getLogger(__name__)

DRAIN_SECONDS = 10
RESTART_SECONDS = 1


class Runner(Protocol):
    supervised: bool

    @property
    def serving(self) -> bool: ...

    def holds_sockets(self) -> bool:
        """Whether an HAProxy, perhaps of an earlier agent, has bound the sockets of the current files."""

    def load(self, generation: Path, backends: list[BackendSection], haproxy_changed: bool) -> None:
        """Makes a validated generation the current one."""

    def tend(self) -> None: ...

    def stop(self) -> None: ...


class Commanded:
    """Someone else runs the programs. With no command, the files are only written."""

    supervised = False

    def __init__(self, folder: Folder, command: str | None) -> None:
        self._folder, self._command = folder, command
        self.serving = False

    def holds_sockets(self) -> bool:
        return True

    def load(self, generation: Path, backends: list[BackendSection], haproxy_changed: bool) -> None:
        folder = self._folder
        # Without an answer every server would look new, at every reload.
        known = backends if admin.serving_pid(folder.path) else []
        folder.replace(SERVER_STATE, admin.starting_state(folder.path, known).encode())
        folder.activate(generation)
        _publish_keepalived(folder)
        if self._command and (lines := complaints(["/bin/sh", "-c", self._command], folder.path)):
            raise ExporterError(f"the reload command failed: {' '.join(lines[-3:])}")
        self.serving = True

    def tend(self) -> None:
        """There is nothing to restart."""

    def stop(self) -> None:
        """The programs outlive the agent."""


class Supervisor:
    """Runs one HAProxy for each configuration. The next takes over its sockets, and it ends with its connections."""

    supervised = True

    def __init__(self, folder: Folder, vrrp: bool) -> None:
        self._folder = folder
        self._program = find_program("haproxy")
        self._keepalived = _Keepalived(folder) if vrrp else None
        self._active: Program | None = None
        self._draining: list[Program] = []

    @property
    def serving(self) -> bool:
        return (active := self._active) is not None and active.alive

    @property
    def vrrp_down(self) -> bool:
        return self._keepalived is not None and not self._keepalived.alive

    def holds_sockets(self) -> bool:
        return self.serving or admin.serving_pid(self._folder.path) is not None

    def load(self, generation: Path, backends: list[BackendSection], haproxy_changed: bool) -> None:
        if haproxy_changed or not self.serving:
            self._replace_haproxy(generation, backends)
        self._folder.activate(generation)
        if _publish_keepalived(self._folder) and self._keepalived:
            self._keepalived.reload()

    def tend(self) -> None:
        self._draining = [each for each in self._draining if each.alive]
        if self._keepalived:
            self._keepalived.tend(wanted=self.serving)

    def stop(self) -> None:
        # The addresses move to a peer before this host stops answering on them.
        if self._keepalived:
            self._keepalived.tend(wanted=False)
        programs = [*self._draining, *filter(None, [self._active])]
        if self._active:
            self._active.send_signal(signal.SIGUSR1)
        deadline = time.monotonic() + DRAIN_SECONDS
        while any(each.alive for each in programs) and time.monotonic() < deadline:
            time.sleep(0.02)
        for each in programs:
            each.end(2)

    def _replace_haproxy(self, generation: Path, backends: list[BackendSection]) -> None:
        path = self._folder.path
        self._folder.replace(SERVER_STATE, admin.starting_state(path, backends).encode())
        answering = admin.serving_pid(path)
        # Not -sf: a process that cannot bind would pause the old one's listeners while it tried again.
        takeover = ["-x", ADMIN_SOCKET] if answering else []
        new = Program([self._program, "-db", "-f", str(generation / "haproxy.cfg"), *takeover], path)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while admin.serving_pid(path) != new.pid:
            if not new.alive or time.monotonic() > deadline:
                new.end(0)
                alerts = [line for line in new.last_words() if "[ALERT]" in line]
                raise ExporterError(f"HAProxy did not start: {' '.join(alerts[:3]) or f'status {new.returncode}'}")
            time.sleep(0.01)
        if self._active:
            self._active.send_signal(signal.SIGUSR1)
            self._draining.append(self._active)
        elif answering:
            log.info("took over from the HAProxy that an earlier agent left, process %d", answering)
            with contextlib.suppress(ProcessLookupError):
                os.kill(answering, signal.SIGUSR1)
        self._active = new


class _Keepalived:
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


def _publish_keepalived(folder: Folder) -> bool:
    """Copies the current keepalived.conf to a path that no reload changes. True if it differs."""
    source, copy = folder.current / "keepalived.conf", folder.path / "keepalived.conf"
    if not source.exists() or (copy.exists() and copy.read_bytes() == source.read_bytes()):
        return False
    folder.replace(copy.name, source.read_bytes())
    return True
