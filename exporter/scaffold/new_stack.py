"""Settles a new stack's name and config, and checks them against the project's other stacks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from exporter.config.cross_checks import fleet_problems
from exporter.config.load import Config, config_from
from exporter.config.overrides import with_overrides
from exporter.config.project import Project
from exporter.consul.connection import resolve_consul
from exporter.errors import ExporterError

CLUSTER_ID = "exporter:clusterId"
# Pulumi's rule, and a first character that no command takes for an option. It skips files that end in .deploy.
_STACK_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9_.]{0,99}(?<!\.deploy)")


@dataclass(frozen=True)
class NewStack:
    name: str
    values: dict[str, Any]  # what differs from the project's defaults, by namespace:key
    config: Config


def new_stack(project: Project, name: str | None, given: Mapping[str, Any], overrides: Sequence[str]) -> NewStack:
    """`overrides` go over `given`, which goes over the project's defaults."""
    defaults = {key: value for key, value in project.defaults.items() if key != CLUSTER_ID}
    values = with_overrides(defaults | dict(given), overrides)
    if values.get(CLUSTER_ID) is None:
        if name is None:
            raise ExporterError("name the cluster: pass --stack NAME, or --set clusterId=NAME")
        check_name(name)
        values[CLUSTER_ID] = name
    config = config_from(values, project.directory, project.name, name)
    resolve_consul(config.consul_config, {})  # refuses an address that holds credentials
    name = check_name(config.settings.cluster_id if name is None else name)
    own = {key: value for key, value in values.items() if value != defaults.get(key)}
    problems = [
        f"{key} is set in {project.file}, and a stack cannot unset it; give it a value"
        for key, value in own.items()
        if value is None
    ]
    if problems := [*problems, *_clashes(project, name, config)]:
        raise ExporterError(*problems)
    return NewStack(name, _typed({CLUSTER_ID: None} | own, config), config)


def check_name(name: str) -> str:
    if not _STACK_NAME.fullmatch(name):
        raise ExporterError(
            f"cannot name a stack {name!r:.200}: pass --stack with up to 100 letters, digits, '-', '_' and '.', "
            "starting with a letter or digit, with no organisation and no .deploy at the end"
        )
    return name


def _clashes(project: Project, name: str, config: Config) -> Iterator[str]:
    cluster_id = config.settings.cluster_id
    for other in project.stack_names():
        values = project.values(other)
        if other.lower() == name.lower():
            yield f"the stack {other} exists; edit {project.stack_file(other)}, or pass another --stack"
        elif str(values.get(CLUSTER_ID)) == cluster_id:
            yield f"the stack {other} already has clusterId {cluster_id}; give this one its own"
        else:
            # Another stack's own mistakes are for `plan` to report.
            with suppress(ExporterError):
                yield from fleet_problems({other: config_from(values, project.directory, None, None), name: config})


def _typed(values: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """--set gives text. The file gets the number, boolean or list that it stands for."""
    parsed = config.settings.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"approve"})
    typed = dict(values) | {f"exporter:{key}": value for key, value in parsed.items() if f"exporter:{key}" in values}
    # Pulumi's config has no fractions.
    return {
        key: (int(value) if value.is_integer() else str(value)) if isinstance(value, float) else value
        for key, value in typed.items()
    }
