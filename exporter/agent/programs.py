"""The programs that the agent runs: finding, starting and adopting them, and their checks of their files."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.certificates import Certificates
from exporter.haproxy.rendering import Rendered

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 300
PIPE_BYTES = 1 << 20
_BATCH_SECONDS = 0.02
_BATCH_LINES = 20
# What HAProxy says at every reload, for each server that is down and for each section, and when a relay moves.
_ROUTINE = re.compile(rb"from server-state after a reload| stopped \(cumulated conns|/processes-\d|Server deleted")

_MAX_ALERT = 400


def find_program(name: str) -> str:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin", "/sbin"])
    if program := shutil.which(name, path=path):
        return os.path.abspath(program)
    raise ExporterError(f"{name} is not on PATH; install it")


class Program(subprocess.Popen[bytes]):
    """A child whose output goes to our log."""

    def __init__(
        self,
        command: list[str],
        folder: Path,
        variables: Mapping[str, str] | None = None,
        handles: Collection[int] = (),
        output: int | None = None,
        name: str | None = None,
        errors: int | None = None,
    ) -> None:
        """It inherits `handles`. With `output` or `errors`, that stream goes there, and only the other to our log."""
        super().__init__(
            command,
            cwd=folder,
            env=_environment() | dict(variables or {}),
            pass_fds=handles,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if output is None else output,
            stderr=errors or (subprocess.STDOUT if output is None else subprocess.PIPE),
        )
        self._name = name or Path(command[0]).name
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
            widen_pipe(output.fileno())
            while data := os.read(output.fileno(), PIPE_BYTES):
                *whole, rest = (rest + data).split(b"\n")
                lines = [line for line in whole if not _ROUTINE.search(line)]
                self._recent.extend(map(printable, lines[-_BATCH_LINES:]))
                for line in lines[:_BATCH_LINES]:
                    log.info("%s: %s", self._name, printable(line))
                if len(lines) > _BATCH_LINES:
                    log.info("%s: and %d more lines", self._name, len(lines) - _BATCH_LINES)
                time.sleep(_BATCH_SECONDS)


class Adopted:
    """A program that an earlier agent started. Its start time tells it from a later process with the same id."""

    returncode = None

    def __init__(self, pid: int) -> None:
        self.pid, self._started = pid, _start_time(pid)

    @property
    def alive(self) -> bool:
        return self._started is not None and _start_time(self.pid) == self._started

    def send_signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def end(self, seconds: float) -> None:
        for number, wait in ((signal.SIGTERM, seconds), (signal.SIGKILL, 1)):
            self.send_signal(number)
            deadline = time.monotonic() + wait
            while self.alive and time.monotonic() < deadline:
                time.sleep(0.001)


def _start_time(pid: int) -> bytes | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else fields[19]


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


def _environment() -> dict[str, str]:
    """HAProxy shows its environment on the admin socket, and has no use for Consul's token."""
    return {name: value for name, value in os.environ.items() if not name.startswith("CONSUL_")}


def widen_pipe(handle: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.fcntl(handle, fcntl.F_SETPIPE_SZ, PIPE_BYTES)


def lasting_pipe(path: Path) -> int:
    """One handle for both ends, which never waits. What a program writes between two agents stays for the second."""
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    handle = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    widen_pipe(handle)
    return handle


def printable(line: bytes) -> str:
    return "".join(char if char.isprintable() else " " for char in line.decode(errors="replace")).strip()


@frozen
class Refusal:
    summary: str
    routes: dict[str, str]  # the reason for each key
    certificates: dict[str, str]


def check_haproxy(generation: Path, rendered: Rendered, certificates: Certificates) -> Refusal | None:
    config = generation / "haproxy.cfg"
    output = complaints([find_program("haproxy"), "-c", "-f", str(config)], generation.parents[1])
    if output is None:
        return None
    alerts = [alert.replace(f"{generation}/", "") for alert in alerts_in(output)]
    lines = rendered.files["haproxy.cfg"].splitlines()
    routes: dict[str, str] = {}
    bad_certificates = {}
    for alert in alerts:
        why = f"HAProxy refuses it: {alert[:_MAX_ALERT]}"
        for name in certificates.names:
            if f"'{Path(certificates.folder or '', name)}'" in alert:
                bad_certificates[name] = why
        for section in _sections_named(alert, lines):
            if section in rendered.owners and not bad_certificates:
                routes.setdefault(rendered.owners[section], why)
    summary = " ".join(alert[:_MAX_ALERT] for alert in alerts[:3])
    return Refusal(f"haproxy -c refuses the new files: {summary}", routes, bad_certificates)


def alerts_in(output: list[str]) -> list[str]:
    """Each of HAProxy's alerts as one line. Since 3.0 an alert may go on for several, and name its file in the last."""
    messages = re.split(r"^(?=\[[A-Z]+\])", "\n".join(output), flags=re.MULTILINE)
    alerts = [" ".join(message.splitlines()) for message in messages if message.startswith("[ALERT]")]
    return [re.sub(r"^.*?\) : (config : )?", "", alert) for alert in alerts] or output


def _sections_named(alert: str, lines: list[str]) -> list[str]:
    if place := re.search(r"haproxy\.cfg:(\d+)", alert):
        heading = next((line for line in reversed(lines[: int(place[1])]) if line[:1].isalpha()), "")
        return heading.split()[1:2]
    return re.findall(r"[-\w.]+(?::[-\w.]*)+", alert)


def check_keepalived(generation: Path) -> None:
    command = [find_program("keepalived"), "-t", "-f", str(generation / "keepalived.conf")]
    if output := complaints(command, generation):
        raise ExporterError(f"keepalived -t refuses the new file: {' '.join(output[:3])}")
