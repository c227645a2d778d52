"""The text of each file that `init` writes."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import yaml

from exporter.config.load import Config
from exporter.scaffold import access
from exporter.scaffold.pinning import Pin, dependency_pins, plugin_versions, uninstalled, with_extras
from exporter.scaffold.target_setup import credential_variables, extras_for

PROJECT_NAME = "service-exporter"
STACK_FOLDER = "stacks"
PULUMI_VERSION = "3.260.0"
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
}
_CI_TEMPLATES = {
    "github": {
        ".github/actions/setup/action.yml": "github/setup.yml.j2",
        ".github/scripts/comment.py": "comment.py",
        **{f".github/workflows/{name}.yml": f"github/{name}.yml.j2" for name in ("preview", "up", "render")},
        "for-applications/service-exporter.yml": "github/application.yml.j2",
    },
    "gitlab": {
        ".gitlab-ci.yml": "gitlab/ci.yml.j2",
        ".gitlab/children.py": "gitlab/children.py",
        ".gitlab/comment.py": "comment.py",
        **{f".gitlab/{name}.yml": f"gitlab/{name}.yml.j2" for name in ("setup", "preview", "up", "render")},
        "for-applications/service-exporter.gitlab-ci.yml": "gitlab/application.yml.j2",
    },
}
CI_SYSTEMS = tuple(_CI_TEMPLATES)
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


def project_files(
    stack: str,
    defaults: Mapping[str, Any],
    source: Pin,
    extras: Sequence[str] = (),
    systems: Sequence[str] = CI_SYSTEMS,
) -> dict[str, str]:
    """`defaults` is the fleet-wide config, by namespace:key. `extras` are the cloud targets in use."""
    facts = {
        "project": PROJECT_NAME,
        "stack_folder": STACK_FOLDER,
        "stack": stack,
        "defaults": to_yaml({"config": {key: {"value": value} for key, value in defaults.items()}}) if defaults else "",
        "requirement": with_extras(source.requirement, extras),
        "pins": dependency_pins(extras),
        # The pins were resolved for this Python.
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "pulumi": PULUMI_VERSION,
        "plugins": plugin_versions(extras),
        "has_unpinned": bool(uninstalled(extras)),
        "extras": extras,
        "variables": credential_variables(extras),
        "systems": systems,
    }
    templates = _PROJECT_TEMPLATES | {path: each for name in systems for path, each in _CI_TEMPLATES[name].items()}
    return {path: _render(template, **facts, **_ACTIONS) for path, template in templates.items()}


def ci_systems_in(root: Path) -> list[str]:
    """Those of which the project still has a pipeline of ours."""
    marks = {"github": ".github/actions/setup/action.yml", "gitlab": ".gitlab/setup.yml"}
    return [name for name, path in marks.items() if (root / path).exists()]


def stack_file(values: Mapping[str, Any], notes: Sequence[str]) -> str:
    return "".join(f"# Check: {note}\n" for note in notes) + to_yaml({"config": dict(values)})


def cluster_files(stack: str, config: Config, image: str) -> dict[str, str]:
    """What is applied by hand to the stack's cluster and to Consul."""
    settings = config.settings
    files = {}
    for suffix, write in (("", True), ("-preview", False)):
        files[f"rbac{suffix}.yaml"] = to_yaml(*access.rbac_manifests(settings, write=write))
        files[f"consul{suffix}.hcl"] = access.consul_policy(settings, write=write)
    files["consul-watch.hcl"] = access.watch_policy(settings)
    for name, balancer in settings.balancers.items():
        if not balancer.support.one_cluster:
            files[f"consul-agent-{name}.hcl"] = access.agent_policy(settings.kv_prefix, name)
    for name in ("cronjob.yaml", "watch.yaml"):
        files[name] = _render(
            f"{name}.j2",
            stack=stack,
            image=image,
            context=config.kube.context,
            namespace=access.NAMESPACE,
            account=access.account_name(write=True),
            variables=credential_variables(extras_for([settings])),
            event_rbac=to_yaml(*access.event_rbac(settings)),
        )
    return {f"clusters/{stack}/{name}": text for name, text in files.items()}


def _render(template: str, **facts: Any) -> str:
    if not template.endswith(".j2"):
        return (resources.files("exporter.scaffold") / "templates" / template).read_text(encoding="utf-8")
    return _environment().get_template(template).render(facts)


@cache
def _environment() -> jinja2.Environment:
    # Workflows are full of ${{ }}, so Jinja gets other brackets.
    return jinja2.Environment(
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
