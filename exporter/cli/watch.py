"""`watch`. It is apart from `sync` because it always needs Pulumi's SDK, which is slow to load."""

import logging
from typing import Annotated

from typer import Option

from exporter.cli.options import Manifests, Namespace, Overrides, Stack, log_to_stdout
from exporter.controller.engine import choose_stack
from exporter.controller.watch import Watcher, WatchOptions
from exporter.probes import parse_listen

_DAY_SECONDS = 86_400


def watch(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    listen: Annotated[str, Option(metavar="HOST:PORT", help="For the probes and /metrics.")] = "127.0.0.1:9181",
    resync: Annotated[
        int,
        Option(metavar="SECONDS", min=1, max=_DAY_SECONDS, help="How often to read everything anew, past the caches."),
    ] = 300,
    deletion_window: Annotated[
        int,
        Option(
            metavar="SECONDS",
            min=0,
            max=_DAY_SECONDS * 30,
            help="How long a deletion counts towards the guard. 0: only its own run.",
        ),
    ] = 600,
    _write_through: Annotated[bool, Option("--write-through", hidden=True)] = False,  # It always does.
) -> None:
    """Publish each change of the cluster at once. Replicas elect one leader.

    \b
    Examples:
      service-exporter watch --stack prod
      service-exporter watch --stack prod --listen 0.0.0.0:9181 --deletion-window 1800
    """
    log_to_stdout("%(asctime)s %(levelname)s %(message)s")
    # It warns whenever there are more watches than pooled connections.
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
    options = WatchOptions(parse_listen(listen), resync, deletion_window, namespace)
    Watcher(choose_stack(stack, overrides or [], manifests or []), options).run()
