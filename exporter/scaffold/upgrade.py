"""`upgrade`: moves a generated project's pins to the version that is running."""

import io
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.scaffold.files import (
    ci_systems_in,
    cluster_files_now,
    config_of,
    existing_project,
    extras_for,
    is_scheduled,
    missing_and_differing,
    present_text,
    project_files,
    replace_files,
)
from exporter.scaffold.pinning import NAME, installed_pin, named_pin, unpinned_notes
from exporter.stack_config import Config, Project

# These are the user's from the day that they are written.
_NOT_COMPARED = ("Pulumi.yaml", "__main__.py", "README.md", ".gitignore", "requirements.txt")
# Each matches what leads up to a pin, and then the pin. A version that the user has raised further is left.
_RAISED = re.compile(
    r"(pulumi-version: |pulumi/pulumi-base:|get\.pulumi\.com .*--version |uses: [-\w/]+@v)(\d+\.\d+\.\d+)\b"
)
# These must agree with requirements.txt.
_MATCHED = re.compile(
    r'(python-version: "|(?:FROM|image:) python:|plugin install resource \w+ |PULUMI_SKIP_CHECKPOINTS: ")([\w.]+)'
)
_OUR_LINES = re.compile(
    r"# service-exporter is on no registry|# What it needs, on Python|# Your own\.$|\S*service_exporter-"
)
# A file, a sign of its new version, and what must then be set outside the repository.
_SET_UP_ANEW = (
    (
        ".github/workflows/preview.yml",
        "EXPORTER_PREVIEW_RUNNER",
        "The new Preview and Render do not run on EXPORTER_RUNNER. If you set that variable, also set "
        "EXPORTER_PREVIEW_RUNNER, to another runner.",
    ),
    (
        ".github/workflows/up.yml",
        "repository.private",
        "In a private repository, the new Up runs every two hours. For every 10 minutes, set EXPORTER_RUNNER.",
    ),
    (
        ".gitlab-ci.yml",
        "inputs.task",
        "For the new .gitlab-ci.yml, give Up's schedule the input task: sync, and add a daily one with no input.",
    ),
)
_PACKAGE_NAME = re.compile(r"[A-Za-z0-9][-\w.]*")


@frozen
class UpgradeRequest:
    directory: Path | None = None  # None: the project around the current folder
    source: str | None = None
    rewrite: bool = False  # also replace the files that differ, and add those that are missing
    check: bool = False  # write nothing
    systems: Sequence[str] = ()  # of CI. None given: those that the project has.


@frozen
class Upgraded:
    directory: Path
    pinned: list[str]  # files whose pins moved
    removed: list[str]
    differing: list[str]  # apart from their pins
    missing: list[str]
    notes: list[str] = field(default_factory=list)


def upgrade_project(request: UpgradeRequest) -> Upgraded:
    project = existing_project(Path(os.path.abspath(request.directory or ".")), look_above=request.directory is None)
    if project is None:
        raise ExporterError(
            "there is no project of service-exporter here; run this in one that `init` wrote, or name it"
        )
    root, (configs, notes) = project.directory, _stack_configs(project)
    extras = extras_for(config.settings for config in configs.values())
    pin = installed_pin() if request.source is None else named_pin(request.source)
    systems = request.systems or ci_systems_in(root)
    fresh = project_files(_first_stack(project), {}, pin, extras, systems, is_scheduled(root))
    requirements = _with_own_lines(fresh["requirements.txt"], present_text(root / "requirements.txt"))
    fresh = {name: text for name, text in fresh.items() if name not in _NOT_COMPARED}
    for stack, config in configs.items():
        fresh |= cluster_files_now(root, stack, config, None)

    missing, differing = missing_and_differing(root, fresh)
    repinned = {name: _repinned(present_text(root / name), fresh[name]) for name in differing}
    # A pin that the user has raised is no difference, and survives a rewrite.
    fresh |= {name: _raised(fresh[name], repinned[name]) for name in differing}
    differing = [name for name in differing if repinned[name] != fresh[name]]
    texts = repinned | {"requirements.txt": requirements}
    changes = {name: text.encode() for name, text in texts.items() if text != present_text(root / name)}
    changes |= {name: wheel for name, wheel in pin.files.items() if not _has_same_files(root / name, wheel)}
    wheels = (path.relative_to(root).as_posix() for path in sorted(root.glob("vendor/service_exporter-*.whl")))
    outcome = Upgraded(
        root,
        pinned=list(changes),
        removed=[name for name in wheels if name not in pin.files],
        differing=differing,
        missing=missing,
        notes=notes + unpinned_notes(extras) + _rewriting_notes(root, fresh, differing),
    )
    if request.rewrite:
        changes |= {name: fresh[name].encode() for name in (*differing, *missing)}
    if not request.check:
        replace_files(root, changes, keep=differing if request.rewrite else (), remove=outcome.removed)
    return outcome


def _rewriting_notes(root: Path, fresh: Mapping[str, str], differing: Sequence[str]) -> list[str]:
    return [
        note
        for name, sign, note in _SET_UP_ANEW
        if name in differing and sign in fresh[name] and sign not in present_text(root / name)
    ]


def _stack_configs(project: Project) -> tuple[dict[str, Config], list[str]]:
    """A stack that cannot be read stops the upgrade, or its target would drop out of the requirements."""
    configs, notes, problems = {}, [], []
    for stack in project.stack_names():
        try:
            configs[stack] = config_of(project, stack)
        except ExporterError as error:
            if project.imports_environments(stack):
                notes.append(f"The stack {stack} imports environments, so its files and its targets were left out.")
            else:
                problems += [f"the stack {stack}: {problem}" for problem in error.problems]
    if problems:
        raise ExporterError(*problems)
    return configs, notes


def _first_stack(project: Project) -> str:
    """The one that the files for applications name."""
    text = "".join(map(present_text, sorted(project.directory.glob("for-applications/*.yml"))))
    stacks = project.stack_names()
    return next((name for name in stacks if f"""'["{name}"]'""" in text), stacks[0] if stacks else "prod")


def _with_own_lines(fresh: str, present: str) -> str:
    """Keeps every line of requirements.txt that is not about a package that we pin."""
    pinned = {NAME, *map(_package, fresh.splitlines())} - {""}
    own = list(_own_lines(present, pinned))
    return "".join([fresh, "\n# Your own.\n", *(f"{line}\n" for line in own)]) if own else fresh


def _own_lines(text: str, pinned: set[str]) -> Iterator[str]:
    for line in re.split(r"(?<!\\)\n", text):
        if line.strip() and not _OUR_LINES.match(line.strip()) and _package(line) not in pinned:
            yield line


def _package(line: str) -> str:
    name = _PACKAGE_NAME.match(line.strip())
    return canonicalize_name(name[0]) if name else ""


def _repinned(present: str, fresh: str) -> str:
    pins: Mapping[str, str] = dict(_MATCHED.findall(fresh))
    return _MATCHED.sub(lambda pin: pin[1] + pins.get(pin[1], pin[2]), _raised(present, fresh))


def _raised(text: str, other: str) -> str:
    pins: Mapping[str, str] = dict(_RAISED.findall(other))
    return _RAISED.sub(lambda pin: pin[1] + max(pin[2], pins.get(pin[1], pin[2]), key=Version), text)


def _has_same_files(file: Path, wheel: bytes) -> bool:
    """Two wheels of the same code differ in their dates."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as old, zipfile.ZipFile(io.BytesIO(wheel)) as new:
        return {(member.filename, member.CRC) for member in old.infolist()} == {
            (member.filename, member.CRC) for member in new.infolist()
        }
    return False
