"""What the engine remembers of this stack.

These are the calls behind StackReference. Unlike it they answer at once, and leave no resource in the state.
"""

from typing import Any

import pulumi
import tenacity

from exporter.declare.names import KEYS_TYPE
from exporter.errors import ExporterError


def last_outputs() -> dict[str, Any]:
    return _ask("readStackOutputs", "name")


def keys_in_state() -> frozenset[str]:
    """Costs as much as the state is large, so it is asked only when a key is about to go.

    Never ask it of a stack without outputs: CLI 3.125 crashes if there is no state at all.
    """
    found = _ask("readStackResourceOutputs", "stackName").values()
    return frozenset(
        key["path"] for each in found if each["type"] == KEYS_TYPE for key in each["outputs"].get("keys") or ()
    )


def _ask(function: str, argument: str) -> dict[str, Any]:
    stack = pulumi.get_stack()
    # A file backend of the old layout has no organization, and takes only the bare name.
    if organization := pulumi.runtime.settings.SETTINGS.organization:
        stack = f"{organization}/{pulumi.get_project()}/{stack}"
    try:
        answer = _invoke(f"pulumi:pulumi:{function}", {argument: stack})
    except Exception as error:  # The SDK raises nothing narrower.
        raise ExporterError(f"cannot read the state of {stack}: {error}. Check the backend, then run again.") from None
    return dict((answer or {}).get("outputs") or {})


# The file backend cannot be read while it saves a checkpoint, as it does when this run registers its stack.
@tenacity.retry(stop=tenacity.stop_after_attempt(8), wait=tenacity.wait_exponential(0.05), reraise=True)
def _invoke(token: str, arguments: dict[str, str]) -> Any:
    return pulumi.runtime.invoke(token, arguments).value
