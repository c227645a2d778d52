"""`init`: works out every file, and only then writes."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from exporter.config.load import Config, KubeTarget
from exporter.config.overrides import with_overrides
from exporter.config.project import Project
from exporter.errors import ExporterError
from exporter.kube.kubeconfig import current_context, kubeconfig_paths
from exporter.report.wording import plain
from exporter.scaffold import file_texts
from exporter.scaffold.deployment import Imported, read_deployment
from exporter.scaffold.new_stack import CLUSTER_ID, NewStack, check_name, new_stack
from exporter.scaffold.outdated_files import (
    cluster_files_now,
    existing_project,
    missing_and_differing,
    present_text,
    stack_config,
)
from exporter.scaffold.pinning import installed_source, named_source, unpinned_notes
from exporter.scaffold.target_setup import extras_for
from exporter.scaffold.writing import replace_files, write_new

REWRITE_ADVICE = "--rewrite replaces them, and keeps each old one as .orig"
_BALANCERS, _CONTEXT, _KUBECONFIG = "exporter:balancers", "kubernetes:context", "kubernetes:kubeconfig"
# A repository often has these already, and the project works with its own.
_MAY_EXIST = {
    "README.md": "README.md was left as it is.",
    ".gitignore": ".gitignore was left as it is. Make sure that it lists .venv/ and __pycache__/.",
    ".gitlab-ci.yml": ".gitlab-ci.yml was left as it is. To use ours, copy it from a project in an empty folder.",
}


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Initialized:
    directory: Path
    stack: str
    written: list[str]
    stack_file: str | None = None  # None: the stack was there already
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)  # left as they are
    pinned_context: str = ""  # which was not given, but found


def initialise(request: InitRequest) -> Initialized:
    if request.image is not None and not re.fullmatch(r"[\w][-\w./:@]*", request.image, re.ASCII):
        raise ExporterError(
            f"--image {request.image!r:.200}: write an image's name, such as {file_texts.EXAMPLE_IMAGE}"
        )
    root = Path(os.path.abspath(request.directory or "."))
    existing = existing_project(root, look_above=request.directory is None)
    if existing and request.source:
        raise ExporterError("--source is for a new project; run `service-exporter upgrade --source` instead")
    if existing and request.systems:
        raise ExporterError("--ci is for a new project; run `service-exporter upgrade --rewrite --ci` instead")
    has_settings = request.overrides or request.deployment or request.context
    if existing and request.stack in existing.stack_names() and not has_settings:
        return _refresh(existing, check_name(request.stack or ""), request)
    if request.rewrite:
        raise ExporterError("--rewrite is for a stack that exists; name it with --stack, and give no settings")
    project = existing or Project(root / "Pulumi.yaml", file_texts.PROJECT_NAME, root / file_texts.STACK_FOLDER, {})
    return _add_stack(project, request, is_new=existing is None)


def _add_stack(project: Project, request: InitRequest, is_new: bool) -> Initialized:
    root = project.directory
    imported = Imported() if request.deployment is None else read_deployment(request.deployment)
    settled = with_overrides({}, request.overrides)
    open_notes = [note for note in imported.notes if note.setting not in settled]
    if request.stack is None and (unnamed := [note.text for note in open_notes if note.setting == CLUSTER_ID]):
        raise ExporterError(f"{unnamed[0]} Pass it with --set clusterId=NAME.")
    given = imported.values | ({_CONTEXT: request.context} if request.context else {})
    found = _pinned_context(project, project.defaults | given | settled)
    stack = new_stack(project, request.stack, given | ({_CONTEXT: found} if found else {}), request.overrides)
    stack = _with_own_hosts(stack) if is_new else stack

    notes = [plain(note.text) for note in open_notes] + _context_notes(project, stack)
    defaults = {key: value for key, value in stack.values.items() if is_new and key == _BALANCERS}
    stack_file = os.path.relpath(project.stack_file(stack.name), root)
    texts = {stack_file: file_texts.stack_file({k: v for k, v in stack.values.items() if k not in defaults}, notes)}
    texts |= file_texts.cluster_files(stack.name, stack.config, request.image or file_texts.EXAMPLE_IMAGE)
    vendored = {}
    if is_new:
        source = installed_source() if request.source is None else named_source(request.source)
        vendored = source.files
        extras = extras_for([stack.config.settings])
        texts = (
            file_texts.project_files(stack.name, defaults, source, extras, request.systems or file_texts.CI_SYSTEMS)
            | texts
        )
        notes += unpinned_notes(extras)
        for name, note in _MAY_EXIST.items():
            if name in texts and os.path.lexists(root / name):
                del texts[name]
                notes.append(note)
    else:
        notes += _extra_notes(root, stack.config)
    written = {name: text.encode() for name, text in texts.items()} | vendored
    write_new(root, written)
    return Initialized(root, stack.name, list(written), stack_file, notes, imported.dropped, pinned_context=found)


def _pinned_context(project: Project, given: Mapping[str, Any]) -> str:
    """The kubeconfig's current context, since a stack without one reads whichever cluster was used last."""
    if given.get(_CONTEXT) is not None or given.get("exporter:manifests"):
        return ""
    with suppress(ExporterError):
        return current_context(kubeconfig_paths(KubeTarget(str(given.get(_KUBECONFIG) or "")), project.directory))
    return ""


def _context_notes(project: Project, stack: NewStack) -> list[str]:
    """Two stacks may share a cluster, by namespaces, but it is more often a slip."""
    ours, where = stack.config.kube, f"{_CONTEXT} in {project.stack_file(stack.name).name}"
    others = [] if stack.config.settings.manifests else project.stack_names()
    for other in others:
        values = project.values(other)
        theirs = KubeTarget(str(values.get(_KUBECONFIG) or ""), str(values.get(_CONTEXT) or ""))
        if theirs == ours and not values.get("exporter:manifests"):
            same = f"the context {ours.context!r}" if ours.context else "the current context"
            return [plain(f"The stack {other} reads {same} too. If this is another cluster, set {where}.")]
    return []


def _with_own_hosts(stack: NewStack) -> NewStack:
    """In a new project a host belongs to one namespace. The default, `any`, is for projects that already run."""
    balancers = {name: {"hostSharing": "namespace"} | each for name, each in stack.values.get(_BALANCERS, {}).items()}
    return replace(stack, values=stack.values | {_BALANCERS: balancers}) if balancers else stack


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
    root, config = project.directory, stack_config(project, stack)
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
