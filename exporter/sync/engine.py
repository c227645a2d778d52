"""Runs the Pulumi CLI under supervision, and turns its failures into one line each."""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, TypeVar

from exporter.errors import ExporterError
from exporter.sync.torn_files import remove_torn_files

log = logging.getLogger(__name__)

T = TypeVar("T")

BEAT_SECONDS = 0.2
MOST_ERRORS = 5
_LAUNCHER = Path(__file__).with_name("launcher.py")
_LOCK = re.compile(r"created by (.*)@(\S+) \(pid (\d+)\) at (\S+)")
_TORN_FILES = {
    "failed to load checkpoint: EOF": "an empty *.attrs file in the backend's .pulumi/stacks; delete it",
    "unexpected end of JSON input": (
        "an empty file in the backend's .pulumi/locks; free some space, then delete it or run `pulumi cancel`"
    ),
}
_REMEDIES = {
    "passphrase must be set": "Pulumi needs the stack's passphrase; set PULUMI_CONFIG_PASSPHRASE or its _FILE",
    "incorrect passphrase": "Pulumi refused the stack's passphrase; correct PULUMI_CONFIG_PASSPHRASE",
    "PULUMI_ACCESS_TOKEN must be set": "Pulumi has no backend; set PULUMI_BACKEND_URL, or run `pulumi login`",
}


@dataclass(frozen=True)
class Lock:
    user: str
    host: str
    pid: int
    taken: datetime


class StackLocked(ExporterError):
    def __init__(self, stack: str, locks: Sequence[Lock]) -> None:
        holders = ", ".join(f"{each.user}@{each.host} (pid {each.pid}) since {each.taken}" for each in locks)
        super().__init__(
            f"the stack {stack} is locked by {holders or 'another update'}. Wait for it to end; "
            f"if it is dead, run `pulumi cancel --stack {stack}`."
        )
        self.locks = locks  # empty if the backend does not say


class StackMissing(ExporterError):
    pass


class TornFile(ExporterError):
    """The backend holds a file that was only half written."""


class UpdateFailed(ExporterError):
    pass


class Supervision:
    """Who decides whether a command that takes the stack's lock may start, and go on."""

    silence_seconds: float = 0  # how long the engine outlives a frozen supervisor; 0: for ever
    grace_seconds: float = 30  # how long it has to save the state, once its supervisor is gone
    interrupted = False  # set to end the update in good order
    removes_torn_files = False
    updating = False  # while such a command runs

    def starting(self, pid: int) -> None:
        """Raise, and the engine never starts."""

    def may_continue(self) -> bool:
        return True

    def ended(self, pid: int, locked_out: bool) -> None:
        """Unless it was locked out it may have left its lock, even after a success: releasing it can fail."""


