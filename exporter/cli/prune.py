"""`prune`."""

from typing import Annotated

import typer

from exporter.cli.options import Manifests, Overrides, Stack, this_command
from exporter.errors import ExporterError

# No live key can look unclaimed because of these.
_HARMLESS = {
    f"exporter:{name}" for name in ("clusterId", "kvPrefix", "approve", "maxDeletePercent", "apiTimeoutSeconds")
}


def prune(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove what is listed.")] = False,
    retire: Annotated[
        bool, typer.Option("--retire", help="Remove all of a dead cluster's keys, once approved. Needs only Consul.")
    ] = False,
) -> None:
    """List this cluster's keys that nothing claims. With --yes, remove them.

    A leftover was written by something else, such as kube-service-exporter. An orphan is ours, and its object is gone.

    \b
    Examples:
      service-exporter prune --stack prod
      service-exporter prune --stack prod --yes
      service-exporter prune --retire --set clusterId=old-prod
    """
    from exporter import pruning as pruner
    from exporter.config.load import load_config
    from exporter.config.overrides import with_overrides
    from exporter.model.published import StackState
    from exporter.report.wording import counted, plain

    config = load_config(stack, overrides or [], manifests=manifests or [])
    command = this_command() if retire else this_command("--yes")
    state = StackState(config.stack_id, rerun=command)
    given = {*with_overrides({}, overrides or []), *(["exporter:manifests"] if manifests else [])}
    adjusted = sorted(name for name in given if name.startswith("exporter:") and name not in _HARMLESS)
    pruning = pruner.find_all(config, state) if retire else pruner.find_unclaimed(config, state, adjusted)
    for label, name in pruning.rows:
        print(f"{label:8}  {plain(name)}")
    if pruning.verdicts and (pruning.rows or any(verdict.action == "stop" for verdict in pruning.verdicts)):
        texts = [verdict.describe() for verdict in pruning.verdicts]
        if yes or any(verdict.action == "stop" for verdict in pruning.verdicts):
            raise ExporterError(*texts)
        print("\n".join(plain(line) for text in texts for line in text.split("\n")))
    if not pruning.rows:
        print(pruning.note)
    elif not (yes or retire):
        print(f"Nothing was removed. To remove {counted(len(pruning.rows), 'item')}: {command}")
    elif changed := pruner.remove(pruning, config):
        raise ExporterError(*(f"{key} changed after it was listed, so it stays; run prune again" for key in changed))
    else:
        print(f"Removed {counted(len(pruning.rows), 'item')}.")
