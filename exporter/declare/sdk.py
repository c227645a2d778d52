"""Every use of a part of Pulumi's SDK that is not public. The upper bound on its version is for this module's sake.

Each says why it stays. The figures are CPU time with SDK 3.272, and the shares are of a preview of 600 keys.
"""

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeVar

import pulumi
import tenacity
from pulumi import automation
from pulumi.automation._stack import StackInitMode
from pulumi.runtime.config import CONFIG
from pulumi.runtime.proto import source_pb2
from pulumi.runtime.settings import get_monitor
from semver import VersionInfo

from exporter.errors import ExporterError
from exporter.model.resources import ResourceId

T = TypeVar("T")
RunCli = Callable[[list[str], Mapping[str, str]], str]  # takes arguments and variables, and gives the output

_ALREADY_EXPLAINED = 32  # the exit code to which the language host adds no error of its own


def whole_config() -> dict[str, Any]:
    """The public API reads only keys that it is given, so it would let a misspelt one pass."""
    return {**pulumi.runtime.get_config_env(), **CONFIG.get()}


def full_stack_name() -> str:
    """A file backend of the old layout has no organization, and takes only the bare name."""
    organization = pulumi.get_organization()
    return f"{organization}/{pulumi.get_project()}/{pulumi.get_stack()}" if organization else pulumi.get_stack()


def stack_outputs() -> dict[str, Any]:
    """Those of the last update."""
    return _ask_about_stack("readStackOutputs", "name")


def stack_resources() -> dict[str, Any]:
    """By URN."""
    return _ask_about_stack("readStackResourceOutputs", "stackName")


# The file backend cannot be read while it saves a checkpoint, as it does when this run registers its stack.
past_checkpoints = tenacity.retry(
    stop=tenacity.stop_after_attempt(6), wait=tenacity.wait_exponential(0.05), reraise=True
)


def _ask_about_stack(function: str, argument: str) -> dict[str, Any]:
    """By the calls behind StackReference. Unlike it they answer at once, and leave no resource."""
    stack = full_stack_name()
    try:
        answer = past_checkpoints(pulumi.runtime.invoke)(f"pulumi:pulumi:{function}", {argument: stack}).value
    except Exception as error:  # The SDK raises nothing narrower.
        raise ExporterError(f"cannot read the state of {stack}: {error}. Check the backend, then run again.") from None
    return dict((answer or {}).get("outputs") or {})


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


def note_failures() -> set[ResourceId]:
    """The resources that fail from now on under --continue-on-error. The SDK is told, and does not pass it on."""
    failed: set[ResourceId] = set()
    monitor: Any = get_monitor()
    register = monitor.RegisterResource

    def register_and_note(request: Any) -> Any:
        response = register(request)
        if response.result:
            failed.add(ResourceId(request.type, request.name))
        return response

    monitor.RegisterResource = register_and_note
    return failed


@contextmanager
def without_stack_traces() -> Iterator[None]:
    """The SDK walks Python's stack for each resource, which makes a program take 30% longer. Newer CLIs also store
    the result, about 1 kB for each status. Ours are all alike, so they tell nobody anything.
    """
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


def preview_inline(stack: str, directory: str, run_cli: RunCli, program: Callable[[], None]) -> str:
    """The same for `pulumi preview`. Returns what it printed."""
    workspace = _Workspace(directory, pulumi_command=_Command(run_cli))
    return _Stack(stack, workspace, StackInitMode.SELECT).preview(program=program).stdout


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
    """After an update the API runs the CLI three more times, for a result that nothing here reads. That takes 0.9 s
    even for an empty state. `Stack.select` cannot make a subclass, hence the private StackInitMode.
    """

    def outputs(self) -> automation.OutputMap:
        return {}

    def info(self, show_secrets: bool = True) -> automation.UpdateSummary:
        return automation.UpdateSummary("update", datetime.now(UTC), "", {}, {}, "succeeded")