@dataclass(frozen=True)
class Engine:
    stack: str
    directory: Path
    supervision: Supervision

    def read(self, *args: str) -> bytes:
        """For commands that take no lock."""
        return self._past_torn_files(lambda: self._read(*args))

    def write(self, args: Sequence[str], variables: Mapping[str, str] | None = None) -> str:
        return self._past_torn_files(lambda: self._write(args, variables))

    def _past_torn_files(self, command: Callable[[], T]) -> T:
        """Pulumi meets such a file before it changes anything, so the command can simply be run again."""
        try:
            return command()
        except TornFile:
            if not self.supervision.removes_torn_files:
                raise
            backend = json.loads(self._read("whoami", "--json"))["url"]
            if not (removed := remove_torn_files(backend, self.directory, self.stack)):
                raise
        log.warning("removed %s, which a full disk or a killed run left empty", ", ".join(map(str, removed)))
        return command()

    def _read(self, *args: str) -> bytes:
        done = subprocess.run(
            [find_pulumi(), *args, "--non-interactive"],
            cwd=self.directory,
            env=_environment({}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            raise self._failure(done.returncode, done.stderr.decode(errors="replace"))
        return done.stdout

    def _write(self, args: Sequence[str], variables: Mapping[str, str] | None) -> str:
        boss = self.supervision
        launcher = [sys.executable, "-I", "-S", str(_LAUNCHER), str(boss.silence_seconds), str(boss.grace_seconds)]
        # A file, since a plugin that outlived a killed engine would hold a pipe open.
        # And a folder, since the Kubernetes provider leaves a copy of the kubeconfig behind in each run.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            process = subprocess.Popen(
                [*launcher, find_pulumi(), "--non-interactive", "--color=never", *args],
                cwd=self.directory,
                env=_environment({"TMPDIR": scratch, **(variables or {})}),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                process_group=0,  # or Ctrl-C would reach it twice, and the second makes it drop the state
            )
            assert process.stdin
            try:
                boss.updating = True
                boss.starting(process.pid)
                self._supervise(process, process.stdin)
            finally:
                process.stdin.close()
                process.wait()
                boss.updating = False
            output.seek(0)
            text = output.read().decode(errors="replace")
        failure = self._failure(process.returncode, text) if process.returncode else None
        boss.ended(process.pid, isinstance(failure, StackLocked))
        if failure:
            raise failure
        return text

    def _supervise(self, process: "subprocess.Popen[bytes]", beats: IO[bytes]) -> None:
        told = False
        while process.returncode is None and self.supervision.may_continue():
            with contextlib.suppress(BrokenPipeError):
                beats.write(b".")
            if self.supervision.interrupted and not told:
                process.send_signal(signal.SIGINT)
                told = True
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(BEAT_SECONDS)

    def _failure(self, code: int, output: str) -> ExporterError:
        if "the stack is currently locked by" in output or "[409] Conflict" in output:
            locks = [Lock(u, h, int(pid), datetime.fromisoformat(at)) for u, h, pid, at in _LOCK.findall(output)]
            return StackLocked(self.stack, locks)
        if re.search(r"^error: no stack named", output, re.MULTILINE):
            return StackMissing(f"the stack {self.stack} is not in Pulumi's backend; check PULUMI_BACKEND_URL")
        if self.supervision.interrupted or not self.supervision.may_continue():
            return ExporterError("the update was interrupted; the next run finishes it")
        if code < 0:
            return ExporterError(f"Pulumi was killed by {signal.Signals(-code).name}; check its memory, and run again")
        errors = errors_in(output)
        for sign, remedy in _TORN_FILES.items():
            if "Diagnostics:" not in output and any(sign in each for each in errors):
                return TornFile(f"a full disk or a killed run left {remedy}")
        for sign, remedy in _REMEDIES.items():
            if any(sign in each for each in errors):
                return ExporterError(remedy)
        shown = errors[:MOST_ERRORS] or [" ".join(output.split())[-300:] or f"exit status {code}"]
        return UpdateFailed(*(f"Pulumi failed: {each.rstrip('.')}. Correct that, and run again." for each in shown))


def errors_in(output: str) -> list[str]:
    """Each error of the closing diagnostics once, on one line, after the resource that it is about."""
    errors, subject = [], ""
    diagnostics = re.split(r"^(?:Outputs|Resources):$", output.rpartition("\nDiagnostics:\n")[2], flags=re.MULTILINE)
    for block in re.split(r"^(?=  \S.*:$| *(?:error|warning): )", diagnostics[0], flags=re.MULTILINE):
        text = " ".join(block.split())
        if heading := re.match(r"  (\S+) \((.*)\):$", block, re.MULTILINE):
            subject = "" if heading[1] == "pulumi:pulumi:Stack" else f"{heading[2]}: "
        elif text.startswith("error: ") and text != "error: update failed":
            errors.append(subject + text.removeprefix("error: ")[:500])
    return list(dict.fromkeys(errors))


def find_pulumi() -> str:
    if found := shutil.which("pulumi"):
        return os.path.abspath(found)
    raise ExporterError("the Pulumi CLI is not on PATH; install it, or use `service-exporter plan`, which needs none")


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    # An inline program has no virtualenv, so the provider of statuses would get whichever python3 is on PATH.
    environment = {**os.environ, "PULUMI_PYTHON_CMD": sys.executable, "PULUMI_SKIP_UPDATE_CHECK": "true", **variables}
    if paths := environment.get("KUBECONFIG"):
        # Providers run in the project's folder, and must find the file that we read.
        absolute = (os.path.abspath(os.path.expanduser(each)) for each in paths.split(os.pathsep) if each)
        environment["KUBECONFIG"] = os.pathsep.join(absolute)
    return environment
