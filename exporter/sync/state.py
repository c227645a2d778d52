"""Reads a stack's state with the Pulumi CLI."""

import json
from typing import Any

from exporter.declare.holdings import our_outputs
from exporter.declare.recorded import State, parse_state
from exporter.errors import ExporterError
from exporter.model.resources import SecretInput
from exporter.sync.engine import Engine, StackMissing

_SECRET_SIGNATURE = "4dabf18193072939515e22adb298388d"  # the field that marks an encrypted value in a state


def read_state(engine: Engine) -> State:
    try:
        return parse_state(json.loads(engine.read("stack", "export", "--stack", engine.stack)))
    except StackMissing:
        return State(exists=False)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ExporterError(
            f"cannot read the state of {engine.stack}; see what `pulumi stack export --stack {engine.stack}` prints"
        ) from None


def users_outputs(engine: Engine, state: State) -> dict[str, Any]:
    """What the user's own program exported. An update removes every output that it does not export again."""
    recorded = state.root.outputs if state.root else {}
    ours = our_outputs(recorded)
    theirs = {name: value for name, value in recorded.items() if name not in ours}
    if secrets := [name for name, value in theirs.items() if _SECRET_SIGNATURE in json.dumps(value)]:
        clear = json.loads(engine.read("stack", "output", "--json", "--show-secrets", "--stack", engine.stack))
        theirs |= {name: _with_secrets(theirs[name], clear[name]) for name in secrets}
    return theirs


def _with_secrets(recorded: Any, clear: Any) -> Any:
    if isinstance(recorded, dict):
        if _SECRET_SIGNATURE in recorded:
            return SecretInput(clear)
        return {name: _with_secrets(item, clear[name]) for name, item in recorded.items()}
    return list(map(_with_secrets, recorded, clear)) if isinstance(recorded, list) else recorded
