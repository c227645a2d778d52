"""`sync` and `watch`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from exporter.cli.options import Manifests, Namespace, Overrides, Stack, this_command


def sync(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    metrics_file: Annotated[
        Path | None, Option(metavar="PATH", help="Write Prometheus metrics here, also when the run fails.")
    ] = None,
) -> None:
    """Do what `pulumi up` would, for only what has changed. With nothing to do, start no update.

    \b
    Examples:
      service-exporter sync --stack prod
      service-exporter sync --stack prod --metrics-file /var/lib/node-exporter/prod.prom
    """
    from exporter.sync.once import run_sync

    _log_to_stdout("%(message)s")
    run_sync(stack, overrides or [], manifests or [], namespace, metrics_file, this_command())


def _log_to_stdout(layout: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(layout))
    logger = logging.getLogger("exporter")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
