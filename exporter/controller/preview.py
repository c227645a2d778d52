"""`preview`: the plan's report, and then Pulumi's own preview of only the resources that differ.

The engine is given a copy of just their part of the state, so it costs the same however large the stack is.
"""

import ast
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from exporter.controller.engine import SECRET_SIGNATURE, Engine, StackChoice, Supervision, read_export, read_state
from exporter.controller.work import Observed, may_have_drifted, observe, resources_to_preview, stale_consul_providers
from exporter.declare import sdk
from exporter.declare.program import declare_in_order
from exporter.declare.stack import Declaration, picked
from exporter.declare.state import ROOT_TYPE, State, contents_to_declare, id_in
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.snapshots import read_overlay
from exporter.manifests.files import read_stream, read_text
from exporter.model.findings import counted, plain
from exporter.model.resources import PROVIDERS, Resource, ResourceId
from exporter.pipeline import Run, read_and_plan
from exporter.report.formats import print_table, strict_failure
from exporter.stack_config import Config, Project, load_config, short_name
from exporter.stack_contents import StackContents

# Whether `preview` and `sync`, which never run the project's program, can stand in for Pulumi's own commands.


# Up to here Pulumi's own commands take a few seconds more, and they also look for edits in a cloud.
MOST_RESOURCES_IN_FULL = 300

_OUR_PROGRAM = ast.dump(ast.parse("from exporter.declare.program import main\nmain()"))


def why_program_must_run(project: Project, stack: str) -> str | None:
    if project.imports_environments(stack):
        return "the stack imports environments, whose settings only Pulumi can read"
    if not _has_our_program(project):
        return "the project has a program of its own, whose resources may differ"
    return None


