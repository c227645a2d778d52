"""Runs the Pulumi CLI on one stack under supervision, reads its state, and words its failures."""

import contextlib
import fcntl
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import unquote

from pydantic_core import from_json

from exporter.declare.state import State, our_outputs, parse_state
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.snapshots import overlay_paths
from exporter.model.resources import SecretInput
from exporter.stack_config import ORGANIZATION, Config, find_project, load_config, overridden_config, short_name

SETTLE_SECONDS = 1  # a file that is being written is empty for far less than this


def remove_torn_files(backend_url: str, base: Path, stack: str) -> list[Path]:
    """Only the stack's half-written locks and attributes, which hold nothing. A real lock is never empty."""
    if not backend_url.startswith("file://"):
        return []
    root = base / Path(unquote(backend_url.removeprefix("file://").partition("?")[0])).expanduser() / ".pulumi"
    name = short_name(stack)
    files = [*root.glob(f"locks/**/{name}/*"), *root.glob(f"stacks/**/{name}.*.attrs")]
    if torn := list(filter(_is_empty, files)):
        time.sleep(SETTLE_SECONDS)
    torn = list(filter(_is_empty, torn))
    for file in torn:
        file.unlink(missing_ok=True)
    return torn


def _is_empty(file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return file.is_file() and file.stat().st_size == 0
    return False


log = logging.getLogger(__name__)

T = TypeVar("T")

BEAT_SECONDS = 0.2
MOST_ERRORS = 5
_READ_NICENESS = 10
_PIPE_BYTES = 2**20  # the most that Linux grants by default
_LAUNCHER = Path(__file__).with_name("launcher.py")
_PLAIN_FOLDER = re.compile(r"file://(/[^?%#]*)")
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


@frozen
class Lock:
    user: str
    host: str
    pid: int
    taken: datetime


class StackLocked(ExporterError):
    def __init__(self, stack: str, locks: Sequence[Lock]) -> None:
        holders = ", ".join(f"{lock.user}@{lock.host} (pid {lock.pid}) since {lock.taken}" for lock in locks)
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

    def inherited_descriptors(self) -> tuple[int, ...]:
        """Files that stay open until the engine has ended, even if this process is killed."""
        return ()

    def confirm(self) -> None:
        """Raises if the plan must not be carried out after all. The engine asks once it has the stack's lock."""

    def may_continue(self) -> bool:
        return True

    def ended(self, pid: int, locked_out: bool) -> None:
        """Unless it was locked out it may have left its lock, even after a success: releasing it can fail."""


@frozen
class Engine:
    stack: str
    directory: Path
    supervision: Supervision

    def read(self, *args: str) -> bytes:
        """For commands that take no lock."""
        return self._past_torn_files(lambda: self._read(*args))

    def write(self, args: Sequence[str], variables: Mapping[str, str] | None = None) -> str:
        return self._past_torn_files(lambda: self._write(args, variables))

    def show(self, args: Sequence[str], variables: Mapping[str, str]) -> bool:
        """For a command that takes no lock, and whose output is for the user. Returns whether it succeeded."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            environment = _environment({"TMPDIR": scratch, **variables})
            command = [find_pulumi(), *args, "--non-interactive"]
            return subprocess.call(command, cwd=self.directory, env=environment, stdin=subprocess.DEVNULL) == 0

    def backend(self) -> str:
        """Its URL. For Pulumi Cloud that is a web page's, or empty."""
        return str(json.loads(self._read("whoami", "--json")).get("url", ""))

    def check_unlocked(self) -> None:
        """Raises StackLocked while an update runs. Pulumi tells that only to another, so this refreshes nothing."""
        try:
            self.write(["refresh", "--stack", self.stack, "--yes", "--skip-preview", "--target=urn:**::nothing"])
        except (StackMissing, UpdateFailed) as error:
            # A stack that has never been updated refuses any target, once it has the lock.
            if isinstance(error, UpdateFailed) and "snapshot was nil" not in str(error):
                raise

    def _past_torn_files(self, command: Callable[[], T]) -> T:
        """Pulumi meets such a file before it changes anything, so the command can simply be run again."""
        try:
            return command()
        except TornFile:
            if not self.supervision.removes_torn_files:
                raise
            if not (removed := remove_torn_files(self.backend(), self.directory, self.stack)):
                raise
        log.warning("removed %s, which a full disk or a killed run left empty", ", ".join(map(str, removed)))
        return command()

    def _read(self, *args: str) -> bytes:
        with (
            subprocess.Popen(
                [find_pulumi(), *args, "--non-interactive"],
                cwd=self.directory,
                env=_environment({}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            ) as process,
            ThreadPoolExecutor(1) as pool,
        ):
            assert process.stdout and process.stderr
            # The cluster is read meanwhile, which is the more urgent. Planning then leaves this a core to itself.
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _READ_NICENESS)
            # While another thread plans, each read waits 5 ms for its turn, and `communicate` reads 32 kB at a time.
            with contextlib.suppress(OSError, AttributeError):  # Only Linux has it.
                fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            try:
                errors = pool.submit(process.stderr.read)
                output = process.stdout.read()
                process.wait()
            finally:
                process.kill()
        if process.returncode:
            raise self._failure(process.returncode, errors.result().decode(errors="replace"))
        return output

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
                pass_fds=boss.inherited_descriptors(),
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
        told, pool = False, ThreadPoolExecutor(1)
        ending = pool.submit(process.wait)  # With a timeout of its own it would poll, and notice the end late.
        pool.shutdown(wait=False)
        while not ending.done() and self.supervision.may_continue():
            with contextlib.suppress(BrokenPipeError):
                beats.write(b".")
            if self.supervision.interrupted and not told:
                process.send_signal(signal.SIGINT)
                told = True
            wait([ending], BEAT_SECONDS)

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
            if "Diagnostics:" not in output and any(sign in error for error in errors):
                return TornFile(f"a full disk or a killed run left {remedy}")
        for sign, remedy in _REMEDIES.items():
            if any(sign in error for error in errors):
                return ExporterError(remedy)
        shown = errors[:MOST_ERRORS] or [" ".join(output.split())[-300:] or f"exit status {code}"]
        return UpdateFailed(*(f"Pulumi failed: {error.rstrip('.')}. Correct that, and run again." for error in shown))


def errors_in(output: str) -> list[str]:
    """Each error of the closing diagnostics once, on one line, after the resource that it is about."""
    errors, subject = [], ""
    diagnostics = re.split(r"^(?:Outputs|Resources):$", output.rpartition("\nDiagnostics:\n")[2], flags=re.MULTILINE)
    for block in re.split(r"^(?=  \S.*:$| *(?:error|warning): )", diagnostics[0], flags=re.MULTILINE):
        text = " ".join(block.split())
        if heading := re.match(r"  (\S+) \((.*)\):$", block, re.MULTILINE):
            subject = "" if heading[1] == "pulumi:pulumi:Stack" else f"{heading[2]}: "
        elif text.startswith("error: ") and text not in ("error: update failed", "error: preview failed"):
            errors.append(subject + text.removeprefix("error: ")[:500])
    return list(dict.fromkeys(errors))


def find_pulumi() -> str:
    if program := shutil.which("pulumi"):
        return os.path.abspath(program)
    raise ExporterError("the Pulumi CLI is not on PATH; install it, or use `service-exporter plan`, which needs none")


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    # An inline program has no virtualenv, so the provider of statuses would get whichever python3 is on PATH.
    environment = {**os.environ, "PULUMI_PYTHON_CMD": sys.executable, "PULUMI_SKIP_UPDATE_CHECK": "true", **variables}
    if paths := environment.get("KUBECONFIG"):
        # Providers run in the project's folder, and must find the file that we read.
        absolute = (os.path.abspath(os.path.expanduser(path)) for path in paths.split(os.pathsep) if path)
        environment["KUBECONFIG"] = os.pathsep.join(absolute)
    return environment


SECRET_SIGNATURE = "4dabf18193072939515e22adb298388d"  # the field that marks an encrypted value in a state


def read_state(engine: Engine) -> State:
    return read_export(engine)[1]


def read_export(engine: Engine) -> tuple[Mapping[str, Any], State]:
    """The state as Pulumi prints it, and as we read it."""
    try:
        exported = _local_export(engine) or from_json(engine.read("stack", "export", "--stack", engine.stack))
        return exported, parse_state(exported)
    except StackMissing:
        _check_account(engine)
        return {}, State(exists=False)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ExporterError(
            f"cannot read the state of {engine.stack}; see what `pulumi stack export --stack {engine.stack}` prints"
        ) from None


def _local_export(engine: Engine) -> Mapping[str, Any] | None:
    """The CLI spends a second of CPU on a large state, only to print its file again. Anything unusual is left to it."""
    backend = _PLAIN_FOLDER.fullmatch(os.environ.get("PULUMI_BACKEND_URL", ""))
    if not (backend and (project := find_project(engine.directory))):
        return None
    name = short_name(engine.stack)
    full_name = f"organization/{project.name}/{name}"
    file = Path(backend[1], ".pulumi", "stacks", project.name, f"{name}.json")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        may_be_superseded = any(Path(f"{file}.{packing}").exists() for packing in ("gz", "zst"))
        is_meant = engine.stack in (name, f"organization/{name}", full_name)
        if is_meant and not may_be_superseded and not _is_empty(Path(f"{file}.attrs")):
            saved = from_json(file.read_bytes())
            if (saved["version"], saved["checkpoint"]["stack"]) == (3, full_name):
                return {"version": 3, "deployment": saved["checkpoint"]["latest"]}
    return None


def _check_account(engine: Engine) -> None:
    """A missing stack gets created. By a bare name, that could be a second one beside the organization's."""
    if "/" not in engine.stack and engine.backend().partition("://")[0] in ("", "http", "https"):
        raise ExporterError(
            f"your default account in Pulumi Cloud has no stack {engine.stack}. If it belongs to an organization, "
            f"set {ORGANIZATION}; if it is new and your own, run `pulumi stack init {engine.stack}`."
        )


def users_outputs(engine: Engine, state: State) -> dict[str, Any]:
    """What the user's own program exported. An update removes every output that it does not export again."""
    recorded = state.root.outputs if state.root else {}
    ours = our_outputs(recorded)
    theirs = {name: value for name, value in recorded.items() if name not in ours}
    if secrets := [name for name, value in theirs.items() if SECRET_SIGNATURE in json.dumps(value)]:
        clear = json.loads(engine.read("stack", "output", "--json", "--show-secrets", "--stack", engine.stack))
        theirs |= {name: _with_secrets(theirs[name], clear[name]) for name in secrets}
    return theirs


def _with_secrets(recorded: Any, clear: Any) -> Any:
    if isinstance(recorded, dict):
        if SECRET_SIGNATURE in recorded:
            return SecretInput(clear)
        return {name: _with_secrets(item, clear[name]) for name, item in recorded.items()}
    return list(map(_with_secrets, recorded, clear)) if isinstance(recorded, list) else recorded


@frozen
class StackChoice:
    name: str
    config: Config
    overrides: Sequence[str]
    manifests: Sequence[str]

    def check_engine_config(self, values: Mapping[str, Any]) -> None:
        """The plan comes from our reading of the files, and the provider's connection from the engine's."""
        ours = self.config
        theirs = overridden_config(values, find_project(ours.directory), self.name, self.overrides, self.manifests)
        if not is_same_config(ours, theirs):
            raise ExporterError(
                f"Pulumi's config for {self.name} is not what was read from its files, so nothing was changed. "
                f"If they were just edited, run again; otherwise see `pulumi config --stack {self.name}`."
            )


def is_same_config(one: Config, other: Config) -> bool:
    """Apart from approvals."""
    settings = [config.settings.model_copy(update={"approve": ()}) for config in (one, other)]
    return (settings[0], one.consul_config, one.kube) == (settings[1], other.consul_config, other.kube)


def choose_stack(name: str | None, overrides: Sequence[str], manifests: Sequence[str]) -> StackChoice:
    if any(overlay_paths(os.environ)):
        raise ExporterError("an overlay is only for previews; unset EXPORTER_OVERLAY and EXPORTER_OVERLAY_BASE")
    project = find_project(Path())
    if project is None:
        raise ExporterError("there is no Pulumi.yaml here or above; run it in the project, or `service-exporter init`")
    known = project.stack_names()
    if not name and len(known) != 1:
        advice = f"pass --stack with one of {', '.join(known)}" if known else "`service-exporter init` adds one"
        raise ExporterError(f"an update needs a stack to keep its state; {advice}")
    name = name or known[0]
    config = load_config(name, overrides, manifests=manifests)
    if project.imports_environments(name):
        raise ExporterError(
            f"{project.stack_file(name)} imports environments, whose settings only Pulumi can read; "
            "move them into the file and start this with `pulumi env run`, or use `pulumi up`"
        )
    if refused := [override.partition("=")[0] for override in overrides if override.strip().startswith("consul:")]:
        raise ExporterError(
            f"--set {refused[0]}: the provider would go on writing to the stack's own Consul; "
            f"set it in {project.stack_file(name)}, or use Consul's variables such as CONSUL_HTTP_ADDR"
        )
    return StackChoice(config.full_name, config, overrides, manifests)
