"""The public way to plan a stack without Pulumi."""

from collections.abc import Sequence
from pathlib import Path

from exporter.config.load import load_config
from exporter.model.published import Published
from exporter.pipeline import read_and_plan
from exporter.plan.result import Plan


def plan_stack(
    stack: str | None = None,
    *,
    directory: str | Path = ".",
    overrides: Sequence[str] = (),
    manifests: Sequence[str] = (),
    offline: bool = False,
) -> Plan:
    """Reads the cluster and Consul, and plans as `service-exporter plan` does. It writes and declares nothing.

    `directory` is in the Pulumi project. `overrides` are as for `--set`, such as "clusterId=prod". `manifests` are
    read in place of the cluster, and with `offline` Consul is taken to be empty. A failure raises `ExporterError`.
    A guard does not: see `Plan.verdicts`.
    """
    config = load_config(stack, overrides, Path(directory), manifests)
    return read_and_plan(config, offline=Published() if offline else None).plan
