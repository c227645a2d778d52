"""`plan --all` and `stacks`: every stack of a project."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, Annotated

import typer

from exporter.errors import ExporterError

if TYPE_CHECKING:
    from exporter.cli.request import Request
    from exporter.config.load import Config
    from exporter.pipeline import Run

PARALLEL_STACKS = 4


def stacks(as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of names.")] = False) -> None:
    """List the project's stacks.

    \b
    Example, for a CI matrix:
      echo "stacks=$(service-exporter stacks --json)" >> "$GITHUB_OUTPUT"
    """
    names = _stack_names()
    print(json.dumps(names) if as_json else "\n".join(names))


def plan_fleet(request: "Request", output: str, strict: bool, detailed: bool) -> int:
    """Returns the exit code."""
    from exporter.config.cross_checks import fleet_problems
    from exporter.report.fleet import print_fleet
    from exporter.report.summary import exit_code, verdict_line
    from exporter.report.wording import plain

    results: dict[str, Run | ExporterError] = {}
    configs: dict[str, Config] = {}
    names = _stack_names()
    for name in names:
        try:
            configs[name] = request.config(name)
        except ExporterError as error:
            results[name] = error
    if "-" in request.manifests:
        raise ExporterError("--all cannot read --manifests from standard input; write them to a file")
    # Read once, since it may come from standard input.
    overlay = request.read_overlay(*configs.values())
    with ThreadPoolExecutor(PARALLEL_STACKS) as pool:
        futures = {pool.submit(request.run_with, config, overlay): name for name, config in configs.items()}
        for future in as_completed(futures):
            name = futures[future]
            try:
                results[name] = run = future.result()
                progress = verdict_line(run)
            except Exception as error:
                results[name] = error if isinstance(error, ExporterError) else ExporterError(repr(error))
                progress = "failed"
            print(plain(f"[{len(results)}/{len(names)}] {name}: {progress}"), file=sys.stderr)
    problems = list(fleet_problems(configs))
    print_fleet(dict(sorted(results.items())), problems, output)
    codes = [1 if isinstance(each, ExporterError) else exit_code(each, strict, detailed) for each in results.values()]
    return 1 if problems or 1 in codes else max(codes)


def _stack_names() -> list[str]:
    from pathlib import Path

    from exporter.config.project import find_project

    project = find_project(Path())
    if project is None:
        raise ExporterError("there is no Pulumi.yaml here or above; run this in a project, or make one with init")
    if not (names := project.stack_names()):
        raise ExporterError(f"{project.stack_folder} holds no stack's config; add one with `service-exporter init`")
    return names
