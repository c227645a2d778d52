"""`sync` and `prune`, which bring Consul in step with the cluster once."""

from pathlib import Path
from typing import Annotated

from typer import Option

from exporter.cli.options import Manifests, Namespace, Overrides, Stack, log_to_stdout, this_command
from exporter.controller import leftovers
from exporter.controller.sync import run_sync
from exporter.errors import ExporterError
from exporter.model.findings import counted, plain
from exporter.model.published import StackState
from exporter.stack_config import load_config, with_overrides

# No live key can look unclaimed because of these.
_HARMLESS = {
    f"exporter:{name}" for name in ("clusterId", "kvPrefix", "approve", "maxDeletePercent", "apiTimeoutSeconds")
}


def sync(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    metrics_file: Annotated[
        Path | None, Option(metavar="PATH", help="Write Prometheus metrics here, also when the run fails.")
    ] = None,
    write_through: Annotated[
        bool,
        Option("--write-through", help="Write new and changed keys to Consul at once. Pulumi records them afterwards."),
    ] = False,
) -> None:
    """Do what `pulumi up` would, for only what has changed. With nothing to do, start no update.

    \b
    Examples:
      service-exporter sync --stack prod
      service-exporter sync --stack prod --metrics-file /var/lib/node-exporter/prod.prom
    """
    log_to_stdout("%(message)s")
    run_sync(stack, overrides or [], manifests or [], namespace, metrics_file, this_command(), write_through)


def prune(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Remove what is listed.")] = False,
    retire: Annotated[
        bool, Option("--retire", help="Remove all of a dead cluster's keys, once approved. Needs only Consul.")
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
    config = load_config(stack, overrides or [], manifests=manifests or [])
    command = this_command() if retire else this_command("--yes")
    state = StackState(config.stack_id, rerun=command)
    given = {*with_overrides({}, overrides or []), *(["exporter:manifests"] if manifests else [])}
    adjusted = sorted(name for name in given if name.startswith("exporter:") and name not in _HARMLESS)
    pruning = leftovers.find_all(config, state) if retire else leftovers.find_unclaimed(config, state, adjusted)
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
    elif changed := leftovers.remove(pruning, config):
        raise ExporterError(*(f"{key} changed after it was listed, so it stays; run prune again" for key in changed))
    else:
        print(f"Removed {counted(len(pruning.rows), 'item')}.")
