"""Reads `Pulumi.yaml` and the stack files as the Pulumi CLI does, without needing it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exporter.errors import ExporterError
from exporter.manifests.documents import load_documents
from exporter.manifests.text import read_text
from exporter.model.settings import suggestion

_STACK_FILE_KEYS = ("config", "secretsprovider", "encryptedkey", "encryptionsalt", "environment")


@dataclass(frozen=True)
class Project:
    file: Path
    name: str
    stack_folder: Path
    defaults: dict[str, Any]  # by namespace:key

    @property
    def directory(self) -> Path:
        return self.file.parent

    def stack_names(self) -> list[str]:
        files = self.stack_folder.glob(f"Pulumi.*{self.file.suffix}")
        names = (file.stem.removeprefix("Pulumi.") for file in files)
        return sorted(name for name in names if not name.endswith(".deploy"))

    def stack_file(self, stack: str) -> Path:
        return self.stack_folder / f"Pulumi.{short_name(stack)}{self.file.suffix}"

    def imports_environments(self, stack: str) -> bool:
        return bool(_read_mapping(self.stack_file(stack)).get("environment"))

    def values(self, stack: str) -> dict[str, Any]:
        """A stack's value replaces the project's whole."""
        file = self.stack_file(stack)
        if not file.is_file():
            hint = suggestion(short_name(stack), self.stack_names()) or "; `service-exporter init` adds a stack"
            raise ExporterError(f"the stack {stack} has no config file {file}{hint}")
        document = _read_mapping(file)
        if strays := [key for key in document if key not in _STACK_FILE_KEYS]:
            raise ExporterError(
                f"{file}: {', '.join(strays)} at the top level would be ignored; indent it under config:"
            )
        # Pulumi hands the program an empty text for a key with no value.
        given = _config_of(document, file, self.name)
        return self.defaults | {key: "" if value is None else value for key, value in given.items()}


def short_name(stack: str) -> str:
    return stack.rpartition("/")[2]


def find_project(directory: Path) -> Project | None:
    """In `directory` or the nearest folder above it."""
    folders = [directory.absolute(), *directory.absolute().parents]
    file = next((f for folder in folders for f in (folder / "Pulumi.yaml", folder / "Pulumi.yml") if f.is_file()), None)
    if file is None:
        return None
    document = _read_mapping(file)
    name = document.get("name")
    if not isinstance(name, str):
        raise ExporterError(f"{file}: the project has no name; add name: service-exporter")
    defaults = {}
    for key, value in _config_of(document, file, name).items():
        if isinstance(value, dict) and not value.keys() <= {
            "value",
            "default",
            "type",
            "description",
            "secret",
            "items",
        }:
            raise ExporterError(f"{file}: {key} is a mapping, which Pulumi needs under value: here; nest it so")
        defaults[key] = value.get("value", value.get("default")) if isinstance(value, dict) else value
    return Project(file, name, file.parent / str(document.get("stackConfigDir") or ""), defaults)


def _read_mapping(file: Path) -> dict[str, Any]:
    documents = load_documents(read_text(file), str(file))
    if len(documents) > 1 or not all(isinstance(each.value, dict) for each in documents):
        raise ExporterError(f"{file}: write one YAML mapping, with the settings under config:")
    return documents[0].value if documents else {}


def _config_of(document: dict[str, Any], file: Path, project: str) -> dict[str, Any]:
    config = document.get("config") or {}
    if not isinstance(config, dict):
        raise ExporterError(f"{file}: config is not a mapping; write lines such as `exporter:clusterId: prod`")
    return {key if ":" in key else f"{project}:{key}": value for key, value in config.items()}
