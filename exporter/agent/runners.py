"""The ways in which new files take effect: in programs that the agent runs, or through the operator's command."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from exporter.agent.generations import Folder
from exporter.agent.haproxies import MAX_OLD_PROCESSES, Haproxies
from exporter.agent.inspection import RouteCounters
from exporter.agent.programs import Adopted, Program, complaints, find_program
from exporter.agent.revocation import CLOSE_AFTER_SECONDS, Revoker
from exporter.agent.runtime_api import Configuration, ServerStates, View, serving_pid
from exporter.errors import ExporterError
from exporter.haproxy.sections import SERVER_STATE
from exporter.haproxy.table import Socket

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1

_DRAIN_SECONDS = 10


class Runner(Protocol):
    supervised: bool

    @property
    def serving(self) -> bool: ...

    @property
    def views(self) -> list[View]:
        """One for each HAProxy process that can be asked."""

    def holds_sockets(self) -> bool:
        """Whether an HAProxy, perhaps of an earlier agent, has bound the sockets of the current files."""

    def load(self, generation: Path, wanted: Configuration | None, haproxy_changed: bool) -> None:
        """Makes a validated generation the current one. `wanted` is what it holds, if that is known."""

    def tend(self) -> None: ...

    def leave(self) -> None:
        """The programs go on, for the next agent."""

    def stop(self) -> None: ...


class Commanded:
    """Someone else runs the programs. With no command, the files are only written."""

    supervised = False

    def __init__(self, folder: Folder, command: str | None) -> None:
        self._folder, self._command = folder, command
        self.serving = False
        self.views = [View(folder.path)]

    def holds_sockets(self) -> bool:
        return True

    def load(self, generation: Path, wanted: Configuration | None, haproxy_changed: bool) -> None:
        folder = self._folder
        # Without an answer every server would look new, at every reload.
        _write_server_state(folder, ServerStates(self.views), wanted if serving_pid(folder.path) else None)
        folder.activate(generation)
        _publish_keepalived(folder)
        if self._command and (lines := complaints(["/bin/sh", "-c", self._command], folder.path)):
            raise ExporterError(f"the reload command failed: {' '.join(lines[-3:])}")
        self.serving = True

    def tend(self) -> None:
        """There is nothing to restart."""

    def leave(self) -> None:
        """The programs outlive the agent."""

    def stop(self) -> None:
        """The programs outlive the agent."""


class Supervisor:
    """Runs HAProxy and keepalived."""

    supervised = True

    def __init__(
        self,
        folder: Folder,
        vrrp: bool,
        max_old: int = MAX_OLD_PROCESSES,
        counters: RouteCounters | None = None,
        log_pipe: int | None = None,
        close_after: float = CLOSE_AFTER_SECONDS,
    ) -> None:
        self._folder = folder
        self._haproxies = Haproxies(folder.path, max_old, log_pipe, (counters or RouteCounters()).read)
        self._revoker = Revoker(lambda: self.views, close_after)
        self._keepalived = _Keepalived(folder) if vrrp else None

    @property
    def serving(self) -> bool:
        return self._haproxies.serving

    @property
    def lost_annex(self) -> bool:
        return self._haproxies.lost_annex

    @property
    def lost_sockets(self) -> list[Socket]:
        return self._haproxies.lost_sockets

    @property
    def takes_traffic(self) -> bool:
        """An earlier agent's HAProxy does until this one's has started."""
        return self.serving or self._haproxies.inherited

    @property
    def vrrp_down(self) -> bool:
        return self._keepalived is not None and not self._keepalived.alive

    @property
    def old_processes(self) -> int:
        return self._haproxies.old_processes

    @property
    def views(self) -> list[View]:
        return self._haproxies.views

    def holds_sockets(self) -> bool:
        return self._haproxies.holds_sockets()

    def load(self, generation: Path, wanted: Configuration | None, haproxy_changed: bool) -> None:
        if haproxy_changed or not self.serving:
            _write_server_state(self._folder, self._haproxies.states(), wanted)
            self._haproxies.reload(generation, wanted)
            if wanted:
                self._revoker.follow(wanted.rendered)
        self._folder.activate(generation)
        if _publish_keepalived(self._folder) and self._keepalived:
            self._keepalived.reload()

    def patch(self, wanted: Configuration, files: Callable[[], Mapping[str, str]]) -> bool:
        """Whether there was anything to change. Raises NeedsReload before it changes anything."""
        changed = self._haproxies.change(wanted, files)
        self._revoker.follow(wanted.rendered)
        return changed

    def tend(self) -> None:
        if self._keepalived:
            self._keepalived.tend(wanted=self.takes_traffic)
        self._haproxies.tend()

    def leave(self) -> None:
        self._revoker.stop()
        self._haproxies.leave()

    def stop(self) -> None:
        # The addresses move to a peer before this host stops answering on them.
        if self._keepalived:
            self._keepalived.tend(wanted=False)
        self._revoker.stop(look_again=False)
        self._haproxies.stop(_DRAIN_SECONDS)


def _write_server_state(folder: Folder, states: ServerStates, wanted: Configuration | None) -> None:
    backends = wanted.rendered.sections.values() if wanted else ()
    try:
        folder.replace(SERVER_STATE, states.file_for(backends).encode())
    except OSError:
        # A full disk must not keep HAProxy down. Without the file, it finds the servers' health by checking them.
        (folder.path / SERVER_STATE).unlink(missing_ok=True)


class _Keepalived:
    def __init__(self, folder: Folder) -> None:
        self._path = folder.path
        self._config = str(folder.path / "keepalived.conf")
        self._pid_files = main, vrrp = folder.path / "keepalived.pid", folder.path / "vrrp.pid"
        self._command = [find_program("keepalived"), "--dont-fork", "--log-console", "--no-syslog", "--vrrp"]
        self._command += ["-f", self._config, "-p", str(main), "-r", str(vrrp)]
        # An earlier agent's goes on. A new one would give the addresses, and so every connection, to a peer.
        self._process: Program | Adopted | None = self._find(main)
        self._started_at = self._reload_at = 0.0

    @property
    def alive(self) -> bool:
        return (process := self._process) is not None and process.alive

    def reload(self) -> None:
        # Until it has started, the signal would end it.
        self._reload_at = max(time.monotonic(), self._started_at + _RESTART_SECONDS)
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
        elif now > self._started_at + _RESTART_SECONDS and not self._end_leftover():
            if self._process:
                log.warning("keepalived ended with status %s; starting it again", self._process.returncode)
            self._process, self._started_at, self._reload_at = Program(self._command, self._path), now, 0

    def _end_leftover(self) -> bool:
        """Whether a part of a keepalived that was killed still runs on our files. It is told to end."""
        leftovers = [leftover for file in self._pid_files if (leftover := self._find(file))]
        for leftover in leftovers:
            leftover.send_signal(signal.SIGTERM)
        for file in () if leftovers else self._pid_files:
            # After a restart of the container its number may be another process's, and keepalived would not start.
            file.unlink(missing_ok=True)
        return bool(leftovers)

    def _find(self, pid_file: Path) -> Adopted | None:
        with contextlib.suppress(OSError, ValueError):
            pid = int(pid_file.read_text())
            if os.fsencode(self._config) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                return Adopted(pid)
        return None


def _publish_keepalived(folder: Folder) -> bool:
    """Copies the current keepalived.conf to a path that no reload changes. True if it differs."""
    current, copy = folder.current / "keepalived.conf", folder.path / "keepalived.conf"
    if not current.exists() or (copy.exists() and copy.read_bytes() == current.read_bytes()):
        return False
    folder.replace(copy.name, current.read_bytes())
    return True
