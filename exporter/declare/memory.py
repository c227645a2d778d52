"""What the engine remembers of this stack.

These are the calls behind StackReference. Unlike it they answer at once, and leave no resource in the state.
"""

import json
import subprocess
from collections.abc import Iterable
from typing import Any

import pulumi
import tenacity

from exporter.declare.holdings import with_holdings
from exporter.errors import ExporterError
from exporter.model.published import StackState


def last_outputs() -> dict[str, Any]:
    return _ask("readStackOutputs", "name")


def with_state(stack: StackState) -> StackState:
    """Costs as much as the state is large, so it is asked only when something is about to go.

    Never ask it of a stack without outputs: CLI 3.125 crashes if there is no state at all.
    """
    return _with_resources(stack, _ask("readStackResourceOutputs", "stackName").values())


def with_exported_state(stack: StackState) -> StackState:
    """For a stack that has never finished a run. One that was killed has keys all the same, so the CLI is asked."""
    try:
        exported = json.loads(_export())
    except (OSError, ValueError, subprocess.SubprocessError):
        exported = {}
    return _with_resources(stack, (exported.get("deployment") or {}).get("resources") or ())


def _with_resources(stack: StackState, resources: Iterable[dict[str, Any]]) -> StackState:
    return with_holdings(stack, ((each["type"], each.get("outputs") or {}) for each in resources))


def _full_name() -> str:
    """A file backend of the old layout has no organization, and takes only the bare name."""
    organization = pulumi.runtime.settings.SETTINGS.organization
    return f"{organization}/{pulumi.get_project()}/{pulumi.get_stack()}" if organization else pulumi.get_stack()


def _ask(function: str, argument: str) -> dict[str, Any]:
    stack = _full_name()
    try:
        answer = _invoke(f"pulumi:pulumi:{function}", {argument: stack})
    except Exception as error:  # The SDK raises nothing narrower.
        raise ExporterError(f"cannot read the state of {stack}: {error}. Check the backend, then run again.") from None
    return dict((answer or {}).get("outputs") or {})


# The file backend cannot be read while it saves a checkpoint, as it does when this run registers its stack.
_retried = tenacity.retry(stop=tenacity.stop_after_attempt(6), wait=tenacity.wait_exponential(0.05), reraise=True)


@_retried
def _invoke(token: str, arguments: dict[str, str]) -> Any:
    return pulumi.runtime.invoke(token, arguments).value


@_retried
def _export() -> bytes:
    command = ["pulumi", "stack", "export", "--stack", _full_name(), "--non-interactive"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60).stdout
