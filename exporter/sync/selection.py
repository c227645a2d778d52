"""Which stack to update, and with which config."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exporter.config.load import Config, load_config, overridden_config
from exporter.config.project import find_project
from exporter.errors import ExporterError
from exporter.kube.snapshots import overlay_paths


@dataclass(frozen=True)
class StackChoice:
    name: str
    config: Config
    overrides: Sequence[str]
    manifests: Sequence[str]

    def check_engine_config(self, values: Mapping[str, Any]) -> None:
        """The plan comes from our reading of the files, and the provider's connection from the engine's."""
        ours = self.config
        theirs = overridden_config(values, find_project(ours.directory), self.name, self.overrides, self.manifests)
        if not is_same_config(ours, theirs):
            raise ExporterError(
                f"Pulumi's config for {self.name} is not what was read from its files, so nothing was changed. "
                f"If they were just edited, run again; otherwise see `pulumi config --stack {self.name}`."
            )


def is_same_config(one: Config, other: Config) -> bool:
    """Apart from approvals."""
    settings = [each.settings.model_copy(update={"approve": ()}) for each in (one, other)]
    return (settings[0], one.consul_config, one.kube) == (settings[1], other.consul_config, other.kube)


def choose_stack(name: str | None, overrides: Sequence[str], manifests: Sequence[str]) -> StackChoice:
    if any(overlay_paths(os.environ)):
        raise ExporterError("an overlay is only for previews; unset EXPORTER_OVERLAY and EXPORTER_OVERLAY_BASE")
    project = find_project(Path())
    if project is None:
        raise ExporterError("there is no Pulumi.yaml here or above; run it in the project, or `service-exporter init`")
    known = project.stack_names()
    if not name and len(known) != 1:
        advice = f"pass --stack with one of {', '.join(known)}" if known else "`service-exporter init` adds one"
        raise ExporterError(f"an update needs a stack to keep its state; {advice}")
    name = name or known[0]
    config = load_config(name, overrides, manifests=manifests)
    if project.imports_environments(name):
        raise ExporterError(
            f"{project.stack_file(name)} imports environments, whose settings only Pulumi can read; "
            "move them into the file and start this with `pulumi env run`, or use `pulumi up`"
        )
    if refused := [each.partition("=")[0] for each in overrides if each.strip().startswith("consul:")]:
        raise ExporterError(
            f"--set {refused[0]}: the provider would go on writing to the stack's own Consul; "
            f"set it in {project.stack_file(name)}, or use Consul's variables such as CONSUL_HTTP_ADDR"
        )
    return StackChoice(name, config, overrides, manifests)
