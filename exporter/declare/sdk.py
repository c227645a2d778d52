"""Every use of a part of Pulumi's SDK that is not public. The upper bound on its version is for this module's sake."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeVar

import pulumi
from pulumi import automation
from pulumi.automation._stack import StackInitMode
from pulumi.runtime.config import CONFIG, get_config_env
from pulumi.runtime.proto import source_pb2
from semver import VersionInfo

T = TypeVar("T")
RunCli = Callable[[list[str], Mapping[str, str]], str]  # takes arguments and variables, and gives the output

_ALREADY_EXPLAINED = 32  # the exit code to which the language host adds no error of its own


def whole_config() -> dict[str, Any]:
    """The public API reads only keys that it is given, so it would let a misspelt one pass."""
    return {**get_config_env(), **CONFIG.get()}


def full_stack_name() -> str:
    """A file backend of the old layout has no organization, and takes only the bare name."""
    organization = pulumi.runtime.settings.SETTINGS.organization
    return f"{organization}/{pulumi.get_project()}/{pulumi.get_stack()}" if organization else pulumi.get_stack()


def without_dependencies(output: pulumi.Output[T]) -> pulumi.Output[T]:
    """The same value, still unknown in a preview, but what uses it does not depend on its resource in the state."""
    value: Any = output.future(with_unknowns=True)
    return pulumi.Output(set(), value, output.is_known(), output.is_secret())


def end_quietly_when_cancelled() -> None:
    """When a resource fails, newer CLIs interrupt the program, and its traceback would bury the cause."""
    signal.signal(signal.SIGINT, lambda _number, _frame: os._exit(_ALREADY_EXPLAINED))


def register_quietly() -> None:
    """Drops the SDK's four debug messages about each resource. Each is a blocking call to the engine, which shows it
    only under --debug, and together they take almost half of a program's time. Users' own messages still go out.
    """
    quiet = SimpleNamespace(**vars(pulumi.log) | {"debug": lambda *_arguments, **_options: None})
    for module in ("pulumi.runtime.resource", "pulumi.runtime.rpc_manager"):
        vars(import_module(module))["log"] = quiet


@contextmanager
def without_stack_traces() -> Iterator[None]:
    """Newer CLIs store the Python stack that declared each resource. Ours are all alike, and would double the state."""
    names = vars(import_module("pulumi.runtime.resource"))
    original, names["_get_stack_trace"] = names.get("_get_stack_trace"), lambda: source_pb2.StackTrace()
    try:
        yield
    finally:
        names["_get_stack_trace"] = original


def up_inline(
    stack: str, directory: str, run_cli: RunCli, program: Callable[[], None], targets: list[str] | None, message: str
) -> None:
    """`pulumi up` for a program in this process, through a CLI that the caller starts."""
    workspace = _Workspace(directory, pulumi_command=_Command(run_cli))
    _Stack(stack, workspace, StackInitMode.SELECT).up(
        program=program, target=targets, message=message, suppress_outputs=True
    )


class _Command(automation.PulumiCommand):
    """The API's own runner gives no hold on the engine's process."""

    def __init__(self, run_cli: RunCli) -> None:
        self._run_cli = run_cli
        # The oldest that is supported. Asking costs a start of the CLI, and only unlocks options that are not used.
        self.command, self.version = "pulumi", VersionInfo(3, 125)

    def run(
        self, args: list[str], cwd: str, additional_env: Mapping[str, str], on_output: Any = None, on_error: Any = None
    ) -> automation.CommandResult:
        return automation.CommandResult(self._run_cli(args, additional_env), "", 0)


class _Workspace(automation.LocalWorkspace):
    def select_stack(self, stack_name: str) -> None:
        """Every command names its stack, so the one that the user has selected stays selected."""


class _Stack(automation.Stack):
    """After an update the API loads the whole state three more times, for a result that nothing here reads."""

    def outputs(self) -> automation.OutputMap:
        return {}

    def info(self, show_secrets: bool = True) -> automation.UpdateSummary:
        return automation.UpdateSummary("update", datetime.now(UTC), "", {}, {}, "succeeded")
