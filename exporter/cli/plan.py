"""`plan`, for one stack or for every stack of a project."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import field, replace
from enum import StrEnum
from typing import Annotated

import typer
from typer import Option

from exporter.cli.options import Manifests, Namespace, Offline, OverlayBases, Overlays, Overrides, Stack, stack_names
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.ingress_nginx import read_controllers
from exporter.kube.snapshots import Overlay, chosen_overlay, read_overlay
from exporter.model.findings import plain
from exporter.model.published import Published
from exporter.pipeline import Run, read_and_plan
from exporter.report.formats import (
    exit_code,
    plan_json,
    plan_markdown,
    print_fleet,
    print_lines,
    print_table,
    verdict_line,
)
from exporter.report.migration import migration_json, migration_lines, migration_of
from exporter.stack_config import Config, fleet_problems, load_config

_PARALLEL_STACKS = 4


class _PlanFormat(StrEnum):
    table = "table"
    markdown = "markdown"
    json = "json"


@frozen
class Request:
    overrides: list[str]
    manifests: list[str]
    overlay: list[str] = field(default_factory=list)
    overlay_base: list[str] = field(default_factory=list)
    namespace: str = "default"
    offline: bool = False

    def config(self, stack: str | None) -> Config:
        return load_config(stack, self.overrides, manifests=self.manifests)

    def options(self, stack: str | None) -> list[str]:
        """Those with which another command reads the same."""
        given = {
            "--stack": [stack] if stack else [],
            "--set": self.overrides,
            "--manifests": self.manifests,
            "--overlay": self.overlay,
            "--overlay-base": self.overlay_base,
            "--namespace": [self.namespace] if self.namespace != "default" else [],
        }
        words = [word for option, values in given.items() for value in values for word in (option, value)]
        return [*words, "--offline"] if self.offline else words

    def read_overlay(self, *configs: Config) -> Overlay | None:
        paths, base = chosen_overlay(self.overlay, self.overlay_base, os.environ)
        if [*paths, *base, *self.manifests].count("-") > 1:
            raise ExporterError("standard input can be read only once; write the other manifests to a file")
        return read_overlay([config.settings for config in configs], paths, base, self.namespace)

    def run(self, stack: str | None) -> Run:
        config = self.config(stack)
        return self.run_with(config, self.read_overlay(config))

    def run_with(self, config: Config, overlay: Overlay | None) -> Run:
        offline = Published() if self.offline else None
        return read_and_plan(config, overlay=overlay, offline=offline, namespace=self.namespace)


def plan(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    overlay: Overlays = None,
    overlay_base: OverlayBases = None,
    namespace: Namespace = "default",
    offline: Offline = False,
    output: Annotated[_PlanFormat, Option("--format", "-o", help="How to print it.")] = _PlanFormat.table,
    strict: Annotated[bool, Option("--strict", help="Exit 1 on new errors, or on unapproved exposure.")] = False,
    detailed: Annotated[bool, Option("--detailed-exitcode", help="Exit 2 if there are changes.")] = False,
    every_stack: Annotated[bool, Option("--all", help="Plan every stack of the project.")] = False,
    ingress_nginx: Annotated[
        bool, Option("--ingress-nginx", help="Match that controller's settings, and count what moves unchanged.")
    ] = False,
) -> None:
    """Show what `pulumi up` would change. Reads only, and needs no Pulumi CLI.

    \b
    Examples:
      service-exporter plan --set clusterId=prod --offline
      service-exporter plan --stack prod --overlay k8s/ --format markdown --strict
      helm template web ./chart | service-exporter plan -s prod --overlay - -n shop
      service-exporter plan --all
    """
    request = Request(overrides or [], manifests or [], overlay or [], overlay_base or [], namespace, offline)
    if ingress_nginx:
        if every_stack or overlay or overlay_base or output is _PlanFormat.markdown:
            raise ExporterError("--ingress-nginx cannot be used with --all, an overlay or --format markdown")
        raise typer.Exit(_plan_migration(request, stack, output, strict, detailed))
    if every_stack:
        if stack:
            raise ExporterError("--all plans every stack; leave out --stack")
        raise typer.Exit(_plan_all(request, output, strict, detailed))
    run = request.run(stack)
    _print_plan(run, output)
    raise typer.Exit(exit_code(run, strict, detailed))


def _print_plan(run: Run, output: _PlanFormat) -> None:
    if output is _PlanFormat.json:
        print(json.dumps(plan_json(run), indent=2))
    elif output is _PlanFormat.markdown:
        print(plan_markdown(run), end="")
    else:
        print_table(run)


def _plan_migration(request: Request, stack: str | None, output: str, strict: bool, detailed: bool) -> int:
    """Plans with the settings that match the cluster's ingress-nginx. Returns the exit code."""

    def run_with(overrides: list[str]) -> Run:
        return request.run_with(replace(request, overrides=[*request.overrides, *overrides]).config(stack), None)

    config = request.config(stack)
    controllers, run = read_controllers(config, request.namespace), request.run_with(config, None)
    migration = migration_of(controllers, run, config.settings)
    # That setting brings more Ingresses, which may call for others.
    if any(part.settings.get("default") for part in migration.translations):
        migration = migration_of(controllers, run_with(migration.overrides), config.settings)
    if migration.overrides:
        run = run_with(migration.overrides)
    if output == "json":
        print(json.dumps(plan_json(run) | {"ingressNginx": migration_json(migration, run)}, indent=2))
    else:
        print_table(run)
        print_lines(list(migration_lines(migration, run)))
    return 1 if strict and migration.has_errors else exit_code(run, strict, detailed)


def _plan_all(request: Request, output: str, strict: bool, detailed: bool) -> int:
    """Returns the exit code."""
    results: dict[str, Run | ExporterError] = {}
    configs: dict[str, Config] = {}
    names = stack_names()
    for name in names:
        try:
            configs[name] = request.config(name)
        except ExporterError as error:
            results[name] = error
    if "-" in request.manifests:
        raise ExporterError("--all cannot read --manifests from standard input; write them to a file")
    # Read once, since it may come from standard input.
    overlay = request.read_overlay(*configs.values())
    with ThreadPoolExecutor(_PARALLEL_STACKS) as pool:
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
    codes = [
        1 if isinstance(result, ExporterError) else exit_code(result, strict, detailed) for result in results.values()
    ]
    return 1 if problems or 1 in codes else max(codes)
