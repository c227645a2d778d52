"""Runs nginx's stream module for UDP routes, which HAProxy cannot serve, and only while there are any.

The agent binds the sockets and lends them to nginx. So a standby can bind addresses that it does not hold, and a new
nginx reads on where the old one stopped.
"""

import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from exporter.agent.ports import bind_udp
from exporter.agent.programs import Program, find_program
from exporter.errors import ExporterError
from exporter.targets.haproxy.merge import Socket

log = logging.getLogger(__name__)

NGINX_CONF = "nginx.conf"
RESTART_SECONDS = 1
_START_SECONDS = 30


class UdpProxy:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sockets: dict[Socket, socket.socket] = {}
        self._command: list[str] = []
        self._text: str | None = None  # of the file that should be running
        self._served: list[Socket] = []
        self._active: Program | None = None
        self._ending: list[Program] = []
        self._started_at = 0.0
        self.problem: str | None = None
        self._end_strays()

    def reserve(self, wanted: Collection[Socket]) -> dict[Socket, str]:
        """Binds what is wanted. Returns what cannot be served, and why."""
        try:
            self._command = self._command or (_nginx_command(self._folder) if wanted else [])
        except ExporterError as error:
            return dict.fromkeys(wanted, str(error))
        blocked = {}
        for place in set(wanted) - self._sockets.keys():
            try:
                self._sockets[place] = bind_udp(place)
            except OSError as error:
                blocked[place] = f"this host cannot bind it ({error.strerror}); use another port"
        return blocked

    def serve(self, text: str | None, sockets: list[Socket]) -> None:
        """`text` is the file that the current generation has, if any."""
        if text != self._text:
            self._text, self._served = text, sockets
            self._replace()
        for place in self._sockets.keys() - set(sockets):
            self._sockets.pop(place).close()

    def tend(self) -> None:
        ended = [each for each in (self._active, *self._ending) if each and not each.alive]
        self._ending = [each for each in self._ending if each not in ended]
        if self._active and self._active in ended:
            log.warning("nginx ended with status %s; starting it again", self._active.returncode)
            self._active = None
        if ended:
            self._end_strays()
        if self._text and not self._active and time.monotonic() > self._started_at + RESTART_SECONDS:
            self._replace()

    def stop(self) -> None:
        for each in filter(None, [self._active, *self._ending]):
            each.end(2)

    def _replace(self) -> None:
        """The old nginx goes even if the new one fails, because it may serve what is now restricted."""
        old, self._active, self.problem = self._active, None, None
        try:
            self._active = self._start() if self._text else None
        except (ExporterError, OSError) as error:
            self.problem = f"UDP is not served: {error}"
        if old:
            old.terminate()
            self._ending.append(old)

    def _start(self) -> Program:
        self._started_at = time.monotonic()
        handles = [self._sockets[place].fileno() for place in self._served]
        command = [*self._command, "-c", str(self._folder / "current" / NGINX_CONF)]
        # This variable is how nginx hands its sockets to a new binary.
        new = Program(command, self._folder, {"NGINX": "".join(f"{each};" for each in handles)}, handles)
        while not any(parent == new.pid for _, parent in self._processes()):
            if not new.alive or time.monotonic() > self._started_at + _START_SECONDS:
                new.end(0)
                raise ExporterError(f"nginx did not start: {' '.join(new.last_words()[-2:])}")
            time.sleep(0.01)
        return new

    def _end_strays(self) -> None:
        """The worker of a killed nginx, or the nginx of a killed agent, would go on serving its old routes."""
        masters = {each.pid for each in (self._active, *self._ending) if each}
        for pid, parent in self._processes():
            if masters.isdisjoint((pid, parent)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def _processes(self) -> Iterator[tuple[int, int]]:
        """The id and parent of each nginx that runs in the agent's folder."""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                found = re.match(rb"\d+ \(nginx\) [^Z] (\d+)", Path("/proc", pid, "stat").read_bytes())
                if found and self._folder.samefile(f"/proc/{pid}/cwd"):
                    yield int(pid), int(found[1])


def _nginx_command(folder: Path) -> list[str]:
    try:
        program = find_program("nginx")
    except ExporterError:
        raise ExporterError("UDP needs nginx; install the packages nginx and libnginx-mod-stream") from None
    built = subprocess.run([program, "-V"], capture_output=True, text=True, timeout=_START_SECONDS).stderr
    settings = ""
    if "--with-stream=dynamic" in built:
        modules = next(iter(re.findall(r"--modules-path=(\S+)", built)), "/usr/lib/nginx/modules")
        if not (module := Path(modules, "ngx_stream_module.so")).exists():
            raise ExporterError(f"UDP needs {module}; install the package libnginx-mod-stream")
        settings += f"load_module {module};"
    if os.geteuid() == 0:
        settings += "user root;"  # The DaemonSet's container may not change its user.
    return [program, "-p", str(folder), "-e", "stderr", "-g", settings]
