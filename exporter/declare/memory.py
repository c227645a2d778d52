"""What the engine remembers of this stack.

These are the calls behind StackReference. Unlike it they answer at once, and leave no resource in the state.
"""

from typing import Any

import pulumi

from exporter.declare.resources import KEYS_TYPE


def last_outputs() -> dict[str, Any]:
    return _ask("readStackOutputs", "name")


def keys_in_state() -> frozenset[str]:
    """Costs as much as the state is large, so it is asked only when a key is about to go."""
    found = _ask("readStackResourceOutputs", "stackName").values()
    return frozenset(key["path"] for each in found if each["type"] == KEYS_TYPE for key in each["outputs"]["keys"])


def _ask(function: str, argument: str) -> dict[str, Any]:
    stack = pulumi.get_stack()
    # A file backend of the old layout has no organization, and takes only the bare name.
    if organization := pulumi.runtime.settings.SETTINGS.organization:
        stack = f"{organization}/{pulumi.get_project()}/{stack}"
    answer = pulumi.runtime.invoke(f"pulumi:pulumi:{function}", {argument: stack}).value
    return dict((answer or {}).get("outputs") or {})
