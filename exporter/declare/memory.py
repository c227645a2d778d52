"""What the engine remembers of this stack.

These are the calls behind StackReference. Unlike it they answer at once, and leave no resource in the state.
"""

import json
import subprocess
from dataclasses import replace
from typing import Any

import pulumi
import tenacity

from exporter.declare.holdings import is_built_in, with_holdings
from exporter.declare.recorded import State, id_in, parse_state
from exporter.declare.sdk import full_stack_name
from exporter.errors import ExporterError
from exporter.model.published import StackState


def last_outputs() -> dict[str, Any]:
    return _ask("readStackOutputs", "name")


def with_state(stack: StackState) -> StackState:
    """Costs as much as the state is large, so it is asked only when something is about to go.

    Never ask it of a stack without outputs: CLI 3.125 crashes if there is no state at all.
    """
    resources = _ask("readStackResourceOutputs", "stackName")
    found = ((id_in(urn), each.get("outputs") or {}) for urn, each in resources.items())
    return with_holdings(stack, ((id.type, outputs) for id, outputs in found if is_built_in(id, outputs)))


def with_exported_state(stack: StackState) -> StackState:
    """For a stack that has none of our outputs. It may have keys all the same, so the CLI is asked."""
    found = exported_state().for_guards(stack.name, stack.rerun)
    return replace(found, outputs=stack.outputs or found.outputs)


def exported_state() -> State:
    try:
        return parse_state(json.loads(_export()))
    except (OSError, ValueError, subprocess.SubprocessError):
        return State()


def _ask(function: str, argument: str) -> dict[str, Any]:
    stack = full_stack_name()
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
    command = ["pulumi", "stack", "export", "--stack", full_stack_name(), "--non-interactive"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60).stdout
