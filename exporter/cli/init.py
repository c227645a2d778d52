"""`init`."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from exporter.scaffold.initialize import Initialized


def init(
    directory: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="The project. Default: here.")] = None,
    stack: Annotated[
        str | None, typer.Option("--stack", "-s", metavar="NAME", help="The stack to add. Default: its clusterId.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of the stack, as YAML.")
    ] = None,
    deployment: Annotated[
        str | None,
        typer.Option("--from-deployment", metavar="FILE", help="Copy a workload's KSE_ variables. - reads stdin."),
    ] = None,
    context: Annotated[str | None, typer.Option(metavar="NAME", help="The cluster's kubeconfig context.")] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="URL|WHEEL", help="Where the project gets service-exporter. Default: as installed."),
    ] = None,
    image: Annotated[str | None, typer.Option(metavar="NAME", help="The image that the CronJob runs.")] = None,
) -> None:
    """Write a Pulumi project with its pipelines, or add a stack to one. Overwrites nothing.

    \b
    Examples:
      service-exporter init my-fleet --stack prod --context prod --set consul:address=consul.example.com:8500
      service-exporter init --stack staging --set 'namespaces=[shop, blog]'
      kubectl get deployment kube-service-exporter -o yaml | service-exporter init --from-deployment -
    """
    from exporter.report.text import plain
    from exporter.scaffold.initialize import InitRequest, initialise

    outcome = initialise(InitRequest(directory, stack, overrides or [], deployment, context, source, image))
    print("\n".join(map(plain, _report(outcome))))


def _report(outcome: "Initialized") -> Iterator[str]:
    yield f"Wrote in {outcome.directory}:"
    yield from (f"  {name}" for name in outcome.written)
    if outcome.dropped:
        yield from ("", f"No counterpart, as they concern only the old process: {', '.join(outcome.dropped)}")
    if outcome.notes:
        yield from ("", "Needs a look:", *(f"  - {note}" for note in outcome.notes))
    if outcome.stack_file:
        yield from ("", "Next, with a Pulumi backend chosen (`pulumi login`):")
        if (folder := os.path.relpath(outcome.directory)) != ".":
            yield f"  cd {shlex.quote(folder)}"
        yield f"  service-exporter plan --stack {outcome.stack}"
        yield f"  pulumi stack init {outcome.stack}"
        yield f"  pulumi up --stack {outcome.stack}"
        yield ""
        yield "If there is no .venv, that builds one from requirements.txt."
        yield f"Then commit it all: `pulumi stack init` may add encryptionsalt to {outcome.stack_file}."
