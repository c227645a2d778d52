"""`init`."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from exporter.scaffold.initialize import Initialized


class CiSystem(Enum):
    GITHUB = "github"
    GITLAB = "gitlab"


CiOption = Annotated[list[CiSystem] | None, typer.Option("--ci", help="The pipelines of this CI system only.")]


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
    context: Annotated[
        str | None, typer.Option(metavar="NAME", help="The cluster's kubeconfig context. Default: the current one.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="URL|WHEEL", help="Where the project gets service-exporter. Default: as installed."),
    ] = None,
    image: Annotated[str | None, typer.Option(metavar="NAME", help="The image that runs in the cluster.")] = None,
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Replace the files of an existing stack that differ from its settings.")
    ] = False,
    ci: CiOption = None,
) -> None:
    """Write a Pulumi project with its pipelines, or add a stack to one. Overwrites nothing without --rewrite.

    \b
    Examples:
      service-exporter init my-fleet --stack prod --context prod --set consul:address=consul.example.com:8500
      service-exporter init --stack staging --set 'namespaces=[shop, blog]'
      service-exporter init --stack prod --rewrite
      kubectl get deployment kube-service-exporter -o yaml | service-exporter init --from-deployment -
    """
    from exporter.report.wording import plain
    from exporter.scaffold.initialize import REWRITE_ADVICE, InitRequest, initialise

    outcome = initialise(
        InitRequest(directory, stack, overrides or [], deployment, context, source, image, rewrite, ci_systems(ci))
    )
    print("\n".join(map(plain, _report(outcome))))
    if outcome.outdated:
        names = ", ".join(outcome.outdated)
        print(plain(f"warning: these files differ from the settings: {names}; {REWRITE_ADVICE}"), file=sys.stderr)


def ci_systems(given: Sequence[CiSystem] | None) -> list[str]:
    return [each.value for each in dict.fromkeys(given or ())]


def _report(outcome: "Initialized") -> Iterator[str]:
    yield f"Wrote in {outcome.directory}:" if outcome.written else f"The files of {outcome.stack} are up to date."
    yield from (f"  {name}" for name in outcome.written)
    if outcome.pinned_context:
        yield from ("", f"The stack reads the context {outcome.pinned_context}, which is your current one.")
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
