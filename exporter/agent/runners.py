"""The ways in which new files take effect: in programs that the agent runs, or through the operator's command."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from exporter.agent import admin
from exporter.agent.counters import RouteCounters
from exporter.agent.generations import Folder
from exporter.agent.keepalived import Keepalived, publish_keepalived
from exporter.agent.patching import Configuration, Patcher
from exporter.agent.programs import TIMEOUT_SECONDS, Program, complaints, find_program
from exporter.agent.validation import alerts_in
from exporter.errors import ExporterError
from exporter.targets.haproxy.backend_sections import BackendSection
from exporter.targets.haproxy.rendering import ADMIN_SOCKET, SERVER_STATE

log = logging.getLogger(__name__)

DRAIN_SECONDS = 10
MAX_OLD_PROCESSES = 8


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
        _write_server_state(folder, backends if admin.serving_pid(folder.path) else [])
        folder.activate(generation)
        publish_keepalived(folder)
        if self._command and (lines := complaints(["/bin/sh", "-c", self._command], folder.path)):
            raise ExporterError(f"the reload command failed: {' '.join(lines[-3:])}")
        self.serving = True

    def tend(self) -> None:
        """There is nothing to restart."""

    def stop(self) -> None:
        """The programs outlive the agent."""


class Supervisor:
    """Runs HAProxy. At a reload a new process takes over the sockets, and the old one ends with its connections."""

    supervised = True

    def __init__(
        self,
        folder: Folder,
        vrrp: bool,
        max_old: int = MAX_OLD_PROCESSES,
        counters: RouteCounters | None = None,
        log_pipe: int | None = None,
    ) -> None:
        self._folder, self._max_old, self._counters, self._log_pipe = folder, max_old, counters, log_pipe
        self._patcher = Patcher()
        self._program = find_program("haproxy")
        self._keepalived = Keepalived(folder) if vrrp else None
        self._active: Program | None = None
        self._draining: list[Program] = []

    @property
    def serving(self) -> bool:
        return (active := self._active) is not None and active.alive

    @property
    def vrrp_down(self) -> bool:
        return self._keepalived is not None and not self._keepalived.alive

    @property
    def old_processes(self) -> int:
        return len(self._draining)

    def holds_sockets(self) -> bool:
        return self.serving or admin.serving_pid(self._folder.path) is not None

    def load(self, generation: Path, backends: list[BackendSection], haproxy_changed: bool) -> None:
        if haproxy_changed or not self.serving:
            self._replace_haproxy(generation, backends)
        self._folder.activate(generation)
        if publish_keepalived(self._folder) and self._keepalived:
            self._keepalived.reload()

    def patch(self, running: Configuration, wanted: Configuration) -> bool:
        """Whether there was anything to change. Raises NeedsReload before it changes anything."""
        assert self._active
        if commands := self._patcher.commands(running, wanted):
            with admin.open_session(self._folder.path, self._active.pid) as session:
                for command in commands:
                    session.run(command)
        return bool(commands)

    def tend(self) -> None:
        self._draining = [each for each in self._draining if each.alive]
        while len(self._draining) > self._max_old:
            oldest = self._draining.pop(0)
            log.warning("closing the connections of old HAProxy %d, as --max-old-processes is reached", oldest.pid)
            oldest.end(2)
        if self._keepalived:
            self._keepalived.tend(wanted=self.serving)
        if self._active and self.serving and self._patcher.has_servers_to_delete:
            with admin.open_session(self._folder.path, self._active.pid) as session:
                self._patcher.delete_retired(session)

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
        _write_server_state(self._folder, backends)
        answering = admin.serving_pid(path)
        with self._reading_last_counters():
            new = self._start(generation, take_over=answering is not None)
        if self._active:
            self._active.send_signal(signal.SIGUSR1)
            self._draining.append(self._active)
        elif answering:
            log.info("took over from the HAProxy that an earlier agent left, process %d", answering)
            with contextlib.suppress(ProcessLookupError):
                os.kill(answering, signal.SIGUSR1)
        self._active, self._patcher = new, Patcher()

    def _start(self, generation: Path, take_over: bool) -> Program:
        # Not -sf: a process that cannot bind would pause the old one's listeners while it tried again.
        command = [self._program, "-db", "-f", str(generation / "haproxy.cfg")]
        new = Program(
            [*command, *(["-x", ADMIN_SOCKET] if take_over else [])], self._folder.path, output=self._log_pipe
        )
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while admin.serving_pid(self._folder.path) != new.pid:
            if not new.alive or time.monotonic() > deadline:
                new.end(0)
                alerts = " ".join(alerts_in(new.last_words())[:3])
                raise ExporterError(f"HAProxy did not start: {alerts or f'status {new.returncode}'}")
            time.sleep(0.005)
        return new

    @contextlib.contextmanager
    def _reading_last_counters(self) -> Iterator[None]:
        """Keeps a connection to the old process while the new one starts. Once told to stop, it empties its tables."""
        with contextlib.ExitStack() as stack:
            session = None
            with contextlib.suppress(OSError, admin.CommandRefused):
                if self._counters and self._active and self.serving:
                    session = stack.enter_context(admin.open_session(self._folder.path, self._active.pid))
                    session.run(admin.Command(("set", "timeout", "cli", str(TIMEOUT_SECONDS))))
            yield
            with contextlib.suppress(OSError):
                if self._counters and session:
                    self._counters.read(session)


def _write_server_state(folder: Folder, backends: list[BackendSection]) -> None:
    try:
        folder.replace(SERVER_STATE, admin.starting_state(folder.path, backends).encode())
    except OSError:
        # A full disk must not keep HAProxy down. Without the file, it finds the servers' health by checking them.
        (folder.path / SERVER_STATE).unlink(missing_ok=True)
