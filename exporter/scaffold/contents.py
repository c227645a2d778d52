"""The text of each file that `init` writes."""

import re
import sys
from collections.abc import Mapping, Sequence
from importlib import resources
from importlib.metadata import version
from typing import Any

import jinja2
import yaml

from exporter.config.load import Config
from exporter.scaffold import access
from exporter.scaffold.pinning import Pin, dependency_pins

PROJECT_NAME = "service-exporter"
STACK_FOLDER = "stacks"
PULUMI_VERSION = "3.125.0"
EXAMPLE_IMAGE = "registry.example.com/service-exporter-fleet:1"

_ACTIONS = {
    "checkout": "actions/checkout@v6.0.2",
    "setup_python": "actions/setup-python@v6.2.0",
    "upload": "actions/upload-artifact@v7.0.1",
    "download": "actions/download-artifact@v8.0.1",
    "install_pulumi": "pulumi/actions@v6.6.1",
}
# No template's own name starts with a dot, since packaging tools skip those.
_PROJECT_TEMPLATES = {
    "Pulumi.yaml": "Pulumi.yaml.j2",
    "__main__.py": "main.py.j2",
    "requirements.txt": "requirements.txt.j2",
    "README.md": "README.md.j2",
    ".gitignore": "gitignore",
    "Dockerfile": "Dockerfile.j2",
    ".dockerignore": "dockerignore",
    ".github/actions/setup/action.yml": "github/setup.yml.j2",
    ".github/scripts/comment.py": "github/comment.py",
    ".github/workflows/preview.yml": "github/preview.yml.j2",
    ".github/workflows/up.yml": "github/up.yml.j2",
    ".github/workflows/render.yml": "github/render.yml.j2",
    "for-applications/service-exporter.yml": "github/application.yml.j2",
}
# Every YAML reader takes these for text. PyYAML alone would leave 1e3 or y unquoted.
_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z/][-\w./:]*", re.IGNORECASE | re.ASCII)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN.fullmatch(text) else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(*documents: Any) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def project_files(stack: str, defaults: Mapping[str, Any], source: Pin) -> dict[str, str]:
    """`defaults` is the fleet-wide config, by namespace:key."""
    facts = {
        "project": PROJECT_NAME,
        "stack_folder": STACK_FOLDER,
        "stack": stack,
        "defaults": to_yaml({"config": {key: {"value": value} for key, value in defaults.items()}}) if defaults else "",
        "requirement": source.requirement,
        "pins": dependency_pins(),
        # The pins were resolved for this Python.
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "pulumi": PULUMI_VERSION,
        "plugins": {name: version(f"pulumi_{name}") for name in ("consul", "kubernetes")},
    }
    return {path: _render(template, **facts, **_ACTIONS) for path, template in _PROJECT_TEMPLATES.items()}


def stack_file(values: Mapping[str, Any], notes: Sequence[str]) -> str:
    return "".join(f"# Check: {note}\n" for note in notes) + to_yaml({"config": dict(values)})


def cluster_files(stack: str, config: Config, image: str) -> dict[str, str]:
    """What is applied by hand to the stack's cluster and to Consul."""
    settings = config.settings
    files = {}
    for suffix, write in (("", True), ("-preview", False)):
        files[f"rbac{suffix}.yaml"] = to_yaml(*access.rbac_manifests(settings, write=write))
        files[f"consul{suffix}.hcl"] = access.consul_policy(settings, write=write)
    files |= {f"consul-agent-{name}.hcl": access.agent_policy(settings.kv_prefix, name) for name in settings.balancers}
    files["cronjob.yaml"] = _render(
        "cronjob.yaml.j2",
        stack=stack,
        image=image,
        context=config.kube.context,
        namespace=access.NAMESPACE,
        account=access.account_name(write=True),
    )
    return {f"clusters/{stack}/{name}": text for name, text in files.items()}


def _render(template: str, **facts: Any) -> str:
    if not template.endswith(".j2"):
        return (resources.files("exporter.scaffold") / "templates" / template).read_text(encoding="utf-8")
    # Workflows are full of ${{ }}, so Jinja gets other brackets.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("exporter.scaffold"),
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<=",
        variable_end_string="=>",
        comment_start_string="<#",
        comment_end_string="#>",
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(facts)
