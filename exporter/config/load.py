"""From a stack's raw config to its settings and connections."""

import difflib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_camel

from exporter.config.overrides import with_overrides
from exporter.config.project import Project, find_project, short_name
from exporter.config.quoting import unquoted_values
from exporter.consul.connection import ConsulConnection, resolve_consul
from exporter.errors import ExporterError
from exporter.model.settings import Settings, parse_settings, suggestion

_SETTINGS = [to_camel(name) for name in Settings.model_fields]
PROVIDER_KEYS = {
    "consul": (
        *("address", "scheme", "datacenter", "namespace"),
        *("caFile", "caPath", "caPem", "certFile", "keyFile", "insecureHttps"),
    ),
    "kubernetes": ("context", "kubeconfig"),
}
_IN_STATE = "Pulumi would keep it in the state"
_REFUSED = {
    "consul:token": f"{_IN_STATE}; set CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE instead",
    "consul:httpAuth": f"{_IN_STATE}; set CONSUL_HTTP_AUTH instead",
    "consul:keyPem": f"{_IN_STATE}; use consul:keyFile instead",
    "consul:certPem": "use consul:certFile, with consul:keyFile",
    "consul:headers": f"{_IN_STATE}; use CONSUL_HTTP_TOKEN or CONSUL_HTTP_AUTH instead",
    "consul:authJwt": "log in with `consul login`, and set CONSUL_HTTP_TOKEN_FILE to its token file",
}


@dataclass(frozen=True)
class KubeTarget:
    kubeconfig: str = ""  # a path; empty: KUBECONFIG, the home folder, or the pod's ServiceAccount
    context: str = ""


@dataclass(frozen=True)
class Config:
    settings: Settings
    consul_config: Mapping[str, str]
    kube: KubeTarget
    directory: Path  # where relative paths in the config start
    project: str | None = None
    stack: str | None = None
    manifests_base: Path | None = None

    @cached_property
    def consul(self) -> ConsulConnection:
        return resolve_consul(self.consul_config, os.environ, self.directory)

    @property
    def datacenter(self) -> str:
        return self.consul_config.get("datacenter", "")

    @property
    def stack_id(self) -> str | None:
        """The name that the cluster's marker records."""
        return f"{self.project}/{short_name(self.stack)}" if self.stack else None

    def agent_manifests(self) -> list[dict[str, Any]]:
        """Of the balancers that run inside this cluster."""
        daemonset = import_module("exporter.targets.haproxy.daemonset")  # Only released callers need this.
        names = self.settings.in_cluster_balancers
        return [each for name in names for each in daemonset.agent_manifests(name, self.settings, self.consul)]


def load_config(
    stack: str | None, overrides: Sequence[str] = (), directory: Path | None = None, manifests: Sequence[str] = ()
) -> Config:
    """From the project's files. Without `stack`, its only stack is meant, unless `overrides` describe a cluster."""
    project = find_project(directory or Path())
    if project and not stack and not _describe_a_cluster(overrides, project):
        names = project.stack_names()
        if len(names) > 1:
            raise ExporterError(f"pass --stack with one of {', '.join(names)}, or settings with --set clusterId=NAME")
        stack = next(iter(names), None)
    if stack and not project:
        raise ExporterError(
            f"--stack {stack}: there is no Pulumi.yaml here or above; run it in the project, or use --set"
        )
    values = (project.values(stack) if stack else project.defaults) if project else {}
    return overridden_config(values, project, stack, overrides, manifests)


def _describe_a_cluster(overrides: Sequence[str], project: Project) -> bool:
    return bool(overrides) and "exporter:clusterId" in with_overrides(project.defaults, overrides)


def overridden_config(
    values: Mapping[str, Any],
    project: Project | None,
    stack: str | None,
    overrides: Sequence[str],
    manifests: Sequence[str],
) -> Config:
    values = with_overrides({key: _structured(value) for key, value in values.items()}, overrides)
    if manifests:
        values["exporter:manifests"] = list(manifests)
    config = config_from(values, project.directory if project else Path(), project.name if project else None, stack)
    from_command_line = manifests or any(each.removeprefix("exporter:").startswith("manifests=") for each in overrides)
    return replace(config, manifests_base=None) if from_command_line else config


def config_from(values: Mapping[str, Any], directory: Path, project: str | None, stack: str | None) -> Config:
    """`values` is keyed by namespace:key. Raises with every problem at once."""
    sections: dict[str, dict[str, Any]] = {"exporter": {}, "consul": {}, "kubernetes": {}}
    problems = list(unquoted_values(values, directory, stack)) if stack else []
    for key, value in values.items():
        namespace, _, name = key.replace(":config:", ":").partition(":")
        if value is None:
            continue
        if refusals := list(_refusals(namespace, name, value)):
            problems += refusals
        elif namespace == "exporter":
            sections[namespace][name] = _structured(value)
        elif namespace in sections:
            sections[namespace][name] = value if isinstance(value, str) else json.dumps(value)
    try:
        settings = _with_approvals(parse_settings(sections["exporter"]))
    except ExporterError as error:
        raise ExporterError(*error.problems, *problems) from None
    if problems:
        raise ExporterError(*problems)
    kube = KubeTarget(**sections["kubernetes"])
    return Config(settings, sections["consul"], kube, directory, project, stack, directory)


def _refusals(namespace: str, name: str, value: Any) -> Iterator[str]:
    key = f"{namespace}:{name}"
    if key in _REFUSED:
        yield f"{key} is refused: {_REFUSED[key]}"
    elif namespace not in ("exporter", *PROVIDER_KEYS):
        if name in _SETTINGS:
            yield f"{key} would be ignored; did you mean exporter:{name}?"
        elif name in ("exporter", *PROVIDER_KEYS):
            yield f"{name} is written as a mapping, which would be ignored; write each key as {name}:<key>"
        elif near := difflib.get_close_matches(namespace, [p for p, keys in PROVIDER_KEYS.items() if name in keys]):
            yield f"{key} would be ignored; did you mean {near[0]}:{name}?"
    elif isinstance(value, dict) and "secure" in value:
        yield f"{key} is encrypted, so only Pulumi could read it; it is no secret, so set it without --secret"
    elif namespace in PROVIDER_KEYS and name not in PROVIDER_KEYS[namespace]:
        yield f"{key}: unknown or unsupported setting{suggestion(name, PROVIDER_KEYS[namespace])}"
    elif key == "kubernetes:kubeconfig" and (not isinstance(value, str) or "\n" in value or value.startswith("{")):
        yield f"{key} holds a whole kubeconfig, and {_IN_STATE}; give the path of a file instead"


def _structured(value: Any) -> Any:
    """Pulumi hands a program every value as text, with lists and mappings as JSON."""
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            return json.loads(value)
        except ValueError:
            return value
    return value


def _with_approvals(settings: Settings) -> Settings:
    try:
        more = parse_settings({"clusterId": settings.cluster_id, "approve": os.environ.get("EXPORTER_APPROVE", "")})
    except ExporterError as error:
        raise ExporterError(
            *(each.replace("exporter:approve", "EXPORTER_APPROVE") for each in error.problems)
        ) from None
    return settings.model_copy(update={"approve": settings.approve + more.approve})
