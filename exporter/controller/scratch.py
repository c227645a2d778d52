"""Throwaway copies of a stack's config and of part of its state, for Pulumi to work on instead of the real ones.

Pulumi loads and walks the whole state even for one `--target`, and may add a salt to the config file that it is given.
"""

import json
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from exporter.controller.engine import SECRET_SIGNATURE
from exporter.declare.state import ROOT_TYPE
from exporter.frozen import frozen
from exporter.manifests.files import read_text
from exporter.stack_config import Project, short_name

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
