"""`init`: settles a new stack's name and config, works out every file, and only then writes."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from exporter.consul.client import resolve_consul
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.kubeconfig import current_context, kubeconfig_paths
from exporter.model.findings import plain
from exporter.model.published import KubeChoice
from exporter.scaffold.deployment import Imported, read_deployment
from exporter.scaffold.files import (
    CI_SYSTEMS,
    EXAMPLE_IMAGE,
    PROJECT_NAME,
    STACK_FOLDER,
    cluster_files,
    cluster_files_now,
    config_of,
    existing_project,
    extras_for,
    is_scheduled,
    missing_and_differing,
    present_text,
    project_files,
    replace_files,
    stack_file_text,
    write_new,
)
from exporter.scaffold.pinning import installed_pin, named_pin, unpinned_notes
from exporter.stack_config import (
    ORGANIZATION,
    Config,
    Project,
    config_from,
    fleet_problems,
    short_name,
    with_overrides,
)

_CLUSTER_ID = "exporter:clusterId"
# Pulumi's rule, and a first character that no command takes for an option. It skips files that end in .deploy.
_STACK_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9_.]{0,99}(?<!\.deploy)")

REWRITE_ADVICE = "--rewrite replaces them, and keeps each old one as .orig"
_BALANCERS, _CONTEXT, _KUBECONFIG = "exporter:balancers", "kubernetes:context", "kubernetes:kubeconfig"
# A repository often has these already, and the project works with its own.
_MAY_EXIST = {
    "README.md": "README.md was left as it is.",
    ".gitignore": ".gitignore was left as it is. Make sure that it lists .venv and __pycache__/.",
    ".gitlab-ci.yml": ".gitlab-ci.yml was left as it is. To use ours, copy it from a project in an empty folder.",
}


@frozen
class InitRequest:
    directory: Path | None = None  # None: the project around the current folder, or else that folder
    stack: str | None = None
    overrides: Sequence[str] = ()
    deployment: str | None = None
    context: str | None = None
    source: str | None = None
    image: str | None = None
    rewrite: bool = False  # replace the files of an existing stack that differ from its settings
    systems: Sequence[str] = ()  # of CI, for a new project. None given: all.


@frozen
class Initialized:
    directory: Path
    stack: str
    written: list[str]
    stack_file: str | None = None  # None: the stack was there already
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)  # left as they are
    pinned_context: str = ""  # which was not given, but found
    needs_watch: bool = False  # the stack has a balancer, or no schedule runs it
    full_name: str = ""  # by which Pulumi knows a new stack


@frozen
class _NewStack:
    name: str
    values: dict[str, Any]  # what differs from the project's defaults, by namespace:key
    config: Config


def initialise(request: InitRequest) -> Initialized:
    if request.image is not None and not re.fullmatch(r"[\w][-\w./:@]*", request.image, re.ASCII):
        raise ExporterError(f"--image {request.image!r:.200}: write an image's name, such as {EXAMPLE_IMAGE}")
    root = Path(os.path.abspath(request.directory or "."))
    existing = existing_project(root, look_above=request.directory is None)
    if existing and request.source:
        raise ExporterError("--source is for a new project; run `service-exporter upgrade --source` instead")
    if existing and request.systems:
        raise ExporterError("--ci is for a new project; run `service-exporter upgrade --rewrite --ci` instead")
    has_settings = request.overrides or request.deployment or request.context
    if existing and short_name(request.stack or "") in existing.stack_names() and not has_settings:
        return _refresh(existing, _check_name(short_name(existing.full_name(request.stack or ""))), request)
    if request.rewrite:
        raise ExporterError("--rewrite is for a stack that exists; name it with --stack, and give no settings")
    project = existing or Project(root / "Pulumi.yaml", PROJECT_NAME, root / STACK_FOLDER, {})
    return _add_stack(project, _with_organization(project, request), is_new=existing is None)


def _with_organization(project: Project, request: InitRequest) -> InitRequest:
    """Turns the start of ORGANIZATION/STACK or ORGANIZATION/PROJECT/STACK into a setting."""
    *owners, stack = (request.stack or "").split("/")
    if not owners:
        return request
    if owners[1:] not in ([], [project.name]) or not _STACK_NAME.fullmatch(owners[0]):
        raise ExporterError(
            f"cannot name a stack {request.stack!r:.200}: write STACK, ORGANIZATION/STACK "
            f"or ORGANIZATION/{project.name}/STACK"
        )
    return replace(request, stack=stack, overrides=[*request.overrides, f"{ORGANIZATION}={owners[0]}"])


def _add_stack(project: Project, request: InitRequest, is_new: bool) -> Initialized:
    root = project.directory
    imported = Imported() if request.deployment is None else read_deployment(request.deployment)
    settled = with_overrides({}, request.overrides)
    open_notes = [note for note in imported.notes if note.setting not in settled]
    if request.stack is None and (unnamed := [note.text for note in open_notes if note.setting == _CLUSTER_ID]):
        raise ExporterError(f"{unnamed[0]} Pass it with --set clusterId=NAME.")
    given = imported.values | ({_CONTEXT: request.context} if request.context else {})
    context = _pinned_context(project, project.defaults | given | settled)
    stack = _new_stack(project, request.stack, given | ({_CONTEXT: context} if context else {}), request.overrides)

    notes = [plain(note.text) for note in open_notes] + _context_notes(project, stack)
    defaults = {key: value for key, value in stack.values.items() if is_new and key in (_BALANCERS, ORGANIZATION)}
    stack_file = os.path.relpath(project.stack_file(stack.name), root)
    texts = {
        stack_file: stack_file_text({key: value for key, value in stack.values.items() if key not in defaults}, notes)
    }
    texts |= cluster_files(stack.name, stack.config, request.image or EXAMPLE_IMAGE)
    vendored = {}
    if is_new:
        pin = installed_pin() if request.source is None else named_pin(request.source)
        vendored = pin.files
        extras = extras_for([stack.config.settings])
        texts = project_files(stack.name, defaults, pin, extras, request.systems or CI_SYSTEMS) | texts
        notes += unpinned_notes(extras)
        for name, note in _MAY_EXIST.items():
            if name in texts and os.path.lexists(root / name):
                del texts[name]
                notes.append(note)
    else:
        notes += _extra_notes(root, stack.config)
    written = {name: text.encode() for name, text in texts.items()} | vendored
    write_new(root, written)
    needs_watch = bool(stack.config.settings.balancers) or not is_scheduled(root)
    return Initialized(
        root,
        stack.name,
        list(written),
        stack_file,
        notes,
        imported.dropped,
        pinned_context=context,
        needs_watch=needs_watch,
        full_name=replace(stack.config, stack=stack.name).full_name,
    )


def _new_stack(project: Project, name: str | None, given: Mapping[str, Any], overrides: Sequence[str]) -> _NewStack:
    """`overrides` go over `given`, which goes over the project's defaults."""
    defaults = {key: value for key, value in project.defaults.items() if key != _CLUSTER_ID}
    values = with_overrides(defaults | dict(given), overrides)
    if values.get(_CLUSTER_ID) is None:
        if name is None:
            raise ExporterError("name the cluster: pass --stack NAME, or --set clusterId=NAME")
        _check_name(name)
        values[_CLUSTER_ID] = name
    config = config_from(values, project.directory, project.name, name)
    resolve_consul(config.consul_config, {})  # refuses an address that holds credentials
    name = _check_name(config.settings.cluster_id if name is None else name)
    own = {key: value for key, value in values.items() if value != defaults.get(key)}
    problems = [
        f"{key} is set in {project.file}, and a stack cannot unset it; give it a value"
        for key, value in own.items()
        if value is None
    ]
    if problems := [*problems, *_clashes(project, name, config)]:
        raise ExporterError(*problems)
    return _NewStack(name, _typed({_CLUSTER_ID: None} | own, config), config)


