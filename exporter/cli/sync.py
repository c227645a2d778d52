"""`sync` and `watch`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from exporter.cli.options import Manifests, Namespace, Overrides, Stack, this_command
from exporter.garbage import collect_less

DAY_SECONDS = 86_400

WriteThrough = Annotated[
    bool,
    Option("--write-through", help="Write new and changed keys to Consul at once. Pulumi records them afterwards."),
]


def sync(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    metrics_file: Annotated[
        Path | None, Option(metavar="PATH", help="Write Prometheus metrics here, also when the run fails.")
    ] = None,
    write_through: WriteThrough = False,
) -> None:
    """Do what `pulumi up` would, for only what has changed. With nothing to do, start no update.

    \b
    Examples:
      service-exporter sync --stack prod
      service-exporter sync --stack prod --metrics-file /var/lib/node-exporter/prod.prom
    """
    collect_less()
    from exporter.sync.once import run_sync

    _log_to_stdout("%(message)s")
    run_sync(stack, overrides or [], manifests or [], namespace, metrics_file, this_command(), write_through)


def watch(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    listen: Annotated[str, Option(metavar="HOST:PORT", help="For the probes and /metrics.")] = "127.0.0.1:9181",
    resync: Annotated[
        int,
        Option(metavar="SECONDS", min=1, max=DAY_SECONDS, help="How often to read everything anew, past the caches."),
    ] = 300,
    deletion_window: Annotated[
        int,
        Option(
            metavar="SECONDS",
            min=0,
            max=DAY_SECONDS * 30,
            help="How long a deletion counts towards the guard. 0: only its own run.",
        ),
    ] = 600,
    write_through: WriteThrough = False,
) -> None:
    """Sync whenever the cluster or Consul changes. Replicas elect one leader.

    \b
    Examples:
      service-exporter watch --stack prod
      service-exporter watch --stack prod --write-through --listen 0.0.0.0:9181 --deletion-window 1800
    """
    from exporter.probes import parse_listen
    from exporter.sync.selection import choose_stack
    from exporter.watch.replica import Watcher, WatchOptions

    _log_to_stdout("%(asctime)s %(levelname)s %(message)s")
    # It warns whenever there are more watches than pooled connections.
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
    options = WatchOptions(parse_listen(listen), resync, deletion_window, namespace, write_through)
    Watcher(choose_stack(stack, overrides or [], manifests or []), options).run()


def _log_to_stdout(layout: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(layout))
    logger = logging.getLogger("exporter")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
