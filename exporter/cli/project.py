"""The commands that work on a project's files: `init`, `upgrade`, `doctor`, `stacks` and `preview`."""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from exporter.cli.options import (
    Namespace,
    OverlayBases,
    Overlays,
    Stack,
    only_stack,
    stack_names,
    this_project,
)
from exporter.controller.preview import Proposal, run_preview, suits_shortcuts
from exporter.doctor import examine
from exporter.errors import ExporterError
from exporter.kube.snapshots import chosen_overlay
from exporter.model.findings import counted, plain
from exporter.scaffold.project import REWRITE_ADVICE, Initialized, InitRequest, initialise
from exporter.scaffold.upgrade import Upgraded, UpgradeRequest, upgrade_project
from exporter.stack_config import load_config


class _CiSystem(Enum):
    GITHUB = "github"
    GITLAB = "gitlab"


class _Purpose(Enum):
    PREVIEW = "preview"
    UP = "up"
    WATCH = "watch"


_CiOption = Annotated[list[_CiSystem] | None, Option("--ci", help="The pipelines of this CI system only.")]


def init(
    directory: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="The project. Default: here.")] = None,
    stack: Annotated[
        str | None,
        Option("--stack", "-s", metavar="[ORG/]NAME", help="The stack to add. Default: its clusterId."),
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting of the stack, as YAML.")
    ] = None,
    deployment: Annotated[
        str | None,
        Option("--from-deployment", metavar="FILE", help="Copy a workload's KSE_ variables. - reads stdin."),
    ] = None,
    context: Annotated[
        str | None, Option(metavar="NAME", help="The cluster's kubeconfig context. Default: the current one.")
    ] = None,
    source: Annotated[
        str | None,
        Option(metavar="URL|WHEEL", help="Where the project gets service-exporter. Default: as installed."),
    ] = None,
    image: Annotated[str | None, Option(metavar="NAME", help="The image that runs in the cluster.")] = None,
    rewrite: Annotated[
        bool, Option("--rewrite", help="Replace the files of an existing stack that differ from its settings.")
    ] = False,
    ci: _CiOption = None,
) -> None:
    """Write a Pulumi project with its pipelines, or add a stack to one. Overwrites nothing without --rewrite.

    \b
    Examples:
      service-exporter init my-fleet --stack prod --context prod --set consul:address=consul.example.com:8500
      service-exporter init --stack staging --set 'namespaces=[shop, blog]'
      service-exporter init --stack prod --rewrite
      kubectl get deployment kube-service-exporter -o yaml | service-exporter init --from-deployment -
    """
    outcome = initialise(
        InitRequest(directory, stack, overrides or [], deployment, context, source, image, rewrite, _ci_systems(ci))
    )
    print("\n".join(map(plain, _init_lines(outcome))))
    if outcome.outdated:
        names = ", ".join(outcome.outdated)
        print(plain(f"warning: these files differ from the settings: {names}; {REWRITE_ADVICE}"), file=sys.stderr)


def _ci_systems(given: Sequence[_CiSystem] | None) -> list[str]:
    return [system.value for system in dict.fromkeys(given or ())]


def _init_lines(outcome: Initialized) -> Iterator[str]:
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
        yield f"  pulumi stack init {outcome.full_name}"
        yield f"  pulumi up --stack {outcome.full_name}"
        if outcome.needs_watch:
            yield f"  service-exporter watch --stack {outcome.stack}"
        yield ""
        yield "If there is no .venv, Pulumi builds one from requirements.txt."
        yield f"`service-exporter doctor --stack {outcome.stack}` checks the programs and permissions that these need."
        if outcome.needs_watch:
            yield "`watch` keeps the stack current. It reads a stack's passphrase from PULUMI_CONFIG_PASSPHRASE."
            yield f"To run it for good, apply clusters/{outcome.stack}/watch.yaml, which says what it needs."
        yield f"Then commit it all: `pulumi stack init` may add encryptionsalt to {outcome.stack_file}."


