"""Compares a project's generated files with what would be written today."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from exporter.config.load import Config, config_from
from exporter.config.project import Project, find_project
from exporter.errors import ExporterError
from exporter.manifests.text import read_text
from exporter.scaffold import file_texts

_IMAGE = re.compile(r'^ *image: "?([\w][-\w./:@]*)', re.MULTILINE | re.ASCII)
_CALLS_EXPORTER = re.compile(rb"exporter\.(declare|publish)|from exporter import")


def existing_project(root: Path, look_above: bool) -> Project | None:
    is_here = any(os.path.isfile(root / name) for name in ("Pulumi.yaml", "Pulumi.yml"))
    project = find_project(root) if is_here or look_above else None
    if project and _runs_exporter(project):
        return project
    if is_here:
        raise ExporterError(f"{root} holds a Pulumi project that does not run service-exporter; name another folder")
    return None


def _runs_exporter(project: Project) -> bool:
    try:
        return bool(_CALLS_EXPORTER.search((project.directory / "__main__.py").read_bytes()))
    except OSError:
        return False


def stack_config(project: Project, stack: str) -> Config:
    return config_from(project.values(stack), project.directory, project.name, stack)


def present_text(file: Path) -> str:
    """Whatever its encoding and line ends. Empty if it is missing or is not text."""
    with suppress(ExporterError):
        return read_text(file)
    return ""


def cluster_files_now(root: Path, stack: str, config: Config, image: str | None) -> dict[str, str]:
    """Without `image`, the one that the stack's files name is kept."""
    texts = (present_text(root / "clusters" / stack / name) for name in ("watch.yaml", "cronjob.yaml"))
    named = [found for text in texts for found in _IMAGE.findall(text) if found != file_texts.EXAMPLE_IMAGE]
    return file_texts.cluster_files(stack, config, image or next(iter(named), file_texts.EXAMPLE_IMAGE))


def missing_and_differing(root: Path, texts: Mapping[str, str]) -> tuple[list[str], list[str]]:
    missing = [name for name in texts if not os.path.lexists(root / name)]
    return missing, [name for name in texts if name not in missing and present_text(root / name) != texts[name]]