def _has_our_program(project: Project) -> bool:
    """Comments and a docstring aside. The state cannot tell, since a pull request may add the first such resource."""
    try:
        program = ast.parse((project.directory / "__main__.py").read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False
    if ast.get_docstring(program) is not None:
        del program.body[0]
    return not project.main and ast.dump(program) == _OUR_PROGRAM


def suits_shortcuts(project: Project, stack: str) -> bool:
    """Not if the state cannot be read: Pulumi's own command then says why."""
    if why_program_must_run(project, stack):
        return False
    with suppress(ExporterError):
        state = read_state(Engine(project.full_name(stack), project.directory, Supervision()))
        return len(state.resources) > MOST_RESOURCES_IN_FULL
    return False


# Throwaway copies of a stack's config and of part of its state. Pulumi loads and walks the whole state even for one
# `--target`, and may add a salt to the config file that it is given.


Json = dict[str, Any]


@contextmanager
def copy_of_config(file: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(shutil.copyfile(file, Path(folder, file.name)))


@frozen
class Excerpt:
    """Some resources of a stack's state."""

    project: Project
    stack: str
    exported: Mapping[str, Any]  # the whole state
    resources: list[Json]

    @property
    def has_secrets(self) -> bool:
        config = self.project.values(self.stack)
        return SECRET_SIGNATURE in json.dumps(self.resources) or '"secure":' in json.dumps(config, default=str)

    @property
    def needs_its_backend(self) -> bool:
        """Pulumi Cloud holds the key to a stack's secrets, unless the stack has a passphrase or a key of its own."""
        return (
            self.has_secrets and (self.exported["deployment"].get("secrets_providers") or {}).get("type") == "service"
        )


def excerpt_of(project: Project, stack: str, exported: Mapping[str, Any], urns: Collection[str]) -> Excerpt:
    """`urns` must include whatever those resources refer to."""
    resources = exported["deployment"]["resources"]
    chosen = (resource for resource in resources if resource["urn"] in urns or resource["type"] == ROOT_TYPE)
    return Excerpt(project, stack, exported, list(map(_without_idle_outputs, chosen)))


def _without_idle_outputs(resource: Json) -> Json:
    """No diff reads the stack's outputs, or the token that Consul's resources record as an empty secret."""
    if resource["type"] == ROOT_TYPE:
        return resource | {"outputs": {}}
    if resource["type"].startswith("consul:") and "token" not in resource.get("inputs", {}):
        outputs = {name: value for name, value in resource.get("outputs", {}).items() if name != "token"}
        return resource | {"outputs": outputs}
    return resource


@contextmanager
def scratch_backend(excerpt: Excerpt) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The arguments and variables with which Pulumi takes the excerpt for the whole stack. Secrets stay encrypted."""
    name, exported = short_name(excerpt.stack), excerpt.exported
    deployment = {"manifest": exported["deployment"]["manifest"], "resources": excerpt.resources}
    with copy_of_config(excerpt.project.stack_file(name)) as config:
        variables = {"PULUMI_BACKEND_URL": f"file://{config.parent}"}
        if excerpt.has_secrets:
            deployment["secrets_providers"] = exported["deployment"].get("secrets_providers")
        else:
            config.write_text(_without_secrets_provider(read_text(config)), encoding="utf-8")
            variables["PULUMI_CONFIG_PASSPHRASE"] = "there is nothing to encrypt"
        checkpoint = {"stack": f"organization/{excerpt.project.name}/{name}", "latest": deployment}
        versioning = {key: exported[key] for key in ("version", "features") if key in exported}
        root = config.parent / ".pulumi"
        (folder := root / "stacks" / excerpt.project.name).mkdir(parents=True)
        (root / "meta.yaml").write_text("version: 1\n")
        (folder / f"{name}.json").write_text(json.dumps(versioning | {"checkpoint": checkpoint}))
        yield [f"--config-file={config}"], variables


def _without_secrets_provider(text: str) -> str:
    """By nodes, so that every value stays as it was written."""
    document = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(document, yaml.MappingNode):
        return ""
    document.value = [(key, value) for key, value in document.value if key.value == "config"]
    return str(yaml.serialize(document, allow_unicode=True))


# The preview itself.


_DISPLAY = ("--diff", "--suppress-outputs", "--suppress-progress")


@frozen
class Proposal:
    """The paths of an overlay."""

    paths: Sequence[str]
    base: Sequence[str]
    namespace: str


class _NeedsFullPreview(Exception):
    """Its text says why."""


def run_preview(project: Project, stack: str, proposal: Proposal) -> int:
    """Returns the exit code, which is that of `pulumi preview`: a hold does not fail it."""
    engine = Engine(project.full_name(stack), project.directory, Supervision())
    with tempfile.TemporaryDirectory() as folder:
        proposal = _with_input_saved(proposal, Path(folder, "standard-input"))
        try:
            if reason := why_program_must_run(project, stack):
                raise _NeedsFullPreview(reason)
            return _preview_differences(project, engine, proposal)
        except _NeedsFullPreview as reason:
            print(f"Full preview, since {reason}:", flush=True)
            return _preview_in_full(project, engine, proposal)


def _with_input_saved(proposal: Proposal, file: Path) -> Proposal:
    """A full preview could not pass standard input on to the program."""
    readers = [*proposal.paths, *proposal.base].count("-")
    if readers > 1:
        raise ExporterError("standard input can be read only once; write the other manifests to a file")
    if readers:
        file.write_text(read_stream(sys.stdin.buffer, "standard input"), encoding="utf-8")
    paths, base = ([str(file) if path == "-" else path for path in side] for side in (proposal.paths, proposal.base))
    return replace(proposal, paths=paths, base=base)


def _preview_in_full(project: Project, engine: Engine, proposal: Proposal) -> int:
    """A refresh would list every key, and the report shows what has drifted."""
    paths, base = (
        os.pathsep.join(os.path.relpath(path, project.directory) for path in side)
        for side in (proposal.paths, proposal.base)
    )
    variables = {"EXPORTER_OVERLAY": paths, "EXPORTER_OVERLAY_BASE": base, "EXPORTER_NAMESPACE": proposal.namespace}
    with copy_of_config(project.stack_file(engine.stack)) as config:
        arguments = ["preview", "--stack", engine.stack, f"--config-file={config}", "--refresh=false", *_DISPLAY]
        return 0 if engine.show(arguments, variables) else 1


def _preview_differences(project: Project, engine: Engine, proposal: Proposal) -> int:
    config = load_config(engine.stack, directory=project.directory)
    overlay = read_overlay([config.settings], proposal.paths, proposal.base, proposal.namespace)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(_read_stack, engine, config)
        stack = pool.submit(lambda: reading.result().state.for_guards(config.stack_id, config.up_command))
        run = read_and_plan(config, stack=stack, overlay=overlay, namespace=proposal.namespace)
    if run.plan.blocked_by("stop"):
        print_table(run)
        return 1
    comparison = _compare(project, engine.stack, run, reading.result())
    total = counted(len(comparison.contents.resources), "resource")
    if comparison.declared or comparison.deleted:
        with ThreadPoolExecutor(1) as pool:
            report = cache(lambda: pool.submit(print_table, run))
            try:
                output = _run_engine(engine, config, comparison, meanwhile=report)
            finally:
                report().result()
        print(f"\nPulumi's preview, of what differs among {total}:")
        print("\n".join(map(plain, output.rstrip().split("\n"))))
    else:
        print_table(run)
        print(f"\nPulumi has nothing to change in {total}.")
    if failure := strict_failure(run, os.environ):
        raise ExporterError(failure)
    return 0


@frozen
class _Stored:
    exported: Mapping[str, object]
    state: State
    observed: Observed


def _read_stack(engine: Engine, config: Config) -> _Stored:
    exported, state = read_export(engine)
    if reason := _why_state_needs_all(state, config):
        raise _NeedsFullPreview(reason)
    return _Stored(exported, state, observe(config, state))


def _why_state_needs_all(state: State, config: Config) -> str | None:
    if not state.root:
        return "the stack has never been updated"
    if any(not recorded.is_ours and not id.type.startswith(PROVIDERS) for id, recorded in state.resources.items()):
        return "the state holds resources that service-exporter does not declare"
    if state.pending or state.unconfirmed or state.half_replaced:
        return "an earlier update was interrupted"
    return "a provider's settings or version changed" if stale_consul_providers(config, state) else None


@frozen
class _Comparison:
    contents: StackContents
    state: State
    declared: Sequence[Resource]
    deleted: Collection[ResourceId]
    excerpt: Excerpt
    refresh: bool


def _compare(project: Project, stack: str, run: Run, stored: _Stored) -> _Comparison:
    state, published = stored.state, run.inputs.published
    contents = contents_to_declare(run.plan, run.config, state.outputs, watched=not published.unwatched)
    different = resources_to_preview(run.plan, contents, published, state, stored.observed)
    declared, kept = _with_needs(different, contents, state)
    excerpt = excerpt_of(project, stack, stored.exported, {state.resources[id].urn for id in kept})
    if excerpt.needs_its_backend:
        raise _NeedsFullPreview("what differs needs secrets that only Pulumi Cloud can open")
    refresh = any(may_have_drifted(id, state, published) for id in different)
    return _Comparison(contents, state, declared, kept - {resource.id for resource in declared}, excerpt, refresh)


def _with_needs(
    different: Collection[ResourceId], contents: StackContents, state: State
) -> tuple[list[Resource], set[ResourceId]]:
    """What to declare, and what to keep of the state. Whatever is kept and still planned must be declared."""
    chosen = set(different)
    while True:
        declared = picked(contents.resources, lambda *id: id in chosen)
        kept = (chosen | {resource.id for resource in declared}) & state.resources.keys()
        needed = {id_in(urn) for id in kept for urn in state.resources[id].needs if urn} & state.resources.keys()
        if kept | needed <= chosen:
            return declared, kept
        chosen.update(kept, needed)


def _run_engine(engine: Engine, config: Config, comparison: _Comparison, meanwhile: Callable[[], object]) -> str:
    """`meanwhile` is called as the CLI starts, which leaves Python idle for half a second."""
    refusals: list[ExporterError] = []

    def program() -> None:
        try:
            StackChoice(engine.stack, config, (), ()).check_engine_config(sdk.whole_config())
        except ExporterError as error:
            refusals.append(error)
            return
        contents = comparison.contents
        declare_in_order(Declaration(contents), contents, comparison.declared, comparison.state.output)

    with scratch_backend(comparison.excerpt) as (arguments, variables):
        options = [*arguments, *_DISPLAY, f"--refresh={str(comparison.refresh).lower()}"]

        def run_cli(command: list[str], more: Mapping[str, str]) -> str:
            meanwhile()
            return engine.write([*command, *options], {**more, **variables})

        output = sdk.preview_inline(short_name(engine.stack), str(engine.directory), run_cli, program)
    if refusals:
        raise refusals[0]
    return output