def upgrade(
    directory: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="The project. Default: here.")] = None,
    source: Annotated[
        str | None,
        Option(metavar="URL|WHEEL", help="Where the project gets service-exporter. Default: as installed."),
    ] = None,
    rewrite: Annotated[
        bool, Option("--rewrite", help="Also replace the files that differ, and add the missing ones.")
    ] = False,
    check: Annotated[bool, Option("--check", help="Write nothing, and exit 2 if a pin would move.")] = False,
    ci: _CiOption = None,
) -> None:
    """Pin a project that `init` wrote to this version, and name its files that differ from this version's.

    \b
    Examples:
      service-exporter upgrade
      service-exporter upgrade my-fleet --rewrite
    """
    outcome = upgrade_project(UpgradeRequest(directory, source, rewrite, check, _ci_systems(ci)))
    print("\n".join(map(plain, _upgrade_lines(outcome, rewrite and not check, check))))
    if check and (outcome.pinned or outcome.removed):
        raise typer.Exit(2)


def _upgrade_lines(outcome: Upgraded, rewritten: bool, check: bool) -> Iterator[str]:
    if not outcome.pinned:
        yield f"The pins in {outcome.directory} are up to date."
    sections = {
        f"{'Would move' if check else 'Moved'} the pins in {outcome.directory}:": outcome.pinned,
        "Would remove:" if check else "Removed:": outcome.removed,
        "Rewrote, keeping each old one as .orig:" if rewritten else "Differ from this version's:": outcome.differing,
        "Added:" if rewritten else "Missing:": outcome.missing,
        "Needs a look:": outcome.notes,
    }
    for heading, lines in sections.items():
        yield from (heading, *(f"  {line}" for line in lines)) if lines else ()
    if (outcome.differing or outcome.missing) and not rewritten:
        yield from ("", "--rewrite writes those files, and keeps each old one as .orig.")
    if outcome.pinned and not check:
        yield from ("", "Next: delete .venv so that Pulumi builds it again, run `pulumi preview`, and commit.")


def doctor(
    stack: Stack = None,
    purpose: Annotated[
        _Purpose | None,
        Option("--for", help="Whose permissions. Default: watch with a balancer, else up."),
    ] = None,
) -> None:
    """Check what a first run needs, name the fix for whatever is missing, and exit 1 if something is. Only reads.

    \b
    Examples:
      service-exporter doctor --stack prod
      KUBECONFIG=preview.yaml service-exporter doctor --stack prod --for preview
    """
    project, missing = this_project(), 0
    for check in examine(project, load_config(stack or only_stack()), purpose.value if purpose else None):
        missing += bool(check.fix)
        print(plain(f"{'MISSING' if check.fix else 'ok':7}  {check.text}."), flush=True)
        for line in [*(f"  {detail}" for detail in check.details), *([f"Fix: {check.fix}"] if check.fix else [])]:
            print(plain(f"{'':7}  {line}"))
    print(f"\n{counted(missing, 'thing')} to fix." if missing else "\nNothing is missing.")
    raise typer.Exit(1 if missing else 0)


def stacks(
    as_json: Annotated[bool, Option("--json", help="Print a JSON list of names.")] = False,
    inspected: Annotated[
        str | None,
        Option("--inspect", metavar="NAME", help="Print its name in Pulumi, and then full or targeted."),
    ] = None,
) -> None:
    """List the project's stacks.

    \b
    Example, for a CI matrix:
      echo "stacks=$(service-exporter stacks --json)" >> "$GITHUB_OUTPUT"
    """
    if inspected is None:
        names = stack_names()
        print(json.dumps(names) if as_json else "\n".join(names))
        return
    if as_json:
        raise ExporterError("--inspect prints two words about one stack; leave out --json")
    project = this_project()
    print(project.full_name(inspected), "targeted" if suits_shortcuts(project, inspected) else "full")


def preview(
    stack: Stack = None,
    overlay: Overlays = None,
    overlay_base: OverlayBases = None,
    namespace: Namespace = "default",
) -> None:
    """Show the plan, and Pulumi's own preview of only the resources that differ. Writes nothing.

    \b
    Examples:
      service-exporter preview --stack prod
      service-exporter preview --stack prod --overlay k8s/ --overlay-base ../main/k8s/
    """
    paths, base = chosen_overlay(overlay or [], overlay_base or [], os.environ)
    raise typer.Exit(run_preview(this_project(), stack or only_stack(), Proposal(paths, base, namespace)))
