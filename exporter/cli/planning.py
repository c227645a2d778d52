"""Plans for the read-only commands: one stack, or every stack of a project."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import field, replace

from exporter.cli.project import stack_names
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.snapshots import Overlay, overlay_paths, read_overlay
from exporter.model.findings import plain
from exporter.model.published import Published
from exporter.pipeline import Run, read_and_plan
from exporter.report.formats import exit_code, plan_json, print_fleet, print_lines, print_table, verdict_line
from exporter.stack_config import Config, fleet_problems, load_config

_PARALLEL_STACKS = 4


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
        paths, base = (
            (self.overlay, self.overlay_base) if self.overlay or self.overlay_base else overlay_paths(os.environ)
        )
        if [*paths, *base, *self.manifests].count("-") > 1:
            raise ExporterError("standard input can be read only once; write the other manifests to a file")
        return read_overlay([config.settings for config in configs], paths, base, self.namespace)

    def run(self, stack: str | None) -> Run:
        config = self.config(stack)
        return self.run_with(config, self.read_overlay(config))

    def run_with(self, config: Config, overlay: Overlay | None) -> Run:
        offline = Published() if self.offline else None
        return read_and_plan(config, overlay=overlay, offline=offline, namespace=self.namespace)


def plan_migration(request: Request, stack: str | None, output: str, strict: bool, detailed: bool) -> int:
    """Plans with the settings that match the cluster's ingress-nginx. Returns the exit code."""
    # These load the Kubernetes client, which a plan from files otherwise starts without.
    from exporter.kube.ingress_nginx import read_controllers
    from exporter.report.migration import migration_json, migration_lines, migration_of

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


def plan_all(request: Request, output: str, strict: bool, detailed: bool) -> int:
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