def _check_name(name: str) -> str:
    if not _STACK_NAME.fullmatch(name):
        raise ExporterError(
            f"cannot name a stack {name!r:.200}: pass --stack with up to 100 letters, digits, '-', '_' and '.', "
            "starting with a letter or digit, with no .deploy at the end"
        )
    return name


def _clashes(project: Project, name: str, config: Config) -> Iterator[str]:
    cluster_id = config.settings.cluster_id
    for other in project.stack_names():
        values = project.values(other)
        if other.lower() == name.lower():
            yield f"the stack {other} exists; edit {project.stack_file(other)}, or pass another --stack"
        elif str(values.get(_CLUSTER_ID)) == cluster_id:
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


def _pinned_context(project: Project, given: Mapping[str, Any]) -> str:
    """The kubeconfig's current context, since a stack without one reads whichever cluster was used last."""
    if given.get(_CONTEXT) is not None or given.get("exporter:manifests"):
        return ""
    with suppress(ExporterError):
        return current_context(kubeconfig_paths(KubeChoice(str(given.get(_KUBECONFIG) or "")), project.directory))
    return ""


def _context_notes(project: Project, stack: _NewStack) -> list[str]:
    """Two stacks may share a cluster, by namespaces, but it is more often a slip."""
    ours, where = stack.config.kube, f"{_CONTEXT} in {project.stack_file(stack.name).name}"
    others = [] if stack.config.settings.manifests else project.stack_names()
    for other in others:
        values = project.values(other)
        theirs = KubeChoice(str(values.get(_KUBECONFIG) or ""), str(values.get(_CONTEXT) or ""))
        if theirs == ours and not values.get("exporter:manifests"):
            same = f"the context {ours.context!r}" if ours.context else "the current context"
            return [plain(f"The stack {other} reads {same} too. If this is another cluster, set {where}.")]
    return []


def _extra_notes(root: Path, config: Config) -> list[str]:
    """For a stack whose target the project was not set up for."""
    asked = re.findall(r"(?m)^[^#\n]*service.exporter[^#\n]*\[(.*?)\]", present_text(root / "requirements.txt"))
    return [
        f"requirements.txt lacks the extra {extra}; `service-exporter upgrade` adds it, and names the files to rewrite."
        for extra in extras_for([config.settings])
        if extra not in re.split(r"[, ]+", ",".join(asked))
    ]


def _refresh(project: Project, stack: str, request: InitRequest) -> Initialized:
    """Writes the missing files of a stack that exists, from its present settings, and finds those that differ."""
    root, config = project.directory, config_of(project, stack)
    texts = cluster_files_now(root, stack, config, request.image)
    missing, outdated = missing_and_differing(root, texts)
    notes = _extra_notes(root, config)
    written = missing + (outdated if request.rewrite else [])
    if not written and not request.rewrite:
        state = f"these files differ from its settings: {', '.join(outdated)}; {REWRITE_ADVICE}"
        raise ExporterError(
            f"the stack {stack} exists, and {state if outdated else 'its files are up to date'}", *notes
        )
    replace_files(root, {name: texts[name].encode() for name in written}, keep=written)
    return Initialized(root, stack, written, notes=notes, outdated=[] if request.rewrite else outdated)
