"""`init`: works out every file, and only then writes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from exporter.config.load import config_from
from exporter.config.overrides import with_overrides
from exporter.config.project import Project, find_project
from exporter.errors import ExporterError
from exporter.report.text import plain
from exporter.scaffold import contents
from exporter.scaffold.deployment import Imported, read_deployment
from exporter.scaffold.new_stack import CLUSTER_ID, check_name, new_stack
from exporter.scaffold.pinning import installed_source, named_source
from exporter.scaffold.writing import write_new

_FLEET_WIDE = ("exporter:balancers",)
# A repository often has these already, and the project works with its own.
_MAY_EXIST = {
    "README.md": "README.md was left as it is.",
    ".gitignore": ".gitignore was left as it is. Make sure that it lists .venv/ and __pycache__/.",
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


@dataclass(frozen=True)
class Initialized:
    directory: Path
    stack: str
    written: list[str]
    stack_file: str | None = None  # None: the stack was there already
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)


def initialise(request: InitRequest) -> Initialized:
    if request.image is not None and not re.fullmatch(r"[\w][-\w./:@]*", request.image, re.ASCII):
        raise ExporterError(f"--image {request.image!r:.200}: write an image's name, such as {contents.EXAMPLE_IMAGE}")
    root = Path(os.path.abspath(request.directory or "."))
    existing = _existing_project(root, look_above=request.directory is None)
    if existing and request.source:
        raise ExporterError(f"--source is for a new project; edit {existing.directory / 'requirements.txt'} instead")
    has_settings = request.overrides or request.deployment or request.context
    if existing and request.stack in existing.stack_names() and not has_settings:
        return _restore(existing, check_name(request.stack or ""), request.image)
    project = existing or Project(root / "Pulumi.yaml", contents.PROJECT_NAME, root / contents.STACK_FOLDER, {})
    return _add_stack(project, request, is_new=existing is None)


def _existing_project(root: Path, look_above: bool) -> Project | None:
    is_here = any(os.path.isfile(root / name) for name in ("Pulumi.yaml", "Pulumi.yml"))
    project = find_project(root) if is_here or look_above else None
    if project and _runs_exporter(project):
        return project
    if is_here:
        raise ExporterError(f"{root} holds a Pulumi project that does not run service-exporter; name another folder")
    return None


def _runs_exporter(project: Project) -> bool:
    try:
        return b"exporter.declare" in (project.directory / "__main__.py").read_bytes()
    except OSError:
        return False


def _add_stack(project: Project, request: InitRequest, is_new: bool) -> Initialized:
    root = project.directory
    imported = Imported() if request.deployment is None else read_deployment(request.deployment)
    settled = with_overrides({}, request.overrides)
    open_notes = [note for note in imported.notes if note.setting not in settled]
    if request.stack is None and (unnamed := [note.text for note in open_notes if note.setting == CLUSTER_ID]):
        raise ExporterError(f"{unnamed[0]} Pass it with --set clusterId=NAME.")
    given = imported.values | ({"kubernetes:context": request.context} if request.context else {})
    stack = new_stack(project, request.stack, given, request.overrides)

    notes = [plain(note.text) for note in open_notes]
    defaults = {key: value for key, value in stack.values.items() if is_new and key in _FLEET_WIDE}
    stack_file = os.path.relpath(project.stack_file(stack.name), root)
    texts = {stack_file: contents.stack_file({k: v for k, v in stack.values.items() if k not in defaults}, notes)}
    texts |= contents.cluster_files(stack.name, stack.config, request.image or contents.EXAMPLE_IMAGE)
    vendored = {}
    if is_new:
        source = installed_source() if request.source is None else named_source(request.source)
        vendored = source.files
        texts = contents.project_files(stack.name, defaults, source) | texts
        for name, note in _MAY_EXIST.items():
            if os.path.lexists(root / name):
                del texts[name]
                notes.append(note)
    written = {name: text.encode() for name, text in texts.items()} | vendored
    write_new(root, written)
    return Initialized(root, stack.name, list(written), stack_file, notes, imported.dropped)


def _restore(project: Project, stack: str, image: str | None) -> Initialized:
    """Writes the missing files of a stack that exists, from its present settings."""
    root = project.directory
    config = config_from(project.values(stack), root, project.name, stack)
    texts = contents.cluster_files(stack, config, image or contents.EXAMPLE_IMAGE)
    missing = {name: text.encode() for name, text in texts.items() if not os.path.lexists(root / name)}
    if not missing:
        raise ExporterError(
            f"the stack {stack} exists; to have a file of clusters/{stack} written from its settings, delete it first"
        )
    write_new(root, missing)
    return Initialized(root, stack, list(missing))
