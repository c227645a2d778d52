"""`upgrade`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from exporter.cli.init import CiOption, ci_systems

if TYPE_CHECKING:
    from exporter.scaffold.upgrading import Upgraded


def upgrade(
    directory: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="The project. Default: here.")] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="URL|WHEEL", help="Where the project gets service-exporter. Default: as installed."),
    ] = None,
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Also replace the files that differ, and add the missing ones.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and exit 2 if a pin would move.")] = False,
    ci: CiOption = None,
) -> None:
    """Pin a project that `init` wrote to this version, and name its files that differ from this version's.

    \b
    Examples:
      service-exporter upgrade
      service-exporter upgrade my-fleet --rewrite
    """
    from exporter.report.wording import plain
    from exporter.scaffold.upgrading import UpgradeRequest, upgrade_project

    outcome = upgrade_project(UpgradeRequest(directory, source, rewrite, check, ci_systems(ci)))
    print("\n".join(map(plain, _report(outcome, rewrite and not check, check))))
    if check and (outcome.pinned or outcome.removed):
        raise typer.Exit(2)


def _report(outcome: "Upgraded", rewritten: bool, check: bool) -> Iterator[str]:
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
