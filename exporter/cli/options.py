"""What several commands share: their options, the project that they run in, and their log."""

import logging
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from exporter.errors import ExporterError
from exporter.stack_config import Project, find_project


def _complete_stack(incomplete: str) -> list[str]:
    try:
        project = find_project(Path())
    except ExporterError:
        return []
    return [name for name in project.stack_names() if name.startswith(incomplete)] if project else []


Stack = Annotated[
    str | None,
    Option("--stack", "-s", metavar="NAME", help="The stack whose config to use.", autocompletion=_complete_stack),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting, as YAML. With these, no stack is needed."),
]
Manifests = Annotated[
    list[str] | None,
    Option("--manifests", metavar="PATH", help="Read this file or folder, or - for stdin, instead of the API."),
]
Overlays = Annotated[
    list[str] | None,
    Option("--overlay", metavar="PATH", help="Lay these manifests, or - for stdin, over the cluster."),
]
OverlayBases = Annotated[
    list[str] | None,
    Option("--overlay-base", metavar="PATH", help="The manifests before the change. What it removes is deleted."),
]
Namespace = Annotated[
    str,
    Option("--namespace", "-n", envvar="EXPORTER_NAMESPACE", help="The namespace of manifests that name none."),
]
Offline = Annotated[bool, Option("--offline", help="Do not read Consul: nothing counts as published.")]
BalancerName = Annotated[str | None, Option("--balancer", metavar="NAME", help="Only this balancer.")]
Agents = Annotated[
    list[str] | None,
    Option(
        "--agent", metavar="ADDRESS", envvar="EXPORTER_AGENT", help="An agent to ask for live health, one a balancer."
    ),
]


def this_command(*flags: str) -> str:
    """The command line that is running, with `flags` added, for a guard to quote."""
    return shlex.join(["service-exporter", *sys.argv[1:], *(flag for flag in flags if flag not in sys.argv)])


def this_project() -> Project:
    project = find_project(Path())
    if project is None:
        raise ExporterError("there is no Pulumi.yaml here or above; run this in a project, or make one with init")
    return project


def stack_names() -> list[str]:
    project = this_project()
    if not (names := project.stack_names()):
        raise ExporterError(f"{project.stack_folder} holds no stack's config; add one with `service-exporter init`")
    return names


def only_stack() -> str:
    names = stack_names()
    if len(names) > 1:
        raise ExporterError(f"pass --stack with one of {', '.join(names)}")
    return names[0]


def log_to_stdout(layout: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(layout))
    logger = logging.getLogger("exporter")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
